"""Options that several commands share."""

from typing import Annotated

import typer

import ferry
from ferry.launch import MAX_NODE_RANKS, MAX_RANKS

Nodes = Annotated[
    int, typer.Option(min=1, max=MAX_RANKS, help="Have this host stand in for so many nodes, which talk over UCX.")
]
Join = Annotated[
    bool, typer.Option("--join", help="Be one rank of the job that torchrun, srun or mpirun started, on any hosts.")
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
