"""The `ferry` command: one module for each subcommand."""

import sys
from typing import Annotated

import typer

import ferry
from ferry import _native
from ferry.cli import balance, bench, demo, doctor, run, status, sweep, trace
from ferry.cli.options import failing_once
from ferry.launch.failures import say

# Typer's boxed help leaves an option's text a quarter of the line.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(failing_once(demo.demo))
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(failing_once(bench.bench))
app.command()(sweep.sweep)
app.command()(balance.balance)
app.command()(failing_once(doctor.doctor))
app.command()(status.status)
app.command()(trace.trace)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ferry {ferry.__version__}")
        raise typer.Exit


@app.callback()
def _ferry(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Expert-parallel dispatch and combine for Mixture-of-Experts models.

    Start with "ferry doctor" to check this machine, and "ferry demo" to run a
    layer. Each command has its own --help. "python -m ferry" is the same as
    "ferry".
    """


def main() -> None:
    _native.reserve_standard_streams()
    try:
        app(prog_name="ferry")
    except ferry.Error as error:
        say(str(error))
        sys.exit(1)
