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
    """Write the last calls and steps of your running exchanges on this host, as a timeline for Perfetto."""
    exchanges = chosen_exchanges(name, pid)
    write_trace(exchanges, output)
    ranks = sum(len(exchange["ranks"]) for exchange in exchanges)
    print(f"Wrote the timelines of {ranks} rank{'s' * (ranks > 1)} to {output}. Open it at https://ui.perfetto.dev")
