"""Linear recurrences z[k] = z[k - 1] @ matrices[k] + increment[k], solved by recursive halving.

No matrix is inverted, so a step may be singular, as it is when everyone at risk leaves a state.
"""

from typing import NamedTuple

import numpy as np

_CHUNK_CELLS = 1 << 17  # matrix entries gathered at once; they fit the CPU cache
_PRUNING_FRACTION = 0.8  # above it, copying the remaining increments costs more than it saves


class Increments(NamedTuple):
    """The sparse increments of independent recurrences, one for each unit, that share their matrices."""

    unit: np.ndarray
    step: np.ndarray
    value: np.ndarray  # [increment, component]

    def take(self, indices: np.ndarray) -> Increments:
        """Return the increments at `indices`."""
        return Increments._make(values.take(indices, axis=0) for values in self)


def _multiply_rows(rows: np.ndarray, matrices: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return `rows[i] @ matrices[step[i]]` for each i."""
    product = np.empty_like(rows)
    chunk_size = max(1, _CHUNK_CELLS // matrices[0].size)
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        np.einsum("ij,ijk->ik", rows[chunk], matrices.take(step[chunk], axis=0), out=product[chunk])
    return product


def _multiply_pairs(matrices: np.ndarray) -> np.ndarray:
    """Return the products of consecutive pairs. An unpaired last matrix is omitted."""
    return matrices[:-1:2] @ matrices[1::2]


def _find_run_starts(unit: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return a mask of the entries whose unit or step differs from that of the previous entry."""
    return np.append(True, (unit[1:] != unit[:-1]) | (step[1:] != step[:-1]))


def compute_states(initial: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return z [step, row, component] for z[k] = z[k - 1] @ matrices[k] and z[-1] = `initial`.

    >>> compute_states(np.ones((1, 1)), np.full((3, 1, 1), 0.5)).ravel().tolist()
    [0.5, 0.25, 0.125]
    """
    states = np.empty((len(matrices), *initial.shape))
    states[0] = initial @ matrices[0]
    if len(matrices) > 1:
        states[1::2] = compute_states(initial, _multiply_pairs(matrices))
        states[2::2] = states[1:-1:2] @ matrices[2::2]
    return states


def _accumulate_moments(matrices: np.ndarray, changes: np.ndarray) -> None:
    """Replace `changes` by C, where C[k] = matrices[k].T @ C[k - 1] @ matrices[k] + changes[k]."""
    if len(matrices) > 1:
        changes[1::2] += matrices[1::2].mT @ changes[:-1:2] @ matrices[1::2]
        _accumulate_moments(_multiply_pairs(matrices), changes[1::2])
        changes[2::2] += matrices[2::2].mT @ changes[1:-1:2] @ matrices[2::2]


def _compute_previous_states(matrices: np.ndarray, increments: Increments) -> np.ndarray:
    """Return the unit's z[step - 1] for each increment. The (unit, step) pairs are sorted and distinct."""
    unit, step, value = increments
    is_repeated = unit[1:] == unit[:-1]
    if not is_repeated.any():
        return np.zeros_like(value)
    shared = np.flatnonzero(np.append(is_repeated, False) | np.append(False, is_repeated))
    if len(shared) < _PRUNING_FRACTION * len(unit):  # a unit's only increment starts from zero
        previous = np.zeros_like(value)
        previous[shared] = _compute_previous_states(matrices, increments.take(shared))
        return previous
    if len(matrices) % 2:
        matrices = np.concatenate([matrices, matrices[-1:]])  # the added step follows every increment
    is_odd = (step & 1).astype(bool)
    even = np.flatnonzero(~is_odd)
    odd = np.flatnonzero(is_odd)
    starts_pair = _find_run_starts(unit, step >> 1)
    pair = np.cumsum(starts_pair) - 1
    second = np.flatnonzero(~starts_pair)
    pair_value = np.empty((pair[-1] + 1, value.shape[1]))
    pair_value[pair[odd]] = value.take(odd, axis=0)
    pair_value[pair[even]] = _multiply_rows(value.take(even, axis=0), matrices, step[even] + 1)
    pair_value[pair[second]] += value[second]
    pairs = Increments(unit=unit[starts_pair], step=step[starts_pair] >> 1, value=pair_value)
    previous = _compute_previous_states(_multiply_pairs(matrices), pairs).take(pair, axis=0)
    previous[odd] = _multiply_rows(previous.take(odd, axis=0), matrices, step[odd] - 1)
    previous[second] += value[second - 1]
    return previous


def _compute_states_before_increments(matrices: np.ndarray, increments: Increments) -> np.ndarray:
    """Return the unit's z[step] without the increment itself, for sorted and distinct (unit, step) pairs."""
    unit, step, value = increments
    later = np.flatnonzero(step > 0)
    states = np.zeros_like(value)
    previous = _compute_previous_states(matrices, increments.take(later))
    states[later] = _multiply_rows(previous, matrices, step[later])
    # Most units start at step 0. Those increments share one running product, which is cheaper.
    first = np.searchsorted(unit, unit[later])
    later = later[step[first] == 0]
    if len(later):
        products = compute_states(np.eye(value.shape[1]), matrices[1:])
        states[later] += _multiply_rows(value[first[step[first] == 0]], products, step[later] - 1)
    return states


def compute_second_moments(matrices: np.ndarray, increments: Increments) -> np.ndarray:
    """Return the sum over units of outer(z[k], z[k]), as [step, component, component].

    Between its increments a unit follows the shared matrices, and so does the sum. Each unit's z is
    therefore needed at its own increments only, and the cost is O(increments x log(steps)).
    """
    step_count, size = matrices.shape[:2]
    changes = np.zeros_like(matrices)
    if not len(increments.step):
        return changes
    order = np.argsort(increments.unit.astype(np.int64) * step_count + increments.step, kind="stable")
    unit = increments.unit[order]
    step = increments.step[order]
    starts = np.flatnonzero(_find_run_starts(unit, step))
    step = step[starts]
    value = np.add.reduceat(increments.value[order], starts)
    before = _compute_states_before_increments(
        matrices, Increments(unit=unit[starts], step=step, value=value)
    )
    # outer(z + v, z + v) - outer(z, z) is outer(z + v / 2, v) plus its transpose.
    midpoint = (before + value / 2).T.copy()
    value = value.T.copy()
    for row in range(size):
        for column in range(row + 1):
            product = midpoint[row] * value[column] + midpoint[column] * value[row]
            changes[:, row, column] = changes[:, column, row] = np.bincount(step, product, step_count)
    _accumulate_moments(matrices, changes)
    return changes
