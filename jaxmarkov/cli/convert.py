"""`jaxmarkov convert` and `jaxmarkov generator`: a matrix at one interval, turned into another."""

from fractions import Fraction
from typing import Annotated, Any

import typer

from jaxmarkov.cli.options import Json, add_file_options, print_notices, print_text
from jaxmarkov.errors import InputError

MatrixFile = Annotated[
    str,
    typer.Argument(
        metavar="FILE", help="The matrix, with origins as rows and labels if it has any; - for stdin."
    ),
]
Labels = Annotated[str | None, typer.Option(metavar="LABELS", help="The states, in order.")]
Transitions = Annotated[
    str | None, typer.Option(metavar="TRANSITIONS", help='The allowed transitions, in quotes: "1->2,2->3".')
]
Block = Annotated[
    int | None, typer.Option(metavar="N", help="Which of several matrices in the file to read, from 1.")
]
MatrixOut = Annotated[
    str | None, typer.Option("--out", metavar="FILE", help="Write the matrix to this CSV file.")
]


def parse_cycle_length(text: str, flag: str) -> float:
    """Read a length of time, which may be a fraction such as 1/12."""
    try:
        if "/" not in text:
            return float(text)
        numerator, denominator = (Fraction(float(part)) for part in text.split("/"))
        return float(numerator / denominator)
    except ValueError, ArithmeticError:
        raise InputError(f"{flag} must be a number or a fraction such as 1/12, not {text!r}.") from None


@add_file_options
def convert(
    file: MatrixFile,
    from_cycle: Annotated[
        str, typer.Option("--from-cycle", "--from", metavar="LENGTH", help="Its cycle length.")
    ],
    to_cycle: Annotated[
        str,
        typer.Option(
            "--to-cycle", "--to", metavar="LENGTH", help="The target cycle length, in the same unit."
        ),
    ],
    states: Labels = None,
    block: Block = None,
    out: MatrixOut = None,
    json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Convert a transition matrix to another cycle length. The result is always a valid matrix."""
    lengths = parse_cycle_length(from_cycle, "--from-cycle"), parse_cycle_length(to_cycle, "--to-cycle")
    from jaxmarkov.conversion import cycle_lengths
    from jaxmarkov.data import to_json, write_csv
    from jaxmarkov.data.output import check_outputs
    from jaxmarkov.models.matrices import label_matrix

    check_outputs({"--out": out}, inputs=[file])
    result = cycle_lengths.convert(file, *lengths, states=states, block=block, **read_options)
    print_notices(result.notices)
    if out is not None:
        write_csv(label_matrix(result.matrix, result.states), out, index=True, inputs=[file])
    print_text(to_json(result) if json else result.describe())


@add_file_options
def generator(
    file: MatrixFile,
    interval: Annotated[
        str, typer.Option(metavar="LENGTH", help="The time that the counts or matrix span.")
    ] = "1",
    method: Annotated[
        str, typer.Option(metavar="mle|da|wa|qo", help="Maximum likelihood, or a repair.")
    ] = "mle",
    states: Labels = None,
    transitions: Transitions = None,
    block: Block = None,
    out: MatrixOut = None,
    json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Find the intensity matrix behind counts or a transition matrix, and say whether it is exact."""
    interval_length = parse_cycle_length(interval, "--interval")
    from jaxmarkov.conversion import generators
    from jaxmarkov.data import to_json, write_csv
    from jaxmarkov.data.output import check_outputs

    check_outputs({"--out": out}, inputs=[file])
    result = generators.generator(
        file, interval_length, method, states=states, transitions=transitions, block=block, **read_options
    )
    print_notices(result.notices)
    if out is not None:
        write_csv(result.intensity, out, index=True, inputs=[file])
    print_text(to_json(result) if json else result.describe())
    if not result.converged:
        raise typer.Exit(1)
