"""`ParameterTransform` for several predictors, each with its own design."""

import numpy as np
from numpy.testing import assert_allclose

from jaxmarkov.continuous.model.parameter_index import ParameterIndex
from jaxmarkov.continuous.model.transform import build_parameter_transform, whiten_design


def test_whitening_preserves_the_outputs_of_every_predictor():
    rng = np.random.default_rng(0)
    shapes = {"intensity": (2, 3), "initial": (1, 2), "outcome": (3, 2)}
    free_indices = np.array([0, 1, 2, 3, 3, 4, -1, 5, 6, 7, 8, 9, 10, -1])
    index = ParameterIndex(
        names=tuple(map(str, range(14))),
        coefficient_indices=np.arange(14),
        free_indices=free_indices,
        fixed_values=0.7 * (free_indices < 0),
        predictor_shapes=shapes,
    )
    designs = {
        name: np.vstack([np.ones(30), rng.normal(50, 10, (column_count - 1, 30))])
        for name, (column_count, _) in shapes.items()
    }
    factors = {name: whiten_design(designs[name], np.ones(30))[1] for name in ("intensity", "outcome")}
    transform = build_parameter_transform(index, factors)
    parameters = rng.normal(size=11)
    coefficients = transform.compute_coefficients(parameters)
    assert_allclose(coefficients[[6, 13, 3]], [0.7, 0.7, coefficients[4]])
    assert_allclose(transform.project_coefficients(coefficients), parameters)
    whitened = index.split_coefficients(transform.offset + transform.basis @ parameters)
    for name, values in index.split_coefficients(coefficients).items():
        actual = transform.whiten_design(designs[name], name).T @ whitened[name]
        assert_allclose(actual, designs[name].T @ values, atol=1e-10)
    assert index.get_predictor_indices("initial", "outcome").tolist() == list(range(6, 14))
