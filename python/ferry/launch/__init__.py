"""Starts the ranks of a job on this host."""

from ferry._native import MAX_NODE_RANKS, MAX_RANKS
from ferry.launch.processes import run_ranks

__all__ = ["MAX_NODE_RANKS", "MAX_RANKS", "run_ranks"]
