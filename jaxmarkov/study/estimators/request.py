"""An estimator before and after it is prepared for a cell."""

import dataclasses
import functools
import uuid
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmarkov.study.design import Cell
from jaxmarkov.study.estimands import Form, Layout, Targets
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.estimators.analysis_model import (
    AnalysisModel,
    build_analysis_model,
)
from jaxmarkov.study.estimators.protocol import BatchEstimator
from jaxmarkov.study.predictions import Prediction
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.study.specs import FITS, REPAIRS, WHOLE_REPLICATE_INPUTS, Estimator

if TYPE_CHECKING:
    from jaxmarkov.study.estimators.python_functions import PickledFunction

# The methods that read exact histories and have no analysis model.
MODEL_FREE = ("initial", "aalen_johansen")


class TracedEstimator(NamedTuple):
    """A user's JAX function, and what it returns."""

    function: user_functions.TracedFunction
    has_own_errors: bool
    returned_elements: np.ndarray | None  # a mask, if it returns estimands by name


@dataclasses.dataclass
class FunctionCache:
    """The user's functions as the cells of one study share them."""

    # By estimator, truth and the shapes of the arguments.
    traced: dict[Hashable, TracedEstimator] = dataclasses.field(default_factory=dict)
    pickled: dict[str, "PickledFunction"] = dataclasses.field(default_factory=dict)  # by estimator
    session: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # of the worker processes


@dataclasses.dataclass(frozen=True, eq=False)
class AnalysisRequest:
    """An estimator and the cell to prepare it for."""

    name: str
    spec: Estimator
    cell: Cell
    targets: Targets
    level: float
    function_cache: FunctionCache

    @property
    def predictions(self) -> tuple[Prediction, ...]:
        """The estimands that the estimator must predict. A function may instead return them by name."""
        is_named = get_result_form(self.spec, self.cell.truth) is Form.ESTIMANDS
        return () if is_named else self.targets.predictions

    @property
    def method(self) -> str | None:
        """The built-in method's full name, or None for a function."""
        return _resolve_method(self.spec, self.cell.truth)

    @property
    def takes_rows(self) -> bool:
        """Whether the estimator reads intervals or records, not counts."""
        return self.spec.takes != "counts" if self.method is None else self.method in (*FITS, *MODEL_FREE)

    @property
    def has_standard_errors(self) -> bool:
        """Whether standard errors are requested. By default they are for the likelihood methods."""
        is_requested = self.spec.standard_errors
        return (
            self.method in (*FITS, "mle_discrete", "aalen_johansen") if is_requested is None else is_requested
        )

    @functools.cached_property
    def model(self) -> AnalysisModel:
        """The transitions and effects that the options `transitions` and `covariates` select."""
        return build_analysis_model(self.name, self.spec, self.cell.truth)


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """An estimator that is prepared for one cell, and the meaning of its results."""

    estimator: BatchEstimator
    model: AnalysisModel
    has_standard_errors: bool
    layout: Layout | None = None  # None unless the estimate is coefficients
    function: user_functions.TracedFunction | str | None = None  # a user's, or its fingerprint
    returned_elements: np.ndarray | None = None  # a mask, for a function that returns estimands by name
    is_iterative: bool = False  # a replicate needs, or may need, an iterative search
    is_fit: bool = False  # it maximises a continuous-time likelihood
    is_batched: bool = True  # False if the host estimates from one replicate at a time

    @property
    def is_expensive(self) -> bool:
        """Whether a replicate costs much more than a root of its counts."""
        return self.is_iterative or self.has_standard_errors


def _resolve_method(spec: Estimator, truth: Truth) -> str | None:
    if spec.method == "mle":
        return "mle_continuous" if truth.is_continuous else "mle_discrete"
    return spec.method if isinstance(spec.method, str) else None


def get_result_form(spec: Estimator, truth: Truth) -> Form:
    """Return the form of an estimator's result."""
    method = _resolve_method(spec, truth)
    if method is None and spec.takes in WHOLE_REPLICATE_INPUTS:
        return Form(spec.gives or Form.ESTIMANDS)
    if method is None:
        return Form(spec.gives or ("intensity" if truth.is_continuous else "matrix"))
    if method in FITS:
        return Form.COEFFICIENTS
    return Form.INTENSITY if method in (*REPAIRS, "initial") else Form.MATRIX
