"""How a user describes estimators and estimands. This module does not import JAX."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxmarkov.continuous.model.spec import OPTIMIZERS
from jaxmarkov.errors import InputError
from jaxmarkov.validation import normalize_parameter_name, parse_float, parse_list, validate_choice

ROOTS = ("davis", "root", "projected")
REPAIRS = ("da", "wa", "qo")
FITS = ("mle_continuous", "hidden", "partition", "approximate")
METHODS = (*ROOTS, "mle", "mle_discrete", *REPAIRS, *FITS, "initial", "aalen_johansen")
FORMS = ("matrix", "intensity", "coefficients", "estimands")
WHOLE_REPLICATE_INPUTS = ("records", "table")
# The built-in estimands that an `Estimand` may name. There, "sojourn" is the prediction.
QUANTITIES = ("probabilities", "rates", "log_rates", "hazard_ratios", "log_hazard_ratios")
# The side of `null` on which each alternative hypothesis lies.
DIRECTIONS = {"two-sided": 0, "less": -1, "greater": 1}
# The methods of `Fit` that an `Estimand` may name.
PREDICTIONS = (
    "intensity",
    "sojourn",
    "next_state",
    "transition_matrix",
    "occupancy",
    "survival",
    "passage_probability",
    "first_passage",
    "length_of_stay",
    "visits",
)
# The keywords that compare a prediction with a second one, and the value of no difference for each.
COMPARISONS = {"minus": 0.0, "divided_by": 1.0}


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A method with its analysis model. A bare name or function stands for `Estimator(it)`.

    Attributes:
        method: One of `METHODS`, or a function. "mle" follows the truth's kind of time.
        name: What the tables call it.
        transitions: The transitions that a continuous-time fit allows; by default the truth's.
        covariates: The truth's covariates that the analysis includes, in a list or by transition.
            By default those of a fit's own model, or else all on every transition.
        observation: "panel" analyses exactly timed records as if they were visits.
        optimizer: "scoring" or "lbfgs".
        standard_errors: Whether to compute them. By default the likelihood methods do, and the rest do not.
        takes: What a function is given. A pure JAX function takes "counts", as `(counts, interval)`;
            "rows", as `(Rows,)`; or "records", as `(Replicate, key)`. Any Python function may take a
            "table", as `(DataFrame,)` or `(DataFrame, numpy.random.Generator)`.
        gives: What it returns: "estimands" by name, a "matrix", an "intensity" matrix, or log-linear
            "coefficients" [1 + covariate, transition]. By default estimands from records or a table,
            or else a matrix for a chain, and intensities otherwise.
        model: Keywords of `jaxmarkov.fit` for a continuous-time fit. They replace the defaults that
            the truth and the design imply.
    """

    method: str | Callable[..., object]
    name: str | None = None
    transitions: object = None
    covariates: object = None
    observation: str | None = None
    optimizer: str = "scoring"
    standard_errors: bool | None = None
    takes: str = "counts"
    gives: str | None = None
    model: Mapping[str, object] | None = None


def parse_estimators(raw_value: object) -> dict[str, Estimator]:
    """Return the estimators by name, from one, a list, text with commas, or a mapping."""
    estimators: dict[str, Estimator] = {}
    for name, item in list_named_items(raw_value):
        spec = item if isinstance(item, Estimator) else Estimator(item)
        if not callable(spec.method):
            validate_choice(spec.method, "estimator", METHODS)
        name = name or spec.name or (spec.method if isinstance(spec.method, str) else None)
        name = str(name or getattr(spec.method, "__name__", "estimator"))
        if name in estimators:
            raise InputError(f"Two estimators are named {name!r}. List it once, or give each a `name`.")
        validate_choice(spec.optimizer, "optimizer", OPTIMIZERS)
        validate_choice(spec.takes, "value of `takes`", ("counts", "rows", *WHOLE_REPLICATE_INPUTS))
        validate_choice(spec.gives or "matrix", "value of `gives`", FORMS)
        if spec.takes == "table" and spec.gives not in (None, "estimands"):
            raise InputError(
                f"The estimator {name!r} takes a table, so it returns estimands by name, such as "
                '{"rates": matrix}. Omit `gives`.'
            )
        validate_choice(spec.observation or "panel", "observation for an analysis", ["panel"])
        if spec.standard_errors not in (None, True, False):
            raise InputError(f"`standard_errors` must be true or false, not {spec.standard_errors!r}.")
        if not isinstance(spec.model, Mapping | None):
            raise InputError('`model` must map keywords of `fit` to values, such as {"robust": True}.')
        for option in ("transitions", "covariates", "observation"):
            if option in (spec.model or {}) and getattr(spec, option) is not None:
                raise InputError(f"The estimator {name!r} sets `{option}` twice. Keep the one in `model`.")
        estimators[name] = spec
    if not estimators:
        raise InputError(f"`estimators` is empty. Choose from: {', '.join(METHODS)}.")
    return estimators


def _parse_contrast(raw_value: object) -> dict[str, float]:
    """Return the non-zero weights by element."""
    weights = {raw_value: 1} if isinstance(raw_value, str) else raw_value
    parsed = {
        normalize_parameter_name(element): parse_float(weight, f"The weight of {element!r} in `contrast`")
        for element, weight in (weights.items() if isinstance(weights, Mapping) else ())
    }
    if not any(parsed.values()):
        raise InputError(
            f'`contrast` must name an element, or give weights such as {{"1->2": 1, "2->1": -1}}; '
            f"got {raw_value!r:.60}."
        )
    return {element: weight for element, weight in parsed.items() if weight}


class Estimand:
    """A quantity to estimate: a function of the model's parameters, or a prediction of the fit.

    Args:
        function: A pure JAX function from `estimands.Parameters` to a number or an array; one of
            `QUANTITIES` or `PREDICTIONS`; or a name in `true_values` that an estimator returns.
        name: By default that of the function or the prediction.
        null: The value that the test behind `power` rejects. None omits the power. By default 0 for
            a function, no effect for hazard ratios and comparisons, and otherwise None.
        positive: Form a function's intervals on the log scale.
        labels: A name for each element of an array.
        alternative: "two-sided", or "less" or "greater" for a one-sided test, whose level is half of
            1 - `level`. For non-inferiority, `null` is the margin.
        contrast: One element of a quantity, or weights by element for a linear combination of them.
            Rates and hazard ratios are combined on the log scale.
        keywords: The arguments of a prediction, such as `t` and `at`. `minus` or `divided_by` compares
            it with a second prediction, and maps the arguments that differ there to their values.

    >>> Estimand("survival", t=5).keywords
    {'t': 5}
    """

    def __init__(
        self,
        function: Callable[[Any], object] | str,
        name: str | None = None,
        null: float | types.EllipsisType | None = ...,
        positive: bool = False,
        labels: Sequence[str] | None = None,
        *,
        alternative: str = "two-sided",
        contrast: str | Mapping[str, float] | None = None,
        **keywords: object,
    ) -> None:
        self.is_prediction = function in PREDICTIONS
        if keywords and not self.is_prediction:
            if isinstance(function, str):
                validate_choice(function, "estimand", (*QUANTITIES, *PREDICTIONS))
            raise InputError(f"Only a prediction takes `{next(iter(keywords))}`; a function has no keywords.")
        if contrast is not None and function not in QUANTITIES:
            raise InputError(f"`contrast` combines the elements of one of: {', '.join(QUANTITIES)}.")
        default_name = function if isinstance(function, str) else getattr(function, "__name__", "estimand")
        default_null = None if isinstance(function, str) else 0.0
        default_null = next((COMPARISONS[key] for key in keywords if key in COMPARISONS), default_null)
        self.function = function
        self.name = str(name or default_name)
        self.null = default_null if null is ... else None if null is None else parse_float(null, "`null`")
        self.has_default_null = null is ...
        self.direction = DIRECTIONS[validate_choice(alternative, "alternative", DIRECTIONS)]
        self.contrast = None if contrast is None else _parse_contrast(contrast)
        self.positive = positive
        self.labels = None if labels is None else [str(label) for label in parse_list(labels)]
        self.keywords = keywords


def list_named_items(raw_value: object) -> list[tuple[str | None, Any]]:
    """Return (name or None, item) for one item, a list, text with commas, or a mapping."""
    return (
        [(str(name), item) for name, item in raw_value.items()]
        if isinstance(raw_value, Mapping)
        else [(None, item) for item in parse_list(raw_value)]
    )
