"""BlackJAX's no-U-turn sampler on a packed likelihood, in coordinates that whiten the posterior.

Chains advance in windows of a fixed length, so one program serves the warm-up and any number of draws.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.estimation.stack_logliks import (
    Blocks,
    compute_penalized_loglik,
    compute_range_ratio,
)
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import MAX_RANGE_RATIO
from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling.keys import make_key
from jaxmarkov.errors import InputError
from jaxmarkov.inference.bootstrap import create_rng
from jaxmarkov.runtime.batching import index_tree
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel, to_device
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.runtime.progress import show_progress

WINDOW_LENGTH = 50
# A whitened posterior needs about 3 doublings of a trajectory.
MAX_DOUBLINGS = 8
# The normal approximation at the mode counts as this many warm-up draws for each parameter.
_APPROXIMATION_WEIGHT = 10


class SamplerOptions(NamedTuple):
    """The validated arguments of `Fit.sample_posterior`."""

    chain_length: int
    chain_count: int
    warmup_count: int
    target_acceptance: float
    seed: int


class Draws(NamedTuple):
    """Iterations of chains. Every field has the first axes [chain, iteration]."""

    parameters: Values
    log_density: Values  # without the priors' normalising constant
    energy: Values
    acceptance_rate: Values
    leapfrog_count: Values
    is_divergent: Values
    series_range_ratio: Values


class _Window(NamedTuple):
    """The settings that all chains share during one window."""

    number: int
    seed: int
    step_size: float
    target_acceptance: float
    is_warmup: bool


@Kernel
def _run_window(
    starts: Values,
    chains: Values,
    window: _Window,
    model: MultiStateModel,
    stacks: tuple[Blocks, ...],
    *,
    series: tuple[Series, ...],
) -> tuple[Draws, Array]:
    """Advance a batch of `chains` from `starts`. Returns their draws and their adapted step sizes."""
    from blackjax.adaptation.step_size import dual_averaging_adaptation  # slow to import
    from blackjax.mcmc import nuts

    compute_log_density = functools.partial(
        compute_penalized_loglik, model=model, stacks=stacks, series=series
    )
    transition = nuts.build_kernel()
    init_adaptation, update_adaptation, get_step_size = dual_averaging_adaptation(window.target_acceptance)

    def advance_chain(carry: tuple, key: Array) -> tuple[tuple, Draws]:
        state, adaptation = carry
        step_size = jnp.where(window.is_warmup, jnp.exp(adaptation.log_step_size), window.step_size)
        unit_metric = jnp.ones_like(state.position)
        state, info = transition(key, state, compute_log_density, step_size, unit_metric, MAX_DOUBLINGS)
        draw = Draws(
            parameters=state.position,
            log_density=state.logdensity,
            energy=info.energy,
            acceptance_rate=info.acceptance_rate,
            leapfrog_count=info.num_integration_steps,
            is_divergent=info.is_divergent,
            series_range_ratio=compute_range_ratio(state.position, model, stacks, series),
        )
        return (state, update_adaptation(adaptation, info.acceptance_rate)), draw

    def run_chain(start: Array, chain: Array) -> tuple[Draws, Array]:
        keys = jax.random.split(make_key(window.seed, chain, window.number), WINDOW_LENGTH)
        initial = nuts.init(start, compute_log_density), init_adaptation(window.step_size)
        (_, adaptation), draws = lax.scan(advance_chain, initial, keys)
        return draws, get_step_size(adaptation)

    if len(starts) == 1:  # under `vmap`, each conditional would compute both of its branches
        return jax.tree.map(lambda values: values[None], run_chain(starts[0], chains[0]))
    return jax.vmap(run_chain)(starts, chains)


def _iterate_packings(
    objective: BlockedObjective, mode: np.ndarray
) -> Iterator[tuple[tuple[Blocks, ...], tuple[Series, ...]]]:
    """Yield the data with series of increasing range, from twice the rates at the `mode`."""
    previous = None
    for exponent in range(1, 100):
        selected, series = objective.select_series(mode, 2.0**exponent)
        if (selected, series) != previous:
            yield to_device(tuple(stack.blocks for stack in selected.stacks)), series
        previous = selected, series
    raise InputError("The chains reached rates too large to compute with. Give narrower `priors`.")


class _Sampler:
    """Chains on the posterior of `objective`, in the coordinates φ of θ = `mode` + `factor` @ φ."""

    def __init__(self, objective: BlockedObjective, mode: np.ndarray, factor: np.ndarray) -> None:
        self.factor = factor
        self._mode = mode
        self._model = objective.model
        self._packings = _iterate_packings(objective, mode)
        self._stacks, self._series = next(self._packings)

    def run_window(self, starts: np.ndarray, window: _Window) -> tuple[Draws, np.ndarray]:
        """Run `_run_window` from `starts` [chain, θ], and again with a longer series if a draw needs one."""
        model = self._model.reparameterize(self._mode, self.factor)
        positions = np.linalg.solve(self.factor, (starts - self._mode).T).T
        chains = np.arange(len(starts))
        # A batch waits for its longest trajectory, so a CPU runs one chain on each thread instead.
        batches = chains[:, None] if get_device_profile().has_host_memory else chains[None]

        def run_batch(batch: np.ndarray) -> tuple[Draws, Array]:
            return _run_window(positions[batch], batch, window, model, self._stacks, series=self._series)

        results = map_parallel(run_batch, batches)
        draws, step_sizes = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
        if draws.series_range_ratio.max() > MAX_RANGE_RATIO:
            self._stacks, self._series = next(self._packings)
            return self.run_window(starts, window)
        return draws._replace(parameters=self._mode + draws.parameters @ self.factor.T), step_sizes


def _update_factor(mode_factor: np.ndarray, windows: list[Draws]) -> np.ndarray:
    """Return a square root of the covariance of `windows`, shrunk to the normal approximation."""
    size = len(mode_factor)
    parameters = np.concatenate([draws.parameters.reshape(-1, size) for draws in windows])
    deviations = np.linalg.solve(mode_factor, (parameters - parameters.mean(axis=0)).T)
    weight = _APPROXIMATION_WEIGHT * size
    covariance = (deviations @ deviations.T + weight * np.eye(size)) / (len(parameters) + weight)
    return mode_factor @ np.linalg.cholesky(covariance)


def sample_chains(
    objective: BlockedObjective, mode: np.ndarray, mode_factor: np.ndarray, options: SamplerOptions
) -> Draws:
    """Return draws of θ after the warm-up, given the `mode` and a square root of the covariance there.

    The chains pool their warm-up: they share one whitening and one step size.
    """
    sampler = _Sampler(objective, mode, mode_factor)
    rng = create_rng(options.seed, 0)
    key_seed = int(rng.integers(1 << 62))
    starts = mode + (rng.standard_normal((options.chain_count, len(mode))) @ mode_factor.T).clip(-1, 1)
    step_size = len(mode) ** -0.25
    warmup_window_count = -(-options.warmup_count // WINDOW_LENGTH)
    window_count = warmup_window_count + -(-options.chain_length // WINDOW_LENGTH)
    windows: list[Draws] = []
    with show_progress("posterior iteration", window_count * WINDOW_LENGTH) as progress:
        for number in range(window_count):
            window = _Window(
                number=number,
                seed=key_seed,
                step_size=step_size,
                target_acceptance=options.target_acceptance,
                is_warmup=number < warmup_window_count,
            )
            if window.is_warmup and number > 1:
                sampler.factor = _update_factor(mode_factor, windows[number // 3 or 1 :])
            draws, step_sizes = sampler.run_window(starts, window)
            if window.is_warmup:
                step_size = float(np.median(step_sizes))
            windows.append(draws)
            starts = np.asarray(draws.parameters)[:, -1]
            progress.completed += WINDOW_LENGTH
    joined: Draws = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *windows[warmup_window_count:])
    return index_tree(joined, np.s_[:, : options.chain_length])


@Kernel
def diagnose_chains(draws: Values) -> tuple[Array, Array]:
    """Return the rank-normalised split R-hat and the bulk effective sample size of draws [chain, draw]."""
    from blackjax import diagnostics

    return diagnostics.rhat(draws), diagnostics.ess_bulk(draws)
