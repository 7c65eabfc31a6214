"""Starts the ranks of a job on this host."""

from ferry.launch.processes import run_ranks

MAX_RANKS = 72

__all__ = ["MAX_RANKS", "run_ranks"]
