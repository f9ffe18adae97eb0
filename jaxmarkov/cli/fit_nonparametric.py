"""`jaxmarkov fit-nonparametric`: Aalen-Johansen and Nelson-Aalen curves."""

from typing import Annotated, Any

import typer

from jaxmarkov.cli.convert import Labels, Transitions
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


@add_table_options
def fit_nonparametric(
    file: DataFile,
    subject: Subject = None,
    time: Time = None,
    state: State = None,
    states: Labels = None,
    transitions: Transitions = None,
    observation: Annotated[
        str | None, typer.Option(metavar="exact", help="Confirm that the rows time every transition.")
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Estimate each of these groups.")] = None,
    start: Annotated[str | None, typer.Option(metavar="TIME", help="Time origin, or its date.")] = None,
    times: Annotated[
        str | None, typer.Option(metavar="T1,T2", help="Values of the time column to report.")
    ] = None,
    landmark: Annotated[
        str | None, typer.Option(metavar="TIME", help="Add transition probabilities from this time.")
    ] = None,
    weights: Annotated[str | None, typer.Option(metavar="COLUMN", help="Each subject's weight.")] = None,
    weight_type: Annotated[
        str | None, typer.Option(metavar="frequency|sampling", help="What a weight stands for.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Independent units, for the standard errors.")
    ] = None,
    time_unit: Annotated[str | None, typer.Option(metavar="UNIT", help="Unit of time, such as days.")] = None,
    level: Annotated[float, typer.Option(help="Coverage of the intervals.")] = 0.95,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the occupancy at every event time as CSV.")
    ] = None,
    json: Json = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Estimate occupancy, restricted means and cumulative hazards from exactly timed transitions."""
    from jaxmarkov.data import to_json, write_csv
    from jaxmarkov.data.output import check_outputs
    from jaxmarkov.nonparametric import api
    from jaxmarkov.results.rendering import render_text

    check_outputs({"--out": out}, inputs=[file])
    fit = api.fit_nonparametric(
        file,
        subject=subject,
        time=time,
        state=state,
        states=states,
        transitions=transitions,
        observation=observation,
        by=by,
        start=start,
        weights=weights,
        weight_type=weight_type,
        cluster=cluster,
        time_unit=time_unit,
        **read_options,
    )
    print_notices(fit.notices)
    values = fit.summary_times if times is None else fit.parse_times(times)
    extra = {}
    if landmark is not None:
        later = values[values >= fit.parse_times([landmark])[0]]
        extra["transition_matrix"] = fit.transition_matrix(later, start=landmark, level=level)
    if out is not None:
        write_csv(fit.occupancy(level=level).to_frame(), out, inputs=[file])
    if json:
        print_text(to_json(fit.to_dict(values, level=level) | {k: v.to_dict() for k, v in extra.items()}))
        return
    estimates = [
        fit.length_of_stay(values, level=level),
        fit.compute_cumulative_hazard(values, level=level),
        *extra.values(),
    ]
    print_text("\n\n".join([render_text(fit.tabulate_times(values, level)), *map(repr, estimates)]))
