"""Events and probes."""

from deep_ep.utils.envs import check_nvlink_connections
from deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap", "check_nvlink_connections"]
