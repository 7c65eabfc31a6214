"""How many bytes a buffer asks for, and what it makes of the bytes that it is given."""

from typing import Any, NamedTuple

from ferry._native import MAX_SLOT_TOKENS, MAX_TOPK

from deep_ep._errors import InvalidValue
from deep_ep._tensors import count, round_up

MIB = 1 << 20
ELASTIC_ALIGNMENT = 2 * MIB

# The rings carry any batch in the same few megabytes.
RING_BYTES = 8 * MIB

NODE_RANKS = 8
_USUAL_TOKENS = 4096

_LEAST_SLOT_ROW_BYTES = 4096  # so that the slots' tables, which grow with the tokens, stay small beside the rows
_SLOTS_SHARE = 4  # a low-latency buffer gives a quarter of its bytes to the slots, and the rest to the arena

_ELASTIC_SLOT_TOKENS = 288  # a batch of 256, and room for an expanded output's rounding
_ELASTIC_USUAL_TOPK = 8
_ELASTIC_MOST_BANK_BYTES = 256 * MIB


def _slot_row_bytes(hidden: int) -> int:
    """Of bfloat16, with room for the log format's ranges."""
    return round_up(2 * hidden + round_up(hidden, 128) // 32 + 16, 512)


def normal_bytes(row_bytes: Any, ranks: Any) -> int:
    """The rings, and on one node an arena for the most rows that a usual batch can bring."""
    row_bytes, ranks = count("hidden_bytes", row_bytes), count("num_ranks", ranks)
    return RING_BYTES + (round_up(ranks * _USUAL_TOKENS * row_bytes, 2 * MIB) if ranks <= NODE_RANKS else 0)


def low_latency_bytes(tokens: Any, hidden: Any, ranks: Any, experts: Any) -> int:
    tokens, hidden = count("num_max_dispatch_tokens_per_rank", tokens), count("hidden", hidden)
    ranks, experts = count("num_ranks", ranks, 1), count("num_experts", experts)
    rows = max(ranks, MAX_TOPK)
    bank = round_up(tokens * rows * max(_slot_row_bytes(hidden), _LEAST_SLOT_ROW_BYTES), rows * _LEAST_SLOT_ROW_BYTES)
    combine_buffer = (experts + ranks - 1) * tokens * hidden * 2
    return round_up(max(2 * bank * _SLOTS_SHARE, combine_buffer * _SLOTS_SHARE // (_SLOTS_SHARE - 1) + 4096), 128)


class LowLatencyRoom(NamedTuple):
    """Any shape fits whose `low_latency_bytes` are no more than those given."""

    ranks: int
    num_bytes: int

    @property
    def units(self) -> int:
        return self.num_bytes // (2 * _SLOTS_SHARE) // (max(self.ranks, MAX_TOPK) * _LEAST_SLOT_ROW_BYTES)

    @property
    def max_tokens(self) -> int:
        return min(self.units, MAX_SLOT_TOKENS)

    @property
    def slot_hidden(self) -> int:
        """An exchange sizes its slots for rows of FP32."""
        return _LEAST_SLOT_ROW_BYTES // 4 * max(1, round_up(self.units, MAX_SLOT_TOKENS) // MAX_SLOT_TOKENS)

    @property
    def arena_bytes(self) -> int:
        return self.num_bytes * (_SLOTS_SHARE - 1) // _SLOTS_SHARE // 1024 * 1024

    def holds(self, tokens: int, hidden: int, topk: int) -> bool:
        bank = self.max_tokens * max(self.ranks, MAX_TOPK) * 4 * self.slot_hidden
        return tokens <= self.max_tokens and tokens * max(self.ranks, topk) * _slot_row_bytes(hidden) <= bank

    def settings(self) -> dict[str, Any]:
        return {
            "max_tokens": self.max_tokens,
            "hidden": self.slot_hidden,
            "topk": MAX_TOPK,
            "arena_bytes": self.arena_bytes,
        }


def aligned_bytes(name: str, value: Any, least: int) -> int:
    size = count(name, value, least, 1 << 50)
    if size % ELASTIC_ALIGNMENT != 0:
        raise InvalidValue(f"{name} is {size}; pass a multiple of 2 MiB, such as get_buffer_size_hint gives")
    return size


def elastic_bytes(ranks: int, tokens: Any, hidden: Any, topk: Any) -> int:
    """The rings, and slots for a decoding batch. Larger batches need no more."""
    count("num_max_tokens_per_rank", tokens, 1)
    rows = max(ranks, count("num_topk", topk), _ELASTIC_USUAL_TOPK)
    bank = _ELASTIC_SLOT_TOKENS * round_up(rows * _slot_row_bytes(count("hidden", hidden, 1)), ranks * 512)
    return round_up(RING_BYTES + 2 * min(bank, _ELASTIC_MOST_BANK_BYTES), ELASTIC_ALIGNMENT)


def elastic_arena_bytes(num_bytes: int) -> int:
    """What is left when the slots have all that they can use."""
    return max(0, num_bytes - RING_BYTES - 2 * _ELASTIC_MOST_BANK_BYTES)


def elastic_settings(ranks: int, num_bytes: int) -> dict[str, Any]:
    bank = min((num_bytes - RING_BYTES) // 2, _ELASTIC_MOST_BANK_BYTES)
    row_bytes = bank // (_ELASTIC_SLOT_TOKENS * ranks) // 512 * 512
    return {"max_tokens": _ELASTIC_SLOT_TOKENS, "hidden": row_bytes // 4} if row_bytes > 0 else {}
