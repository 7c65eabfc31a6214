"""Expert-parallel dispatch and combine for Mixture-of-Experts models, on GPUs and CPUs."""

import importlib
import os
from types import ModuleType

from ferry import _native
from ferry._cards import default_to_own_card
from ferry.errors import (
    Error,
    InvalidType,
    InvalidValue,
    Mismatch,
    Overflow,
    PeerLost,
    PeerRefused,
    PeerTimeout,
    ResourceError,
)
from ferry.events import Event
from ferry.exchange import Exchange
from ferry.group import Group
from ferry.hooks import Hook
from ferry.network import Network, offer_own_ucx
from ferry.options import CombineOptions, DispatchOptions
from ferry.placement import Placement
from ferry.results import Dispatched, Route

__version__ = _native.version()

offer_own_ucx()

if "FERRY_RANK" in os.environ:  # under `ferry run`, also for tensors that are made before the group
    default_to_own_card()


def __getattr__(name: str) -> ModuleType:
    """These are imported at their first use, so that `import ferry` needs no PyTorch."""
    if name in ("balance", "torch"):
        return importlib.import_module(f"ferry.{name}")
    raise AttributeError(f"module 'ferry' has no attribute {name!r}")


__all__ = [
    "CombineOptions",
    "DispatchOptions",
    "Dispatched",
    "Error",
    "Event",
    "Exchange",
    "Group",
    "Hook",
    "InvalidType",
    "InvalidValue",
    "Mismatch",
    "Network",
    "Overflow",
    "PeerLost",
    "PeerRefused",
    "PeerTimeout",
    "Placement",
    "ResourceError",
    "Route",
]
