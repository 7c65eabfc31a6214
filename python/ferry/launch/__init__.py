"""Starts the ranks of a job on this host."""

from ferry.launch.processes import run_ranks
from ferry.placement import MAX_RANKS

MAX_NODE_RANKS = 72

__all__ = ["MAX_NODE_RANKS", "MAX_RANKS", "run_ranks"]
