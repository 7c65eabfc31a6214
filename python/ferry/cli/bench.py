import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

import ferry
from ferry import _native
from ferry._hardware import DeviceChoice, choose_device, describe
from ferry.bench import report, runner
from ferry.bench.plot import plot as draw
from ferry.bench.settings import BARRIER, DECODE_SHAPE, PRESET_SHAPES, Api, Layout, Preset, Routing, Settings
from ferry.cli.files import Column, Decimal, Plot, Transpose, check_outputs
from ferry.cli.options import Join, Nodes, check_nodes, joined_group
from ferry.cli.replay_options import ReplayOptions, shape_of
from ferry.launch import MAX_RANKS

_SHARED_GPU_NOTE = "The ranks shared a GPU, so these figures show the kernels' efficiency, not a link's speed."


def bench(
    decode: Annotated[
        bool, typer.Option("--decode", help="Small batches in the padded layout, and in CUDA graphs on GPUs.")
    ] = False,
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
    layout: Annotated[
        Layout | None, typer.Option(case_sensitive=False, help="By default rank. --decode times every layout.")
    ] = None,
    device: Annotated[DeviceChoice, typer.Option(help="By default GPUs, where there are some.")] = DeviceChoice.AUTO,
    sms: Annotated[str, typer.Option(help="SMs for each rank on a GPU; several budgets, as 16,8,4.")] = "16",
    iterations: Annotated[int, typer.Option(min=1, max=10_000, help="Timed calls for each line.")] = 30,
    seed: Annotated[int, typer.Option(min=0, help="For the routing and the rows.")] = 0,
    baselines: Annotated[bool, typer.Option(help="On CPUs, time all_to_all_single and MPI_Alltoallv too.")] = True,
    peer: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder with a deep_ep package to time too.")
    ] = None,
    api: Annotated[Api, typer.Option(case_sensitive=False, help="Which of the peer's APIs to time.")] = Api.BUFFER,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    plot: Plot = None,
    nodes: Nodes = 1,
    join: Join = False,
) -> None:
    """Time dispatch and combine, check their results, and set them beside the copy floor and other libraries."""
    chosen = choose_device(device)
    on_gpu = chosen == "cuda"
    if routing and (loads or recording):
        raise typer.BadParameter("the file sets the routing; drop one of the two", param_hint="--routing")
    files = ReplayOptions(loads, recording, placement, layer, column, decimal, transpose)
    replay, file_notes = files.read(experts)
    check_outputs({"--plot": plot}, [loads, recording, placement])
    group = joined_group(ranks, nodes) if join else None
    check_nodes(ranks, nodes)
    usual_ranks = replay.placement.ranks if replay.placement else 8 if on_gpu else 2
    ranks = group.size if group else ranks or usual_ranks
    usual_shape = DECODE_SHAPE if decode and not preset else PRESET_SHAPES[preset or Preset.DEEPSEEK_V3]
    their_experts, their_topk = shape_of(replay, usual_shape[1] if preset else None)
    chosen_shape = (hidden, experts or their_experts, topk or their_topk)
    shape = [given or usual for given, usual in zip(chosen_shape, usual_shape, strict=True)]
    if decode and layout:
        raise typer.BadParameter("--decode times every layout; drop one of the two", param_hint="--layout")
    layout = layout or (Layout.EXPERT if api == Api.HYBRID else Layout.RANK)
    _check_api(api, peer, layout, decode)
    usual_tokens = "128,16,1" if decode else "4096" if on_gpu else "1024"
    batches = _numbers(usual_tokens if tokens is None else tokens, "--tokens")
    if shape[2] > shape[1]:
        raise typer.BadParameter(f"a token cannot choose {shape[2]} of {shape[1]} experts", param_hint="--topk")
    ranks_here = _ranks_on_this_host(group) if group else ranks
    budgets = _budgets(sms, ranks_here, on_gpu)
    libraries, notes = runner.available_baselines(join, nodes) if baselines and not (on_gpu or decode) else ([], [])
    if on_gpu and ranks_here > len(_native.cuda_info().gpus):
        notes.append(_SHARED_GPU_NOTE)
    settings = Settings(
        device=chosen,
        ranks=ranks,
        batches=batches,
        decode=decode,
        hidden=shape[0],
        experts=shape[1],
        topk=shape[2],
        routing="loads" if loads else "recorded" if recording else (routing or Routing.UNIFORM).value,
        layout="padded" if decode else layout.value,
        sms=budgets,
        iterations=iterations,
        seed=seed,
        baselines=libraries,
        peer=_peer_folder(peer) if peer else None,
        api=api.value,
        nodes=nodes,
        loads=str(loads) if loads else None,
        recording=str(recording) if recording else None,
        placement=str(placement) if placement else None,
        layer=layer,
    )
    notes += file_notes + files.check(replay, settings)

    if not join:
        print(f"Starting {ranks} ranks", file=sys.stderr)
    measurements, complete = runner.measure(settings, replay, join)
    if group and group.rank > 0:
        return
    notes += dict.fromkeys(each.network for each in measurements if each.network)
    if not complete:
        notes.append("The run ended early; the messages above say why.")
    if as_json:
        print(report.as_json(settings, describe(chosen, ranks_here), measurements, notes))
    elif measurements:
        report.print_table(settings, describe(chosen, ranks_here), measurements, notes)
    if plot and any(each.call != BARRIER for each in measurements):
        draw(settings, describe(chosen, ranks_here), measurements, plot)
        print(f"Wrote {plot}", file=sys.stderr)
    raise typer.Exit(0 if complete and all(each.correct for each in measurements) else 1)


def _ranks_on_this_host(group: ferry.Group) -> int:
    host = socket.gethostname().encode()
    return group.all_gather(host).count(host)


def _numbers(given: str, option: str) -> list[int]:
    words = given.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise typer.BadParameter(f"{given!r} is not a list of positive numbers, such as 16,8,4", param_hint=option)
    return list(dict.fromkeys(map(int, words)))


def _budgets(sms: str, ranks: int, on_gpu: bool) -> list[int]:
    wanted = _numbers(sms, "--sms")
    if not on_gpu:
        return []
    # Ferry would clamp a larger budget, and the table would then name the wrong one.
    gpus = _native.cuda_info().gpus
    most = _native.most_sms(gpus[0].sms, -(-ranks // len(gpus)))
    return sorted({min(each, most) for each in wanted}, reverse=True)


def _check_api(api: Api, peer: Path | None, layout: Layout, decode: bool) -> None:
    if api != Api.BUFFER and not peer:
        raise typer.BadParameter("it chooses among a peer's APIs; name the peer with --peer", param_hint="--api")
    if api == Api.BUFFER and peer and layout != Layout.RANK:
        raise typer.BadParameter("deep_ep's Buffer has only the rank layout; use --layout rank", param_hint="--peer")
    if api == Api.HYBRID and (decode or layout != Layout.EXPERT):
        raise typer.BadParameter("HybridEPBuffer is timed in the expert layout, without --decode", param_hint="--api")


def _peer_folder(peer: Path) -> str:
    for folder in (peer.resolve(), peer.resolve().parent):
        if (folder / "deep_ep" / "__init__.py").is_file() and peer.resolve() in (folder, folder / "deep_ep"):
            return str(folder)
    raise typer.BadParameter(
        f"{peer} holds no deep_ep/__init__.py; name the folder where it was built", param_hint="--peer"
    )
