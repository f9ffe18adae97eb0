"""A fit's predictions as estimands. The true value is the same prediction from the truth."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import cast

import numpy as np

from jaxmarkov.continuous.prediction.contrasts import JointEstimate
from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.errors import InputError
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.study.specs import COMPARISONS
from jaxmarkov.validation import format_transition

_PARTS = ("estimate", "lower", "upper", "se")


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """A call of a prediction method of `Fit`, or the difference or ratio of two calls."""

    method: str
    keywords: Mapping[str, object]  # those of the method, and at most one of `COMPARISONS`
    indices: np.ndarray  # of the flattened values that are estimands: those with a finite true value

    def list_calls(self) -> list[dict[str, object]]:
        """Return the keywords of the call, then those of the call that it is compared with, if any."""
        shared = {name: value for name, value in self.keywords.items() if name not in COMPARISONS}
        changes = [cast(Mapping, self.keywords[name]) for name in COMPARISONS if name in self.keywords]
        return [shared, *(shared | dict(changed) for changed in changes)]

    def predict(self, model: Predictions, **options: object) -> JointEstimate:
        """Return the prediction of `model`. `options` replace the keywords of the same name."""
        first, *others = (getattr(model, self.method)(**keywords | options) for keywords in self.list_calls())
        result: JointEstimate = first
        for second in others:
            result = first - second if "minus" in self.keywords else first / second
        return result

    def evaluate(self, model: Predictions, level: float) -> np.ndarray:
        """Return the estimate, the lower and upper limits and the standard error, as [4, element]."""
        return self.select_values(self.predict(model, level=level))

    def select_values(self, result: Estimate) -> np.ndarray:
        """Return the values of `result` that are estimands, as `evaluate` does."""
        return np.array([np.ravel(getattr(result, part))[self.indices] for part in _PARTS], float)


def _format_labels(result: Estimate, default: str) -> list[str]:
    labels = []
    for row in result.to_frame().drop(columns=list(_PARTS)).T.to_dict().values():
        pair = [format_transition((row.pop("from"), row.pop("to")))] if {"from", "to"} <= row.keys() else []
        parts = [f"t={value:g}" if name == "time" else str(value) for name, value in row.items()]
        labels.append(",".join([*parts, *pair]) or default)
    return labels


def build_prediction(
    name: str, method: str, keywords: Mapping[str, object], truth: Truth, initial: np.ndarray
) -> tuple[Prediction, list[str], np.ndarray]:
    """Return a prediction with the label and the true value of each of its elements."""
    if not truth.is_continuous:
        raise InputError(
            f"The estimand {name!r} needs a continuous-time truth, and {truth.name!r} is a chain."
        )
    comparisons = [keywords[keyword] for keyword in COMPARISONS if keyword in keywords]
    if len(comparisons) > 1 or not all(isinstance(changed, Mapping) for changed in comparisons):
        raise InputError(
            f"The estimand {name!r} takes one of `minus` and `divided_by`, with the keywords that differ "
            'in the second prediction, such as minus={"at": {"treated": 0}}.'
        )
    prediction = Prediction(method=method, keywords=keywords, indices=np.zeros(0, int))
    model = truth.build_predictions(initial)
    for call in prediction.list_calls():
        if "level" in call:
            raise InputError(f"The estimand {name!r} takes no `level`. Set the study's `level`.")
        if truth.covariates and call.get("at") is None and not call.get("assign"):
            raise InputError(
                f"The estimand {name!r} needs `at`, because {truth.name!r} has covariates. "
                'Give their values, or "population".'
            )
        try:
            inspect.signature(getattr(model, method)).bind(**call)
        except TypeError as error:
            raise InputError(f"The estimand {name!r} cannot call `{method}`: {error}.") from None
        if comparisons and call.get("interval") != keywords.get("interval"):
            raise InputError(f"The estimand {name!r} needs one `interval` for both of its predictions.")
    result = prediction.predict(model, interval="delta")
    true = np.ravel(result.estimate).astype(float)
    indices = np.flatnonzero(np.isfinite(true))
    if not len(indices):
        raise InputError(f"The estimand {name!r} is not finite under the truth {truth.name!r}. Give a `t`.")
    labels = _format_labels(result, name)
    return (
        dataclasses.replace(prediction, indices=indices),
        [labels[index] for index in indices],
        true[indices],
    )
