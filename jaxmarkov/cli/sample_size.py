"""`jaxmarkov sample-size`: search for the number of subjects that gives a study's tests a power."""

from typing import Annotated

import typer

from jaxmarkov.cli.options import Json, print_text
from jaxmarkov.cli.study import (
    Scheduler,
    Seed,
    Threads,
    keep_client_on_cpu,
    read_search_options,
    read_settings,
)


def sample_size(
    source: Annotated[str, typer.Argument(metavar="STUDY", help="A study's TOML file.")],
    power: Annotated[
        float | None, typer.Option(metavar="PROPORTION", help="The required power [default: 0.8].")
    ] = None,
    max_subjects: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The largest size to try [default: 100000].")
    ] = None,
    replicates: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Replicates in each final run [default: 1000].")
    ] = None,
    seed: Seed = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Find by simulation the number of subjects that gives a power."""
    keep_client_on_cpu(scheduler)
    settings = read_settings(source)[0] | read_search_options(source)
    settings.pop("target_mcse", None)  # it applies to the file's study
    overrides = {"power": power, "max_subjects": max_subjects, "replicates": replicates, "seed": seed}
    settings |= {name: value for name, value in overrides.items() if value is not None}

    from jaxmarkov.data import to_json
    from jaxmarkov.study.sample_size import find_sample_size

    result = find_sample_size(**settings, threads=threads, client=scheduler)
    print_text(to_json(result.to_dict()) if as_json else repr(result))
