"""The arguments, flags and output that commands share."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TextIO

import typer

from jaxmarkov.errors import escape_control_characters

DataFile = Annotated[
    str,
    typer.Argument(metavar="FILE", help="CSV, TSV, Excel, Parquet, Stata, SAS or SPSS file, or - for stdin."),
]
Subject = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Column that names the subject, or several: a,b.")
]
Time = Annotated[str | None, typer.Option(metavar="COLUMN", help="Column of times or dates.")]
State = Annotated[str | None, typer.Option(metavar="COLUMN", help="Column of states.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

# The fields of `data.ReadOptions`, each with its metavar and help. Importing that would slow `--help`.
_FILE_FLAGS = {
    "encoding": ("NAME", "Encoding, if not UTF-8, UTF-16 or Windows-1252."),
    "separator": ("CHARACTER", "What separates the cells, if it is not found."),
    "decimal": (".|,", "Decimal mark, where 1,234 could be read in two ways."),
    "sheet": ("NAME", "Sheet of a workbook, by name or number."),
}
_TABLE_FLAGS = {
    "header": ("ROW", "Row that holds the column names, from 1; 0 for none."),
    "missing": ("CODES", "Further codes for a missing value: -99,unknown, or by column: smoker=9."),
    "categorical": ("COLUMNS", "Covariates that hold levels, though they look like numbers."),
    "recode": ("OLD=NEW,...", "Rename or merge states."),
    "dates": ("dmy|mdy|ymd", "Order of day, month and year, where the dates do not show it."),
    "origin": ("WHEN", "Time zero for dates: subject (its first row), calendar, a date or a column."),
    "layout": ("long|wide|sequence", "A row per visit, a column per visit, or rows in order without times."),
    "visits": ("COLUMNS", "The columns of a wide table that hold states, in order."),
    "stop": ("COLUMN", "In a start/stop table, the end of the sojourn that starts at --time."),
    "to_state": ("COLUMN", "State at the stop."),
    "event": ("COLUMN", "1 where the transition to --to-state happened, 0 where it did not."),
    "events": (
        "STATE=TIME,STATUS",
        "An event's time and status columns, then its code if not 1. Repeatable.",
    ),
    "initial_state": ("STATE", "The first state, where the table does not give it."),
    "duplicates": (
        "first|last|keep",
        "Which of a subject's conflicting rows at one time to use; keep is all.",
    ),
    "after_absorbing": ("cut|keep", "End a history at an absorbing state, or let ratings leave default."),
    "withdrawn": ("STATES", "Labels, such as NR, that stop exposure until the next state."),
    "end": ("WHEN", "End of observation, which closes open sojourns: a time, a date, a column or last."),
    "snapshots": ("SPACING", "Sample the states at this spacing (years, for dates), or at listed times."),
}
_FLAG_TYPES = {"header": int | None, "events": list[str] | None}

Command = Callable[..., None]


def _add_flags(flags: dict[str, tuple[str, str]], command: Command) -> Command:
    signature = inspect.signature(command, eval_str=True)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "read_options"]
    for name, (metavar, text) in flags.items():
        option = typer.Option("--" + name.replace("_", "-"), metavar=metavar, help=text)
        value_type: Any = _FLAG_TYPES.get(name, str | None)
        annotation = Annotated[value_type, option]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )

    @functools.wraps(command)
    def run_command(**arguments: object) -> None:
        read_options = {name: value for name in flags if (value := arguments.pop(name, None)) is not None}
        command(**arguments, read_options=read_options)

    run_command.__dict__["__signature__"] = signature.replace(parameters=parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def add_table_options(command: Command) -> Command:
    """Add the flags for reading a table. The command receives those set in `read_options`."""
    return _add_flags(_TABLE_FLAGS | _FILE_FLAGS, command)


def add_file_options(command: Command) -> Command:
    """Like `add_table_options`, with only the flags that apply to a matrix."""
    return _add_flags(_FILE_FLAGS, command)


def print_text(text: str, stream: TextIO | None = None) -> None:
    """Print text, escaping control codes and characters that the stream cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(
        escape_control_characters(text.removesuffix("\n"))
        .encode(encoding, "backslashreplace")
        .decode(encoding),
        file=stream,
    )


def print_notices(notices: Iterable[str]) -> None:
    """Print notices on standard error."""
    from jaxmarkov.data import wrap_paragraph

    for notice in notices:
        print_text(wrap_paragraph(f"Note: {notice}", "  "), sys.stderr)
