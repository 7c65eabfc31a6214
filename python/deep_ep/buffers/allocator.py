"""Memory planned for bucket sessions and redundant experts, which Ferry does not offer."""

from deep_ep import _unsupported


class BufferAllocator:
    __init__ = _unsupported.all_gather
