import json
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ferry.balance import load_placements, moves, plan, read_loads, save_placements
from ferry.balance.drawing import Change, relative_loads
from ferry.balance.planning import TOLERANCE
from ferry.cli.files import Column, Decimal, Plot, Transpose, check_outputs
from ferry.cli.options import Json
from ferry.errors import InvalidValue
from ferry.placement import MAX_RANKS, MAX_SEATS, Placement

_REPORT_VERSION = 1


def balance(
    loads: Annotated[Path, typer.Argument(help="Each expert's load, for one layer or many: CSV, JSON, .npy or .npz.")],
    ranks: Annotated[
        int | None, typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="Not needed with --current.")
    ] = None,
    spare: Annotated[
        int | None, typer.Option(min=0, max=MAX_SEATS, help="Seats for replicas, on all ranks together. By default 0.")
    ] = None,
    seats: Annotated[
        str | None, typer.Option(help="In place of --spare: the seats on every rank, or on each, as 9,9,8,8.")
    ] = None,
    current: Annotated[
        Path | None, typer.Option(help="The placement in use. Its seats are kept, and few experts move.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, max=1, help="With --current, the fraction of balance to give up for fewer moves.")
    ] = TOLERANCE,
    equal_shares: Annotated[
        bool, typer.Option("--equal-shares", help="Replicas share tokens equally, even where that balances worse.")
    ] = False,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("ferry-placement.json"),
    plot: Plot = None,
    layer: Annotated[
        int | None, typer.Option(min=0, help="The layer whose ranks are drawn. By default the least even before.")
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=1, max=MAX_SEATS, help="Their number, if the file leaves a doubt.")
    ] = None,
    column: Column = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    as_json: Json = False,
) -> None:
    """Plan a placement that evens out the ranks' loads, with replicas of hot experts, and show what it gains."""
    sizes = _sizes(seats)
    if ranks is None and current is None and not isinstance(sizes, list):
        raise typer.BadParameter("say how many ranks there are, or pass --current", param_hint="--ranks")
    check_outputs({"--output": output, "--plot": plot}, [loads, current])
    olds = load_placements(current) if current else []
    experts = experts or (olds[0].num_experts if olds else None)
    read = read_loads(loads, experts=experts, column=column, decimal=decimal, transpose=transpose)
    count, experts = read.layers.shape
    if len(olds) not in (0, 1, count):
        raise InvalidValue(f"{current} has {len(olds)} layers and {loads} has {count}; pass files of the same model")
    if layer is not None and layer >= count:
        raise InvalidValue(f"--layer is {layer}; use 0 to {count - 1}")
    if not read.layers.any():
        raise InvalidValue(f"every load in {loads} is 0; gather them after the model has run")

    olds *= count if len(olds) == 1 else 1
    news = [
        plan(
            values,
            ranks,
            spare,
            seats=sizes,
            current=olds[index] if olds else None,
            tolerance=tolerance,
            equal_shares=equal_shares,
        )
        for index, values in enumerate(read.layers)
    ]
    olds = olds or [Placement.blocks(experts, news[0].ranks)] * count
    if len({each.ranks for each in news}) > 1:
        raise InvalidValue(f"the layers of {current} differ in their number of ranks; balance them one at a time")
    before, after = (np.array(list(map(relative_loads, each, read.layers))) for each in (olds, news))
    change = Change(before, after, int(before.max(1).argmax()) if layer is None else layer)
    moved = list(map(moves, olds, news))
    save_placements(output, news)

    shape = f"{_some(count, 'layer')} of {_some(experts, 'expert')}"
    capacity = f"{_some(news[0].ranks, 'rank')} with {_some(sum(map(len, news[0].seats)) - experts, 'spare seat')}"
    if plot:
        change.plot(plot, f"{shape} on {capacity}")
    if as_json:
        layers = [
            {"loads": values.tolist(), "before": old.tolist(), "after": new.tolist(), "moves": number}
            for values, old, new, number in zip(read.layers, before, after, moved, strict=True)
        ]
        print(json.dumps({"version": _REPORT_VERSION, "output": str(output), "layers": layers, "notes": read.notes}))
        return
    block = "\N{FULL BLOCK}" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    print(f"Read {shape} from {loads}.", *read.notes, "", *change.lines(block), "", sep="\n")
    print(f"On {capacity}, the busiest goes from {before.max():.3f} to {after.max():.3f} times the mean.")
    print(f"Weights to copy from {current or 'the default blocks'}: {_some(sum(moved), 'expert')}.")
    print(f"Wrote {output}{f' and {plot}' if plot else ''}.")


def _sizes(seats: str | None) -> int | list[int] | None:
    if seats is None:
        return None
    words = seats.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 10 for word in words):
        raise typer.BadParameter(f"{seats!r} is not a number or a list of them, such as 9,9,8,8", param_hint="--seats")
    return int(words[0]) if len(words) == 1 else list(map(int, words))


def _some(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
