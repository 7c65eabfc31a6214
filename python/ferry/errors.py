"""Everything that Ferry raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base of Ferry's errors. `ranks` lists the ranks at fault, where they are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class InvalidValue(Error, ValueError):
    """An argument of this rank has a wrong value, shape or device."""


class InvalidType(Error, TypeError):
    """An argument of this rank has a wrong type or dtype."""


class ResourceError(Error):
    """The machine lacks something: memory, descriptors, a driver, a supported card, peer access."""


class Overflow(Error):
    """More rows were bound for a rank than its `capacity` or `out` holds."""


class Mismatch(Error):
    """The ranks made different calls, or passed settings that must agree and do not."""


class PeerRefused(Mismatch):
    """A peer rejected its own arguments, so the call took place on no rank."""


class PeerLost(Error):
    """A peer died, closed its exchange or was masked, before it had finished a call that this rank made."""


class PeerTimeout(Error):
    """A live peer did not join a call within the time limit."""
