"""Starts the ranks of a job on this host."""

from ferry.launch.processes import run_ranks

__all__ = ["run_ranks"]
