"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

import ferry
from ferry._hardware import DeviceChoice
from ferry.launch import MAX_NODE_RANKS, MAX_RANKS
from ferry.launch.failures import failure_to_report

Device = Annotated[DeviceChoice, typer.Option(help="Where to run. auto takes GPUs if there are any.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
Nodes = Annotated[
    int,
    typer.Option(
        min=1,
        max=MAX_RANKS,
        help="Simulate this many nodes on this host, with consecutive ranks on each. They talk over UCX.",
    ),
]
Join = Annotated[
    bool,
    typer.Option(
        "--join",
        help="Run as one rank of a job that torchrun, srun or mpirun started, on any hosts. If all ranks fail within "
        "5 s, one message gives the first cause. Otherwise each failing rank prints its own.",
    ),
]


def check_nodes(ranks: int | None, nodes: int) -> None:
    if ranks is not None and ranks > nodes * MAX_NODE_RANKS:
        raise typer.BadParameter(
            f"a node holds at most {MAX_NODE_RANKS}; for {ranks}, pass --nodes {-(-ranks // MAX_NODE_RANKS)} or more",
            param_hint="--ranks",
        )


def joined_group(ranks: int | None, nodes: int) -> ferry.Group:
    if ranks is not None or nodes != 1:
        raise typer.BadParameter("the launcher sets the ranks and nodes; drop --ranks and --nodes", param_hint="--join")
    return ferry.Group.from_env()


def failing_once(command: Callable[..., None]) -> Callable[..., None]:
    """With --join every rank runs the command, and only one reports an error that they all meet."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except Exception as error:
            if not options["join"] or isinstance(error, typer.Exit):
                raise
            is_usage = isinstance(error, typer.BadParameter)
            if (failure := failure_to_report(error)) is None:
                raise typer.Exit(2 if is_usage else 1) from None
            raise error if is_usage else ferry.Error(failure.message) from None

    return run
