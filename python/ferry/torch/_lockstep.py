"""Keeps the ranks of a transformers model at the same layer, even those that have no tokens left.

Before each layer the hosts all-gather a status, in which every rank says which layer it is at and how many tokens it
has. It goes through an exchange on the CPU, so nobody waits for a GPU. The tokens bound the rows that can arrive, and a
small dispatch then needs no counts on the host. A rank that has finished still sends its status, and runs the others'
layers on dummy batches, which have no tokens.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from ferry._runtime.streams import is_capturing
from ferry.errors import Error, InvalidValue, Mismatch, PeerRefused
from ferry.exchange import Exchange
from ferry.group import Group
from ferry.results import Dispatched

_DONE, _SAVED = -1, -2  # in place of a layer's number


class Status(NamedTuple):
    layer: int
    tokens: int = 0
    topk: int = 0
    adapters: int = 0  # their checksum
    has_moved: int = 0
    is_uneven: int = 0


class Turn(NamedTuple):
    """What the ranks do next."""

    layer: int
    tokens: int  # of all ranks
    topk: int
    adapters: int


class Lockstep:
    """The exchanges that all layers of a model share."""

    exchange: Exchange

    def __init__(
        self, group: Group, shape: tuple[int, int, int], timeout: float | None = None, num_sms: int | None = None
    ) -> None:
        """`shape` is the usual number of experts, hidden size and top-k."""
        self.group = group
        self._shape, self._timeout, self._num_sms = shape, timeout, num_sms
        self._serving: list[Any] = []
        self._closed = self._uneven = self._has_backward = False
        self._is_awaited = False  # in a pass that has calls left, which the others will make
        self._served: Turn | None = None
        self._failure: Exception | None = None  # only while uneven: it has ended all serving
        # Statuses are not for tracing. A decorator would make every import of this file import the compiler.
        self.run = torch.compiler.disable(self._run)  # type: ignore[no-untyped-call]

    def add_layer(self, serve: Callable[[int], Any] | None = None) -> int:
        """Returns the layer's number. `serve(topk)` calls the layer with no tokens; `uneven` needs that."""
        self._serving.append(serve)
        return len(self._serving) - 1

    def open(self, device: Any) -> None:
        """Collective."""
        self._open_exchange(device)
        size = self.group.size
        self._statuses = Exchange(self.group, size, len(Status._fields), 1, size, timeout=self._timeout)
        self._everyone = np.arange(size)[:, None]

    def close(self) -> None:
        self._closed = True
        with contextlib.closing(self._statuses):
            self.exchange.close()

    def prepare_to_save(self, device: torch.device) -> Exchange:
        self._gather_statuses(Status(_SAVED), device)
        return self.exchange

    def watch(self, model: torch.nn.Module) -> None:
        """A pass through `model` that raises on this rank, before its last experts, then raises on all."""
        model.register_forward_pre_hook(self._begin_pass)
        model.register_forward_hook(self._end_pass, always_call=True)

    @contextlib.contextmanager
    def uneven(self, device: Callable[[], torch.device]) -> Iterator[None]:
        if self._uneven:
            with torch.no_grad():
                yield
            return
        self._uneven = True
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
                        self._serve_the_others(device())
                    raise
                self._serve_the_others(device())
        finally:
            self._uneven, self._failure = False, None

    def _run(
        self,
        layer: int,
        experts: int,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        compute: Callable[[Dispatched], Tensor],
        adapters: int,
    ) -> Tensor:
        """`compute` gives weighted results. If this raises, it does so on every rank."""
        if self._failure is not None:
            raise self._failure
        try:
            turn = self._served or self._await_turn(Status(layer, len(x), ids.shape[-1], adapters), x.device)
            with self._ending_the_pass():
                if adapters != turn.adapters:
                    problem = "the experts have other adapters here than on another rank; enable the same ones on all"
                    self.exchange._runtime.refuse(InvalidValue(problem), "forward")
                out = self._round_trip(turn, experts, (x, ids, weights), compute)
            if is_last := layer == len(self._serving) - 1:
                self._raise_late_errors()
        except Exception as error:
            self._is_awaited = False
            if self._uneven:
                self._failure = error  # the call has failed on every rank, so nobody is left to serve
            raise
        self._is_awaited &= not is_last
        return out

    def _round_trip(
        self, turn: Turn, experts: int, inputs: tuple[Tensor, Tensor, Tensor], compute: Callable[[Dispatched], Tensor]
    ) -> Tensor:
        ep, capacity = self.exchange, None
        self._has_backward = torch.is_grad_enabled()
        is_small = turn.tokens <= ep.max_tokens * self.group.size and not self._has_backward
        if is_small or is_capturing(ep._runtime.cuda_index):
            capacity = turn.tokens * turn.topk if self.group.rank < experts else 0
        got = ep.dispatch(*inputs, capacity=capacity, num_experts=None if experts == ep.num_experts else experts)
        try:
            rows = compute(got).to(got.rows.dtype)
        except Exception as error:  # out of memory, say: the peers must not wait for these rows
            ep._runtime.refuse(error, "combine")
        out: Tensor = ep.combine(rows, got.route, weighted=False)
        return out

    @contextlib.contextmanager
    def _ending_the_pass(self) -> Iterator[None]:
        """A GPU's peers learn of an error only later, and may be waiting in the next gather of statuses by then."""
        try:
            yield
        except _StopRecomputationError:
            raise
        except Exception as error:
            self._refuse_status(error)
            raise

    def _raise_late_errors(self) -> None:
        """A backward pass gathers no statuses, so ranks could otherwise raise an error at different ones."""
        if self._has_backward and not is_capturing(self.exchange._runtime.cuda_index):
            with self._ending_the_pass():
                self.exchange.check()

    def _refuse_status(self, error: BaseException) -> None:
        with contextlib.suppress(Error):  # this rank's own error says more
            self._statuses._runtime.refuse(InvalidValue(f"{type(error).__name__}: {error}"), "forward")

    def _await_turn(self, own: Status, device: torch.device) -> Turn:
        """Meanwhile serves the layers that other ranks are at."""
        while (turn := self._gather_statuses(own, device)).layer != own.layer:
            self._served = turn
            try:
                self._serving[turn.layer](turn.topk)
            finally:
                self._served = None
        return turn

    def _serve_the_others(self, device: torch.device) -> None:
        if self._failure is None:
            self._await_turn(Status(_DONE), device)
            with self._ending_the_pass():
                self.exchange.check()

    def _gather_statuses(self, own: Status, device: torch.device) -> Turn:
        if self._closed:
            raise InvalidValue(f"rank {self.group.rank}: the model's sharding is closed; load and shard it again")
        self._raise_late_errors()
        self._has_backward = False
        own = own._replace(has_moved=self.exchange.device != str(device), is_uneven=self._uneven)
        try:
            rows = self._statuses.dispatch(
                np.array([own] * self.group.size, np.int32).view(np.uint8), self._everyone
            ).rows
        except PeerRefused:
            with contextlib.suppress(Error):  # the same error may be waiting there
                self.exchange.check()
            raise
        statuses = [Status(*each) for each in rows.view(np.int32).tolist()]
        layer = min((each.layer for each in statuses if each.layer != _DONE), default=_DONE)
        if odd := [at for at, each in enumerate(statuses) if each.layer != layer and (layer < 0 or not each.is_uneven)]:
            raise self._mismatch(odd, "are at another layer or call than the rest; make the same passes on all ranks")
        if any(each.has_moved for each in statuses):
            if odd := [at for at, each in enumerate(statuses) if not each.has_moved]:
                raise self._mismatch(
                    odd, "have not moved the model to another device, as the rest have; move it on all"
                )
            with contextlib.closing(self.exchange):
                self._open_exchange(device)
        present = [each for each in statuses if each.layer == layer]
        return Turn(layer, sum(each.tokens for each in present), present[0].topk, present[0].adapters)

    def _mismatch(self, ranks: list[int], problem: str) -> Mismatch:
        return Mismatch(f"rank {self.group.rank}, forward: ranks {ranks} {problem}", ranks)

    def _open_exchange(self, device: Any) -> None:
        self.exchange = Exchange(self.group, *self._shape, device=device, timeout=self._timeout, num_sms=self._num_sms)

    def _begin_pass(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # compiled code calls no hook after an error
            self._is_awaited = not self._uneven

    def _end_pass(self, _model: Any, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        error = sys.exc_info()[1]
        was_awaited, self._is_awaited = self._is_awaited, False
        if was_awaited and output is None and error is not None:
            self._refuse_status(error)
