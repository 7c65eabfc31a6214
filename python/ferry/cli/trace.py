from pathlib import Path
from typing import Annotated

import typer

from ferry.cli.status import Name, Pid, chosen_exchanges
from ferry.recorder import write_trace


def trace(
    name: Name = None,
    pid: Pid = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("ferry-trace.json"),
) -> None:
    """Write a running job's last calls as a timeline for Perfetto.

    Run it on one of the job's hosts, as the job's user, in its container. It
    exits with 1 if it finds no exchange. The records end with the job, so call
    Exchange.save_trace to keep those of a failure.

    \b
    Example:
      ferry trace -o stuck.json    # then open it at https://ui.perfetto.dev

    Each rank has a track with its last 256 calls, and one with its last 512
    steps. A step is one call's work on the device, so graph replays appear there.
    Steps with the same number belong to the same collective call.

    The file is JSON in the Trace Event Format, with metadata.ferry_trace_version
    1. Times are on the host's monotonic clock. A GPU's times are aligned to it
    when they are read, so between cards compare only the order of steps.
    """
    exchanges = chosen_exchanges(name, pid)
    write_trace(exchanges, output)
    ranks = sum(len(exchange["ranks"]) for exchange in exchanges)
    print(f"Wrote the timelines of {ranks} rank{'s' * (ranks > 1)} to {output}. Open it at https://ui.perfetto.dev")
