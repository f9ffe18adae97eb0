"""`jaxmarkov describe`."""

import os
import shlex
from typing import Annotated, Any

import typer

from jaxmarkov.cli.options import DataFile, Json, State, Subject, Time, add_table_options, print_text


@add_table_options
def describe(
    file: DataFile,
    subject: Subject = None,
    time: Time = None,
    state: State = None,
    observation: Annotated[
        str | None, typer.Option(metavar="KIND", help="panel, exact, or a column that says which.")
    ] = None,
    exact_entry: Annotated[
        str | None, typer.Option(metavar="STATES", help="Absorbing states whose time of entry is known.")
    ] = None,
    json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Summarise a table, list its problems and suggest a fit."""
    from jaxmarkov.data import description, to_json

    result = description.describe(
        file,
        subject=subject,
        time=time,
        state=state,
        observation=observation,
        exact_entry=exact_entry,
        **read_options,
    )
    command = _format_fit_command(file, result.options)
    print_text(to_json(result.to_dict() | {"command": command}) if json else f"{result}\n\nTry\n{command}")


def _format_fit_command(file: str, options: dict[str, Any]) -> str:
    from jaxmarkov.data.events import format_events
    from jaxmarkov.data.read_options import format_flag

    arguments = [
        "jaxmarkov",
        "fit",
        os.path.join(".", file) if file.startswith("-") and file != "-" else file,
    ]
    for name, value in options.items():
        if name == "events" and isinstance(value, dict):
            texts = [format_events({state: items}) for state, items in value.items()]
        else:
            texts = value if isinstance(value, list) else [value]
        for text in texts:
            arguments += [format_flag(name), str(text)]
    return shlex.join(arguments)
