"""Bucket sessions, which Ferry does not offer."""

from deep_ep import _unsupported


class BucketBuffer:
    """Raises `NotImplementedError`. Use the collectives of `torch.distributed`."""

    __init__ = _unsupported.all_gather


class BucketSession:
    """Raises `NotImplementedError`. Use the collectives of `torch.distributed`."""

    __init__ = _unsupported.all_gather
