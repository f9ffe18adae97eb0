"""`jaxmarkov summarize`: the performance measures of a table of estimates."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmarkov.cli.options import DataFile, Json, add_file_options, print_notices, print_text
from jaxmarkov.cli.study import print_tables
from jaxmarkov.errors import InputError


def _parse_values(items: list[str] | None, option: str) -> dict[str, float] | float | None:
    """Return one number, or numbers by element from items such as "theta=1"."""
    from jaxmarkov.validation import parse_float

    if not items:
        return None
    if len(items) == 1 and "=" not in items[0]:
        return parse_float(items[0], option)
    pairs = [item.rpartition("=") for item in items]
    if not all(separator for _, separator, _ in pairs):
        raise InputError(f"{option} takes one number, or ELEMENT=VALUE once for each element.")
    return {element: parse_float(value, option) for element, _, value in pairs}


@add_file_options
def summarize(
    data: DataFile,
    read_options: dict[str, Any],
    true_values: Annotated[
        list[str] | None,
        typer.Option(
            "--true", metavar="ELEMENT=VALUE", help="A true value, or one number for all. Repeatable."
        ),
    ] = None,
    null: Annotated[
        list[str] | None,
        typer.Option(metavar="ELEMENT=VALUE", help="The value that the test behind the power rejects."),
    ] = None,
    alternative: Annotated[
        str, typer.Option(metavar="two-sided|less|greater", help="The alternative to --null.")
    ] = "two-sided",
    factors: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="Columns that define the cells [default: inferred].")
    ] = None,
    level: Annotated[float, typer.Option(metavar="PROPORTION", help="Confidence level.")] = 0.95,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Directory for the tables and report.")
    ] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Write the HTML report here.")] = None,
    as_json: Json = False,
) -> None:
    """Measure bias, coverage and more from a table of replicate, estimator, element, estimate and se."""
    from jaxmarkov.data import read_table, to_json
    from jaxmarkov.data.output import OutputDirectory, check_outputs
    from jaxmarkov.study.execution.checkpoints import MANIFEST, REPORT, TABLE_FILES
    from jaxmarkov.study.summarize import summarize_estimates

    directory = None if out is None else out.expanduser()
    if directory is not None and (directory / MANIFEST).exists():
        raise InputError(f"--out {str(out)!r} holds a study's own tables. Choose another directory.")
    if report is None and directory is not None:
        report = str(directory / REPORT)
    check_outputs({"--out": OutputDirectory(path=directory, entries=TABLE_FILES), "--report": report}, [data])
    result = summarize_estimates(
        read_table(data, ("replicate", "estimate"), **read_options),
        _parse_values(true_values, "--true"),
        factors=factors,
        level=level,
        null=_parse_values(null, "--null"),
        alternative=alternative,
    )
    print_notices(result.notices)
    if as_json:
        print_text(to_json(result.to_dict()))
    else:
        print_tables(result.heading, result.build_tables())
    if directory is not None:
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create --out {str(out)!r}: {error.strerror}.") from error
        result.to_csv(directory)
    if report is not None:
        from jaxmarkov.report.study import write_report

        write_report(result, report, title=f"Performance of estimates: {Path(data).stem}")
        print_notices([f"The report is in {report}."])
