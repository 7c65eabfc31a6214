"""Low-latency calls that go on without a rank.

A Ferry call that meets a lost rank fails, and masking starts a new generation. DeepEP's call completes. So here a
call is repeated among the survivors until it does, which the host must wait for.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch

import ferry
from deep_ep._errors import translated
from deep_ep._link import Link

Result = TypeVar("Result")

_LOSSES = (ferry.PeerLost, ferry.PeerTimeout)
_ADMISSION_PAUSE_SECONDS = 0.05


def timeout_seconds() -> float | None:
    """An engine that masks ranks cannot wait as long as Ferry would."""
    return None if os.environ.get("FERRY_TIMEOUT") else 100.0


class Masks:
    def __init__(self, link: Link) -> None:
        self.wanted: set[int] = set()  # takes effect in the next call
        self._link = link
        self._calls = 0
        self._left_behind: list[ferry.Exchange] = []  # graphs may still point into these

    def complete(self, call: Callable[[], Result]) -> Result:
        """Returns once every rank that is not masked has the call's result."""
        self._calls += 1
        results: list[Result] = []
        while True:
            try:
                if not results:
                    self._apply_wanted()
                    result = call()
                    self._link.exchange.check()
                    results.append(result)
                # A rank may die with only some peers served. Those must still be here to serve the others.
                self._link.exchange.barrier()
                self._link.exchange.check()
                return results[0]
            except _LOSSES as loss:
                if not self._recover(loss, has_failed=not results):
                    return results[0]
                results.clear()

    def refresh(self) -> None:
        """Masks the ranks that graph replays have missed."""
        try:
            try:
                self._link.exchange.check()
            except _LOSSES as loss:
                if not self._is_out():
                    self._recover(loss, has_failed=False)
        except ferry.Error as error:
            raise translated(error) from None

    def close(self) -> None:
        for exchange in self._left_behind:
            with contextlib.suppress(ferry.Error):  # that it was masked
                exchange.close()

    def _is_out(self) -> bool:
        return self._link.rank in self._link.exchange.masked

    def _apply_wanted(self) -> None:
        if self._is_out():
            raise ferry.PeerLost("this rank is masked")
        exchange = self._link.exchange
        if newly := self.wanted - {self._link.rank, *exchange.masked}:
            exchange.mask(newly)
        # All ranks must give up in the same turn, so turns are counted and no clock is read.
        seconds = timeout_seconds() or float(os.environ["FERRY_TIMEOUT"])
        for _ in range(int(min(seconds, 1e9) / _ADMISSION_PAUSE_SECONDS) + 1):
            if self.wanted.issuperset(exchange.masked):
                break
            if exchange.admit():
                self._vote(has_failed=True, catches_up=True)
            else:
                time.sleep(_ADMISSION_PAUSE_SECONDS)
        self.wanted.update(exchange.masked)

    def _recover(self, loss: ferry.Error, has_failed: bool) -> bool:
        """True if the call in hand must be made again."""
        while True:
            if self._is_out():
                self._rejoin()
                return True
            try:
                self._link.exchange.mask(loss.ranks)
                self.wanted.update(self._link.exchange.masked)
                return self._vote(has_failed)
            except _LOSSES as another:
                loss = another

    def _rejoin(self) -> None:
        """Waits until the other ranks clear this one's mask."""
        link = self._link
        old = link.exchange
        link.open(ferry.Group.from_ticket(old.ticket, link.rank), old.device)
        self._left_behind.append(old)
        self.wanted = set(link.exchange.masked)
        self._calls = 0
        self._vote(has_failed=True, catches_up=True)

    def _vote(self, has_failed: bool, catches_up: bool = False) -> bool:
        """True if any rank has failed in the call that this one is in."""
        link = self._link
        ballot = torch.tensor([self._calls, has_failed], dtype=torch.int64, device=link.device).view(torch.uint8)
        everyone = torch.arange(link.ranks, device=link.device)[:, None]
        got = link.exchange.dispatch(ballot.expand(link.ranks, -1), everyone, layout="rank")
        link.exchange.check()
        ballots = got.rows.view(torch.int64).tolist()
        if catches_up:
            self._calls = max(calls for calls, _ in ballots)
        return [self._calls, 1] in ballots
