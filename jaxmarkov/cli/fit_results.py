"""The requested results of `jaxmarkov fit`, as text and files."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxmarkov.cli.options import print_notices
from jaxmarkov.continuous import api, summary
from jaxmarkov.data import read_table, to_json, write_csv
from jaxmarkov.data.output import OutputDirectory, check_outputs
from jaxmarkov.errors import InputError
from jaxmarkov.inference.bootstrap import check_replicate_count
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.report.arms import Arm, build_standardized_arms, parse_grouping
from jaxmarkov.report.files import create_directory, parse_figure_formats, write_directory
from jaxmarkov.report.terminology import Terminology, Texts, parse_texts
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section, render_latex
from jaxmarkov.validation import (
    Label,
    Labels,
    Numbers,
    StateValues,
    parse_bool,
    parse_float,
    parse_integer,
    parse_list,
    validate_choice,
)

if TYPE_CHECKING:
    from jaxmarkov.continuous.prediction.contrasts import JointEstimate
    from jaxmarkov.continuous.prediction.predictions import Predictions
    from jaxmarkov.continuous.result import Fit

_DEFAULT_RESULTS = ("hazard_ratios", "intensity", "transition_matrix", "sojourn")
# The optional results that `--contrast` compares between arms.
_PREDICTIONS = (
    "next_state",
    "occupancy",
    "survival",
    "length_of_stay",
    "visits",
    "first_passage",
    "passage_probability",
)
_OPTIONAL_RESULTS = (
    *_PREDICTIONS,
    "prevalence",
    "kaplan_meier",
    "goodness_of_fit",
    "viterbi",
    "state_probabilities",
    "frailty_means",
    "simulated",
)


def _stack_contrasts(estimates: Mapping[str, JointEstimate]) -> Estimate:
    """Return each arm's estimate, then the differences from and the ratios to the first, as one table."""
    (reference_name, reference), *others = estimates.items()
    parts = dict(estimates)
    for name, estimate in others:
        parts[f"{name} - {reference_name}"] = estimate - reference
        parts[f"{name} / {reference_name}"] = estimate / reference
    fields = {}
    for field in ("estimate", "lower", "upper", "se"):
        values = {name: getattr(part, field) for name, part in parts.items()}
        if isinstance(reference.estimate, float):
            fields[field] = pd.Series(values).rename_axis("contrast")
        else:
            fields[field] = pd.concat(values, names=["contrast"])
    notices = tuple(dict.fromkeys(notice for estimate in estimates.values() for notice in estimate.notices))
    return Estimate(**fields, title=f"{reference.title}, by arm", level=reference.level, notices=notices)


def _format_latex(result: pd.DataFrame | Renderable) -> str:
    if isinstance(result, Renderable):
        return render_latex(result.build_sections())
    return render_latex([Section(table=result, show_index=result.index.name is not None)])


@dataclasses.dataclass(frozen=True)
class ResultRequest:
    """The flags that choose results, or the `[results]` table of a model file."""

    at: object = None
    t: Numbers | None = None
    show: Labels = None
    contrast: object = None
    from_time: float | str | None = None
    given_frailty: float | None = None
    advance: Labels = None
    from_state: Label | None = None
    reach: Labels = None
    discount: float = 0.0
    annual_discount: float | None = None
    rewards: StateValues | None = None
    level: float = 0.95
    intervals: str = "auto"
    draws: int | None = None
    bootstrap: int | None = None
    parametric: bool = False
    posterior: int | None = None
    chain_count: int | None = None
    warmup_count: int | None = None
    target_acceptance: float | None = None
    seed: int = 0
    profile: Labels = None
    compare: str | None = None
    save: str | None = None
    report: str | None = None
    csv: str | None = None
    latex: str | None = None
    figures: str | None = None
    figure_formats: Labels = None
    by: object = None
    title: str | None = None
    labels: Texts = None
    units: Texts = None

    def validate(self, inputs: tuple[object, ...]) -> ResultRequest:
        """Return the normalised request. Raises `InputError` before the fit starts."""
        if self.intervals != "auto":
            from jaxmarkov.continuous.prediction.parameters import INTERVAL_METHODS  # imports JAX

            validate_choice(self.intervals, "--intervals", INTERVAL_METHODS)
        names = [
            validate_choice(str(name).replace("-", "_"), "result", _DEFAULT_RESULTS + _OPTIONAL_RESULTS)
            for name in parse_list(self.show)
        ]
        tables = OutputDirectory(
            path=self.csv, entries=tuple(f"{name}.csv" for name in self._list_tables(names))
        )
        figure_patterns = tuple(f"*.{name}" for name in parse_figure_formats(self.figure_formats))
        outputs = {
            "--save": self.save,
            "--report": self.report,
            "--csv": tables,
            "--latex": OutputDirectory(path=self.latex, entries=("*.tex",)),
            "--figures": OutputDirectory(path=self.figures, entries=figure_patterns),
        }
        check_outputs(outputs, inputs)
        parse_texts(self.labels, "labels")
        parse_texts(self.units, "units")
        times = [math.inf if str(time) == "inf" else parse_float(time, "--t") for time in parse_list(self.t)]
        if min(times, default=0) < 0:
            raise InputError(f"--t counts time ahead, so it cannot be negative, as {min(times):g} is.")
        compute_normal_quantile(self.level)
        for name, minimum in ("draws", 2), ("bootstrap", 2), ("posterior", 2), ("seed", 0):
            if getattr(self, name) is not None:
                parse_integer(getattr(self, name), f"--{name}", minimum)
        check_replicate_count(
            max(int(self.bootstrap or 0), int(self.draws or 0) * (self.intervals == "bootstrap"))
        )
        uses_bootstrap = self.intervals == "bootstrap" or parse_bool(self.parametric, "parametric")
        if self.posterior is None and self._sampler_options:
            raise InputError(
                f"`{next(iter(self._sampler_options))}` applies only with `posterior`. Add that."
            )
        if self.posterior is not None and (self.bootstrap or self.parametric or self.intervals != "auto"):
            raise InputError(
                "`posterior` gives all intervals, so omit `bootstrap`, `parametric` and `intervals`."
            )
        return dataclasses.replace(
            self,
            level=float(self.level),
            show=[name for name in names if name in _OPTIONAL_RESULTS],
            t=times[0] if len(times) == 1 else times or None,
            bootstrap=(self.draws or 1000) if uses_bootstrap and self.bootstrap is None else self.bootstrap,
        )

    @property
    def _sampler_options(self) -> dict[str, Any]:
        """The keywords of `Fit.sample_posterior` that are set."""
        names = "chain_count", "warmup_count", "target_acceptance"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _list_tables(self, result_names: list[str]) -> list[str]:
        """Return the names of the tables that `--csv` may write."""
        optional = {
            "bootstrap": self.bootstrap or self.parametric or self.intervals == "bootstrap",
            "posterior": self.posterior,
            "posterior_draws": self.posterior,
            "profile": self.profile,
            "likelihood_ratio": self.compare,
        }
        requested = [name for name, is_requested in optional.items() if is_requested]
        return [
            "parameters",
            "misclassification",
            "initial_probabilities",
            *_DEFAULT_RESULTS,
            *result_names,
            *requested,
            *(f"{name}_contrast" for name in _PREDICTIONS if self.contrast is not None),
        ]

    @property
    def _finite_times(self) -> float | list[float] | None:
        """The finite times in `t`: None, one, or a list."""
        times = [time for time in parse_list(self.t) if time < math.inf]
        return times[0] if len(times) == 1 else times or None

    def _resolve_covariates(self, fit: "Fit") -> object:
        if self.at is None:
            return summary.select_default_covariates(fit)
        if not isinstance(self.at, str) or self.at in ("population", "mean"):
            return self.at
        table = read_table(self.at)
        names = [*fit.covariate_names, *fit.compute_start_values()]
        columns = {name: table.values(name) for name in names if table.find(name)}
        if not columns:
            raise InputError(f"The table {self.at!r} in --at has none of the model's covariates.")
        return pd.DataFrame(columns).rename(index=lambda row: row + 1)

    def _compute_optional_result(
        self, name: str, fit: "Fit", predictions: "Predictions", at: object, options: dict[str, Any]
    ) -> Any:
        horizon = summary.select_default_horizon(fit) if self._finite_times is None else self._finite_times
        time_limit = math.inf if self.t is None else self.t
        match name:
            case "next_state":
                return predictions.next_state(at, **options)
            case "occupancy" | "survival":
                return getattr(predictions, name)(horizon, at, initial=self.from_state, **options)
            case "length_of_stay" | "visits":
                totals = {"initial": self.from_state, "discount": self.discount, "rewards": self.rewards}
                return getattr(predictions, name)(
                    time_limit, at, annual_discount=self.annual_discount, **totals, **options
                )
            case "first_passage":
                if not fit.absorbing_states and not self.reach:
                    raise InputError(
                        "No state is absorbing, so name the target of first-passage with --reach."
                    )
                return predictions.first_passage(self.reach or fit.absorbing_states, at, **options)
            case "passage_probability":
                return predictions.passage_probability(time_limit, at, **options)
            case "prevalence":
                start = fit.default_start if self.from_time is None else fit.histories.to_time(self.from_time)
                times = (
                    None
                    if self._finite_times is None
                    else sorted({start + t for t in (0, *parse_list(horizon))})
                )
                marginal_options = {name: value for name, value in options.items() if name != "frailty"}
                prevalence = fit.prevalence(times, **marginal_options)
                return pd.DataFrame(
                    {
                        part: getattr(prevalence, part).stack()
                        for part in ("observed", "expected", "lower", "upper")
                    }
                ).reset_index()
            case "kaplan_meier":
                return fit.kaplan_meier(self.level)
            case "goodness_of_fit":
                return fit.goodness_of_fit(self.draws or 200, seed=self.seed)
            case "frailty_means":
                return fit.frailty_means.reset_index()
            case "simulated":
                return fit.simulate(self.seed)
        return getattr(fit, name)().reset_index()

    def _compute_contrasts(
        self, fit: "Fit", predictions: "Predictions", at: object, options: dict[str, Any]
    ) -> dict[str, Estimate]:
        """Return each prediction in `show` by arm: by default occupancy and, with `t`, length of stay."""
        grouping = parse_grouping(fit, self.contrast, "contrast")
        base = Arm(label="", at="population" if self.at is None else at, options=options)
        arms = build_standardized_arms(base, grouping, Terminology())
        names = [name for name in parse_list(self.show) if name in _PREDICTIONS]
        defaults = ["occupancy"] if self.t is None else ["occupancy", "length_of_stay"]
        return {
            f"{name}_contrast": _stack_contrasts(
                {
                    level: self._compute_optional_result(name, fit, predictions, arm.at, arm.options)
                    for level, arm in zip(grouping.levels, arms, strict=True)
                }
            )
            for name in names or defaults
        }

    def _compute_results(self, fit: "Fit", at: object) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the results by name, and the keywords that the predictions took."""
        options: dict[str, Any] = {
            "start": self.from_time,
            "advance": self.advance,
            "frailty": self.given_frailty,
            "level": self.level,
            "seed": self.seed,
        }
        options |= {"interval": self.intervals, "draws": self.draws or 1000}
        predictions: Predictions = fit
        results: dict[str, Any] = {}
        if self.bootstrap is not None:
            predictions = options["interval"] = refits = fit.bootstrap(
                self.bootstrap, seed=self.seed, parametric=self.parametric
            )
            print_notices(refits.notices)
            results["bootstrap"] = pd.DataFrame({"refits": [refits.replicates], "failed": refits.failed})
        if self.posterior is not None:
            predictions = options["interval"] = posterior = fit.sample_posterior(
                self.posterior, seed=self.seed, **self._sampler_options
            )
            print_notices(posterior.notices)
            counts = {"draws": [len(posterior.draws)], "divergences": posterior.divergences}
            results["posterior"] = pd.DataFrame(counts)
        results |= summary.compute_summary_results(predictions, self._finite_times, at, **options)
        results |= {
            name: self._compute_optional_result(name, fit, predictions, at, options)
            for name in parse_list(self.show)
        }
        if self.contrast is not None:
            results |= self._compute_contrasts(fit, predictions, at, options)
        if self.profile:
            results["profile"] = fit.profile(
                None if self.profile == "all" else self.profile, level=self.level
            )
        if self.compare:
            results["likelihood_ratio"] = fit.likelihood_ratio(api.load(self.compare))
        return results, options

    def _write_csv(self, path: str, results: dict[str, Any], inputs: tuple[object, ...]) -> None:
        directory = create_directory(path)
        for name, value in results.items():
            table = value if isinstance(value, pd.DataFrame) else value.to_frame()
            has_named_index = not isinstance(value, Estimate) and table.index.names != [None]
            write_csv(table, directory / f"{name}.csv", has_named_index, inputs)

    def _write_report(
        self, fit: "Fit", results: dict[str, Any], options: dict[str, Any], inputs: tuple[object, ...]
    ) -> None:
        """Write the page, the LaTeX tables and the figures that are requested."""
        from jaxmarkov.report.fit import build_report  # imports matplotlib

        report = build_report(
            fit,
            t=self._finite_times,
            at=None if self.at is None else self._resolve_covariates(fit),
            by=self.contrast if self.by is None else self.by,
            title=self.title,
            labels=self.labels,
            units=self.units,
            **options,
        )
        if self.report:
            report.write_html(self.report, inputs)
        if self.figures:
            report.write_figures(self.figures, self.figure_formats, inputs)
        if self.latex:
            report.write_latex(self.latex, inputs)
            remaining = results.keys() - report.tables.keys()
            write_directory(
                self.latex, {f"{name}.tex": _format_latex(results[name]) for name in remaining}, inputs
            )

    def write_outputs(self, fit: "Fit", inputs: tuple[object, ...], as_json: bool) -> str:
        """Write the requested files, and return the text to print."""
        if self.save:
            fit.save(self.save)
        at = self._resolve_covariates(fit)
        results, options = self._compute_results(fit, at)
        if self.csv:
            draws = {"posterior_draws": options["interval"].draws} if self.posterior else {}
            self._write_csv(self.csv, results | draws, inputs)
        if self.report or self.latex or self.figures:
            self._write_report(fit, results, options, inputs)
        return (
            to_json(summary.build_json_document(fit, results))
            if as_json
            else summary.format_text(fit, results, ())
        )
