"""The likelihood of intervals whose states are known at both ends, with its derivatives.

Intervals come in tiles whose rows differ only in length. Where many intervals share their
covariates, the powers of R are tabulated once per covariate pattern, and a row costs one short
sum. Otherwise each tile is one row with its own generator, and only one row of P is propagated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.propagation import differentiate_propagation
from jaxmarkov.core.likelihoods.tiles import Kind, Tiles, divide_or_zero, tabulate_powers, zero_diagonal
from jaxmarkov.core.linalg.dense import gather_rows, matmul
from jaxmarkov.core.linalg.exponential import compute_taylor_terms, propagate_vectors
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.intensities import Composition, build_generator, differentiate_composition
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values

# A less probable outcome adds nothing to the expected information, because 1/p would overflow.
MIN_PROBABILITY = 1e-200


class _Terms(NamedTuple):
    """Each row's likelihood is (`coefficients` @ time basis) x exp(time x `log_slope`)."""

    coefficients: Array  # [tile, term]
    log_slope: Array  # [tile]


def compute_gram_matrix(vectors: Array, weight: Array) -> Array:
    """Return Σ weight v vᵀ as [transition, transition, tile], from vectors [transition, term, tile]."""
    return matmul(vectors * weight[None], vectors.swapaxes(0, 1))


def _encode_states(states: Values, state_count: int) -> Array:
    """Return indicators [state, tile] of `states` [tile]."""
    return jax.nn.one_hot(states, state_count, dtype=float, axis=0)


def _compute_probabilities(coefficients: Array, time_basis: Array, weight: Array) -> Array:
    """Return the series' sum for each row, and 1 for padding whose sum underflows."""
    probabilities = jnp.einsum("gk,gkt->gt", coefficients, time_basis)
    return jnp.where((weight == 0) & ~(probabilities > MIN_PROBABILITY), 1.0, probabilities)


class Intervals(NamedTuple):
    """Tiles of intervals with their states. Rows of weight 0 are padding. It implements `Likelihood`."""

    tiles: Tiles
    origin: Values  # [tile]
    destination: Values  # [tile]
    weight: Values  # [tile, row]

    def _summarize_panel_times(self, state_count: int) -> tuple[Array, Array]:
        """Return two times [pattern, origin, 2] with the panel rows' mean and variance, and a weight."""
        tiles = self.tiles
        weight = self.weight * (tiles.kind == Kind.PANEL)[:, None]
        moments = jnp.stack([(weight * tiles.time**power).sum(axis=1) for power in range(3)], axis=1)
        sums = jnp.zeros((tiles.design.shape[1], state_count, 3)).at[tiles.pattern, self.origin].add(moments)
        mean = divide_or_zero(sums[..., 1], sums[..., 0])
        mean_square = divide_or_zero(sums[..., 2], sums[..., 0])
        deviation = jnp.minimum(jnp.sqrt(jnp.maximum(mean_square - mean**2, 0.0)), 0.9 * mean)
        return lax.stop_gradient((jnp.stack([mean - deviation, mean + deviation], axis=2), sums[..., 0] / 2))

    @property
    def _has_jump(self) -> Values:
        """Whether each tile's intervals end in an observed jump."""
        kind = self.tiles.kind
        return (kind == Kind.ENTRY) | ((kind == Kind.EXACT) & (self.origin != self.destination))

    def _compute_log_slope(self, generators: Array) -> Array:
        """Return the log probability per unit of time [tile] of an exactly observed sojourn, or else 0."""
        state_count = len(generators)
        diagonal = self.tiles.gather_by_tile((generators * jnp.eye(state_count)[..., None]).sum(axis=1))
        return (self.tiles.kind == Kind.EXACT) * (diagonal * _encode_states(self.origin, state_count)).sum(0)

    def _compute_single_terms(self, vectors: Array, generators: Array) -> tuple[_Terms, Array]:
        """Return the terms of tiles of one row, and their rows of P, given those as [1, state, tile]."""
        destination_mask = _encode_states(self.destination, len(generators))
        jump_rates = matmul(zero_diagonal(generators), destination_mask[:, None])[:, 0]
        arrival = jnp.where(self._has_jump[None], jump_rates, destination_mask)
        coefficients = (vectors[0] * arrival).sum(axis=0)[:, None]
        return _Terms(coefficients=coefficients, log_slope=self._compute_log_slope(generators)), vectors[0]

    def _compute_terms(
        self, generators: Array, series: Series, typical_times: Array | None = None
    ) -> tuple[_Terms, Array]:
        """Return the rows' terms, and probabilities [outcome, pattern] for the expected information.

        The probabilities are a row of P, or with shared patterns all of P at the `typical_times`.
        """
        tiles = self.tiles
        state_count = len(generators)
        time = tiles.compute_unobserved_time()
        if tiles.pattern is None:
            start = _encode_states(self.origin, state_count)[None]
            vectors = propagate_vectors(start, generators, time[:, 0], series)
            return self._compute_single_terms(vectors, generators)

        coarse, fine, rate, decay = tabulate_powers(generators, series)
        coarse_count = coarse.shape[2]
        fine_count = fine.shape[3]
        term_count = coarse_count * fine_count
        row_indices = tiles.pattern * state_count + self.origin
        column_indices = (tiles.pattern * 2 + self._has_jump) * state_count + self.destination
        rows = gather_rows(coarse.reshape(-1, coarse_count, state_count), row_indices)
        columns = gather_rows(fine.reshape(-1, fine_count, state_count), column_indices)
        entries = jnp.einsum("gis,gjs->gij", rows, columns).reshape(len(rows), -1)
        terms = _Terms(
            coefficients=entries
            * compute_taylor_terms(tiles.gather_by_tile(rate) * time.max(axis=1), term_count),
            log_slope=self._compute_log_slope(generators)
            - (tiles.kind != Kind.EXACT) * tiles.gather_by_tile(decay),
        )
        if typical_times is None:
            return terms, jnp.zeros((0, len(rate)))
        poisson = compute_taylor_terms(rate[:, None, None] * typical_times, term_count)
        poisson = poisson * jnp.exp(-decay[:, None, None] * typical_times)[..., None]
        poisson = poisson.reshape(*typical_times.shape, coarse_count, fine_count)
        partial_sums = jnp.einsum("prtij,prim->prtjm", poisson, coarse)
        return terms, jnp.einsum("prtjm,psjm->rstp", partial_sums, fine[:, 0]).reshape(-1, len(rate))

    def compute_logliks_for_generators(self, generators: Array, series: Series) -> Array:
        """Return `compute_row_logliks` for `generators` [from-state, to-state, pattern]."""
        terms, _ = self._compute_terms(generators, series)
        time_basis = self.tiles.compute_time_basis(len(generators), series)
        probabilities = _compute_probabilities(terms.coefficients, time_basis, self.weight)
        return jnp.log(probabilities) + self.tiles.time * terms.log_slope[:, None]

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return each row's unweighted log-likelihood as [tile, row]."""
        return self.compute_logliks_for_generators(
            model.compute_generators(parameters, self.tiles.design), series
        )

    def build_evaluator(self, model: MultiStateModel, series: Series) -> Evaluator:
        """Return the function from θ to the log-likelihood, the score and both informations.

        The information for scoring is the expected one for panel rows (Kalbfleisch and Lawless), the
        Hessian for exact rows, and the outer product of scores for entry rows. Where patterns are
        shared, the first is taken at two times per origin.
        """
        differentiate = self._build_differentiator(model, series)
        return lambda parameters: differentiate(parameters)[0]

    def differentiate_rows(
        self, parameters: Array, model: MultiStateModel, series: Series
    ) -> tuple[Evaluation, Array]:
        """Return the evaluation at θ, and the weighted scores [tile, parameter] of tiles of one row."""
        evaluation, gradient = self._build_differentiator(model, series)(parameters)
        return evaluation, model.intensity.pull_back_gradients(gradient, self.tiles.design)

    def _build_differentiator(
        self, model: MultiStateModel, series: Series
    ) -> Callable[[Array], tuple[Evaluation, Array]]:
        """Return the function from θ to the evaluation and its gradient in the patterns' log rates."""
        tiles = self.tiles
        weight = self.weight
        predictor = model.intensity
        time_basis = tiles.compute_time_basis(model.state_count, series)
        tile_design = tiles.gather_by_tile(tiles.design)
        exposure = (weight * tiles.time).sum(axis=1)
        if tiles.pattern is None:
            typical_times = None
            panel_weight = weight.T * (tiles.kind == Kind.PANEL)[None]
        else:
            typical_times, typical_weight = self._summarize_panel_times(model.state_count)
            panel_weight = jnp.repeat(typical_weight.T, 2 * model.state_count, axis=0)

        def compute_terms(log_rates: Array) -> tuple[_Terms, Array]:
            return self._compute_terms(
                build_generator(log_rates, model.transition_basis), series, typical_times
            )

        def sum_logliks(terms: _Terms) -> Array:
            probabilities = _compute_probabilities(terms.coefficients, time_basis, weight)
            return jnp.sum(weight * jnp.log(probabilities)) + exposure @ terms.log_slope

        def differentiate(log_rates: Array) -> Composition[_Terms, Array]:
            if tiles.pattern is not None:
                return differentiate_composition(compute_terms, jax.grad(sum_logliks), log_rates)
            return differentiate_propagation(
                self._compute_single_terms,
                jax.grad(sum_logliks),
                log_rates,
                start=_encode_states(self.origin, model.state_count)[None],
                time=tiles.compute_unobserved_time()[:, 0],
                transition_basis=model.transition_basis,
                series=series,
            )

        def pull_back_hessians(by_pattern: Array, by_tile: Array) -> Array:
            if tiles.pattern is None:
                return predictor.pull_back_hessian(by_pattern + by_tile, tiles.design)
            return predictor.pull_back_hessian(by_pattern, tiles.design) + predictor.pull_back_hessian(
                by_tile, tile_design
            )

        def evaluate(parameters: Array) -> tuple[Evaluation, Array]:
            log_rates = predictor.compute_outputs(parameters, tiles.design)
            derivatives = differentiate(log_rates)
            jacobian = derivatives.jacobian
            probabilities = _compute_probabilities(derivatives.values.coefficients, time_basis, weight)
            # The outer function is a logarithm, whose curvature is minus the outer product of its gradient.
            if tiles.pattern is None:
                row_scores = jacobian.coefficients[..., 0] / probabilities.T
                outer_products = compute_gram_matrix(row_scores[:, None], weight.T)
            else:
                row_scores = jnp.einsum("agk,gkt->gat", jacobian.coefficients, time_basis)
                row_scores = row_scores * (jnp.sqrt(weight) / probabilities)[:, None]
                outer_products = jnp.einsum("gat,gbt->abg", row_scores, row_scores)
            outcomes = derivatives.auxiliary
            outcome_weight = panel_weight * jnp.where(outcomes > MIN_PROBABILITY, 1 / outcomes, 0.0)
            panel_information = compute_gram_matrix(derivatives.auxiliary_jacobian, outcome_weight)
            # An exact row has a Poisson likelihood, whose information is the expected number of jumps.
            expected_jumps = jnp.eye(len(log_rates))[..., None] * (-jacobian.log_slope * exposure[None])[None]
            timed_information = jnp.where(
                (tiles.kind == Kind.ENTRY)[None, None], outer_products, expected_jumps
            )
            generators = build_generator(log_rates, model.transition_basis)
            evaluation = Evaluation(
                loglik=sum_logliks(derivatives.values),
                score=predictor.pull_back_gradient(derivatives.gradient, tiles.design),
                expected_information=pull_back_hessians(panel_information, timed_information),
                observed_information=pull_back_hessians(-derivatives.inner_curvature, outer_products),
                series_range_ratio=tiles.compute_range_ratio(generators, series),
            )
            return evaluation, derivatives.gradient

        return evaluate
