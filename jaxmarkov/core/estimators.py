"""Estimates of the one-cycle transition matrix from counts of transitions that span k cycles.

Each takes counts [from-state, to-state] and k, which may be traced, and returns a `Root`. The
statuses `OK` and `NEGATIVE_ENTRIES` come with an estimate; the others name why there is none.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.counts import row_proportions
from jaxmarkov.core.linalg.batch_last import recompute_masked, wrap_batch_last
from jaxmarkov.core.linalg.dense import solve
from jaxmarkov.core.optimize import em
from jaxmarkov.core.precision import as_float64
from jaxmarkov.core.repairs import nearest_stochastic
from jaxmarkov.core.roots import Root, Rule, compute_transition_root, select_status
from jaxmarkov.core.status import Status


def estimate_by_rule(counts: ArrayLike, k: ArrayLike, rule: ArrayLike) -> Root:
    """Return `davis` for `Rule.TOLERANT`, `root` for `PRINCIPAL`, or `projected` for `MIRRORED`.

    With the rule traced, one compiled program serves all three.
    """
    counts = as_float64(counts)
    rule = jnp.asarray(rule)
    empty = jnp.where(rule == Rule.TOLERANT, 1 / len(counts), jnp.eye(len(counts)))
    result = compute_transition_root(row_proportions(counts, empty), k, rule)
    is_projected = rule == Rule.MIRRORED
    matrix = lax.cond(is_projected, nearest_stochastic, lambda matrix: matrix, result.matrix)
    is_repaired = is_projected & (result.status == Status.NEGATIVE_ENTRIES)
    status = jnp.where(is_repaired, jnp.int32(Status.OK), result.status)
    return Root(matrix=matrix, status=jnp.where(counts.sum() > 0, status, jnp.int32(Status.NO_DATA)))


def davis(counts: ArrayLike, k: ArrayLike) -> Root:
    """Davis's (2014) estimate: the k-th root of the row proportions, from real eigenvalues.

    The status is `COMPLEX` or `DEFECTIVE` where the proportions have no real diagonalisation, by a
    rule whose result does not depend on rounding. A row without counts is uniform.

    >>> davis(jnp.array([[1, 7], [0, 8]]), 3).matrix.round(9).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    return estimate_by_rule(counts, k, Rule.TOLERANT)


def root(counts: ArrayLike, k: ArrayLike) -> Root:
    """The `matrix_root` of the row proportions. A row without counts is absorbing."""
    return estimate_by_rule(counts, k, Rule.PRINCIPAL)


def projected(counts: ArrayLike, k: ArrayLike) -> Root:
    """The nearest transition matrix to the root of the row proportions.

    For odd k, a complex pair left of zero takes the roots nearest the negative axis. Such a pair is
    usually two negative eigenvalues that sampling has merged, so this is the more accurate branch.
    """
    return estimate_by_rule(counts, k, Rule.MIRRORED)


def _run_from_best_start(starts: Array, data: em.Counts) -> em.EMResult:
    """Screen `starts` [start, from, to, batch], then run EM from the best. The earlier one wins a tie."""
    start_count, state_count, _, batch_size = starts.shape
    copies = jax.tree.map(lambda values: jnp.tile(values, (1,) * (values.ndim - 1) + (start_count,)), data)
    flat_starts = jnp.moveaxis(starts, 0, 2).reshape(state_count, state_count, -1)
    screened = em.run_em(flat_starts, copies, em.SCREENING_ITERATIONS)
    logliks = jnp.where(jnp.isnan(screened.loglik), -jnp.inf, screened.loglik).reshape(start_count, -1)
    best_start = jnp.argmax(logliks >= logliks.max(axis=0, keepdims=True) - 1e-3, axis=0)
    indices = best_start * batch_size + jnp.arange(batch_size)
    best = em.EMResult(*(values[..., indices] for values in screened))
    result: em.EMResult = recompute_masked(~best.converged, em.run_em, (best.matrix, data), best)
    return result


def _search_maximum(data: em.Counts, allowed: Array, proportions: Array, starts: Array) -> em.EMResult:
    is_known = (data.cycles == 1).all(axis=0) & (allowed | (proportions == 0)).all(axis=(0, 1))
    result: em.EMResult = lax.cond(
        is_known.all(),
        lambda: em.EMResult(matrix=proportions, loglik=jnp.zeros(is_known.shape), converged=is_known),
        lambda: _run_from_best_start(starts, data),
    )
    return result


@jax.custom_jvp
def _maximize_likelihood(data: em.Counts, allowed: Array, guess: Array | None) -> Root:
    pooled = data.counts.sum(axis=2)
    # A state without counts is absorbing.
    allowed = jnp.where(pooled.sum(axis=1, keepdims=True) > 0, allowed, jnp.eye(len(allowed), dtype=bool))
    if guess is None:
        modal_gap = jnp.argmax(data.counts.sum(axis=(0, 1)))
        guess = projected(data.counts[..., modal_gap], data.cycles[modal_gap]).matrix
    counts = jnp.moveaxis(data.counts, 2, 0)
    starts = em.generate_starts(jnp.asarray(guess)[None, None], counts[None], data.cycles, allowed[None])[0]
    result = wrap_batch_last(_search_maximum)(data, allowed, row_proportions(pooled), starts)
    has_invalid_gap = ((data.cycles % 1 != 0) | (data.cycles < 1)).any()
    status = select_status(
        (~(pooled.sum() > 0), Status.NO_DATA),
        (~jnp.isfinite(result.loglik) | has_invalid_gap, Status.NOT_FINITE),
        (~result.converged, Status.STEP_LIMIT),
    )
    return Root(matrix=jnp.where(result.matrix > em.ZERO_THRESHOLD, result.matrix, 0.0), status=status)


@_maximize_likelihood.defjvp
def _differentiate_maximum(
    primals: tuple[em.Counts, Array, Array | None], tangents: tuple[em.Counts, Array, Array | None]
) -> tuple[Root, Root]:
    """Differentiate the estimate implicitly, as a fixed point of the EM step."""
    counts, cycles = primals[0]
    result = _maximize_likelihood(*primals)

    def take_step(matrix: Array, counts: Array) -> Array:
        data = em.Counts(counts=counts[..., None], cycles=cycles[:, None])
        return em.apply_em_step(matrix[..., None], data)[0].ravel()

    size = result.matrix.size
    jacobians = jax.jacfwd(take_step, (0, 1))(result.matrix, counts)
    in_matrix, in_counts = (jacobian.reshape(size, -1) for jacobian in jacobians)
    tangent = solve((1 + 1e-12) * jnp.eye(size) - in_matrix, in_counts) @ tangents[0].counts.ravel()
    return result, Root(matrix=tangent.reshape(result.matrix.shape), status=jnp.zeros((), jax.dtypes.float0))


def mle(counts: ArrayLike, k: ArrayLike, allowed: ArrayLike = True, guess: Array | None = None) -> Root:
    """Return the transition matrix P that maximises Σ counts x log(P^k). It is differentiable in the counts.

    This is the first stage of `fit_discrete`, with `guess` for its roots: the starts of
    `em.generate_starts` are screened by a shorter run of EM, and
    only the best continues, without Newton steps.

    Args:
        counts: [from-state, to-state], or [gap, from-state, to-state] for gaps of several lengths.
        k: The whole number of cycles that the counts span, or one for each gap.
        allowed: False at the entries of P that are zero by design.
        guess: The first start. By default it is the `projected` estimate.
    """
    counts = as_float64(counts)
    shape = counts.shape[-2:]
    data = em.Counts(counts=jnp.moveaxis(counts.reshape(-1, *shape), 0, 2), cycles=as_float64(k).reshape(-1))
    return _maximize_likelihood(data, jnp.broadcast_to(jnp.asarray(allowed, bool), shape), guess)
