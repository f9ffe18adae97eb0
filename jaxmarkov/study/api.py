"""`jaxmarkov.study`: from a description to the tables."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxmarkov.data.output import check_outputs
from jaxmarkov.study import design
from jaxmarkov.study.specs import Estimator, parse_estimators
from jaxmarkov.validation import PathLike, parse_integer, parse_proportion

if TYPE_CHECKING:
    import pandas as pd

    from jaxmarkov.study.result import StudyResult


def plan_on_cpu_for_cluster[**Arguments, Result](
    run: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Wrap `run` so that, when it has a `client`, its own process allocates no GPU memory."""

    @functools.wraps(run)
    def run_on_client_device(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with contextlib.ExitStack() as stack:
            if keywords.get("client") is not None:
                import jax

                with contextlib.suppress(RuntimeError):  # `JAX_PLATFORMS` may exclude the CPU
                    stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
            return run(*arguments, **keywords)

    run_on_client_device.__kwdefaults__ = run.__kwdefaults__  # type: ignore[attr-defined]
    return run_on_client_device


@plan_on_cpu_for_cluster
def study(
    truth: object,
    *,
    subjects: object = None,
    visits: object = None,
    interval: object = None,
    initial: object = None,
    jitter: object = None,
    missed: object = None,
    dropout: object = None,
    misclassification: object = None,
    observation: object = None,
    visit_times: object = None,
    visits_depend_on: object = None,
    dropout_depends_on: object = None,
    accrual: object = None,
    duration: object = None,
    allocation: object = None,
    sojourn_shape: object = None,
    sojourn_distribution: object = None,
    frailty_variance: object = None,
    frailty_distribution: object = None,
    rate_changes: object = None,
    rate_trend: object = None,
    true_values: object = None,
    common_random_numbers: bool = False,
    estimators: Any = "mle",
    estimands: Any = None,
    replicates: int = 1000,
    target_mcse: Mapping[str, float] | None = None,
    seed: int = 0,
    level: float = 0.95,
    out: PathLike | None = None,
    per_replicate: Any = False,
    threads: int | None = None,
    client: object = None,
    block_size: int | None = None,
    progress: bool | None = None,
    **factors: object,
) -> "StudyResult":
    """Simulate data from known models, apply estimators to the same data, and measure their performance.

    From `truth` to `rate_trend`, a list is a factor: the cells are all combinations of the levels.

    Args:
        truth: A `Chain`, a `Process`, a `Cohort`, a `CustomTruth` or a fit; or several by name.
        subjects: The number of subjects in a replicate. By default 100.
        visits: The number of scheduled visits per subject, the first included. By default 5.
        interval: The time between visits; for a chain, in cycles. By default 1. Like `missed` and
            `dropout`, it may be a mapping by state.
        initial: The first state, or its probabilities. By default uniform over all states, and
            then neither power nor a sample size is reported.
        jitter: Each gap is uniform within this proportion of `interval` on either side of it.
        missed: The probability of missing each visit after the first.
        dropout: The probability of dropping out before each visit after the first.
        misclassification: The probability of recording an adjacent state, or a matrix [true, recorded].
        observation: "panel"; "entry", where absorption is timed exactly; or "exact", for every jump.
        visit_times: The scheduled times from 0 on, in place of `visits` and `interval`.
        visits_depend_on: The state that selects `interval` and `missed`: the last "observed", or the "true".
        dropout_depends_on: The same for `dropout`.
        accrual: Subjects enter uniformly over this time.
        duration: The time from the first entry to the end of all follow-up.
        allocation: The ratio of the arms, such as [1, 2], from the lowest value of a covariate up.
        sojourn_shape: The shape of the sojourn times, or a mapping by state. 1 is exponential.
        sojourn_distribution: "weibull" (the default) or "gamma".
        frailty_variance: The variance of a multiplier with mean 1 of all of a subject's rates.
        frailty_distribution: "gamma" (the default) or "lognormal".
        rate_changes: A mapping from times since entry to the multiplier of the rates from then on.
        rate_trend: The multiplier of the rates per unit of time. A multiplier may be by transition.
        true_values: True values by estimand, or a function of the levels that returns them.
        common_random_numbers: Use the same random numbers in every cell.
        estimators: Names, functions of (counts, interval) or `Estimator`s; in a mapping to name them.
        estimands: Names, functions of the parameters or `Estimand`s. The first gives the total deviation.
        replicates: The number of replicates per cell, numbered from 0.
        target_mcse: Monte Carlo standard errors by measure, such as {"coverage": 0.005}. A cell stops
            after the first block at which every estimator and element meets them, or at `replicates`.
        seed: With a replicate's cell and number, it alone decides the data.
        level: Of the confidence intervals and tests.
        out: A directory for checkpoints and tables. The same call resumes, and more replicates extend.
        per_replicate: Keep every estimate: True, or the path of a Parquet file.
        threads: The number of concurrent blocks. By default one for each core.
        client: A Dask client or a scheduler's address, to run on a cluster.
        block_size: The replicates in a unit of work. It changes the results by rounding at most.
        progress: Whether to show a bar. By default, on a terminal.
        factors: The levels of the parameters of a `CustomTruth`'s function.

    >>> import jaxmarkov as jm
    >>> result = jm.study(jm.Chain([[0.9, 0.1], [0.3, 0.7]]), subjects=[50, 200], estimators="davis")
    >>> result.summary["total_deviation"].round(1).tolist()
    [0.1, 0.1]
    """
    arguments = locals()
    keywords = {name: arguments[name] for name in study.__kwdefaults__ or ()} | factors
    return run_cells(build_design(truth, keywords), parse_run_options(keywords), truth)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The keywords of `study` that do not describe the cells."""

    estimators: dict[str, Estimator]
    estimands: object
    replicates: int
    target_mcse: object
    seed: int
    level: float
    out: PathLike | None
    per_replicate: Any
    threads: int | None
    client: object
    block_size: int | None
    progress: bool | None


def parse_run_options(keywords: Mapping[str, Any]) -> RunOptions:
    """Return the checked options among `keywords` of `study`. Absent ones take its defaults."""
    values = {**(study.__kwdefaults__ or {}), **keywords}
    threads = values["threads"]
    block_size = values["block_size"]
    return RunOptions(
        estimators=parse_estimators(values["estimators"]),
        estimands=values["estimands"],
        replicates=parse_integer(values["replicates"], "replicates", 1, design.MAX_REPLICATES),
        target_mcse=values["target_mcse"],
        seed=parse_integer(values["seed"], "seed", 0, 2**63 - 1),
        level=parse_proportion(values["level"], "level", allow_zero=False),
        out=values["out"],
        per_replicate=values["per_replicate"],
        threads=None if threads is None else parse_integer(threads, "threads", 1, 100_000),
        client=values["client"],
        block_size=None if block_size is None else parse_integer(block_size, "block_size", 1, 2**24),
        progress=values["progress"],
    )


def build_design(truth: object, keywords: Mapping[str, Any]) -> list[design.Cell]:
    """Return the cells that `truth` and `keywords` of `study` describe."""
    options = [name for name in study.__kwdefaults__ or () if name not in design.FACTORS]
    factors = dict.fromkeys(design.FACTORS) | {
        name: keywords[name] for name in keywords if name not in options
    }
    is_common = keywords.get("common_random_numbers", False)
    return design.build_cells(truth, factors, keywords.get("true_values"), is_common, options)


def run_cells(cells: list[design.Cell], options: RunOptions, truth: object = None) -> "StudyResult":
    """Run a study of `cells`. No output may overwrite a file that `truth` was read from."""
    from jaxmarkov.study.execution import checkpoints, replicate_output, scheduler
    from jaxmarkov.study.performance.stopping import parse_stopping_rule
    from jaxmarkov.study.plan import Plan
    from jaxmarkov.study.result import StudyResult

    models = (
        truth.values()
        if isinstance(truth, Mapping)
        else truth
        if isinstance(truth, list | tuple)
        else [truth]
    )
    out = options.out
    per_replicate = options.per_replicate
    replicates = options.replicates
    block_size = options.block_size
    stopping_rule = None
    if options.target_mcse is not None:
        stopping_rule = parse_stopping_rule(options.target_mcse, len(options.estimators))
    directory = checkpoints.describe_directory(out, per_replicate=per_replicate is True)
    check_outputs({"`out`": directory, "`per_replicate`": per_replicate or None}, models)
    plan = Plan(cells, options.estimators, options.estimands, options.seed, options.level)
    plan.check_size(replicates, block_size, is_in_memory=per_replicate is True and out is None)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(scheduler.open_workers(options.threads, options.client))
        block_sizes = (
            [block_size] * len(cells) if block_size else scheduler.request_block_sizes(plan, pool[0])
        )
        checkpoint_store = None
        if out is not None:
            checkpoint_store = stack.enter_context(checkpoints.open_checkpoints(out, plan.describe()))
            block_sizes = checkpoint_store.begin(block_sizes, require_match=block_size is not None)
        if per_replicate is True:
            per_replicate = (
                checkpoint_store.directory / checkpoints.REPLICATES if checkpoint_store else io.BytesIO()
            )
        with (
            replicate_output.open_parquet_writer(per_replicate, plan.names, plan.levels)
            if per_replicate
            else contextlib.nullcontext() as record,
            scheduler.open_progress_bar(replicates * len(cells), options.progress) as advance,
        ):
            totals = scheduler.execute_plan(
                plan, replicates, block_sizes, pool, checkpoint_store, record, advance, stopping_rule
            )
        result = StudyResult(plan, replicates, totals, per_replicate or None, stopping_rule)
        if checkpoint_store:
            checkpoint_store.remove_stale_outputs(result.summary, per_replicate)
            result.to_csv(checkpoint_store.directory)
    return result


def regenerate_replicate(
    settings: dict[str, Any], cell: int | None, replicate: int
) -> tuple["pd.DataFrame", tuple[str, ...]]:
    """Return one replicate's data and its truth's notices, from the keywords of `study` alone."""
    factors = {name: settings.get(name) for name in design.FACTORS}
    is_common = settings.get("common_random_numbers", False)
    selected = design.find_cell(design.build_cells(settings["truth"], factors, None, is_common), cell, {})
    seed = parse_integer(settings.get("seed", 0), "seed", 0, 2**63 - 1)

    from jaxmarkov.study.sampling.sampler import Sampler

    return Sampler(selected, seed).build_table(replicate), selected.truth.notices
