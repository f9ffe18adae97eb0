"""Compiled functions of one generator, and the repairs of a logarithm."""

from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmarkov.core import derived, repairs
from jaxmarkov.core.linalg.exponential import transition_matrix
from jaxmarkov.core.roots import matrix_log
from jaxmarkov.runtime.batching import next_power_of_two, pad_axis
from jaxmarkov.runtime.kernels import Kernel

compute_exponential = Kernel(transition_matrix)
compute_logarithm = Kernel(matrix_log)
compute_sojourn = Kernel(derived.sojourn)
compute_next_state = Kernel(derived.next_state)
REPAIRS = {
    "da": repairs.diagonal_adjustment,
    "wa": repairs.weighted_adjustment,
    "qo": repairs.nearest_generator,
}


@Kernel
def _propagate(generators: Array, lengths: Array, discount: ArrayLike) -> tuple[Array, Array]:
    return derived.occupancy(generators, lengths), derived.length_of_stay(generators, lengths, discount)


def propagate_schedule(
    generators: np.ndarray, lengths: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the occupancy and the discounted length of stay [segment, from, to] after each segment."""
    padded_size = next_power_of_two(len(lengths), 16)
    return _propagate(pad_axis(generators, padded_size), pad_axis(lengths, padded_size), discount)


@Kernel
def repair_generator(logarithm: Array, *, repair: Callable[[Array], Array]) -> Array:
    """Return the generator that `repair`, a value of `REPAIRS`, computes from `logarithm`."""
    return repair(logarithm)
