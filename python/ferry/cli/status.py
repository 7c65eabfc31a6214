import json
import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ferry.cli.options import Json
from ferry.errors import Error
from ferry.recorder import Report, find_exchanges

Name = Annotated[str | None, typer.Argument(help="Only the exchange whose name starts like this. By default all.")]
Pid = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Only the exchanges that this process is in.")]

_COLOURS = {"running": "green", "closed": "green", "waiting": "yellow", "creating": "yellow", "regrouping": "yellow"}
_NOTES = {
    "silent": "not running, so stopped or dead",
    "dead": "exited or killed, and not masked yet",
    "gave up": "interrupted",
    "cut off": "out of reach over the network, and not masked yet",
    "masked": "masked",
}
_NOBODY_WAITS = (
    "No rank is waiting in Ferry. If the job is stuck, it is stuck elsewhere, as in a collective of torch.distributed. "
    "Compare the ranks' stacks, as with `py-spy dump --pid PID`."
)


def status(name: Name = None, pid: Pid = None, as_json: Json = False) -> None:
    """Show where each rank of a running job is, and who waits for whom.

    Run it on one of the job's hosts, as the job's user, in its container. It only
    reads, and works on stuck and stopped processes. For a rank on another node,
    it shows the state and the last call as last heard. It exits with 1 if it
    finds no exchange.

    \b
    Examples:
      ferry status
      ferry status --pid 4734 --json

    \b
    A step is one call's work on the device. A rank's state is one of:
      running     outside Ferry, or making progress
      waiting     held up in a step
      creating    in Exchange(...)
      regrouping  in mask() or wake()
      silent      its process has not run for 2 s
      halted      has lost or given up on a peer, and not masked it yet
      closed      has closed its exchange
      dead        has exited or was killed
      cut off     cannot be reached over the network
      gave up     was interrupted in a call
      masked      the others go on without it

    \b
    --json prints "version" (1), "now" and "exchanges". Times are
    nanoseconds on the host's monotonic clock. Each exchange has "name",
    "size" and "ranks", and each rank has:
      rank, pid, host, device, state
      finished      the number of its last step
      waiting_in    the number of the step that is held up, or 0
      waiting_step  that step's name
      waits_for     the ranks that it waits for or, if halted, blames
      gated         whether it waits for its own ready signals
      calls         the last 256, oldest first: number, name, details,
                    error, begin, end (0 while the call lasts)
      steps         the last 512: number, name, outcome, begin, end
    """
    exchanges = chosen_exchanges(name, pid)
    now = time.monotonic_ns()
    if as_json:
        print(json.dumps({"version": 1, "now": now, "exchanges": exchanges}))
        return
    console = Console(highlight=False, markup=False)
    for exchange in exchanges:
        title = f"Exchange {exchange['name']}" if exchange["name"] else "Waiting to create or to rejoin an exchange"
        console.print(f"{title}: {exchange['size']} ranks", style="bold")
        console.print(_table(exchange, now))
        for line in _summary(exchange):
            console.print(line)
        console.print()
    if all(rank["state"] == "running" for exchange in exchanges for rank in exchange["ranks"]):
        console.print(_NOBODY_WAITS)


def chosen_exchanges(name: str | None, pid: int | None) -> list[Report]:
    if exchanges := find_exchanges(pid, name):
        return exchanges
    which = (f" named {name!r}" if name else "") + (f" in process {pid}" if pid else "")
    cure = "run this on the job's host, as its user, and in its container"
    raise Error(f"found no open exchange{which}; {cure}" + (". Give a rank's pid, not its launcher's" if pid else ""))


def _table(exchange: Report, now: int) -> Table:
    headings = ("rank", "pid", "host", "device", "state", "finished step", "last call")
    table = Table(*(Column(each, overflow="fold") for each in headings), box=None)
    for rank in exchange["ranks"]:
        plain = [Text(str(rank[key])) for key in ("rank", "pid", "host", "device")]
        state = Text(rank["state"], _COLOURS.get(rank["state"], "red"))
        table.add_row(*plain, state, str(rank["finished"]), Text(_last_call(rank, now)))
    return table


def _last_call(rank: Report, now: int) -> str:
    if not rank["calls"]:
        return "none yet"
    call = rank["calls"][-1]
    details = f" ({call['details']})" if call["details"] else ""
    what = "began" if not call["end"] else f"raised {call['error']}" if call["error"] else "returned"
    return f"{call['name']}{details}, {what} {(now - (call['end'] or call['begin'])) / 1e9:.1f} s ago"


def _summary(exchange: Report) -> Iterator[str]:
    alike: dict[str, list[int]] = {}
    for rank in exchange["ranks"]:
        if note := _note(rank):
            alike.setdefault(note, []).append(rank["rank"])
    if unseen := sorted(set(range(exchange["size"])) - {rank["rank"] for rank in exchange["ranks"]}):
        alike[
            "masked" if exchange["name"] else "not seen to be waiting too, though --pid and other hosts can hide them"
        ] = unseen
    for note, ranks in alike.items():
        yield f"{_ranks_text(ranks).capitalize()}: {note}."


def _note(rank: Report) -> str | None:
    others = _ranks_text(rank["waits_for"]) if rank["waits_for"] else "its peers"
    if rank["state"] == "waiting":
        awaited = "ready signals" if rank["gated"] else others
        return f"waiting in step {rank['waiting_in']} ({rank['waiting_step']}) for {awaited}"
    if rank["state"] == "regrouping":
        return f"masking lost ranks or waking, and waiting for {others} to do so too"
    return f"halted because of {others}" if rank["state"] == "halted" else _NOTES.get(rank["state"])


def _ranks_text(ranks: list[int]) -> str:
    *most, last = map(str, ranks)
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"
