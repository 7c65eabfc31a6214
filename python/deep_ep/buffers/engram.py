"""Engram, which Ferry does not offer."""

from deep_ep import _unsupported


class EngramBuffer:
    """Raises `NotImplementedError`. Ferry has no Engram."""

    __init__ = _unsupported.engram
    get_storage_size_hint = get_theoretical_config = staticmethod(_unsupported.engram)
