import sys
from typing import Annotated

import typer

from ferry import _native
from ferry._hardware import DeviceChoice, choose_device, why_no_gpu
from ferry.cli.options import Device, Join, Nodes, check_nodes, joined_group
from ferry.demo import main as run_layer
from ferry.launch import MAX_RANKS, run_ranks


def demo(
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="The number of processes. The default is 4."),
    ] = None,
    device: Device = DeviceChoice.AUTO,
    tokens: Annotated[int, typer.Option(min=1, max=65536, help="Tokens on each rank.")] = 256,
    nodes: Nodes = 1,
    join: Join = False,
) -> None:
    """Run an MoE layer over several ranks, and check the result.

    \b
    Examples:
      ferry demo
      ferry demo --device cpu -n 4 --nodes 2
      srun -N 2 --ntasks-per-node 8 ferry demo --join

    It prints each rank's experts, the rows that it received and its largest
    error. It exits with 1 if a rank's result is wrong, or differs in a second
    run. On CPUs it needs no PyTorch.
    """
    chosen = choose_device(device)
    if device == DeviceChoice.AUTO and chosen == "cpu" and _native.cuda_info().gpus:
        print(f"ferry: running on CPUs: {why_no_gpu()}", file=sys.stderr)
    if join:
        joined_group(ranks, nodes)
        raise typer.Exit(run_layer(chosen, tokens))
    check_nodes(ranks, nodes)
    command = [sys.executable, "-m", "ferry.demo", chosen, str(tokens)]
    raise typer.Exit(run_ranks(ranks or 4, command, mps=chosen == "cuda", nodes=nodes))
