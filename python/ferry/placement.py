"""Which experts each rank holds, and the file that says so."""

import collections
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry import _native
from ferry._files import AnyPath, check_version, read_bytes, write_layers
from ferry._runtime.arguments import integer, integers
from ferry.errors import InvalidType, InvalidValue

MAX_RANKS = _native.MAX_RANKS
MAX_SEATS = MOST_SHARES = _native.MAX_EXPERTS
EMPTY = -1

FORMAT = "ferry-placement"
_VERSION = 1
_REMEDY = "pass one that `ferry balance` or Placement.save wrote"


@dataclass(frozen=True, init=False)
class Placement:
    """Which experts each rank holds. It is immutable, and equal placements compare equal.

    A rank has a number of seats, and each seat holds one expert or is empty. An expert in several seats has replicas,
    which share its tokens. Which replica a token goes to depends only on the token's index and its rank.

    Args:
        num_experts: The number of experts. Each needs at least one seat.
        seats: For each rank, the expert in each of its seats, or -1 for an empty seat. A dispatch returns rows and
            counts in this order. There are at most 256 ranks, and 4096 seats in all.
        shares: Positive integers, shaped like `seats`, and by default all 1. Replicas take tokens in proportion to
            them. The shares of all replicas add up to at most 4096.

    Raises:
        InvalidValue: An expert has no seat, an id is out of range, or a limit is exceeded.

    Attributes:
        num_experts: The number of experts.
        seats: `seats[rank][seat]` is an expert's id, or -1 for an empty seat.
        shares: `shares[rank][seat]` is that seat's share of its expert's tokens.
    """

    num_experts: int
    seats: tuple[tuple[int, ...], ...]
    shares: tuple[tuple[int, ...], ...]

    def __init__(
        self, num_experts: int, seats: Iterable[Iterable[int]], shares: Iterable[Iterable[int]] | None = None
    ) -> None:
        num_experts = in_range("num_experts", num_experts, 1, MAX_SEATS)
        if not isinstance(seats, Iterable):
            raise InvalidType(f"seats is {seats!r}; pass a list of expert ids for each rank")
        rows = tuple(tuple(integers(f"seats[{rank}]", row)) for rank, row in enumerate(seats))
        if not 1 <= len(rows) <= MAX_RANKS:
            raise InvalidValue(f"seats lists {len(rows)} ranks; list 1 to {MAX_RANKS}")
        if (total := sum(map(len, rows))) > MAX_SEATS:
            raise InvalidValue(f"seats has {total} seats in all; use at most {MAX_SEATS}")
        for rank, row in enumerate(rows):
            for expert in row:
                if not EMPTY <= expert < num_experts:
                    raise InvalidValue(
                        f"seats[{rank}] holds expert {expert}; use 0 to {num_experts - 1}, or -1 for an empty seat"
                    )
        if missing := set(range(num_experts)).difference(*rows):
            others = f", nor have {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InvalidValue(f"expert {min(missing)} has no seat{others}; list every expert in seats at least once")
        object.__setattr__(self, "num_experts", num_experts)
        object.__setattr__(self, "seats", rows)
        object.__setattr__(self, "shares", _checked_shares(shares, rows))

    @property
    def ranks(self) -> int:
        """The number of ranks."""
        return len(self.seats)

    @property
    def has_replicas(self) -> bool:
        """Whether any expert has more than one seat."""
        return sum(expert != EMPTY for row in self.seats for expert in row) > self.num_experts

    @classmethod
    def blocks(cls, num_experts: int, ranks: int, spare: int = 0) -> "Placement":
        """Returns Ferry's default placement, which gives each rank a block of consecutive experts.

        Args:
            num_experts: The number of experts. The first `num_experts % ranks` ranks get one more than the rest.
            ranks: The number of ranks.
            spare: The number of empty seats to add on each rank.
        """
        num_experts = in_range("num_experts", num_experts, 1, MAX_SEATS)
        ranks = in_range("ranks", ranks, 1, MAX_RANKS)
        spare = in_range("spare", spare, 0, (MAX_SEATS - num_experts) // ranks)
        blocks = np.array_split(np.arange(num_experts), ranks)
        return cls(num_experts, [[*block.tolist(), *[EMPTY] * spare] for block in blocks])

    def rank_loads(self, loads: Any) -> NDArray[np.float64]:
        """Returns the load that each rank would carry, as float64 `[ranks]`.

        Args:
            loads: `[num_experts]`, as a list, an array or a tensor. Replicas divide a load by their shares.
        """
        values = as_loads(loads)
        if values.shape != (self.num_experts,):
            raise InvalidValue(f"loads has shape {values.shape}; pass a number for each of {self.num_experts} experts")
        experts = np.array([expert for row in self.seats for expert in row])
        owners = np.repeat(np.arange(self.ranks), [len(row) for row in self.seats])
        shares = np.array([share for row in self.shares for share in row])
        experts, owners, shares = (each[experts != EMPTY] for each in (experts, owners, shares))
        of_each_share = values / np.bincount(experts, shares)
        return np.bincount(owners, of_each_share[experts] * shares, self.ranks).astype(np.float64)

    def save(self, path: AnyPath) -> None:
        """Writes a file with this one layer, in the format of `ferry.balance.save_placements`."""
        save_placements(path, [self])

    @classmethod
    def load(cls, path: AnyPath, layer: int | None = None) -> "Placement":
        """Reads a placement from a file that `save` or `ferry balance` wrote.

        Args:
            path: A file in Ferry's format. For an engine's, use `ferry.balance.read_placements`.
            layer: Which layer to read, counted from 0. A file of several layers needs it.

        Raises:
            InvalidValue: The file is not a placement, has a newer version, or has no such layer.
        """
        layers = load_placements(path)
        if layer is None and len(layers) > 1:
            raise InvalidValue(f"{path} holds {len(layers)} layers; choose one with layer=")
        return layers[in_range("layer", 0 if layer is None else layer, 0, len(layers) - 1)]


def _checked_shares(shares: Any, seats: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    if shares is None:
        return tuple((1,) * len(row) for row in seats)
    if not isinstance(shares, Iterable):
        raise InvalidType(f"shares is {shares!r}; pass a list of integers for each rank")
    rows = tuple(tuple(integers(f"shares[{rank}]", row)) for rank, row in enumerate(shares))
    if [*map(len, rows)] != [*map(len, seats)]:
        raise InvalidValue("shares is not shaped like seats; give one for each seat")
    pairs = [pair for held, row in zip(seats, rows, strict=True) for pair in zip(held, row, strict=True)]
    counts = collections.Counter(expert for expert, _ in pairs if expert != EMPTY)
    for _, share in pairs:
        in_range("a share", share, 1, MOST_SHARES)
    if (total := sum(share for expert, share in pairs if counts[expert] > 1)) > MOST_SHARES:
        raise InvalidValue(f"the replicas' shares add up to {total}; scale them down to at most {MOST_SHARES}")
    return rows


def _as_layer(placement: Placement) -> dict[str, Any]:
    layer: dict[str, Any] = {"num_experts": placement.num_experts, "seats": placement.seats}
    return layer | {"shares": placement.shares} if any(set(row) - {1} for row in placement.shares) else layer


def check_placements(placements: Any) -> None:
    if not isinstance(placements, Sequence) or not all(isinstance(each, Placement) for each in placements):
        raise InvalidType("placements holds something else; pass a list with a ferry.Placement for each layer")
    if not placements:
        raise InvalidValue("placements is empty; pass a list with a ferry.Placement for each layer")


def save_placements(path: AnyPath, placements: Sequence[Placement]) -> None:
    """Writes a placement for each layer, in Ferry's format. The file is written whole or not at all.

    The file is JSON. A layer also has `shares`, shaped like `seats`, unless they are all 1::

        {"format": "ferry-placement", "version": 1, "layers": [
          {"num_experts": 4, "seats": [[0, 1, -1], [0, 2, 3]]}
        ]}

    Args:
        path: The file to write.
        placements: One `Placement` for each layer.
    """
    check_placements(placements)
    write_layers(path, {"format": FORMAT, "version": _VERSION}, [*map(_as_layer, placements)])


def load_placements(path: AnyPath) -> list[Placement]:
    """Returns the placement of each layer, from a file in the format of `save_placements`.

    Raises:
        InvalidValue: The file is not a placement in Ferry's format, or has a newer version.
    """
    remedy = f"{_REMEDY}, or read an engine's with ferry.balance.read_placements"
    content = read_bytes(path)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{path} is not a placement file, nor JSON ({error}); {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidValue(f"{path} is not a placement file; {remedy}")
    try:
        return placements_in(document)
    except InvalidValue as error:
        raise InvalidValue(f"{path}: {error}") from None


def placements_in(document: dict[str, Any]) -> list[Placement]:
    """From the JSON of Ferry's own file."""
    check_version("it", document, _VERSION)
    layers = document.get("layers")
    if not isinstance(layers, list) or not layers or not all(isinstance(layer, dict) for layer in layers):
        raise InvalidValue(f'it has no list of "layers"; {_REMEDY}')
    placements = []
    for index, layer in enumerate(layers):
        try:
            placements.append(Placement(layer.get("num_experts"), layer.get("seats"), layer.get("shares")))
        except (InvalidValue, InvalidType) as error:
            raise InvalidValue(f"layer {index}: {error}") from None
    return placements


def in_range(name: str, value: Any, least: int, most: int) -> int:
    number = integer(name, value)
    if not least <= number <= most:
        raise InvalidValue(f"{name} is {number}; use {least} to {most}")
    return number


def as_loads(loads: Any) -> NDArray[np.float64]:
    """From a list, an array or a tensor on any device."""
    is_plain = type(loads) is np.ndarray and loads.dtype.kind in "iuf"  # a list of its numbers would be far larger
    try:
        values = np.asarray(loads.tolist() if hasattr(loads, "tolist") and not is_plain else loads)
    except ValueError:
        raise InvalidValue("loads has rows of different lengths; pass a number for each expert") from None
    if values.dtype.kind not in "iuf":
        raise InvalidType(f"loads is a {type(loads).__name__} that does not hold plain numbers; pass a list or array")
    values = values.astype(np.float64)
    if len(wrong := np.argwhere(~((values >= 0) & (values < 1e100)))):
        place = ", ".join(map(str, wrong[0]))
        raise InvalidValue(f"loads[{place}] is {values[tuple(wrong[0])]}; a load is a finite number, 0 or more")
    return values
