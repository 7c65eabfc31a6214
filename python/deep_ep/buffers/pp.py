"""Pipeline send and receive, which Ferry does not offer."""

from deep_ep import _unsupported


class PPBuffer:
    """Raises `NotImplementedError`. Use `torch.distributed.send` and `recv`."""

    __init__ = _unsupported.pipeline
