"""Pipeline send and receive, which Ferry does not offer."""

from deep_ep import _unsupported


class PPBuffer:
    __init__ = _unsupported.pipeline
