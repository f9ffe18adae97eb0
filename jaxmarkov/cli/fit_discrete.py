"""`jaxmarkov fit-discrete`: a one-cycle transition matrix with intervals."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxmarkov.cli.convert import Block, Labels, MatrixOut, Transitions, parse_cycle_length
from jaxmarkov.cli.options import (
    DataFile,
    Json,
    State,
    Subject,
    Time,
    add_table_options,
    print_notices,
    print_text,
)
from jaxmarkov.errors import InputError

if TYPE_CHECKING:
    from jaxmarkov.discrete.result import DiscreteFit


def _run_tests(fit: "DiscreteFit") -> dict[str, Any]:
    """Run the tests that the data allow, and print the cause for each of the others."""
    tests = {
        "order_0_vs_1": lambda: fit.test_order(0),
        "order_1_vs_2": fit.test_order,
        "time": fit.test_time,
    }
    results = {}
    for name, test in (tests | ({"groups": fit.test_groups} if fit.groups else {})).items():
        try:
            results[name] = test()
        except InputError as error:
            print_notices([str(error)])
    return results


@add_table_options
def fit_discrete(
    file: DataFile,
    subject: Subject = None,
    time: Time = None,
    state: State = None,
    cycle: Annotated[
        str | None,
        typer.Option(metavar="LENGTH", help="Length of a cycle (years, for dates): 1 by default."),
    ] = None,
    counts: Annotated[
        int | None,
        typer.Option(metavar="CYCLES", help="FILE is a matrix of counts that span this many cycles."),
    ] = None,
    block: Block = None,
    states: Labels = None,
    transitions: Transitions = None,
    absorbing: Annotated[
        str | None, typer.Option(metavar="STATES", help="States that cannot be left.")
    ] = None,
    prior: Annotated[
        float, typer.Option(metavar="COUNT", help="Pseudo-count for each allowed transition.")
    ] = 0.0,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also fit each of these groups.")
    ] = None,
    round_gaps: Annotated[bool, typer.Option("--round-gaps", help="Round gaps to whole cycles.")] = False,
    observation: Annotated[
        str | None, typer.Option(metavar="panel", help="Take the starts and stops of a table as visits.")
    ] = None,
    bootstrap: Annotated[int, typer.Option(metavar="N", help="Take the intervals from N refits.")] = 0,
    seed: Annotated[int, typer.Option(help="Seed of the bootstrap.")] = 0,
    level: Annotated[float, typer.Option(help="Coverage of the intervals.")] = 0.95,
    tests: Annotated[bool, typer.Option("--tests", help="Test the order, and homogeneity.")] = False,
    out: MatrixOut = None,
    intervals: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each entry with its interval to this CSV file.")
    ] = None,
    json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Estimate a one-cycle transition matrix. For rating histories, --snapshots 1 is the cohort method."""
    cycle_length = None if cycle is None else parse_cycle_length(cycle, "--cycle")
    import pandas as pd

    from jaxmarkov.data import to_json, to_json_value, write_csv
    from jaxmarkov.data.output import check_outputs
    from jaxmarkov.discrete import api

    check_outputs({"--out": out, "--intervals": intervals}, inputs=[file])
    if block is not None and counts is None:
        raise InputError("--block selects a matrix of counts, so it needs --counts.")
    source: dict[str, Any] = {"data": file} if counts is None else {"counts": {counts: file}, "block": block}
    if observation is not None:
        source["observation"] = observation
    fit = api.fit_discrete(
        **source,
        **read_options,
        subject=subject,
        time=time,
        state=state,
        cycle=cycle_length,
        states=states,
        transitions=transitions,
        absorbing=absorbing,
        prior=prior,
        group=group,
        round_gaps=round_gaps,
    )
    documents = []
    texts = []
    tables = []
    for name, group_fit in [(None, fit), *fit.groups.items()]:
        estimate = (group_fit.bootstrap(bootstrap, seed=seed) if bootstrap else group_fit).transition_matrix(
            level=level
        )
        heading = "" if name is None else f"Group {name}: "
        notices = group_fit.notices + estimate.notices
        print_notices(heading + notice for notice in notices)
        interval_fields = {
            "se": estimate.se,
            "lower": estimate.lower,
            "upper": estimate.upper,
            "level": level,
            "notices": notices,
        }
        documents.append(group_fit.to_dict() | to_json_value(interval_fields))
        texts.append(heading + group_fit.describe(estimate))
        tables.append(estimate.to_frame().assign(group=name) if fit.groups else estimate.to_frame())
    test_results = _run_tests(fit) if tests else {}
    if out is not None:
        write_csv(fit.matrix, out, index=True, inputs=[file])
    if intervals is not None:
        write_csv(pd.concat(tables), intervals, inputs=[file])
    extra_fields = {
        "groups": dict(zip(fit.groups, documents[1:], strict=True)),
        "tests": {name: dataclasses.asdict(result) for name, result in test_results.items()},
    }
    print_text(
        to_json(documents[0] | extra_fields)
        if json
        else "\n\n".join([*texts, *map(repr, test_results.values())])
    )
    if not all(group_fit.converged for group_fit in (fit, *fit.groups.values())):
        raise typer.Exit(1)
