"""Vector-valued functions of a model's coefficients, closed under selection and arithmetic.

Each expression has a range per element, which selects the scale of its Wald interval. The variants of an
expression are its value followed by its directional derivatives, as [variant, element].
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

_MAX_CACHED_CELLS = 1 << 20  # per `Source`: 8 MB


class Point(Protocol):
    """Coefficients with the directions [coefficient, direction] to differentiate along."""

    @property
    def coefficients(self) -> np.ndarray:
        """The coefficient vector."""

    @property
    def covariance_factor(self) -> np.ndarray:
        """A square root of the covariance."""

    @property
    def null_directions(self) -> np.ndarray:
        """The directions along which the likelihood is constant."""


class Range(NamedTuple):
    """The limits [element] of the values that an expression can take."""

    low: np.ndarray
    high: np.ndarray


class Expression(Protocol):
    """A function of the coefficients."""

    @property
    def value_range(self) -> Range:
        """The range of each element."""

    def differentiate(self, point: Point) -> np.ndarray:
        """Return the variants at `point`, with derivatives along `stack_directions(point)`."""

    def evaluate_draws(self, draws: np.ndarray) -> np.ndarray:
        """Return the values [draw, element] at `draws` [draw, coefficient]."""


def stack_directions(point: Point) -> np.ndarray:
    """Return the tangents [direction, coefficient]: the covariance factor, then the null directions."""
    return np.concatenate([point.covariance_factor, point.null_directions], axis=1).T


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """An expression that a model evaluates. It caches small results, so that contrasts reuse them.

    Attributes:
        evaluate: Maps coefficients [draw, coefficient] and optional tangents to [variant or draw, ...].
        group_size: Each run of this many elements sums to at most their upper limit, as the
            probabilities of distinct states do.
    """

    evaluate: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    value_range: Range
    group_size: int = 1
    _cache: list[tuple[object, np.ndarray]] = dataclasses.field(default_factory=list)

    def _find_cached(self, key: object) -> np.ndarray | None:
        return next((values for cached_key, values in self._cache if cached_key is key), None)

    def _store_values(self, key: object, values: np.ndarray) -> np.ndarray:
        values = values.reshape(len(values), -1)
        if values.size + sum(cached.size for _, cached in self._cache) <= _MAX_CACHED_CELLS:
            self._cache.append((key, values))
        return values

    def differentiate(self, point: Point) -> np.ndarray:
        """Return the variants at `point`."""
        if (cached := self._find_cached(point)) is not None:
            return cached
        return self._store_values(point, self.evaluate(point.coefficients[None], stack_directions(point)))

    def evaluate_draws(self, draws: np.ndarray) -> np.ndarray:
        """Return the values at `draws`."""
        for key, values in self._cache:
            if isinstance(key, np.ndarray) and np.array_equal(key, draws):
                return values
        return self._store_values(draws, self.evaluate(draws, None))


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A known number."""

    value: float

    @property
    def value_range(self) -> Range:
        """The number itself."""
        return Range(low=np.array([self.value]), high=np.array([self.value]))

    def differentiate(self, point: Point) -> np.ndarray:
        """Return the number, and derivatives of zero."""
        return self.value * np.eye(1 + len(stack_directions(point)), 1)

    def evaluate_draws(self, draws: np.ndarray) -> np.ndarray:
        """Return the number for each draw."""
        return np.full((len(draws), 1), self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Sums of the elements of `operand` at `indices` [element, term]."""

    operand: Expression
    indices: np.ndarray

    @functools.cached_property
    def value_range(self) -> Range:
        """The sum of the terms' ranges, or one term's upper limit for distinct elements of one group."""
        low, high = (limit[self.indices] for limit in self.operand.value_range)
        group_size = self.operand.group_size if isinstance(self.operand, Source) else 1
        ordered = np.sort(self.indices, axis=1)
        is_one_group = ordered[:, 0] // group_size == ordered[:, -1] // group_size
        is_distinct = np.diff(ordered, axis=1).all(axis=1)
        is_bounded = is_one_group & is_distinct
        return Range(low=low.sum(axis=1), high=np.where(is_bounded, high[:, 0], high.sum(axis=1)))

    def _sum_terms(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return values[:, self.indices].sum(axis=2)

    def differentiate(self, point: Point) -> np.ndarray:
        """Return the variants at `point`."""
        return self._sum_terms(self.operand.differentiate(point))

    def evaluate_draws(self, draws: np.ndarray) -> np.ndarray:
        """Return the values at `draws`."""
        return self._sum_terms(self.operand.evaluate_draws(draws))


def select_elements(expression: Expression, indices: np.ndarray) -> Selection:
    """Return the sums of the elements at `indices` [element, term]. Nested selections are merged."""
    if isinstance(expression, Selection):
        return Selection(expression.operand, expression.indices[indices].reshape(len(indices), -1))
    return Selection(expression, indices)


def _add_ranges(left: Range, right: Range) -> Range:
    return Range(low=left.low + right.low, high=left.high + right.high)


def _subtract_ranges(left: Range, right: Range) -> Range:
    return Range(low=left.low - right.high, high=left.high - right.low)


def _multiply_ranges(left: Range, right: Range) -> Range:
    products = np.array([left_limit * right_limit for left_limit in left for right_limit in right])
    products[np.isnan(products)] = 0.0  # zero times an infinite limit
    return Range(low=products.min(axis=0), high=products.max(axis=0))


def _divide_ranges(left: Range, right: Range) -> Range:
    has_one_sign = (right.low >= 0) | (right.high <= 0)
    reciprocal = Range(
        low=np.where(has_one_sign & (right.high != 0), 1 / right.high, -np.inf),
        high=np.where(has_one_sign & (right.low != 0), 1 / right.low, np.inf),
    )
    return _multiply_ranges(left, reciprocal)


def _differentiate_sum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left[1:] + right[1:]


def _differentiate_difference(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left[1:] - right[1:]


def _differentiate_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left[1:] * right[:1] + left[:1] * right[1:]


def _differentiate_ratio(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[1:] - left[:1] / right[:1] * right[1:]) / right[:1]


class Operator(NamedTuple):
    """A binary operator, with its rules for derivatives (from the operands' variants) and for ranges."""

    symbol: str
    result_name: str
    apply: Callable[[np.ndarray, np.ndarray], np.ndarray]
    differentiate: Callable[[np.ndarray, np.ndarray], np.ndarray]
    compute_range: Callable[[Range, Range], Range]


ADD = Operator("+", "sum", np.add, _differentiate_sum, _add_ranges)
SUBTRACT = Operator("-", "difference", np.subtract, _differentiate_difference, _subtract_ranges)
MULTIPLY = Operator("*", "product", np.multiply, _differentiate_product, _multiply_ranges)
DIVIDE = Operator("/", "ratio", np.divide, _differentiate_ratio, _divide_ranges)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """An operator applied to the elements of two expressions."""

    operator: Operator
    left: Expression
    right: Expression

    @functools.cached_property
    def value_range(self) -> Range:
        """The range by interval arithmetic."""
        with np.errstate(all="ignore"):
            return self.operator.compute_range(self.left.value_range, self.right.value_range)

    def differentiate(self, point: Point) -> np.ndarray:
        """Return the variants at `point`."""
        left = self.left.differentiate(point)
        right = self.right.differentiate(point)
        with np.errstate(all="ignore"):
            value = self.operator.apply(left[:1], right[:1])
            return np.concatenate([value, self.operator.differentiate(left, right)])

    def evaluate_draws(self, draws: np.ndarray) -> np.ndarray:
        """Return the values at `draws`."""
        left = self.left.evaluate_draws(draws)
        right = self.right.evaluate_draws(draws)
        with np.errstate(all="ignore"):
            return self.operator.apply(left, right)


def apply_operator(operator: Operator, left: Expression, right: Expression) -> Expression:
    """Return `left` `operator` `right`. A sum of selections from one operand keeps its narrower range."""
    is_selection_sum = operator.symbol == ADD.symbol
    if (
        is_selection_sum
        and isinstance(left, Selection)
        and isinstance(right, Selection)
        and left.operand is right.operand
    ):
        return Selection(left.operand, np.hstack([left.indices, right.indices]))
    return Operation(operator=operator, left=left, right=right)


def contains_ratio(expression: Expression) -> bool:
    """Return whether `expression` divides by a value that depends on the coefficients."""
    match expression:
        case Selection(operand=operand):
            return contains_ratio(operand)
        case Operation(operator=operator, left=left, right=right):
            divisor = right.operand if isinstance(right, Selection) else right
            is_ratio = operator.symbol == DIVIDE.symbol and not isinstance(divisor, Constant)
            return is_ratio or contains_ratio(left) or contains_ratio(right)
    return False
