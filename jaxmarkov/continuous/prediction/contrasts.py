"""Predictions that can be indexed and combined, with their joint uncertainty."""

import copy
import dataclasses
import functools
import numbers
from typing import ClassVar, NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction import boundary, propagation
from jaxmarkov.continuous.prediction.propagation import IntervalMethod
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.inference import expressions
from jaxmarkov.inference.expressions import Expression, Operator
from jaxmarkov.inference.intervals import Bounds
from jaxmarkov.results.axes import Axes, broadcast_indices, build_index_grid, select_labels
from jaxmarkov.results.estimate import Estimate, label_array
from jaxmarkov.validation import parse_float

_UNDEFINED_NOTICE = "A value is missing where it is undefined, as 0 / 0 is, or where an operand is missing."
_DENOMINATOR_NOTICE = (
    "The denominator's interval includes zero, so the ratio's interval is unreliable. Use a difference."
)


class Uncertainty(NamedTuple):
    """The fit and the interval method, which the operands of a contrast must share."""

    bound: BoundModel
    solution: Solution
    method: IntervalMethod

    def compute_bounds(self, expression: Expression) -> tuple[Bounds, tuple[str, ...]]:
        """Return the intervals [element] of `expression`, and notices."""
        evaluate = functools.partial(propagation.compute_expression_bounds, expression)
        return boundary.compute_bounds(
            self.bound,
            self.solution,
            evaluate,
            expression.value_range,
            self.method,
            expressions.contains_ratio(expression),
        )

    def check_compatible(self, other: Uncertainty) -> None:
        """Raise `InputError` unless `other` has the same fit, method, level and draws."""
        if self.bound is not other.bound or self.solution is not other.solution:
            raise InputError(
                "The predictions are from different fits, so their covariance is unknown. "
                "Fit one model with a covariate for the groups, and use `assign`."
            )
        left = self.method
        right = other.method
        if left.name != right.name:
            raise InputError(
                f"The predictions have different interval methods: {left.name} and {right.name}. "
                "Pass the same `interval` to both."
            )
        if left.level != right.level:
            raise InputError(
                f"The predictions have different levels: {left.level:g} and {right.level:g}. "
                "Pass the same `level` to both."
            )
        if left.draws is not None and right.draws is not None and not np.array_equal(left.draws, right.draws):
            raise InputError(
                "The predictions use different draws of the parameters. "
                "Pass the same `draws` and `seed`, or the same bootstrap, to both."
            )


class Derivation(NamedTuple):
    """What a `JointEstimate` is computed from."""

    uncertainty: Uncertainty
    expression: Expression
    axes: Axes
    notices: tuple[str, ...]  # on the scenarios and operands, as opposed to the intervals

    def build_estimate(self, bounds: Bounds, title: str, interval_notices: tuple[str, ...]) -> JointEstimate:
        """Label `bounds`, the intervals of `expression`."""
        estimate, lower, upper, se = (label_array(values, self.axes) for values in bounds)
        return JointEstimate(
            estimate=estimate,
            lower=lower,
            upper=upper,
            se=se,
            title=title,
            level=self.uncertainty.method.level,
            notices=self.notices + interval_notices,
            derivation=self,
        )

    def compute_contrast(self, title: str) -> JointEstimate:
        """Return the estimate of an `expression` that selects from or combines predictions."""
        bounds, notices = self.uncertainty.compute_bounds(self.expression)
        is_undefined = np.isnan(bounds.estimate)
        bounds = Bounds(*(np.where(is_undefined, np.nan, values) for values in bounds))
        notices = tuple(_UNDEFINED_NOTICE if text == boundary.MISSING_NOTICE else text for text in notices)
        return self.build_estimate(bounds, title, notices)

    def broadcast_expression(self, axes: Axes) -> Expression:
        """Return `expression`, repeated along those of `axes` that it lacks."""
        return expressions.select_elements(self.expression, broadcast_indices(self.axes, axes)[:, None])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class JointEstimate(Estimate):
    """A prediction that keeps its dependence on the parameters of its fit.

    `+`, `-`, `*` and `/` combine it with numbers and with other predictions of that fit. Indexing takes
    a label, a list of labels or `:` for each axis, in the order of the columns of `to_frame`.
    It is pickled as a plain `Estimate`, without the fit or its data.
    """

    derivation: Derivation = dataclasses.field(kw_only=True)

    __array_ufunc__: ClassVar[None] = None  # NumPy operands defer to the reflected operators
    __iter__: ClassVar[None] = None  # `__getitem__` takes labels, not positions

    def __reduce__(self) -> tuple[type[Estimate], tuple[object, ...]]:
        """Pickle as a plain `Estimate`, because `derivation` refers to the fitted rows."""
        return Estimate, tuple(getattr(self, field.name) for field in dataclasses.fields(Estimate))

    def __copy__(self) -> JointEstimate:
        """Return a copy that refers to the same fit."""
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, object]) -> JointEstimate:
        """Return a copy of the values that refers to the same fit."""
        names = (field.name for field in dataclasses.fields(Estimate))
        return dataclasses.replace(self, **{name: copy.deepcopy(getattr(self, name), memo) for name in names})

    @property
    def draws(self) -> np.ndarray:
        """The values at each draw of the parameters: an array [draw, ...] with the shape of `estimate`."""
        method = self.derivation.uncertainty.method
        if method.draws is None:
            raise InputError(
                f'A prediction with interval="{method.name}" has no draws. '
                'Pass interval="simulation" or "bootstrap".'
            )
        values = self.derivation.expression.evaluate_draws(method.draws)
        return values.reshape(len(values), *np.shape(self.estimate)).copy()

    def _select_elements(self, indices: np.ndarray, axes: Axes, title: str) -> JointEstimate:
        expression = expressions.select_elements(self.derivation.expression, indices)
        return self.derivation._replace(expression=expression, axes=axes).compute_contrast(title)

    def __getitem__(self, key: object) -> JointEstimate:
        """Return the values with the labels in `key`."""
        indices, axes, descriptions = select_labels(self.derivation.axes, key)
        title = f"{self.title} [{', '.join(descriptions)}]" if descriptions else self.title
        return self._select_elements(indices[:, None], axes, title)

    def sum(self, axis: str | None = None) -> JointEstimate:
        """Return the sum over the axis with this name, such as "state", or over all axes."""
        axes = list(self.derivation.axes)
        grid = build_index_grid(axes)
        if axis is None:
            return self._select_elements(grid.reshape(1, -1), [], f"{self.title}: sum")
        names = [str(labels.name) for labels in axes]
        if axis not in names:
            raise build_unknown_name_error("axis", axis, names)
        position = names.index(axis)
        indices = np.moveaxis(grid, position, -1).reshape(-1, len(axes.pop(position)))
        return self._select_elements(indices, axes, f"{self.title}: sum over {axis}")

    def _convert_operand(self, operand: object) -> tuple[Derivation, str]:
        """Return the derivation of a number or a compatible prediction, and its text in a title."""
        if isinstance(operand, JointEstimate):
            self.derivation.uncertainty.check_compatible(operand.derivation.uncertainty)
            return operand.derivation, f"({operand.title})"
        if not isinstance(operand, numbers.Real):
            raise InputError(
                "A prediction combines only with a number or another prediction of the same fit; "
                f"got {type(operand).__name__}."
            )
        value = parse_float(operand, "A number combined with a prediction")
        constant = self.derivation._replace(expression=expressions.Constant(value), axes=[], notices=())
        return constant, f"{value:g}"

    def _combine_operands(self, operator: Operator, first: object, second: object) -> JointEstimate:
        left, left_text = self._convert_operand(first)
        right, right_text = self._convert_operand(second)
        notices = left.notices + right.notices
        if operator is expressions.DIVIDE:
            if isinstance(second, JointEstimate):
                if np.any((second.lower < 0) & (second.upper > 0)):
                    notices += (_DENOMINATOR_NOTICE,)
            elif second == 0:
                raise InputError("Cannot divide a prediction by 0.")
        axes = max(left.axes, right.axes, key=len)
        expression = expressions.apply_operator(
            operator, left.broadcast_expression(axes), right.broadcast_expression(axes)
        )
        title = f"{left_text} {operator.symbol} {right_text}"
        if left_text == right_text:
            title = f"{self.title}: {operator.result_name}"
        derivation = left._replace(expression=expression, axes=axes, notices=tuple(dict.fromkeys(notices)))
        return derivation.compute_contrast(title)

    def __add__(self, other: JointEstimate | float) -> JointEstimate:
        """Return `self + other`."""
        return self._combine_operands(expressions.ADD, self, other)

    def __radd__(self, other: float) -> JointEstimate:
        """Return `other + self`."""
        return self._combine_operands(expressions.ADD, other, self)

    def __sub__(self, other: JointEstimate | float) -> JointEstimate:
        """Return `self - other`."""
        return self._combine_operands(expressions.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> JointEstimate:
        """Return `other - self`."""
        return self._combine_operands(expressions.SUBTRACT, other, self)

    def __mul__(self, other: JointEstimate | float) -> JointEstimate:
        """Return `self * other`."""
        return self._combine_operands(expressions.MULTIPLY, self, other)

    def __rmul__(self, other: float) -> JointEstimate:
        """Return `other * self`."""
        return self._combine_operands(expressions.MULTIPLY, other, self)

    def __truediv__(self, other: JointEstimate | float) -> JointEstimate:
        """Return `self / other`."""
        return self._combine_operands(expressions.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> JointEstimate:
        """Return `other / self`."""
        return self._combine_operands(expressions.DIVIDE, other, self)

    def __neg__(self) -> JointEstimate:
        """Return `-self`."""
        return -1 * self
