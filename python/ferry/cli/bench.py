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
        bool, typer.Option("--decode", help="Small batches in the padded layout, and in CUDA graphs on GPUs.")
    ] = False,
    setup: Annotated[
        Setup,
        typer.Option(
            case_sensitive=False,
            help="For ranks that share a GPU. focus: only rank 0 has a full batch, which shows one rank's rate. "
            "own-card: two ranks decode, each library on the SMs that it chooses.",
        ),
    ] = Setup.FULL,
    preset: Annotated[
        Preset | None,
        typer.Option(
            case_sensitive=False, help="The model's shape. By default deepseek-v3, with 128 experts for --decode."
        ),
    ] = None,
    ranks: Annotated[
        int | None, typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="By default 8 on GPUs, 2 on CPUs.")
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            help="On each rank; several, as 64,8. By default 4096 on GPUs, 1024 on CPUs, 128,16,1 for --decode."
        ),
    ] = None,
    hidden: Annotated[int | None, typer.Option(min=1, max=2**24, help="In place of the preset's.")] = None,
    experts: Annotated[int | None, typer.Option(min=1, max=4096, help="In place of the preset's.")] = None,
    topk: Annotated[int | None, typer.Option(min=1, max=32, help="In place of the preset's.")] = None,
    routing: Annotated[
        Routing | None, typer.Option(case_sensitive=False, help="How tokens choose. By default uniform.")
    ] = None,
    loads: Annotated[
        Path | None, typer.Option(help="Tokens choose in proportion to these loads, a file as for ferry balance.")
    ] = None,
    recording: Annotated[
        Path | None, typer.Option(help="Tokens choose these ids, a row for each: .npy, .npz, CSV or JSON.")
    ] = None,
    placement: Annotated[Path | None, typer.Option(help="Time Ferry with this placement too.")] = None,
    layer: Annotated[int | None, typer.Option(min=0, help="Of files that hold several.")] = None,
    column: Column = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    axes: Axes = None,
    layout: Annotated[
        Layout | None, typer.Option(case_sensitive=False, help="By default rank. --decode times every layout.")
    ] = None,
    device: Device = DeviceChoice.AUTO,
    sms: Annotated[
        str | None, typer.Option(help="SMs for each rank on a GPU; several budgets, as 16,8,4. By default 16.")
    ] = None,
    iterations: Annotated[int, typer.Option(min=1, max=10_000, help="Timed calls for each line.")] = 30,
    seed: Seed = 0,
    baselines: Annotated[bool, typer.Option(help="Time PyTorch's and MPI's general collectives too.")] = True,
    peer: Baseline = None,
    api: Annotated[Api, typer.Option(case_sensitive=False, help="Which of the peer's APIs to time.")] = Api.BUFFER,
    flashinfer: Annotated[
        bool, typer.Option("--flashinfer", help="Time the installed FlashInfer's one-sided all-to-all too.")
    ] = False,
    as_json: Json = False,
    plot: Plot = None,
    nodes: Nodes = 1,
    join: Join = False,
    beside_gemm: Annotated[
        bool, typer.Option("--beside-gemm", help="Also time what a round trip costs matrix products on another stream.")
    ] = False,
) -> None:
    """Time dispatch and combine, check their results, and set them beside the copy floor and other libraries."""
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
