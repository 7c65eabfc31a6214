import dataclasses
import importlib.util
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

import ferry
from ferry._hardware import DeviceChoice, choose_device, describe, ranks_on_a_gpu
from ferry.bench import report
from ferry.bench.libraries import available_baselines
from ferry.bench.measure import run_bench
from ferry.bench.plot import plot as draw
from ferry.bench.settings import (
    BARRIER,
    DECODE_SHAPE,
    FLASHINFER,
    OWN_CARD_RANKS,
    OWN_CARD_SHAPE,
    PRESET_SHAPES,
    Api,
    Layout,
    Preset,
    Routing,
    Settings,
    Setup,
)
from ferry.cli.bench_options import Baseline, Seed, baseline_folder, check_topk, numbers, sharing_notes, sm_budgets
from ferry.cli.conflicts import deep_ep_problem
from ferry.cli.files import Axes, Column, Decimal, Plot, Transpose, check_outputs
from ferry.cli.options import Device, Join, Json, Nodes, check_nodes, joined_group
from ferry.cli.replay_options import check_replay, read_replay, shape_of
from ferry.launch import MAX_RANKS


def bench(
    decode: Annotated[
        bool, typer.Option("--decode", help="Time the small batches of decoding, in CUDA graphs on GPUs.")
    ] = False,
    setup: Annotated[
        Setup,
        typer.Option(
            case_sensitive=False,
            help="For ranks that share a GPU, shows what a rank could do on a GPU of its own. With focus, only rank 0 "
            "has a full batch, and the table gains a column of GB/s. own-card implies --decode, with 2 ranks, 64 "
            "experts and --tokens 128,64,16,1, and each library chooses its own SMs.",
        ),
    ] = Setup.FULL,
    preset: Annotated[
        Preset | None,
        typer.Option(
            case_sensitive=False, help="The model's shape. The default is deepseek-v3, with 128 experts for --decode."
        ),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks",
            "-n",
            min=1,
            max=MAX_RANKS,
            help="The number of processes. The default is 8 on GPUs and 2 on CPUs.",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            help="Tokens on each rank: a number, or a list such as 64,8. The default is 4096 on GPUs, 1024 on CPUs, "
            "and 128,16,1 for --decode."
        ),
    ] = None,
    hidden: Annotated[
        int | None, typer.Option(min=1, max=2**24, help="The hidden size, in place of the preset's.")
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=1, max=4096, help="The number of experts, in place of the preset's.")
    ] = None,
    topk: Annotated[
        int | None, typer.Option(min=1, max=32, help="Experts for each token, in place of the preset's.")
    ] = None,
    routing: Annotated[
        Routing | None,
        typer.Option(case_sensitive=False, help="How tokens choose their experts. The default is uniform."),
    ] = None,
    loads: Annotated[
        Path | None,
        typer.Option(
            help="A file of loads, as for ferry balance. Each token draws --topk distinct experts in proportion to "
            "them. A note says if an expert is too hot for that."
        ),
    ] = None,
    recording: Annotated[
        Path | None,
        typer.Option(
            help="A file of expert ids with a row for each token: an engine's recording, .npy, .npz, CSV or JSON. -1 "
            "is no expert. Ranks take consecutive runs of tokens, and a short recording repeats. If it never "
            "names the last experts, pass --experts or --preset. A text file may have a column named layer."
        ),
    ] = None,
    placement: Annotated[
        Path | None,
        typer.Option(
            help="Also time Ferry with the placement in this file, which may be Ferry's or an engine's. All other "
            "lines use the default blocks."
        ),
    ] = None,
    layer: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The layer to take from files that hold several, counted from 0. An engine's placement must have the "
            "same layers as the loads.",
        ),
    ] = None,
    column: Column = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    axes: Axes = None,
    layout: Annotated[
        Layout | None,
        typer.Option(
            case_sensitive=False, help="The layout of the received rows. The default is rank. Not with --decode."
        ),
    ] = None,
    device: Device = DeviceChoice.AUTO,
    sms: Annotated[
        str | None,
        typer.Option(help="SMs for each rank on a GPU: a number, or a list such as 16,8,4. The default is 16."),
    ] = None,
    iterations: Annotated[int, typer.Option(min=1, max=10_000, help="Timed calls for each line.")] = 30,
    seed: Seed = 0,
    baselines: Annotated[bool, typer.Option(help="Time PyTorch's and MPI's general collectives too.")] = True,
    peer: Baseline = None,
    api: Annotated[
        Api,
        typer.Option(
            case_sensitive=False,
            help="Which of the peer's APIs to time. buffer has only the rank layout, and hybrid only the expert "
            "layout. elastic has both, and with --decode its rows are expanded.",
        ),
    ] = Api.BUFFER,
    flashinfer: Annotated[
        bool,
        typer.Option(
            "--flashinfer",
            help="Also time the round trip of FlashInfer's one-sided all-to-all, with the experts' outputs in an "
            "ordinary tensor and in its workspace. Needs GPUs and FlashInfer 0.7.8. If its ranks share a GPU, "
            "the command limits each to its share of the SMs, except with --join.",
        ),
    ] = False,
    as_json: Json = False,
    plot: Plot = None,
    nodes: Nodes = 1,
    join: Join = False,
    beside_gemm: Annotated[
        bool,
        typer.Option(
            "--beside-gemm",
            help="On GPUs, also time how much a large round trip slows a chain of matrix products on another stream.",
        ),
    ] = False,
) -> None:
    """Time and check dispatch and combine beside other libraries.

    \b
    Examples:
      ferry bench --preset qwen3-235b --sms 16,8
      ferry bench --decode --peer ../DeepEP
      ferry bench --loads loads.json --placement plan.json
      srun -N 2 --ntasks-per-node 8 ferry bench --join

    Each call is shown beside a plain copy of the same bytes. Each ratio is
    against the quickest other library whose result was right. On GPUs the table
    also has the host's time for each call, and across nodes the bytes sent over
    the network. The command exits with 1 if a result is wrong or the run ends
    early.

    --decode times every layout. It times the padded layout with ordinary tensors,
    the arena and hooks, and the source layout with and without combine_buffer.
    The expert and rank layouts get a capacity, and the rank layout is also timed
    with the arena. A barrier shows the lowest possible latency, and the window's
    size is printed. On GPUs each line is the better of two CUDA graphs, of 20 and
    of 100 calls.

    The baselines are an all-gather with a reduce-scatter, except with --setup
    focus or --layout expert. On GPUs they use NCCL, which needs a GPU for each
    rank, or version 2.30 with NCCL_MULTI_RANK_GPU_ENABLE=1. On CPUs they include
    all_to_all_single and MPI_Alltoallv, and --decode has none.

    --peer times that package's rank layout, or with --decode its low-latency
    calls. If the package is not Ferry's, then Ferry's deep_ep is timed beside it,
    except with --join.

    --loads, --recording and --placement replay a real workload. The files give
    the number of experts, a recording gives the top-k, and a placement the number
    of ranks. The busiest rank's load is printed under the table, and --json has
    every rank's in rank_slots. No experts run, so the times leave out what a
    better balance saves in them.
    """
    chosen = choose_device(device)
    on_gpu, own_card = chosen == "cuda", setup == Setup.OWN_CARD
    decode |= own_card
    if setup == Setup.FOCUS and placement:
        raise typer.BadParameter("focus keeps the experts in blocks; drop one of the two", param_hint="--placement")
    if beside_gemm and (decode or not on_gpu):
        raise typer.BadParameter("it times large batches on GPUs; drop it", param_hint="--beside-gemm")
    if routing and (loads or recording):
        raise typer.BadParameter("the file sets the routing; drop one of the two", param_hint="--routing")
    reading = {"experts": experts, "column": column, "decimal": decimal, "transpose": transpose, "axes": axes}
    replay, file_notes = read_replay(loads, recording, placement, layer, ranks, **reading)
    check_outputs({"--plot": plot}, [loads, recording, placement])
    group = joined_group(ranks, nodes) if join else None
    check_nodes(ranks, nodes)
    usual_ranks = replay.placement.ranks if replay.placement else OWN_CARD_RANKS if own_card else 8 if on_gpu else 2
    ranks = group.size if group else ranks or usual_ranks
    decode_shape = OWN_CARD_SHAPE if own_card else DECODE_SHAPE
    usual_shape = decode_shape if decode and not preset else PRESET_SHAPES[preset or Preset.DEEPSEEK_V3]
    usual_hidden, usual_experts, usual_topk = usual_shape
    file_experts, file_topk = shape_of(replay, usual_experts if preset else None)
    experts, topk = experts or file_experts or usual_experts, topk or file_topk or usual_topk
    if decode and layout:
        raise typer.BadParameter("--decode times every layout; drop one of the two", param_hint="--layout")
    layout = layout or (Layout.EXPERT if api == Api.HYBRID else Layout.RANK)
    _check_api(api, peer, layout, decode)
    if flashinfer:
        _check_flashinfer(on_gpu, layout, nodes)
    usual_tokens = "128,64,16,1" if own_card else "128,16,1" if decode else "4096" if on_gpu else "1024"
    batches = numbers(usual_tokens if tokens is None else tokens, "--tokens")
    check_topk(topk, experts)
    ranks_here = _ranks_on_this_host(group) if group else ranks
    budgets = [] if own_card and sms is None else sm_budgets("16" if sms is None else sms, ranks_here, on_gpu)
    settings = Settings(
        device=chosen,
        ranks=ranks,
        batches=batches,
        decode=decode,
        hidden=hidden or usual_hidden,
        experts=experts,
        topk=topk,
        routing="loads" if loads else "recorded" if recording else (routing or Routing.UNIFORM).value,
        layout="padded" if decode else layout.value,
        sms=budgets,
        iterations=iterations,
        seed=seed,
        baselines=[],
        peer=baseline_folder(peer) if peer else None,
        api=api.value,
        nodes=nodes,
        beside_gemm=beside_gemm,
        loads=str(loads) if loads else None,
        recording=str(recording) if recording else None,
        placement=str(placement) if placement else None,
        layer=layer,
        setup=setup.value,
    )
    share_a_gpu = on_gpu and ranks_on_a_gpu(ranks_here) > 1
    libraries, notes = available_baselines(settings, join, share_a_gpu) if baselines else ([], [])
    settings = dataclasses.replace(settings, baselines=[*libraries, *[FLASHINFER] * flashinfer])
    notes += sharing_notes(ranks_here, on_gpu) + file_notes + check_replay(replay, settings)
    hardware = describe(chosen, ranks_here)

    if not join:
        print(f"Starting {ranks} ranks", file=sys.stderr)
    runner = run_bench(settings, replay, join, _own_deep_ep_beside(settings.peer))
    measurements = runner.records
    if group and group.rank > 0:
        return
    notes += dict.fromkeys(each.network for each in measurements if each.network)
    notes += runner.notes
    if as_json:
        print(report.versioned_json(hardware, notes, settings=settings, measurements=measurements))
    elif measurements:
        report.print_table(settings, hardware, measurements, notes)
    if plot and any(each.call != BARRIER for each in measurements):
        draw(settings, hardware, measurements, plot)
        print(f"Wrote {plot}", file=sys.stderr)
    raise typer.Exit(runner.exit_code)


def _ranks_on_this_host(group: ferry.Group) -> int:
    host = socket.gethostname().encode()
    return group.all_gather(host).count(host)


def _own_deep_ep_beside(peer: str | None) -> str | None:
    """The folder of Ferry's deep_ep, if the peer is another and Ferry's is intact."""
    own = str(Path(ferry.__file__).resolve().parents[1])
    return own if peer not in (None, own) and not deep_ep_problem() else None


def _check_flashinfer(on_gpu: bool, layout: Layout, nodes: int) -> None:
    if not on_gpu or layout != Layout.RANK or nodes > 1:
        raise typer.BadParameter("it needs GPUs, one node and the rank layout; drop it", param_hint="--flashinfer")
    if importlib.util.find_spec("flashinfer") is None:
        raise typer.BadParameter("it is not installed; run `pip install flashinfer-python`", param_hint="--flashinfer")


def _check_api(api: Api, peer: Path | None, layout: Layout, decode: bool) -> None:
    if api != Api.BUFFER and not peer:
        raise typer.BadParameter("it chooses among a peer's APIs; name the peer with --peer", param_hint="--api")
    if api == Api.BUFFER and peer and layout != Layout.RANK:
        raise typer.BadParameter("deep_ep's Buffer has only the rank layout; use --layout rank", param_hint="--peer")
    if api == Api.HYBRID and (decode or layout != Layout.EXPERT):
        raise typer.BadParameter("HybridEPBuffer is timed in the expert layout, without --decode", param_hint="--api")
