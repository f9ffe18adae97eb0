"""Batching rules, and the memory of `core.fit_intensities` under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmarkov import core
from jaxmarkov.core.transforms import limit_batch_size, max_over_replicates


def test_limit_batch_size_matches_vmap_and_bounds_the_batch():
    limited = limit_batch_size(lambda pair: (pair[0] * pair[1], max_over_replicates(pair[0])), 3)
    values = jnp.arange(7.0)
    products, batch_maxima = jax.vmap(lambda value: limited((value, jnp.array(2.0))))(values)
    np.testing.assert_array_equal(products, 2 * values)
    np.testing.assert_array_equal(batch_maxima, [2, 2, 2, 5, 5, 5, 6])
    nested = jax.vmap(lambda factor: jax.vmap(lambda value: limited((value, factor))[0])(values))(values)
    np.testing.assert_array_equal(nested, np.outer(values, values))


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.optimized
def test_vmapped_fits_plan_under_two_gigabytes(column_count):
    with jax.enable_x64():
        model = core.plain_model([[0, 1], [0, 3], [1, 0], [1, 2], [1, 3], [2, 1], [2, 3]], 4, column_count)
        integers, floats = (jax.ShapeDtypeStruct((2000, 800), dtype) for dtype in (np.int64, np.float64))
        design = jax.ShapeDtypeStruct((2000, 2, 800), np.float64) if column_count > 1 else None
        rows = core.Rows(integers, integers, floats, integers, floats, design)
        program = jax.jit(jax.vmap(lambda rows: core.fit_intensities(model, rows))).lower(rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e9
