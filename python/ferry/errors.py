"""Everything that Ferry raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base class of Ferry's errors. The message names the rank that raised it, and the cause.

    Attributes:
        ranks: The ranks at fault, or an empty list if they are not known.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class InvalidValue(Error, ValueError):
    """An argument on this rank has a wrong value, shape or device.

    Other causes are an expert id out of range, too many tokens for a padded, source or hooked call, a third open hook,
    and a closed exchange. An open exchange stays usable, unless a graph replay ran into an open hook.
    """


class InvalidType(Error, TypeError):
    """An argument on this rank is missing, unknown, or of a wrong type or dtype. The exchange stays usable."""


class ResourceError(Error):
    """The machine lacks something that Ferry needs.

    That may be memory, shared memory, file descriptors, a driver, a supported GPU, peer access, UCX or a route to a
    host. The exchange stays usable after a failed allocation.
    """


class Overflow(Error):
    """Some rank would receive more rows than its `capacity` or `out` holds.

    No rows are delivered, and the exchange stays usable. `Dispatched.needed` gives the `capacity` to retry with.
    """


class Mismatch(Error):
    """The ranks made different calls, or passed different values for a setting that they must agree on.

    The message gives each value with its ranks, and `ranks` lists the minority. The exchange stays usable.
    """


class PeerRefused(Mismatch):
    """A peer rejected its own arguments, so no rank made the call.

    The message quotes the peer's reason. The exchange stays usable.
    """


class PeerLost(Error):
    """A peer left before it finished a call that this rank made.

    The peer died, was cut off, closed its exchange, gave up or was masked. The exchange is usable again after
    `Exchange.mask`. A rank also gets this error if the others have given up on it.
    """


class PeerTimeout(Error):
    """A live peer did not make a call within the timeout. The exchange is usable again after `Exchange.mask`."""
