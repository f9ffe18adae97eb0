"""`jaxmarkov study`: run a simulation study from a TOML file, or one of the two built in."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxmarkov.cli.options import Json, print_notices, print_text
from jaxmarkov.errors import InputError, build_unknown_name_error

if TYPE_CHECKING:
    import pandas as pd

BUILT_IN = ("davis", "ocana-riola")

Seed = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Seed of the simulated data [default: 0].")
]
Threads = Annotated[int | None, typer.Option(metavar="N", min=1, help="Blocks at once [default: all cores].")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]


def read_settings(source: str) -> tuple[dict[str, Any], list[Path]]:
    """Return the keywords of a built-in study or of a TOML file, and the paths of its input files."""
    if source in BUILT_IN:
        from jaxmarkov.study import papers

        return papers.settings(source), []
    if not os.path.exists(os.path.expanduser(source)):
        raise InputError(
            f"There is no file {source!r}. {build_unknown_name_error('built-in study', source, BUILT_IN)}"
        )
    from jaxmarkov.study.config import list_input_paths, read_study

    return read_study(source), list_input_paths(source)


def read_search_options(source: str) -> dict[str, Any]:
    """Return the `power` and `max_subjects` that a study sets."""
    from jaxmarkov.study.config import read_search_settings

    return {} if source in BUILT_IN else read_search_settings(source)


def keep_client_on_cpu(scheduler: str | None) -> None:
    """Leave this machine's GPU to a worker if there is a `scheduler`. Call it before JAX is imported."""
    if scheduler is not None and "jax" not in sys.modules:
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def print_tables(heading: str, tables: list[tuple[str, "pd.DataFrame"]]) -> None:
    """Print a heading, then each (caption, table)."""
    from jaxmarkov.data import format_text_table, wrap_paragraph

    parts = [
        f"{wrap_paragraph(caption)}\n{format_text_table(table, index=False)}" for caption, table in tables
    ]
    print_text("\n\n".join([wrap_paragraph(heading), *parts]))


def _select_estimators(names: str, defined: Any) -> dict[str, Any]:
    """Select estimators by name: those that the study defines, or else the package's."""
    from jaxmarkov.data import parse_labels
    from jaxmarkov.study.specs import parse_estimators

    known = parse_estimators(defined)
    return {name: known.get(name, name) for name in parse_labels(names)}


def study(
    source: Annotated[str, typer.Argument(metavar="STUDY", help="A TOML file, davis or ocana-riola.")],
    replicates: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Replicates in each cell [default: 1000].")
    ] = None,
    estimators: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Estimators, such as davis,projected,mle.")
    ] = None,
    seed: Seed = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Directory for checkpoints, tables and report. The same command resumes."
        ),
    ] = None,
    per_replicate: Annotated[
        bool, typer.Option("--per-replicate", help="Also write replicates.parquet to --out.")
    ] = False,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Write the HTML report here.")] = None,
    power: Annotated[
        float | None, typer.Option(metavar="PROPORTION", help="Find the subjects needed for this power.")
    ] = None,
    target_mcse: Annotated[
        str | None,
        typer.Option(
            metavar="MEASURE=ERROR,...",
            help="Stop each cell at these Monte Carlo errors, such as coverage=0.005, or at --replicates.",
        ),
    ] = None,
    timing: Annotated[bool, typer.Option("--timing", help="Also measure each estimator's time.")] = False,
    threads: Threads = None,
    scheduler: Scheduler = None,
    block_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Replicates in a unit of work.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a simulation study, and measure each estimator's performance."""
    if per_replicate and out is None:
        raise InputError("--per-replicate needs --out DIR, the directory to write replicates.parquet to.")
    if power is not None and not 0 < power < 1:
        raise InputError(f"--power must lie between 0 and 1, such as 0.8, not {power:g}.")
    keep_client_on_cpu(scheduler)
    try:
        settings, inputs = read_settings(source)
        overrides = {"replicates": replicates, "seed": seed, "block_size": block_size}
        settings |= {name: value for name, value in overrides.items() if value is not None}
        if target_mcse is not None:
            pairs = [item.partition("=") for item in target_mcse.split(",")]
            settings["target_mcse"] = {name.strip(): value for name, _, value in pairs}
        power = power or read_search_options(source).get("power")
        if estimators is not None:
            settings["estimators"] = _select_estimators(estimators, settings.get("estimators", "mle"))
        settings |= {"out": out, "per_replicate": per_replicate, "threads": threads, "client": scheduler}
        _run_study(source, settings, inputs, report, power, timing, as_json)
    except KeyboardInterrupt:
        print_notices(
            ["Stopped. The same command resumes." if out else "Stopped. With --out DIR, a run can resume."]
        )
        sys.stderr.flush()
        os._exit(130)  # an ordinary exit would wait for threads that are compiling or computing


def _run_study(
    source: str,
    settings: dict[str, Any],
    inputs: list[Path],
    report: str | None,
    power: float | None,
    is_timed: bool,
    as_json: bool,
) -> None:
    from jaxmarkov.data import to_json
    from jaxmarkov.data.output import check_outputs
    from jaxmarkov.study import papers
    from jaxmarkov.study.api import study
    from jaxmarkov.study.design import check_power_design
    from jaxmarkov.study.execution import checkpoints
    from jaxmarkov.validation import parse_proportion

    if power is not None:
        power = parse_proportion(power, "power", allow_zero=False)
        check_power_design(has_initial="initial" in settings)
    output_directory = settings["out"]
    if report is None and output_directory is not None:
        report = str(output_directory.expanduser() / checkpoints.REPORT)
    check_outputs({"--out": checkpoints.describe_directory(output_directory), "--report": report}, inputs)
    result = study(**settings)
    print_notices(result.notices)
    if result.totals.resumed:
        print_notices([f"{result.totals.resumed:,} replicates came from checkpoints."])
    document = {}
    tables = result.build_tables()
    if source in BUILT_IN:
        document["published"] = papers.PUBLISHED[source].to_dict("records")
        tables = papers.compare_with_published(source, result)
    report_tables = list(tables) if source in BUILT_IN else []
    if power is not None:
        sizes = result.sample_size(power)
        document["sample_size"] = sizes.to_dict("records")
        caption = f"Subjects for a power of {power:g}; a dash where the design's numbers do not bracket it."
        report_tables.append(
            (
                caption,
                result.format_measures(
                    sizes.round({"subjects_mcse": 0}), ["estimator", "element"], ["subjects"]
                ),
            )
        )
        tables.append(report_tables[-1])
        if sizes["subjects"].isna().all():
            print_notices(["`jaxmarkov sample-size` searches for the size, and needs no grid of `subjects`."])
    if is_timed:
        document["timing"] = result.timing.to_dict("records")
        times = result.format_measures(result.timing, ["estimator"], ["seconds"])
        report_tables.append(
            ("Seconds per replicate on this machine, without simulating or compiling.", times)
        )
        tables.append(report_tables[-1])
    if as_json:
        print_text(to_json(result.to_dict() | document))
    else:
        print_tables(result.heading, tables)
    if report is not None:
        from jaxmarkov.report.study import write_report

        write_report(result, report, title=f"Simulation study: {Path(source).stem}", tables=report_tables)
        print_notices([f"The report is in {report}."])
