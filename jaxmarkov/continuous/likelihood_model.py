"""The log-likelihood of a bound model as a pure JAX function of its named parameters."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.continuous.estimation import multistart, stack_logliks
from jaxmarkov.continuous.estimation.interval_packing import PackedBlocks
from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.estimation.starts import compute_default_start
from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.core.linalg.exponential import mask_invalid
from jaxmarkov.core.linalg.series import FULL, Series
from jaxmarkov.core.precision import as_float64
from jaxmarkov.core.transforms import reduce_all_replicates
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list

type Parameters = ArrayLike | Mapping[str, ArrayLike] | pd.Series
# Maps the stacks and their terms' log-likelihoods to the result.
_Reduction = Callable[[list[PackedBlocks], list[Array]], Array]

# The fast series covers rates up to this multiple of those at `initial_parameters`.
_RATE_MARGIN = 3.0


def _list_blocks(stacks: list[PackedBlocks]) -> list[stack_logliks.Blocks]:
    return [stack.blocks for stack in stacks]


class LikelihoodModel:
    """The log-likelihood of a model and its data, for `jit`, `vmap`, `grad` and `hessian`.

    Parameters are on the scale of `fit.parameters`: an array in the order of `parameter_names`, or a
    mapping by name. Under a JAX transformation, float64 must be enabled.

    Attributes:
        parameter_names: The free parameters. A group in `equal` appears once, under its first name.
        initial_parameters: Starting values: crude rates and no covariate effects.
        subjects: The subject labels, in the order of `compute_subject_logliks`.
    """

    def __init__(self, bound: BoundModel) -> None:
        index = bound.parameter_index
        transform = bound.transform
        groups, first_members = np.unique(index.free_indices, return_index=True)
        first_members = first_members[groups >= 0]
        self.parameter_names: tuple[str, ...] = tuple(index.names[member] for member in first_members)
        self.subjects: np.ndarray = bound.histories.subjects
        start = compute_default_start(bound)
        self.initial_parameters: np.ndarray = transform.compute_coefficients(start)[
            index.coefficient_indices[first_members]
        ]
        self._bound = bound
        self._objective, self._series = multistart.build_objective(bound).select_series(start, _RATE_MARGIN)
        jacobian = np.zeros((len(start), index.free_count))
        for group in range(index.free_count):
            direction = np.zeros(len(index.fixed_values))
            direction[index.coefficient_indices[index.free_indices == group]] = 1
            jacobian[:, group] = transform.project_coefficients(direction)
        self._model = self._objective.model.reparameterize(
            transform.project_coefficients(index.fixed_values), jacobian
        )
        self._compute_total = jax.jit(functools.partial(self._evaluate, self._sum_terms))
        self._compute_by_subject = jax.jit(functools.partial(self._evaluate, self._sum_terms_by_subject))

    def compute_loglik(self, parameters: Parameters) -> Array:
        """Return the log-likelihood. It is NaN only where rate x time exceeds 7e14."""
        return self._call(self._compute_total, parameters)

    def compute_log_posterior(self, parameters: Parameters) -> Array:
        """Return the log-likelihood plus the log densities of the priors."""
        return self._call(self._add_log_prior, parameters)

    def compute_subject_logliks(self, parameters: Parameters) -> Array:
        """Return each subject's log-likelihood times its weight. They sum to `compute_loglik`."""
        if self._bound.spec.method != "mle":
            raise InputError('The partition likelihoods have no terms by subject. Use method="mle".')
        if (column := self._bound.spec.frailty_column) is not None:
            raise InputError(
                f"With frailty={column!r}, the subjects of a cluster have one joint likelihood. "
                "Use `compute_loglik`."
            )
        return self._call(self._compute_by_subject, parameters)

    def _call(self, function: Callable[[Array], Array], parameters: Parameters) -> Array:
        values = (
            self._order_by_name(parameters) if isinstance(parameters, Mapping | pd.Series) else parameters
        )
        # A transformation in float32 would have rounded its input already, so it is refused.
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
        with contextlib.nullcontext() if is_traced else jax.enable_x64():
            vector = as_float64(values)
            if vector.shape != (len(self.parameter_names),):
                raise InputError(
                    f"`parameters` must have shape ({len(self.parameter_names)},), one value for each of "
                    f"`parameter_names`; got {vector.shape}. Use `jax.vmap` for a batch."
                )
            return function(vector)

    def _order_by_name(self, parameters: Mapping[str, ArrayLike] | pd.Series) -> list[ArrayLike]:
        for name in parameters.keys():  # noqa: SIM118  (iterating over a Series gives its values)
            if name not in self._bound.parameter_index.names:
                raise build_unknown_name_error("parameter", name, self.parameter_names)
        if missing := [name for name in self.parameter_names if name not in parameters]:
            raise InputError(f"`parameters` has no value for {format_list(missing)}.")
        return [parameters[name] for name in self.parameter_names]

    def _is_in_range(
        self, parameters: Array, objective: BlockedObjective, series: tuple[Series, ...]
    ) -> Array:
        """Return whether each stack's series covers the largest rate x time."""
        return (
            stack_logliks.compute_range_ratio(parameters, self._model, _list_blocks(objective.stacks), series)
            <= 1
        )

    def _evaluate(self, reduce: _Reduction, parameters: Array) -> Array:
        def reduce_terms(point: Array, objective: BlockedObjective, series: tuple[Series, ...]) -> Array:
            blocks = _list_blocks(objective.stacks)
            return reduce(
                objective.stacks, stack_logliks.compute_term_logliks(point, self._model, blocks, series)
            )

        def evaluate_fast(point: Array) -> Array:
            return reduce_terms(point, self._objective, self._series)

        def evaluate_full(point: Array) -> Array:
            objective = self._objective.unshared
            series = (FULL,) * len(objective.stacks)
            return mask_invalid(
                reduce_terms(point, objective, series), self._is_in_range(point, objective, series)
            )

        if all(series.linear for series in self._series) or self._bound.frailty is not None:  # no longer one
            return evaluate_fast(parameters)
        is_in_range = reduce_all_replicates(self._is_in_range(parameters, self._objective, self._series))
        value: Array = lax.cond(is_in_range, evaluate_fast, jax.checkpoint(evaluate_full), parameters)
        return value

    def _sum_terms(self, stacks: list[PackedBlocks], terms: list[Array]) -> Array:
        return stack_logliks.sum_terms(_list_blocks(stacks), terms)

    def _add_log_prior(self, parameters: Array) -> Array:
        penalty = 0.0 if self._model.penalty is None else self._model.penalty.compute_value(parameters)
        normalizer = get_weight_scale(self._bound) * self._bound.priors.log_normalizer
        return self._compute_total(parameters) - penalty + normalizer

    def _sum_terms_by_subject(self, stacks: list[PackedBlocks], terms: list[Array]) -> Array:
        records = self._bound.records
        totals = jnp.zeros(len(self.subjects))
        for stack, values in zip(stacks, terms, strict=True):
            totals = totals.at[records.subject[stack.row]].add(
                records.weight[stack.row] * values.ravel()[stack.slot]
            )
        return totals

    def __repr__(self) -> str:
        names = format_list(self.parameter_names)
        return f"LikelihoodModel({len(self.subjects):,} subjects; parameters: {names})"
