import enum
import json
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ferry.balance import export_placements, moves, plan, read_loads, read_placements, save_placements
from ferry.balance.drawing import Change, relative_loads
from ferry.balance.engine_placements import ENGINES, check_name
from ferry.balance.layer_matching import matched_layers
from ferry.balance.layer_numbers import MAX_LAYERS
from ferry.balance.planning import TOLERANCE
from ferry.balance.topology import usable_ranks
from ferry.cli.files import Axes, Column, Decimal, Plot, Transpose, check_outputs
from ferry.cli.options import Json
from ferry.errors import InvalidValue
from ferry.placement import MAX_RANKS, MAX_SEATS, Placement

_REPORT_VERSION = 1


class Format(str, enum.Enum):
    FERRY = "ferry"
    VLLM = "vllm"
    SGLANG = "sglang"
    TENSORRT_LLM = "tensorrt-llm"


def balance(
    loads: Annotated[
        list[Path],
        typer.Argument(help="Files with each expert's load, or with a recorded routing. They are added up."),
    ],
    ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks", "-n", min=1, max=MAX_RANKS, help="The number of ranks. Not needed if --current gives it."
        ),
    ] = None,
    spare: Annotated[
        int | None, typer.Option(min=0, max=MAX_SEATS, help="Seats for replicas, on all ranks together. By default 0.")
    ] = None,
    seats: Annotated[
        str | None, typer.Option(help="In place of --spare: the seats on every rank, or on each, as 9,9,8,8.")
    ] = None,
    current: Annotated[
        Path | None,
        typer.Option(
            help="The placement in use, Ferry's or an engine's, so that few experts move. Ferry's file of one layer "
            "serves for all layers. If both files number their layers, they are paired by number, and a layer with "
            "no load is not balanced. Without this option, 'before' is the default placement."
        ),
    ] = None,
    without: Annotated[
        str | None,
        typer.Option(
            help="Ranks that are lost or leaving, as 2,5. An engine's file has only the others, in their order."
        ),
    ] = None,
    nodes: Annotated[
        str | None, typer.Option(help="The number of equal nodes, or each rank's node, as 0,0,1,1.")
    ] = None,
    groups: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_SEATS, help="The number of expert groups. Each stays within a node. Needs --nodes."
        ),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, max=1, help="With --current, the fraction of balance to give up for fewer moves.")
    ] = TOLERANCE,
    equal_shares: Annotated[
        bool, typer.Option("--equal-shares", help="Replicas share tokens equally and fill the seats, as engines need.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The file to write. By default ferry-placement.json, or with the engine's suffix."
        ),
    ] = None,
    file_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="By default vllm for an output named .npz, tensorrt-llm for .yaml or .yml, and otherwise ferry. An "
            "engine's format implies --equal-shares, and needs the same number of seats on every rank.",
        ),
    ] = None,
    first_layer: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_LAYERS - 1,
            help="The model's number for the first layer of the loads, with dense layers counted: 3 for DeepSeek-V3's "
            "first MoE layer. By default the file's own, or 0.",
        ),
    ] = None,
    plot: Plot = None,
    layer: Annotated[
        int | None,
        typer.Option(min=0, help="The layer to draw, counted from 0. By default the one that was least even."),
    ] = None,
    experts: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_SEATS, help="The number of experts, if the file omits the last ones or is ambiguous."
        ),
    ] = None,
    column: Column = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    axes: Axes = None,
    as_json: Json = False,
) -> None:
    """Plan a placement and replicas that even out the ranks' loads.

    It adds up the files, plans every layer, writes the placements, and draws each
    rank's load before and after. It never overwrites a file that it reads.

    \b
    Examples:
      ferry balance loads.json -n 8 --spare 8 -o placement.json
      ferry balance new.json --current placement.json -o next.json
      ferry balance dump*.pt -n 32 --spare 32 --format sglang -o plan.json

    Loads may come from ferry.balance.save_loads, or from the recorders of vLLM,
    SGLang and TensorRT-LLM. They may also be CSV, JSON, .npy, .npz, .pt or
    safetensors, with a row for each layer and a column for each expert. If a file
    is ambiguous, the command names the option to pass.
    help(ferry.balance.read_loads) lists every form.

    \b
    --json prints an object with these members:
      version   1
      output    the file that was written
      notes     the assumptions made, as sentences
      layers    an object for each layer, with:
        loads          each expert's load
        before, after  each rank's load over the mean
        moves          the number of experts to copy
    """
    sizes, node_ids = _one_or_each(seats, "--seats", "9,9,8,8"), _one_or_each(nodes, "--nodes", "0,0,1,1")
    left_out = _numbers(without, "--without", "2,5") if without else []
    listed = next((len(each) for each in (sizes, node_ids) if isinstance(each, list)), None)
    if not (ranks or current or listed):
        raise typer.BadParameter("say how many ranks there are, or pass --current", param_hint="--ranks")
    output, engine = _destination(output, file_format)
    check_outputs({"--output": output, "--plot": plot}, [*loads, current])
    in_use = read_placements(current, ranks or listed) if current else None
    experts = experts or (in_use.layers[0].num_experts if in_use else None)
    read = read_loads(loads, experts=experts, column=column, decimal=decimal, transpose=transpose, axes=axes)
    source = str(loads[0]) if len(loads) == 1 else f"{len(loads)} files"
    read, olds = matched_layers(read, first_layer, in_use, names=(source, str(current)))
    count, experts = read.layers.shape
    if layer is not None and layer >= count:
        raise InvalidValue(f"--layer is {layer}; use 0 to {count - 1}")
    if not read.layers.any():
        raise InvalidValue(f"every load in {source} is 0; gather them after the model has run")

    news = [
        plan(
            values,
            ranks or (None if current else listed),
            spare,
            seats=sizes,
            current=olds[index] if olds else None,
            without=left_out,
            nodes=node_ids,
            groups=groups,
            tolerance=tolerance,
            equal_shares=equal_shares or engine is not None,
        )
        for index, values in enumerate(read.layers)
    ]
    olds = olds or [Placement.blocks(experts, news[0].ranks)] * count
    if len({each.ranks for each in news}) > 1:
        raise InvalidValue(f"the layers of {current} differ in their number of ranks; balance them one at a time")
    working = list(usable_ranks(news[0].ranks, left_out, node_ids))
    before = np.array(list(map(relative_loads, olds, read.layers)))
    after = np.array([relative_loads(new, values, len(working)) for new, values in zip(news, read.layers, strict=True)])
    change = Change(before, after, int(before.max(1).argmax()) if layer is None else layer)
    moved = list(map(moves, olds, news))
    notes = list(read.notes)
    if engine:
        notes += _export(output, news, engine, read.layer_ids, working)
    else:
        save_placements(output, news)
        if in_use and in_use.layer_ids and file_format is None:
            notes.append(f"{output} is in Ferry's format, unlike {current}. For an engine's, pass --format.")

    shape = f"{_some(count, 'layer')} of {_some(experts, 'expert')}"
    spare_seats = sum(len(news[0].seats[rank]) for rank in working) - experts
    capacity = f"{_some(len(working), 'rank')} with {_some(spare_seats, 'spare seat')}"
    if plot:
        change.plot(plot, f"{shape} on {capacity}")
    if as_json:
        layers = [
            {"loads": values.tolist(), "before": old.tolist(), "after": new.tolist(), "moves": number}
            for values, old, new, number in zip(read.layers, before, after, moved, strict=True)
        ]
        print(json.dumps({"version": _REPORT_VERSION, "output": str(output), "layers": layers, "notes": notes}))
        return
    block = "\N{FULL BLOCK}" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    print(f"Read {shape} from {source}.", *notes, "", *change.lines(block), "", sep="\n")
    print(f"On {capacity}, the busiest goes from {before.max():.3f} to {after.max():.3f} times the mean.")
    print(f"Weights to copy from {current or 'the default blocks'}: {_some(sum(moved), 'expert')}.")
    print(f"Wrote {output}{f' and {plot}' if plot else ''}.")


def _destination(output: Path | None, file_format: Format | None) -> tuple[Path, str | None]:
    """The file, and the engine that it is for."""
    if file_format is None:
        suffix = output.suffix.lower() if output else ".json"
        engine = next((name for name, each in ENGINES.items() if suffix in each.suffixes and suffix != ".json"), None)
    else:
        engine = None if file_format == Format.FERRY else file_format.value
    output = output or Path("ferry-placement").with_suffix(ENGINES[engine].suffixes[0] if engine else ".json")
    if engine:
        check_name(output, engine)
    return output, engine


def _export(
    output: Path, placements: list[Placement], engine: str, layer_ids: list[int] | None, working: list[int]
) -> list[str]:
    """An engine has no idle ranks, so its file has only the `working` ones. Returns notes."""
    shrunk = [Placement(each.num_experts, [each.seats[rank] for rank in working]) for each in placements]
    export_placements(output, shrunk, engine, layer_ids)
    ids = layer_ids or range(len(placements))
    notes = [f"The plan is for {ENGINES[engine].name}, and for the model's layers {ids[0]} to {ids[-1]}."]
    if layer_ids is None:
        notes.append("The loads do not number their layers. If dense ones come before them, pass --first-layer.")
    if len(working) < placements[0].ranks:
        notes.append(f"The file has only the {len(working)} ranks that stay, in their order.")
    return notes


def _numbers(text: str, option: str, example: str) -> list[int]:
    words = text.strip("[] ").replace(",", " ").split()
    if not words or not all(word.removeprefix("-").isdecimal() and len(word) < 10 for word in words):
        raise typer.BadParameter(f"{text!r} is not a number or a list of them, such as {example}", param_hint=option)
    return list(map(int, words))


def _one_or_each(text: str | None, option: str, example: str) -> int | list[int] | None:
    if text is None:
        return None
    numbers = _numbers(text, option, example)
    return numbers[0] if len(numbers) == 1 else numbers


def _some(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
