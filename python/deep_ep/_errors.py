"""Ferry's errors as DeepEP's callers expect them: each is also a `RuntimeError`, and speaks of their arguments.

All rewriting of messages is here. tests/python/deep_ep_api/test_deep_ep_errors.py provokes each message, and so
fails if the library's own words change.
"""

import re

import ferry


class Error(ferry.Error, RuntimeError):
    pass


class InvalidValue(Error, ferry.InvalidValue, AssertionError):
    pass


class InvalidType(Error, ferry.InvalidType, AssertionError):
    pass


class ResourceError(Error, ferry.ResourceError):
    pass


class Overflow(Error, ferry.Overflow):
    pass


class Mismatch(Error, ferry.Mismatch):
    pass


class PeerRefused(Mismatch, ferry.PeerRefused):
    pass


class PeerLost(Error, ferry.PeerLost):
    pass


class PeerTimeout(Error, ferry.PeerTimeout):
    pass


_KINDS: dict[str, type[Error]] = {kind.__name__: kind for kind in (*Error.__subclasses__(), PeerRefused)}

_OWN_WORDS = (
    (r"\btopk_ids\b", "topk_idx"),
    (r"(?<=: )rows(?= has| is)|(?<=width of )rows", "x"),
    (r"provenance\.load", "cumulative_local_expert_recv_stats"),
    (r"\bready(?= has| is)", "src_signals or comp_signal"),
    (r"\bglobal_scale", "x_global_scale"),
    (r"(?<=disagree on )capacity", "ranks times num_max_dispatch_tokens_per_rank"),
    (r"(?<=disagree on )align", "the alignment"),
    (r"Give a larger capacity.*", "Raise num_worst_tokens or the most tokens a rank, and name no expert twice"),
    (r"To go on, call take_back", "Then call low_latency_clean_mask_buffer"),
    (
        r"To go on(,| without).*",
        "To go on, create a new buffer; enable_shrink lets low-latency calls do without a rank",
    ),
    (r"(?<=the )Exchange|(?<=its )Exchange|(?<=, )Exchange(?=:)", "buffer"),
    (r"the exchange that made", "the buffer that made"),
    (r"the route's table of rows", "handle.recv_src_metadata"),
    (r"\broute\b", "handle"),
)


_RANK_AND_CALL = re.compile(r"^(rank \d+, )\w+")


def translated(error: ferry.Error, call: str = "") -> Error:
    if isinstance(error, Error):
        return error
    message = str(error)
    for pattern, words in _OWN_WORDS:
        message = re.sub(pattern, words, message)
    if call:
        message = _RANK_AND_CALL.sub(rf"\g<1>{call}", message)
    return _KINDS.get(type(error).__name__, Error)(message, error.ranks)


def unnamed(error: ferry.Error) -> Error:
    """Without its rank and call, for an error of a native call that is only a part of DeepEP's."""
    return translated(type(error)(_RANK_AND_CALL.sub("", str(error)).removeprefix(": ")))


def rename_arguments(error: Exception, names: dict[str, str]) -> None:
    for name, own_name in names.items():
        error.args = (re.sub(rf"\b{name}(?= has| is)", own_name, str(error)),)
