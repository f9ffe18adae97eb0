"""Simulation studies: designs, estimators as plug-ins, performance measures and checkpoints.

`jaxmarkov.study` is also the name of the function, so write `from jaxmarkov.study import Estimator`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxmarkov.study.sampling.custom import CustomTruth
    from jaxmarkov.study.sampling.truths import Cohort
    from jaxmarkov.study.specs import Estimand, Estimator

__all__ = ["Cohort", "CustomTruth", "Estimand", "Estimator"]
# `import jaxmarkov` imports this module, so its exports load on first use.
_LAZY_EXPORTS = {
    "Cohort": "jaxmarkov.study.sampling.truths",
    "CustomTruth": "jaxmarkov.study.sampling.custom",
    "Estimand": "jaxmarkov.study.specs",
    "Estimator": "jaxmarkov.study.specs",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
