import sys
from typing import Annotated

import typer

from ferry import _native
from ferry._hardware import DeviceChoice, choose_device, why_no_gpu
from ferry.launch import MAX_RANKS, run_ranks


def demo(
    ranks: Annotated[int, typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="Processes to start.")] = 4,
    device: Annotated[DeviceChoice, typer.Option(help="By default GPUs, where there are some.")] = DeviceChoice.AUTO,
    tokens: Annotated[int, typer.Option(min=1, max=65536, help="Tokens on each rank.")] = 256,
) -> None:
    """Run a real MoE layer over several ranks, and check it against one process."""
    chosen = choose_device(device)
    if device == DeviceChoice.AUTO and chosen == "cpu" and _native.cuda_info().gpus:
        print(f"ferry: running on CPUs: {why_no_gpu()}", file=sys.stderr)
    raise typer.Exit(run_ranks(ranks, [sys.executable, "-m", "ferry.demo", chosen, str(tokens)], mps=chosen == "cuda"))
