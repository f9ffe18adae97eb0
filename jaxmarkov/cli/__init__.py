"""The `jaxmarkov` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import gc
import sys

import typer

from jaxmarkov.cli import (
    convert,
    describe,
    fit,
    fit_discrete,
    fit_nonparametric,
    sample_size,
    simulate,
    study,
    summarize,
)
from jaxmarkov.cli.options import print_text
from jaxmarkov.errors import InputError

app = typer.Typer(
    help="Simulate and estimate Markov models from subjects seen at intervals.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    fit.fit,
    fit_discrete.fit_discrete,
    fit_nonparametric.fit_nonparametric,
    describe.describe,
    convert.convert,
    convert.generator,
    simulate.simulate,
    study.study,
    sample_size.sample_size,
    summarize.summarize,
):
    app.command()(command)


def main() -> None:
    """Run a command. Bad input exits with 2, and a fit that did not converge with 1."""
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    try:
        app(prog_name="jaxmarkov")
    except InputError as error:
        print_text(f"Error: {error}", sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # skips the collection at interpreter exit
