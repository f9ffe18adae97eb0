"""`jaxmarkov fit`: a continuous-time model from flags, a TOML model file, or both."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmarkov.cli.options import Json, State, Subject, Time, add_table_options, print_notices, print_text
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import Labels, read_toml

# Flags that may be repeated, as NAME=VALUE, to build a dict.
_MAPPING_FLAGS = (
    "phases",
    "censored",
    "fixed",
    "initial",
    "start_values",
    "at",
    "rewards",
    "priors",
    "smoothing",
)
# The same for free text, which may contain commas.
_TEXT_FLAGS = ("labels", "units", "emission_covariates")
_PATH_KEYS = ("data", "compare", "save", "report", "csv", "latex", "figures")


def _create_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


Text = str | None
Repeated = list[str] | None


def _parse_pairs(flag: str, texts: list[str]) -> dict[str, str]:
    """Turn ["a=1,b=2", "c=3,4"] into {"a": "1", "b": "2", "c": "3,4"}."""
    pairs: dict[str, str] = {}
    for text in texts:
        if "=" not in text:
            raise InputError(f'--{flag.replace("_", "-")} takes NAME=VALUE, not "{text}".')
        name = ""
        parts = re.split(r",(?![^()]*\))", text) if text.count("=") > 1 else [text]  # not inside a call
        for part in parts:
            if "=" in part:
                name, _, value = (side.strip() for side in part.rpartition("="))
                pairs[name] = value
            else:
                pairs[name] = f"{pairs.get(name, '')},{part}"
    return pairs


def _parse_texts(flag: str, texts: list[str]) -> dict[str, str]:
    """Turn ["age=Age, at entry"] into {"age": "Age, at entry"}."""
    for text in texts:
        if "=" not in text:
            raise InputError(f'--{flag.replace("_", "-")} takes NAME=TEXT, not "{text}".')
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts)}


def _parse_covariates(texts: list[str]) -> dict[str, str] | str:
    """Read one formula, or several as "1->2: age + sex"."""
    if not any("->" in text for text in texts):
        return " + ".join(texts)
    formulas: dict[str, str] = {}
    for text in texts:
        transitions, colon, formula = text.replace("=", ":", "=" in text.partition(":")[0]).partition(":")
        if not colon or "->" not in transitions:
            raise InputError(
                f'Give one formula for all transitions, or each as "1->2: age + sex", not "{text}".'
            )
        formulas |= dict.fromkeys(transitions.split(","), formula)
    return formulas


def _parse_emissions(texts: list[str]) -> dict[str, dict[str, str]]:
    """Turn ["1,2:fev=normal"] into {"1": {"fev": "normal"}, "2": {"fev": "normal"}}."""
    emissions: dict[str, dict[str, str]] = {}
    for text in texts:
        match = re.fullmatch(r"([^:]+):(.+)=([^=]+)", text)
        if match is None:
            raise InputError(f'--emissions takes STATES:COLUMN=FAMILY, such as 1,2:fev=normal, not "{text}".')
        for state in match[1].split(","):
            emissions.setdefault(state.strip(), {})[match[2].strip()] = match[3].strip()
    return emissions


def _parse_hazards(texts: list[str]) -> dict[str, str]:
    """Turn ["1->2,2->3=weibull"] or ["1->2=weibull,2->3=weibull"] into a family for each transition."""
    families: dict[str, str] = {}
    for text in texts:
        if not re.fullmatch(r"[^=]+=[^,=]+(,[^=]+=[^,=]+)*", text):
            raise InputError(f'--hazards takes TRANSITIONS=FAMILY, such as "1->2=weibull", not "{text}".')
        for transitions, family in re.findall(r",?([^=]+)=([^,=]+)", text):
            families |= dict.fromkeys(transitions.split(","), family.strip())
    return families


def _parse_flags(flags: dict[str, Any], time: str) -> dict[str, Any]:
    keywords = {name: value for name, value in flags.items() if value is not None and value is not False}
    for name in set(keywords) & set(_MAPPING_FLAGS):
        texts = keywords[name]
        if len(texts) == 1 and "=" not in texts[0] and name in ("at", "initial", "start_values"):
            keywords[name] = 0 if texts[0] == "0" else texts[0]
        else:
            keywords[name] = _parse_pairs(name, texts)
    for name in {
        "transitions",
        "exact_entry",
        "misclassification",
        "stayers",
        "frailty_transitions",
        "show",
        "t",
        "advance",
    } & set(keywords):
        keywords[name] = ",".join(keywords[name])
    for name in set(keywords) & set(_TEXT_FLAGS):
        keywords[name] = _parse_texts(name, keywords[name])
    if "covariates" in keywords:
        keywords["covariates"] = _parse_covariates(keywords["covariates"])
    if "hazards" in keywords:
        texts = keywords["hazards"]
        keywords["hazards"] = texts[0] if len(texts) == 1 and "=" not in texts[0] else _parse_hazards(texts)
    if "emissions" in keywords:
        keywords["emissions"] = _parse_emissions(keywords["emissions"])
    if "equal" in keywords:
        keywords["equal"] = [
            group.replace("=", ",") if "(" not in group else group for group in keywords["equal"]
        ]
    if "breaks" in keywords:
        by_time = {
            keywords.get("time", time): ",".join(text for text in keywords["breaks"] if "=" not in text)
        }
        by_column = _parse_pairs("breaks", [text for text in keywords["breaks"] if "=" in text])
        keywords["breaks"] = by_time | by_column if by_column else next(iter(by_time.values()))
    return keywords


def _format_keywords_as_flags(message: str, names: Collection[str]) -> str:
    """Render the keywords among `names`, which messages mark with backticks, as flags."""
    return re.sub(r"`(\w+)`", lambda m: "--" + m[1].replace("_", "-") if m[1] in names else m[0], message)


def _read_model_file(path: str, names: Collection[str]) -> tuple[dict[str, Any], Labels]:
    """Return the keywords in a model file, all among `names`, and the `advance` of its `[results]` table.

    Paths are relative to the directory of the file.
    """
    settings = read_toml(path)
    results = settings.pop("results", {})
    if not isinstance(results, dict):
        raise InputError(f"In {path!r}, `results` must be a table that starts with [results].")
    prediction_advance = results.pop("advance", None)
    settings = {name.replace("-", "_"): value for name, value in (settings | results).items()}
    if "times" in settings:
        settings["t"] = settings.pop("times")
    for name in settings.keys() - names:
        raise build_unknown_name_error("key in the model file", name, names)
    is_at_path = isinstance(settings.get("at"), str) and settings["at"] not in ("population", "mean")
    for name in (*_PATH_KEYS, *["at"] * is_at_path):
        if name in settings:
            settings[name] = str(Path(path).parent / Path(str(settings[name])).expanduser())
    return settings, prediction_advance


def _print_accelerator() -> None:
    from jaxmarkov.runtime.device import describe_accelerator  # imports JAX

    if accelerator := describe_accelerator():
        print_notices([f"Fitted on the {accelerator}."])


@add_table_options
def fit(
    data: Annotated[
        Text, typer.Argument(metavar="FILE", help="The table (- for stdin), or a TOML model file.")
    ] = None,
    model: Annotated[Text, _create_option("FILE", "TOML file of these options. Flags override it.")] = None,
    load: Annotated[Text, _create_option("FILE", "Show results of a saved fit instead of fitting.")] = None,
    subject: Subject = None,
    time: Time = None,
    state: State = None,
    transitions: Annotated[
        Repeated,
        _create_option("TRANSITIONS", 'Allowed transitions, quoted: "1->2,2->3". Default: those seen.'),
    ] = None,
    states: Annotated[Text, _create_option("STATES", "The order of the states in results.")] = None,
    observation: Annotated[
        Text, _create_option("KIND", "panel (default), exact, or a column. Required for start/stop tables.")
    ] = None,
    exact_entry: Annotated[
        Repeated, _create_option("STATES", "Absorbing states whose time of entry is known.")
    ] = None,
    censored: Annotated[
        Repeated, _create_option("CODE=STATES", "A code and the states it stands for: 99=1,2.")
    ] = None,
    covariates: Annotated[
        Repeated, _create_option("FORMULA", '"age + sex", or repeated as "1->2: age + sex".')
    ] = None,
    equal: Annotated[
        Repeated, _create_option("PARAMETERS", 'A group that shares a value: "1->2:age,2->3:age".')
    ] = None,
    fixed: Annotated[Repeated, _create_option("NAME=VALUE", 'A parameter to hold: "1->2:sex=0".')] = None,
    priors: Annotated[
        Repeated, _create_option("NAME=MEAN,SD", 'A normal prior, for the posterior mode: "1->2:sex=0,0.5".')
    ] = None,
    smoothing: Annotated[
        Repeated, _create_option("TERM=VALUE", 'A smoothing parameter: "1->2:s(age)=0.1". Default: selected.')
    ] = None,
    breaks: Annotated[
        Repeated, _create_option("TIMES", "Where rates change: 5,10, or age=50,65 for age bands.")
    ] = None,
    weights: Annotated[Text, _create_option("COLUMN", "Each subject's weight.")] = None,
    misclassification: Annotated[
        Repeated, _create_option("TRANSITIONS", 'Possible errors, as "true->observed".')
    ] = None,
    known: Annotated[Text, _create_option("COLUMN", "1 where a row shows the true state.")] = None,
    initial: Annotated[
        Repeated, _create_option("STATE=P,...", "Probabilities of the first true state, or estimate.")
    ] = None,
    emissions: Annotated[
        Repeated,
        _create_option("STATES:COLUMN=FAMILY", "An outcome of hidden states, such as 1,2:fev=normal."),
    ] = None,
    emission_covariates: Annotated[
        Repeated, _create_option("COLUMN=FORMULA", "Covariates of an outcome's location.")
    ] = None,
    misclassification_covariates: Annotated[
        Text, _create_option("FORMULA", "Covariates of the misclassification logits.")
    ] = None,
    initial_covariates: Annotated[
        Text, _create_option("FORMULA", "Covariates of the first true state.")
    ] = None,
    phases: Annotated[Repeated, _create_option("STATE=COUNT", "Coxian phases of a state's sojourn.")] = None,
    stayers: Annotated[Repeated, _create_option("STATES", "States that some subjects never leave.")] = None,
    hazards: Annotated[
        Repeated, _create_option("TRANSITIONS=FAMILY", 'weibull or gompertz: "1->2=weibull", or one for all.')
    ] = None,
    clock: Annotated[
        Text,
        _create_option("NAME", "Of --hazards: forward (default; the time column) or reset (time in state)."),
    ] = None,
    frailty: Annotated[
        Text, _create_option("COLUMN", "A normal random effect by subject, or by this column.")
    ] = None,
    frailty_transitions: Annotated[
        Repeated, _create_option("TRANSITIONS", "The rates that --frailty acts on. Default: all.")
    ] = None,
    method: Annotated[Text, _create_option("NAME", "mle (default), partition or approximate.")] = None,
    optimizer: Annotated[Text, _create_option("NAME", "scoring (default) or lbfgs.")] = None,
    start_values: Annotated[
        Repeated, _create_option("NAME=VALUE", "Starting values, or ocana-riola.")
    ] = None,
    robust: Annotated[bool, typer.Option("--robust", help="Sandwich standard errors, by subject.")] = False,
    cluster: Annotated[
        Text, _create_option("COLUMN", "Sandwich standard errors and bootstrap by this column.")
    ] = None,
    weight_type: Annotated[
        Text, _create_option("TYPE", "frequency or sampling: what --weights holds.")
    ] = None,
    time_unit: Annotated[Text, _create_option("UNIT", "Unit of a numeric time column, such as days.")] = None,
    show: Annotated[
        Repeated,
        _create_option(
            "RESULTS",
            "Further results: next-state, occupancy, survival, length-of-stay, visits, first-passage, "
            "passage-probability, prevalence, kaplan-meier, goodness-of-fit, viterbi, state-probabilities, "
            "frailty-means, simulated.",
        ),
    ] = None,
    t: Annotated[
        Repeated, typer.Option("--t", "--times", metavar="TIMES", help="Times ahead, such as 1,5,10.")
    ] = None,
    at: Annotated[
        Repeated, _create_option("NAME=VALUE", "Covariates to predict at; or 0, population, or a table.")
    ] = None,
    contrast: Annotated[
        Text,
        _create_option("COVARIATE", "Compare arms by difference and ratio: arm, or arm=REFERENCE,OTHER."),
    ] = None,
    from_time: Annotated[
        Text, _create_option("TIME", "With breaks or --hazards, when predictions start.")
    ] = None,
    given_frailty: Annotated[
        float | None, _create_option("VALUE", "Predict at this frailty. Default: the average over it.")
    ] = None,
    advance: Annotated[
        Repeated, _create_option("COLUMNS", "Baseline covariates, such as age at entry, that grow with time.")
    ] = None,
    no_advance: Annotated[
        bool, typer.Option("--no-advance", help="Hold covariates constant between rows, as msm does.")
    ] = False,
    from_state: Annotated[
        Text, _create_option("STATE", "Starting state for occupancy, survival, length-of-stay and visits.")
    ] = None,
    reach: Annotated[
        Text, _create_option("STATES", "Target of first-passage. Default: the absorbing states.")
    ] = None,
    discount: Annotated[
        float | None, _create_option("RATE", "Continuous discount rate per unit of time.")
    ] = None,
    annual_discount: Annotated[
        float | None, _create_option("RATE", "Discount per year, such as 0.035. Needs a known unit of time.")
    ] = None,
    rewards: Annotated[
        Repeated, _create_option("STATE=VALUE", "Costs or utilities that weight length-of-stay and visits.")
    ] = None,
    level: Annotated[float | None, _create_option("PROPORTION", "Level of intervals. Default: 0.95.")] = None,
    intervals: Annotated[
        Text, _create_option("NAME", "auto (default), delta, profile, simulation or bootstrap.")
    ] = None,
    draws: Annotated[
        int | None, _create_option("N", "Draws for simulated intervals and goodness-of-fit.")
    ] = None,
    bootstrap: Annotated[
        int | None, _create_option("N", "Take all intervals from N bootstrap refits.")
    ] = None,
    parametric: Annotated[
        bool, typer.Option("--parametric", help="Bootstrap by simulating from the fit.")
    ] = False,
    posterior: Annotated[
        int | None, _create_option("N", "Take all intervals from N draws of the posterior.")
    ] = None,
    chain_count: Annotated[int | None, _create_option("N", "Chains of --posterior. Default: 4.")] = None,
    warmup_count: Annotated[
        int | None, _create_option("N", "Warm-up iterations of each chain. Default: 200.")
    ] = None,
    target_acceptance: Annotated[
        float | None, _create_option("PROPORTION", "A higher one avoids divergences. Default: 0.8.")
    ] = None,
    seed: Annotated[int | None, _create_option("N", "Seed of the random draws. Default: 0.")] = None,
    profile: Annotated[
        Text, _create_option("PARAMETERS", "Profile-likelihood intervals for these, or all.")
    ] = None,
    compare: Annotated[
        Text, _create_option("FILE", "A saved fit to test against by likelihood ratio.")
    ] = None,
    save: Annotated[Text, _create_option("FILE", "Save the fit, with the rows that it used.")] = None,
    report: Annotated[Text, _create_option("FILE", "Write a self-contained HTML report.")] = None,
    csv: Annotated[Text, _create_option("DIR", "Write each result as a CSV file.")] = None,
    latex: Annotated[Text, _create_option("DIR", "Write each table as a LaTeX file.")] = None,
    figures: Annotated[Text, _create_option("DIR", "Write each plot of the report as a file.")] = None,
    figure_formats: Annotated[Text, _create_option("FORMATS", "pdf, svg, or both (default).")] = None,
    by: Annotated[
        Text, _create_option("COVARIATE", "The arms of the report. Default: those of --contrast.")
    ] = None,
    title: Annotated[Text, _create_option("TEXT", "The heading of the report.")] = None,
    labels: Annotated[
        Repeated,
        _create_option("NAME=TEXT", "A name in the report: arm=Treatment, arm:1=Drug or state:1=Well."),
    ] = None,
    units: Annotated[Repeated, _create_option("COLUMN=UNIT", "A unit in the report: age=years.")] = None,
    json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Fit a continuous-time model to subjects seen at intervals."""
    flags = {
        name: value
        for name, value in locals().items()
        if name not in ("model", "load", "json", "read_options", "no_advance")
    }
    if model is None and data is not None and data.lower().endswith(".toml"):
        model = data
        flags["data"] = None

    from jaxmarkov.cli import fit_results
    from jaxmarkov.continuous import api
    from jaxmarkov.data import ReadOptions
    from jaxmarkov.report.terminology import parse_texts

    if no_advance and advance:
        raise InputError("--advance and --no-advance contradict each other. Give one of them.")
    settings, prediction_advance = (
        _read_model_file(model, [*flags, *ReadOptions.__dataclass_fields__]) if model else ({}, None)
    )
    # A file that the model file names is protected even where a flag overrides it.
    model_inputs = [settings.get(name) for name in ("data", "compare", "at")]
    overrides = _parse_flags(flags, settings.get("time", "time"))
    for name in overrides.keys() & set(_TEXT_FLAGS):
        overrides[name] = parse_texts(settings.get(name), name) | overrides[name]
    settings |= overrides | read_options
    if no_advance:
        settings["advance"] = False
        prediction_advance = None
    if load:
        prediction_advance = settings.pop("advance", prediction_advance)
    source = settings.pop("data", None)
    result_keys = {field.name for field in dataclasses.fields(fit_results.ResultRequest)} - {"advance"}
    result_options = {name: settings.pop(name) for name in result_keys & settings.keys()}
    if load and (source or settings):
        raise InputError("--load shows a saved fit, so leave out the data and the options of the model.")
    if not load and not source:
        raise InputError("Give the FILE of data to fit, or a model file that names it as `data`.")
    inputs = source, model, load, result_options.get("compare"), result_options.get("at"), *model_inputs
    try:
        request = fit_results.ResultRequest(**result_options, advance=prediction_advance).validate(inputs)
        result = api.load(load) if load else api.fit(source, **settings)
        if not load:
            _print_accelerator()
        print_notices(_format_keywords_as_flags(notice, flags) for notice in result.notices)
        print_text(request.write_outputs(result, inputs, json))
    except InputError as error:
        raise InputError(_format_keywords_as_flags(str(error), flags)) from None
    if not result.converged:
        raise typer.Exit(1)
