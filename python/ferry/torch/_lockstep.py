"""Keeps the ranks of a sharded model at the same layer, even those that have no tokens left.

Every pass through the model opens with a roll call, which counts the ranks that bring tokens. A rank that has finished
answers roll calls and runs each layer with no tokens, until a roll call counts nobody. A roll call is a dispatch unlike
a layer's, so a rank that starts afresh while the others are inside a pass meets a `Mismatch`, not the wrong experts.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ferry.errors import Error, InvalidValue
from ferry.exchange import Exchange
from ferry.group import Group

if TYPE_CHECKING:
    from ferry.torch._sharded_experts import ShardedExperts

# The width of a roll call's rows. The ranks must agree on it, so one kind is never taken for another.
PASS, SAVED = 1, 2


class Lockstep:
    """The exchange that all layers of a model share, and this rank's place among those layers."""

    exchange: Exchange

    def __init__(
        self, group: Group, num_experts: int, hidden: int, topk: int, timeout: float | None, num_sms: int | None
    ) -> None:
        self.group = group
        self.layers: list[ShardedExperts] = []
        self._shape = (num_experts, hidden, topk)
        self._timeout, self._num_sms = timeout, num_sms
        self._closed = False
        self._uneven = False
        self._is_awaited = False  # in a pass that has calls left, which the others will make
        # Only while uneven: the layer that the others run next, and an error that has ended their serving.
        self._next = 0
        self._failure: Exception | None = None

    @property
    def device(self) -> torch.device:
        return self.layers[0].down_proj.device

    def open(self) -> None:
        """Makes the exchange where the experts are. Collective."""
        self.exchange = Exchange(
            self.group, *self._shape, device=self.device, timeout=self._timeout, num_sms=self._num_sms
        )

    def ready(self) -> Exchange:
        """The exchange, made anew if the model has moved to another device."""
        if self._closed:
            raise InvalidValue(f"rank {self.group.rank}: the model's sharding is closed; load and shard it again")
        if (old := self.exchange).device != str(self.device):
            old.barrier()  # a Mismatch, unless every rank has moved
            old.check()
            self.open()
            old.close()
        return self.exchange

    def close(self) -> None:
        self._closed = True
        self.exchange.close()

    def roll_call(self, present: bool, kind: int = PASS) -> int:
        """How many ranks are present. Each of those sends every rank a row."""
        ranks = torch.arange(self.group.size if present else 0, device=self.device).unsqueeze(1)
        rows = torch.zeros(len(ranks), kind, dtype=torch.float32, device=self.device)
        each = self.exchange._ids_a_rank
        return len(self.ready().dispatch(rows, each * ranks, num_experts=each * self.group.size).rows)

    def watch(self, model: torch.nn.Module) -> None:
        """A pass through `model` that raises on this rank, before its last experts, then raises on all."""
        model.register_forward_pre_hook(self._begin_pass)
        model.register_forward_hook(self._end_pass, always_call=True)

    def _begin_pass(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # compiled code calls no hook after an error
            self._is_awaited = not self._uneven

    def _end_pass(self, _model: Any, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        error = sys.exc_info()[1]
        was_awaited, self._is_awaited = self._is_awaited, False
        if was_awaited and output is None and error is not None:
            with contextlib.suppress(Error):  # this rank's own error says more
                self.exchange._refuse(InvalidValue(f"{type(error).__name__}: {error}"), "forward")

    def run(self, layer: int, tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self._failure is not None:
            raise self._failure
        try:
            if self._uneven:
                self._serve_until(layer)
            if layer == 0:
                self.roll_call(present=True)
            out = self.layers[layer].run(self.ready(), tokens, ids, weights)
        except Exception as error:
            self._is_awaited = False
            if self._uneven:
                self._failure = error  # the call has failed on every rank, so nobody is left to serve
            raise
        self._next = (layer + 1) % len(self.layers)
        self._is_awaited &= self._next != 0
        return out

    @contextlib.contextmanager
    def uneven(self) -> Iterator[None]:
        if self._uneven:
            with torch.no_grad():
                yield
            return
        self._uneven, self._next = True, 0
        try:
            with torch.no_grad():
                try:
                    yield
                except (KeyboardInterrupt, SystemExit):
                    with contextlib.suppress(Error):
                        self.close()  # leaves at once, and the others learn of it
                    raise
                except BaseException:
                    with contextlib.suppress(Error):  # this rank's own error says more
                        self._serve_the_others()
                    raise
                self._serve_the_others()
        finally:
            self._uneven, self._failure = False, None

    def _serve_the_others(self) -> None:
        if self._failure is not None:
            return
        self._serve_until(0)
        while self.roll_call(present=False):
            for layer in self.layers:
                layer.serve(self.ready())

    def _serve_until(self, layer: int) -> None:
        """Serves the layers that this rank has left out, as when its last pass raised half way."""
        while self._next != layer:
            if self._next == 0:
                self.roll_call(present=True)
            self.layers[self._next].serve(self.ready())
            self._next = (self._next + 1) % len(self.layers)
