"""Bucket sessions, which Ferry does not offer."""

from deep_ep import _unsupported


class BucketBuffer:
    __init__ = _unsupported.all_gather


class BucketSession:
    __init__ = _unsupported.all_gather
