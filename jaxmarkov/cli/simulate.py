"""`jaxmarkov simulate`: one data set from a matrix, a saved fit, or a cell of a study."""

import secrets
from typing import Annotated, Any

import typer

from jaxmarkov.cli.options import Json, add_file_options, print_notices, print_text
from jaxmarkov.cli.study import BUILT_IN, read_settings
from jaxmarkov.errors import InputError


def _create_proportion_option(text: str) -> Any:
    return typer.Option(metavar="PROPORTION", help=text)


def _parse_initial(text: str) -> str | list[float] | dict[str, float]:
    """Read a state, probabilities in order, or state=probability pairs."""
    from jaxmarkov.validation import parse_float, parse_list

    parts = [item.rpartition("=") for item in parse_list(text)]
    if len(parts) == 1 and not parts[0][1]:
        return text.strip()
    probabilities = [parse_float(probability, "A probability in --initial") for _, _, probability in parts]
    by_state = {
        state.strip(): probability for (state, _, _), probability in zip(parts, probabilities, strict=True)
    }
    return by_state if "=" in text else probabilities


def _read_truth(source: str, rates: bool, read_options: dict[str, Any]) -> object:
    from jaxmarkov.models.process import Process
    from jaxmarkov.study.sampling.truths import read_model

    model = read_model(source, **read_options)
    return Process(model) if rates and not hasattr(model, "coefficients") else model


@add_file_options
def simulate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A transition or intensity matrix (a file, or -), a saved fit, or a study "
            "(.toml, davis or ocana-riola).",
        ),
    ],
    subjects: Annotated[int | None, typer.Option(metavar="N", min=1, help="Subjects [default: 100].")] = None,
    visits: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Visits, the first included [default: 5].")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", min=1, help="The same as --visits N+1.")] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="TIME", help="Time or cycles between visits [default: 1].")
    ] = None,
    initial: Annotated[
        str | None,
        typer.Option(
            metavar="STATE",
            help="First state, or probabilities: 0.8,0.2,0 or a=0.8,b=0.2 [default: uniform].",
        ),
    ] = None,
    jitter: Annotated[
        float | None, _create_proportion_option("Gaps vary by up to this proportion of the interval.")
    ] = None,
    missed: Annotated[float | None, _create_proportion_option("Probability of missing each visit.")] = None,
    dropout: Annotated[
        float | None, _create_proportion_option("Probability of leaving before each visit.")
    ] = None,
    misclassification: Annotated[
        float | None, _create_proportion_option("Probability of being seen in a neighbouring state.")
    ] = None,
    observation: Annotated[
        str | None,
        typer.Option(
            metavar="panel|entry|exact",
            help="What is timed exactly: nothing, absorption, or every transition.",
        ),
    ] = None,
    rates: Annotated[
        bool, typer.Option("--rates", help="The matrix holds rates, though its diagonal is zero.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Default: the study's seed, or a random one.")
    ] = None,
    cell: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="A study's cell, as its tables number it.")
    ] = None,
    replicate: Annotated[int, typer.Option(metavar="N", min=0, help="Which replicate to regenerate.")] = 0,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the CSV here, not to stdout.")
    ] = None,
    as_json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Simulate subjects' records: a row for each, with subject, time and state."""
    if steps is not None and visits is not None:
        raise InputError("Give --visits or --steps, not both.")
    from jaxmarkov.data import format_csv, to_json, write_csv
    from jaxmarkov.data.output import check_outputs
    from jaxmarkov.study.api import regenerate_replicate

    is_study = source in BUILT_IN or source.lower().endswith(".toml")
    settings, inputs = read_settings(source) if is_study else ({}, [])
    check_outputs({"--out": out}, inputs if is_study else [source])
    if not is_study:
        settings = {"truth": _read_truth(source, rates, read_options), "seed": secrets.randbelow(10**9)}
        print_notices(
            [f"The seed is {settings['seed']}. Give it as --seed to repeat these data."] * (seed is None)
        )
    overrides = {
        "subjects": subjects,
        "visits": visits if steps is None else steps + 1,
        "interval": interval,
        "initial": None if initial is None else _parse_initial(initial),
        "jitter": jitter,
        "missed": missed,
        "dropout": dropout,
        "misclassification": misclassification,
        "observation": observation,
        "seed": seed,
    }
    table, notices = regenerate_replicate(
        settings | {name: value for name, value in overrides.items() if value is not None}, cell, replicate
    )
    print_notices(notices)
    if out is not None:
        write_csv(table, out)
    if as_json:
        print_text(to_json({"records": table.to_dict("records")}))
    elif out is None:
        print_text(format_csv(table).removesuffix("\n"))
