import sys
from typing import Annotated

import typer

from ferry._hardware import DeviceChoice, choose_device, describe
from ferry.bench.report import versioned_json
from ferry.bench.settings import Routing
from ferry.bench.sweep import report
from ferry.bench.sweep.grid import Grid
from ferry.bench.sweep.measure import run_sweep
from ferry.cli.bench_options import Baseline, Seed, baseline_folder, check_topk, numbers, sharing_notes, sm_budgets
from ferry.cli.files import Plot, check_outputs
from ferry.cli.options import Device, Json
from ferry.launch import MAX_NODE_RANKS


def sweep(
    ranks: Annotated[
        str | None,
        typer.Option("--ranks", "-n", help="A list of group sizes. The default is 2,4,8 on GPUs and 2 on CPUs."),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            help="A list of tokens on each rank. The default is 1,4,16 and so on, up to 16384 on GPUs and 1024 on CPUs."
        ),
    ] = None,
    hidden: Annotated[str, typer.Option(help="A list of hidden sizes.")] = "2048,2880,4096,7168,8192",
    routing: Annotated[
        list[Routing] | None,
        typer.Option(
            case_sensitive=False,
            help="How tokens choose their experts. Repeat the option for several. The default is uniform and skewed.",
        ),
    ] = None,
    experts: Annotated[
        int, typer.Option(min=1, max=4096, help="The number of experts. Decoding uses at most 128.")
    ] = 256,
    topk: Annotated[int, typer.Option(min=1, max=32, help="Experts for each token.")] = 8,
    device: Device = DeviceChoice.AUTO,
    sms: Annotated[int, typer.Option(min=1, help="SMs for each rank on a GPU.")] = 16,
    iterations: Annotated[
        int,
        typer.Option(
            min=1,
            max=10_000,
            help="Timed calls for each shape. Batches of under 4096 tokens get up to eight times as many, in each of "
            "five turns with the peer.",
        ),
    ] = 7,
    seed: Seed = 0,
    peer: Baseline = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time the calls over a grid of shapes, on one node.

    \b
    Examples:
      ferry sweep --hidden 4096,7168 --tokens 16,1024
      ferry sweep --peer ../DeepEP --plot sweep.png

    For each shape it times a dispatch and a combine in the rank layout, and for
    up to 128 tokens a decoding round trip. It checks every result, and exits with
    1 if one is wrong or the run ends early. The JSON also has the rows moved and
    the memory used. On GPUs, a --peer is left out of shapes that DeepEP's kernels
    are not built for.
    """
    chosen = choose_device(device)
    on_gpu = chosen == "cuda"
    check_outputs({"--plot": plot}, [])
    check_topk(topk, experts)
    sizes = numbers(ranks, "--ranks") if ranks is not None else [2, 4, 8] if on_gpu else [2]
    if max(sizes) > MAX_NODE_RANKS:
        raise typer.BadParameter(
            f"a sweep runs on one node, which holds at most {MAX_NODE_RANKS}", param_hint="--ranks"
        )
    usual_tokens = [4**power for power in range(8 if on_gpu else 6)]
    grid = Grid(
        device=chosen,
        ranks=sizes,
        hidden=numbers(hidden, "--hidden"),
        routings=[each.value for each in dict.fromkeys(routing or (Routing.UNIFORM, Routing.SKEWED))],
        tokens=usual_tokens if tokens is None else sorted(numbers(tokens, "--tokens")),
        experts=experts,
        topk=topk,
        sms=sm_budgets(str(sms), max(sizes), on_gpu),
        iterations=iterations,
        seed=seed,
        peer=baseline_folder(peer) if peer else None,
    )
    hardware, notes = describe(chosen, max(sizes)), sharing_notes(max(sizes), on_gpu)
    runner = run_sweep(grid)
    points = runner.records
    notes += runner.notes
    if as_json:
        print(versioned_json(hardware, notes, grid=grid, points=points))
    elif points:
        report.print_tables(grid, hardware, points, notes)
    if plot and points:
        report.plot(grid, hardware, points, plot)
        print(f"Wrote {plot}", file=sys.stderr)
    raise typer.Exit(runner.exit_code)
