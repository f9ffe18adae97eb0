"""Simulate and estimate Markov models from subjects seen at intervals.

Names load on first use, so that importing the package loads neither JAX nor pandas.
"""

import importlib
from typing import TYPE_CHECKING

from jaxmarkov.errors import InputError

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "Family",
    "InputError",
    "Mortality",
    "Process",
    "Strategy",
    "analyze_cost_effectiveness",
    "build_model",
    "convert",
    "core",
    "describe",
    "find_sample_size",
    "fit",
    "fit_discrete",
    "fit_nonparametric",
    "generator",
    "load",
    "matrix_root",
    "plots",
    "study",
    "summarize_estimates",
]

_LAZY_EXPORTS = {
    "Chain": "jaxmarkov.models.chain",
    "Family": "jaxmarkov.continuous.model.families",
    "Mortality": "jaxmarkov.economics.specs",
    "Process": "jaxmarkov.models.process",
    "Strategy": "jaxmarkov.economics.specs",
    "analyze_cost_effectiveness": "jaxmarkov.economics.api",
    "build_model": "jaxmarkov.continuous.api",
    "convert": "jaxmarkov.conversion.cycle_lengths",
    "describe": "jaxmarkov.data.description",
    "find_sample_size": "jaxmarkov.study.sample_size",
    "fit": "jaxmarkov.continuous.api",
    "fit_discrete": "jaxmarkov.discrete.api",
    "fit_nonparametric": "jaxmarkov.nonparametric.api",
    "generator": "jaxmarkov.conversion.generators",
    "load": "jaxmarkov.continuous.api",
    "matrix_root": "jaxmarkov.conversion.cycle_lengths",
    "study": "jaxmarkov.study.api",
    "summarize_estimates": "jaxmarkov.study.summarize",
}
_LAZY_MODULES = {"core": "jaxmarkov.core", "plots": "jaxmarkov.report.plots"}

if TYPE_CHECKING:
    from jaxmarkov import core
    from jaxmarkov.continuous.api import build_model, fit, load
    from jaxmarkov.continuous.model.families import Family
    from jaxmarkov.conversion.cycle_lengths import convert, matrix_root
    from jaxmarkov.conversion.generators import generator
    from jaxmarkov.data.description import describe
    from jaxmarkov.discrete.api import fit_discrete
    from jaxmarkov.economics.api import analyze_cost_effectiveness
    from jaxmarkov.economics.specs import Mortality, Strategy
    from jaxmarkov.models.chain import Chain
    from jaxmarkov.models.process import Process
    from jaxmarkov.nonparametric.api import fit_nonparametric
    from jaxmarkov.report import plots
    from jaxmarkov.study.api import study
    from jaxmarkov.study.sample_size import find_sample_size
    from jaxmarkov.study.summarize import summarize_estimates
else:
    # Registers the fork guard before the caller can start JAX and fork.
    importlib.import_module("jaxmarkov.runtime.parallel")
    # Python binds a subpackage to its parent on the first import only. After this import and deletion,
    # the subpackage `study` cannot shadow the function `study`.
    importlib.import_module("jaxmarkov.study")
    globals().pop("study", None)

    # Hidden from type checkers, which then report a misspelt name.
    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return importlib.import_module(_LAZY_MODULES[name])
        if name in _LAZY_EXPORTS:
            return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
