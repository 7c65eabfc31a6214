"""Balances experts over ranks: gathers their loads, and plans placements with replicas of the hot ones."""

from ferry.balance.counters import gather_loads
from ferry.balance.engine_placements import export_placements
from ferry.balance.load_files import Loads, read_loads, save_loads
from ferry.balance.minimal_migration import moves
from ferry.balance.placement_files import Placements, read_placements
from ferry.balance.planning import plan
from ferry.placement import load_placements, save_placements

__all__ = [
    "Loads",
    "Placements",
    "export_placements",
    "gather_loads",
    "load_placements",
    "moves",
    "plan",
    "read_loads",
    "read_placements",
    "save_loads",
    "save_placements",
]
