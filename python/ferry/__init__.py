"""Expert-parallel dispatch and combine for Mixture-of-Experts models, on GPUs and CPUs."""

from ferry import _native
from ferry._calls import CombineOptions, DispatchOptions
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
from ferry.network import Network, offer_ucx_wheel
from ferry.results import Dispatched, Route

__version__ = _native.version()

offer_ucx_wheel()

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
    "ResourceError",
    "Route",
]
