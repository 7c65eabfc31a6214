"""The masks of `enable_shrink`.

The exchange leaves a lost or late rank out by itself, on the device. What is left for the host is when a change that
the caller asks for takes effect, and when a masked rank may come back.
"""

import os
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

import ferry
from deep_ep._buffer_runtime import BufferRuntime
from deep_ep._tensors import Tensor, view
from ferry._runtime.streams import current_stream, is_capturing

Result = TypeVar("Result")


def timeout_seconds() -> float | None:
    """An engine that masks ranks cannot wait as long as Ferry would."""
    return None if os.environ.get("FERRY_TIMEOUT") else 100.0


class Masks:
    """Changes wait for the next call, as DeepEP's make no rank wait. A graph replay is no call, so once one has been
    captured they take effect at once.
    """

    def __init__(self, runtime: BufferRuntime) -> None:
        self._runtime = runtime
        self._to_mask: set[int] = set()
        self._to_clear: set[int] = set()
        self._shown_clear: set[int] = set()  # those of `_to_clear` that no result has lacked since
        self._was_captured = False

        # For this rank, once it is masked.
        self._is_queried = False  # the caller reads the mask, which then tells where its steps end
        self._may_rejoin = True
        self._has_unreported_loss = False

        # A rank that is masked in its first step has made no query yet, and cannot know that it will. The others can.
        self._dispatches = 0
        self._first_step_end = 0  # the dispatches before the first query

    def mask(self, rank: int) -> None:
        self._to_clear.discard(rank)
        self._shown_clear.discard(rank)
        self._to_mask.add(rank)
        if self._was_captured:
            self._apply_masks()

    def clear(self, ranks: Iterable[int]) -> None:
        runtime, chosen = self._runtime, set(ranks)
        self._to_mask -= chosen
        left_out = runtime.native.left_out(current_stream(runtime.cuda_index))
        # A rank whose own calls fail comes back whichever it clears.
        self._to_clear.update(left_out if runtime.rank in left_out else chosen.intersection(left_out))
        self._shown_clear = set(self._to_clear)
        self._has_unreported_loss = False
        if self._was_captured:
            self._apply_clears()

    def query(self, status: Tensor) -> None:
        runtime = self._runtime
        if not self._is_queried:
            self._is_queried, self._first_step_end = True, self._dispatches
        is_direct = (status.dtype, status.device) == (torch.int32, runtime.device) and status.is_contiguous()
        flags = status if is_direct else torch.empty(runtime.ranks, dtype=torch.int32, device=runtime.device)
        runtime.native.mark_left_out(view("mask_status", flags), current_stream(runtime.cuda_index))
        if not is_capturing(runtime.cuda_index):
            for rank in self._shown_clear:
                flags[rank] = 0
            for rank in self._to_mask | ({runtime.rank} if self._has_unreported_loss else set()):
                flags[rank] = 1
            self._has_unreported_loss = False
            self._may_rejoin = True
            if self._was_captured:
                self._apply_masks()  # those that were set just before the first capture
        if not is_direct:
            status.copy_(flags)

    def before_call(self, starts_afresh: bool) -> None:
        """Also for a call that this rank will refuse, since the others make their changes in it.

        A rank comes back only in a call that `starts_afresh`, as a dispatch does: it has no route from before.
        """
        runtime = self._runtime
        if is_capturing(runtime.cuda_index):
            self._was_captured = True
        else:
            self._apply_masks()
            is_masked = self._is_masked()
            if starts_afresh:
                is_unasked = is_masked and self._may_rejoin and not self._to_clear
                if is_unasked:
                    self._to_clear.add(runtime.rank)
                self._apply_clears(is_between_steps=self._is_queried or not is_unasked)
            self._has_unreported_loss |= is_masked and self._is_masked()
        self._dispatches += starts_afresh
        self._shown_clear.clear()
        # Half way through a step, it would meet the others' first layer with a later one of its own.
        self._may_rejoin &= not self._is_queried

    def complete(self, call: Callable[[], Result]) -> Result:
        """On CPUs, where a rank can be stopped half way through writing to its peers. They fail, and repeat the
        call with windows that the rank cannot reach. If some have gone past that call, `mask` raises on all.
        """
        lost: set[int] = set()
        while True:
            try:
                return call()
            except (ferry.PeerLost, ferry.PeerTimeout) as loss:
                self._runtime.exchange.mask(loss.ranks)
                if lost.issuperset(loss.ranks):
                    raise
                lost.update(loss.ranks)

    def _apply_masks(self) -> None:
        if self._to_mask:
            self._runtime.exchange.mask(self._to_mask)
            self._to_mask = set()

    def _apply_clears(self, is_between_steps: bool = True) -> None:
        if self._to_clear:
            runtime, ranks, self._to_clear = self._runtime, sorted(self._to_clear), set()
            self._shown_clear.clear()
            reached = sys.maxsize if is_between_steps else self._dispatches
            runtime.native.take_back(ranks, reached, self._first_step_end, current_stream(runtime.cuda_index))
            # A wait that was in vain is not made again in every layer.
            self._may_rejoin = not self._is_masked()

    def _is_masked(self) -> bool:
        return self._runtime.rank in self._runtime.native.masked()
