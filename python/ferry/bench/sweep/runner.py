"""Starts a sweep's ranks, once for each size of group, and collects their points."""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from ferry.bench.sweep.grid import Grid, Point
from ferry.launch import run_ranks


def measure(grid: Grid) -> tuple[list[Point], bool]:
    """What was measured, and whether every rank got to the end."""
    with tempfile.TemporaryDirectory(prefix="ferry-sweep-") as folder:
        results = Path(folder, "results")
        results.touch()
        worker = [sys.executable, "-m", "ferry.bench.sweep.worker", json.dumps(dataclasses.asdict(grid)), str(results)]
        on_gpu = grid.device == "cuda"
        complete = all(run_ranks(ranks, worker, mps=on_gpu, stdout=sys.stderr) == 0 for ranks in grid.ranks)
        return [Point(**json.loads(line)) for line in results.read_text().splitlines()], complete
