"""`Buffer`, under the module name of the first DeepEP."""

from deep_ep.buffers.legacy import Buffer, Config, EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap"]
