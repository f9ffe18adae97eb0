"""Conversion of transition matrices between cycle lengths."""

import dataclasses
from typing import Any

import numpy as np

from jaxmarkov.conversion import EXACT_TOLERANCE
from jaxmarkov.data import to_json_value
from jaxmarkov.errors import InputError
from jaxmarkov.models.chain import matrix_power
from jaxmarkov.models.matrices import LabelledMatrix, label_matrix, parse_stochastic_matrix
from jaxmarkov.results.rendering import Renderable, Section, render_text
from jaxmarkov.validation import (
    Labels,
    TableSource,
    parse_positive,
)

_MAX_RATIO = 1e5
_CAUSES = {
    "negative_entries": "the eigenvalue root has negative entries, and no other valid root was found",
    "negative_eigenvalue": "a negative eigenvalue has no real root for this ratio of cycle lengths",
    "defective_at_zero": "the matrix is defective at a zero eigenvalue, as when a state lasts one cycle",
}


# A DataFrame or scalar for one matrix, and an array for a stack.
type PerMatrix = Any


@dataclasses.dataclass(frozen=True)
class MatrixRoot:
    """A principal root. For a stack, `matrix` and `status` are arrays, with NaN where there is no root.

    Attributes:
        matrix: A DataFrame if the states have labels, or else an array. None if there is no root.
        status: `stochastic` or `negative_entries`; without a root, `negative_eigenvalue` or
            `defective_at_zero`.
        states: The labels.
        notices: Adjustments to the input.
    """

    matrix: PerMatrix
    status: PerMatrix
    states: tuple[str, ...]
    notices: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Conversion(Renderable):
    """A matrix at a new cycle length. For a stack, `matrix`, `error` and `cause` have an item for each.

    Attributes:
        matrix: Always a valid transition matrix: a DataFrame if the states have labels, or else an array.
        error: The Frobenius distance, at the longer of the two cycle lengths, between the new
            matrix and the input.
        cause: The `status` of the principal root, as in `matrix_root`.
        states: The labels.
        notices: Adjustments to the input, and why the result is not exact.
    """

    matrix: PerMatrix
    error: PerMatrix
    cause: PerMatrix
    states: tuple[str, ...]
    notices: tuple[str, ...]

    @property
    def exact(self) -> PerMatrix:
        """Whether the new matrix reproduces the input, to rounding."""
        return self.error <= EXACT_TOLERANCE

    @property
    def status(self) -> PerMatrix:
        """`exact`, or `closest` for the valid matrix with the smallest error found."""
        return _unwrap_scalar(np.where(self.exact, "exact", "closest"))

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON types. One matrix is {from: {to: value}}."""
        matrix = self.matrix if np.ndim(self.error) else label_matrix(self.matrix, self.states)
        names = "states", "error", "exact", "status", "cause", "notices"
        return to_json_value({"matrix": matrix} | {name: getattr(self, name) for name in names})

    def build_sections(self) -> list[Section]:
        """Return the matrix and its error, or a summary of a stack, with the notices."""
        if np.ndim(self.error):
            counts = f"{self.error.size:,} matrices, {self.exact.sum():,} exact"
            return [
                Section(paragraphs=[f"{counts}; error up to {self.error.max():.3g}"], notices=self.notices)
            ]
        summary = f"{self.status.capitalize()}: error {self.error:.3g} at the longer cycle (Frobenius norm)."
        table = label_matrix(self.matrix, self.states)
        return [Section(table=table, paragraphs=[summary], notices=self.notices, digits=6)]

    def describe(self) -> str:
        """Return the result as text, without the notices."""
        return render_text(section._replace(notices=()) for section in self.build_sections())


def _unwrap_scalar(values: np.ndarray) -> PerMatrix:
    return values.item() if values.ndim == 0 else values


def _validate_ratio(k: float) -> float:
    if not 1 / _MAX_RATIO <= k <= _MAX_RATIO:
        raise InputError(
            f"The cycle lengths differ by a factor of {max(k, 1 / k):,.0f}; the limit is {_MAX_RATIO:,.0f}."
        )
    return float(round(k)) if abs(k - round(k)) < 1e-12 * k else k


def _format_statuses(status: np.ndarray) -> np.ndarray:
    from jaxmarkov.core.status import Status

    names = {code.value: code.name.lower() for code in Status} | {Status.OK.value: "stochastic"}
    return np.array([names.get(code, "") for code in range(max(names) + 1)], dtype=object)[status]


def _restore_layout(matrix: LabelledMatrix, stack: np.ndarray) -> PerMatrix:
    """Return `stack` with the shape and labels of the input `matrix`."""
    values = np.ascontiguousarray(stack).reshape(matrix.values.shape)
    return label_matrix(values, matrix.states) if matrix.labelled and values.ndim == 2 else values


def _describe_root(root: np.ndarray, other_root: np.ndarray | None, *, is_principal: bool) -> list[str]:
    """Return the notices for an exact `root` that is not principal, or not unique."""
    notices = [] if is_principal else ["The principal root is not valid, so another exact root is given."]
    if other_root is not None:
        notices.append(
            "The root is not unique: several valid roots exist, with entries that differ by as much as "
            f"{np.abs(other_root - root).max():.2g}. Only data at the shorter cycle can distinguish them."
        )
    return notices


def matrix_root(p: TableSource, k: float, *, states: Labels = None, **read_options: object) -> MatrixRoot:
    """Return the principal k-th root of a transition matrix, or of each in a stack, for any k > 0.

    A negative eigenvalue takes its real root when k is odd. The root need not be a transition
    matrix; `convert` always gives one. `read_options` holds the options of `data.read_matrix`.

    >>> matrix_root([[0.2, 0.8], [0.7, 0.3]], 2).status
    'negative_eigenvalue'
    """
    k = _validate_ratio(parse_positive(k, "k"))
    parsed = parse_stochastic_matrix(p, states, stacks=True, **read_options)
    stack = parsed.values.reshape(-1, *parsed.values.shape[-2:])
    if _validate_ratio(1 / k) % 1 == 0:
        roots = matrix_power(stack, round(1 / k))
        status = np.full(len(stack), "stochastic", object)
    else:
        from jaxmarkov.conversion.stochastic_roots import compute_principal_roots

        roots, codes = compute_principal_roots(stack, k)
        status = _format_statuses(codes)
        is_valid = status == "stochastic"
        roots[is_valid] = np.maximum(roots[is_valid], 0.0)
        roots[~is_valid & (status != "negative_entries")] = np.nan
        roots /= roots.sum(axis=2, keepdims=True)
    has_no_root = parsed.values.ndim == 2 and np.isnan(roots).any()
    matrix = None if has_no_root else _restore_layout(parsed, roots)
    return MatrixRoot(
        matrix=matrix,
        status=_unwrap_scalar(status.reshape(parsed.values.shape[:-2])),
        states=parsed.states,
        notices=parsed.notices,
    )


def convert(
    p: TableSource, from_cycle: float, to_cycle: float, *, states: Labels = None, **read_options: object
) -> Conversion:
    """Convert a transition matrix, or a stack [..., from, to] of them, to another cycle length.

    The result is the exact root where a valid one is found, and otherwise the valid matrix whose
    power is closest to `p`. Absorbing states stay absorbing, and no state becomes reachable that
    was not.

    Args:
        p: An array, a DataFrame or a file. It may be rounded, in percent, or without absorbing rows.
        from_cycle: The cycle length of `p`, in any unit.
        to_cycle: The target cycle length, in the same unit.
        states: Labels for the states.
        read_options: The options of `data.read_matrix`, such as `decimal`, `sheet` and `block`.

    >>> half = convert([[0.64, 0.36], [0, 1]], from_cycle=12, to_cycle=6)
    >>> half.matrix.round(9).tolist(), half.exact
    ([[0.8, 0.2], [0.0, 1.0]], True)
    """
    k = _validate_ratio(parse_positive(from_cycle, "from_cycle") / parse_positive(to_cycle, "to_cycle"))
    parsed = parse_stochastic_matrix(p, states, stacks=True, **read_options)
    stack = parsed.values.reshape(-1, *parsed.values.shape[-2:])
    shape = parsed.values.shape[:-2]
    notices = list(parsed.notices)
    if _validate_ratio(1 / k) % 1 == 0:
        converted = matrix_power(stack, round(1 / k))
        error = np.zeros(len(stack))
        cause = np.full(len(stack), "stochastic", object)
    else:
        from jaxmarkov.conversion.stochastic_roots import (
            find_closest_roots,
            find_nearest_powers,
            find_other_root,
        )

        converted, error, codes = find_closest_roots(stack, k) if k > 1 else find_nearest_powers(stack, 1 / k)
        cause = _format_statuses(codes)
        if k > 1 and not shape and error[0] <= EXACT_TOLERANCE:
            other_root = find_other_root(converted[0], stack[0], k)
            notices += _describe_root(converted[0], other_root, is_principal=cause[0] == "stochastic")
    inexact_causes = cause[error > EXACT_TOLERANCE]
    for name in sorted(set(inexact_causes)):
        scope = f" for {np.sum(inexact_causes == name):,} of {len(stack):,} matrices" if shape else ""
        reason = _CAUSES.get(name, "the root is too sensitive to rounding")
        notices.append(f"The conversion is not exact{scope}: {reason}. The closest valid matrix is given.")
    matrix = _restore_layout(parsed, converted)
    return Conversion(
        matrix=matrix,
        error=_unwrap_scalar(error.reshape(shape)),
        cause=_unwrap_scalar(cause.reshape(shape)),
        states=parsed.states,
        notices=tuple(notices),
    )
