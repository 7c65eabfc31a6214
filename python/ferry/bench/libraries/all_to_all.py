"""What people write without a library: permute with PyTorch, swap with a general all-to-all, and permute back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries.loading import torch_world
from ferry.bench.workload import Workload

# Fills its first argument from its second, given the rows to come from each rank and to go to each.
AllToAll = Callable[[torch.Tensor, torch.Tensor, list[int], list[int]], object]


def _gloo_all_to_all(out: torch.Tensor, rows: torch.Tensor, coming: list[int], going: list[int]) -> None:
    dist.all_to_all_single(out, rows, coming, going, group=torch_world())


def _mpi_all_to_all(out: torch.Tensor, rows: torch.Tensor, coming: list[int], going: list[int]) -> None:
    from mpi4py import MPI

    row = MPI.BYTE.Create_contiguous(rows.shape[1] * rows.element_size()).Commit()
    MPI.COMM_WORLD.Alltoallv([rows.view(torch.uint8).numpy(), going, row], [out.view(torch.uint8).numpy(), coming, row])
    row.Free()


@dataclass
class _Handle:
    rows: torch.Tensor
    sent_tokens: torch.Tensor
    going: list[int]
    coming: list[int]
    arrivals: torch.Tensor | None = None  # expert layout: the arrival that each row copies
    weights: torch.Tensor | None = None


class _Baseline:
    """Sends one row for each (token, rank), as Ferry does."""

    def __init__(self, work: Workload, all_to_all: AllToAll) -> None:
        self._work, self._all_to_all = work, all_to_all
        self._x, self._ids, self._weights, self._rank_of, self._expert_rows = map(
            work.hardware.to_torch, (work.x, work.ids, work.weights, work.rank_of, work.expert_rows)
        )

    def _swap(self, rows: torch.Tensor, coming: list[int], going: list[int]) -> torch.Tensor:
        out = rows.new_empty((sum(coming), rows.shape[1]))
        self._all_to_all(out, rows, coming, going)
        return out

    def dispatch(self) -> _Handle:
        ranks = self._work.settings.ranks
        bound = torch.zeros((len(self._x), ranks + 1), dtype=torch.bool)  # the last column takes ids of -1
        bound = bound.scatter_(1, self._rank_of[self._ids], True)[:, :ranks]
        tokens, counts = bound.T.nonzero()[:, 1], bound.sum(0)
        going, coming = counts.tolist(), self._swap(counts[:, None], [1] * ranks, [1] * ranks)[:, 0].tolist()
        rows, ids, weights = (
            self._swap(each.index_select(0, tokens), coming, going) for each in (self._x, self._ids, self._weights)
        )
        if not self._work.by_expert:
            return _Handle(rows, tokens, going, coming)
        arrivals, slots = (self._rank_of[ids] == self._work.rank).nonzero().T
        order = ids[arrivals, slots].argsort(stable=True)
        arrivals, slots = arrivals[order], slots[order]
        return _Handle(rows.index_select(0, arrivals), tokens, going, coming, arrivals, weights[arrivals, slots])

    def combine(self, handle: _Handle) -> torch.Tensor:
        rows = self._expert_rows
        if handle.arrivals is not None and handle.weights is not None:
            partial = torch.zeros((sum(handle.coming), rows.shape[1]))
            rows = partial.index_add_(0, handle.arrivals, rows * handle.weights[:, None]).to(rows.dtype)
        # Adding in BF16 is less exact than what Ferry does, but it is the quickest way.
        return torch.zeros_like(self._x).index_add_(
            0, handle.sent_tokens, self._swap(rows, handle.going, handle.coming)
        )


def cases(library: str, work: Workload) -> Iterator[Case]:
    baseline = _Baseline(work, _mpi_all_to_all if library == names.MPI else _gloo_all_to_all)
    handle = baseline.dispatch()
    yield Case(names.DISPATCH, library, baseline.dispatch, lambda got: work.is_dispatched(got.rows))
    yield Case(names.COMBINE, library, lambda: baseline.combine(handle), work.is_combined)
    yield Case(names.ROUND_TRIP, library, lambda: baseline.combine(baseline.dispatch()), work.is_combined)
