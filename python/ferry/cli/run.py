import os
import shutil
import sys
from typing import Annotated

import typer

from ferry.cli.options import Nodes, check_nodes
from ferry.launch import MAX_RANKS, run_ranks


def run(
    program: Annotated[str, typer.Argument(help="A Python script, or any other program.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The program's arguments. Put Ferry's own options before the program.")
    ] = None,
    ranks: Annotated[
        int,
        typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="The number of processes, at most 72 for each node."),
    ] = 2,
    module: Annotated[bool, typer.Option("--module", "-m", help="The program is a Python module.")] = False,
    mps: Annotated[
        bool,
        typer.Option(
            help="Share GPUs through a private MPS daemon if ranks outnumber them, unless CUDA_MPS_PIPE_DIRECTORY "
            "is set."
        ),
    ] = True,
    keep_going: Annotated[
        bool,
        typer.Option(
            "--keep-going", help="Let the other ranks run on if one fails. The exit code is still that rank's."
        ),
    ] = False,
    nodes: Nodes = 1,
) -> None:
    """Start a program once for each rank, on this host.

    \b
    Examples:
      ferry run -n 4 train.py --steps 100
      ferry run -n 4 --nodes 2 -m my_package.serve

    Each rank finds its peers with ferry.Group.from_env(). The variables that
    torch.distributed needs are set too. MASTER_PORT stays reserved for the job,
    so a server of your own on that port must set SO_REUSEADDR.

    Each rank gets its own GPU. After "import ferry", PyTorch starts on GPU number
    LOCAL_RANK modulo the number of GPUs, and torch.cuda.set_device chooses
    another. Import Ferry before the first CUDA call, or the rank stays on GPU 0.
    PyTorch keeps a current GPU for each thread, and Ferry sets it in the thread
    that starts CUDA.

    If a rank fails, the command ends the others and exits with that rank's code.
    After a failure or Ctrl-C, the ranks get 5 s to end by themselves. If the
    command is killed, the ranks, all their child processes and the MPS daemon end
    at once.
    """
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
