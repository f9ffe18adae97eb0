"""The basis of `s(x)` in a formula: a natural cubic spline whose roughness is a sum of squares.

With x scaled to [0, 1], the integral of the squared second derivative is the sum of the squared
coefficients of the nonlinear columns. Smoothing is therefore a normal prior on those coefficients.
"""

import re
from typing import Any

import numpy as np

_DEFAULT_DF = 8
_MAX_DF = 40
_NONLINEAR_SUFFIX = re.compile(r"\[nonlinear\d+\]")


def get_smooth_term(parameter: str) -> str | None:
    """Return the smooth term that penalises `parameter`, or None.

    >>> get_smooth_term("1->2:s(age)[nonlinear3]"), get_smooth_term("1->2:s(age)[linear]")
    ('1->2:s(age)', None)
    """
    term, match_count = _NONLINEAR_SUFFIX.subn("", parameter)
    return term if match_count else None


def _compute_nonlinear_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return natural splines [function, row] with orthonormal second derivatives, for `knots` in [0, 1]."""
    widths = np.diff(knots)
    inside = np.minimum(x, 1.0)
    cubes = np.maximum(inside - knots[:, None], 0.0) ** 3 / 6
    # The second derivative of each function is 1 at one interior knot and 0 at the other knots.
    functions = np.diff(np.diff(cubes, axis=0) / widths[:, None], axis=0)
    slopes = (widths[:-1] + widths[1:]) / 2
    functions += np.outer(slopes, x - inside)
    off_diagonal = np.diag(widths[1:-1] / 6, 1)
    roughness = np.diag(2 * slopes / 3) + off_diagonal + off_diagonal.T
    return np.linalg.inv(np.linalg.cholesky(roughness)) @ functions


def _learn_state(x: np.ndarray, df: object) -> dict[str, Any]:
    """Return the range, the knots, and each nonlinear column's regression on the linear one."""
    if not isinstance(df, int) or not 2 <= df <= _MAX_DF:
        raise ValueError(f"`df` of s() must be an integer from 2 to {_MAX_DF}; got {df!r}")
    x = x[np.isfinite(x)]
    distinct = np.unique(x)
    if len(distinct) < 3:
        raise ValueError(f"s() needs at least 3 distinct values; got {len(distinct)}. Use a linear term")
    origin = distinct[0]
    span = distinct[-1] - origin
    knots = np.quantile((distinct - origin) / span, np.linspace(0, 1, min(df + 1, len(distinct))))
    scaled = (x - origin) / span
    trend = np.polynomial.polynomial.polyfit(scaled, _compute_nonlinear_basis(scaled, knots).T, 1)
    return {"origin": origin, "span": span, "knots": knots, "trend": trend, "mean": x.mean()}


def compute_smooth_basis(
    x: object, df: object = _DEFAULT_DF, *, _state: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Return at most `df` centred columns by name. The first call stores the knots in `_state`."""
    values = np.asarray(x, float)
    if not _state:
        _state.update(_learn_state(values, df))
    scaled = (values - _state["origin"]) / _state["span"]
    nonlinear = _compute_nonlinear_basis(scaled, _state["knots"])
    nonlinear -= np.polynomial.polynomial.polyval(scaled, _state["trend"])
    columns = {f"nonlinear{index}": column for index, column in enumerate(nonlinear, 1)}
    return {"linear": values - _state["mean"], **columns}
