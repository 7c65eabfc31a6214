import os
import shutil
import sys
from typing import Annotated

import typer

from ferry.cli.options import Nodes, check_nodes
from ferry.launch import MAX_RANKS, run_ranks


def run(
    program: Annotated[str, typer.Argument(help="A Python script, or any other program.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to the program.")] = None,
    ranks: Annotated[int, typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="Processes to start.")] = 2,
    module: Annotated[bool, typer.Option("--module", "-m", help="The program is a Python module.")] = False,
    mps: Annotated[bool, typer.Option(help="Share GPUs through a private MPS daemon if ranks outnumber them.")] = True,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Let the other ranks run on if one fails.")] = False,
    nodes: Nodes = 1,
) -> None:
    """Start one process a rank on this host. Each finds its peers with ferry.Group.from_env()."""
    check_nodes(ranks, nodes)
    command = [*_command(program, module), *(arguments or [])]
    raise typer.Exit(run_ranks(ranks, command, mps=mps, keep_going=keep_going, nodes=nodes))


def _command(program: str, module: bool) -> list[str]:
    if module:
        return [sys.executable, "-m", program]
    if os.path.isfile(program):
        is_script = program.endswith(".py") or not os.access(program, os.X_OK)
        return [sys.executable, program] if is_script else [os.path.abspath(program)]
    if shutil.which(program) is None:
        raise typer.BadParameter(f"there is no file {program!r}, and no such program on PATH", param_hint="PROGRAM")
    return [program]
