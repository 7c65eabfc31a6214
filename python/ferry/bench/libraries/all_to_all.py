"""What people write without a library: permute with PyTorch, swap with a general all-to-all, and permute back."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from ferry.bench import settings as names
from ferry.bench.case import Case, Run
from ferry.bench.libraries.loading import torch_world
from ferry.bench.workload import Workload


def _gloo_all_to_all(out: torch.Tensor, rows: torch.Tensor, coming: list[int], going: list[int]) -> None:
    """Fills `out` from `rows`, given how many come from each rank and go to each."""
    dist.all_to_all_single(out, rows, coming, going, group=torch_world())


def _mpi_all_to_all(out: torch.Tensor, rows: torch.Tensor, coming: list[int], going: list[int]) -> None:
    from mpi4py import MPI

    row = MPI.BYTE.Create_contiguous(rows.shape[1] * rows.element_size()).Commit()
    MPI.COMM_WORLD.Alltoallv([rows.view(torch.uint8).numpy(), going, row], [out.view(torch.uint8).numpy(), coming, row])
    row.Free()


def cases(library: str, work: Workload) -> Iterator[Case]:
    """Sends one row for each (token, rank), as Ferry does."""
    all_to_all, ranks = _mpi_all_to_all if library == names.MPI else _gloo_all_to_all, work.settings.ranks
    x, own_ids, own_weights = work.torch_inputs()
    rank_of, expert_rows = map(work.hardware.to_torch, (work.rank_of, work.expert_rows))

    def swap(rows: torch.Tensor, coming: list[int], going: list[int]) -> torch.Tensor:
        out = rows.new_empty((sum(coming), rows.shape[1]))
        all_to_all(out, rows, coming, going)
        return out

    def dispatch() -> tuple[torch.Tensor, Run]:
        """The experts' rows, and the combine that goes with them."""
        bound = torch.zeros((len(x), ranks + 1), dtype=torch.bool)  # the last column takes ids of -1
        bound = bound.scatter_(1, rank_of[own_ids], True)[:, :ranks]
        tokens, counts = bound.T.nonzero()[:, 1], bound.sum(0)
        going, coming = counts.tolist(), swap(counts[:, None], [1] * ranks, [1] * ranks)[:, 0].tolist()
        rows, ids, weights = (swap(each.index_select(0, tokens), coming, going) for each in (x, own_ids, own_weights))
        if work.by_expert:
            arrivals, slots = (rank_of[ids] == work.rank).nonzero().T
            order = ids[arrivals, slots].argsort(stable=True)
            arrivals, slots = arrivals[order], slots[order]
            rows, weights = rows.index_select(0, arrivals), weights[arrivals, slots]

        def combine() -> torch.Tensor:
            terms = expert_rows
            if work.by_expert:
                sums = torch.zeros((sum(coming), x.shape[1]))
                terms = sums.index_add_(0, arrivals, expert_rows * weights[:, None]).to(x.dtype)
            # Adding in BF16 is less exact than what Ferry does, but it is the quickest way.
            return torch.zeros_like(x).index_add_(0, tokens, swap(terms, going, coming))

        return rows, combine

    yield Case(names.DISPATCH, library, lambda: dispatch()[0], work.is_dispatched)
    yield Case(names.COMBINE, library, dispatch()[1], work.is_combined)
    yield Case(names.ROUND_TRIP, library, lambda: dispatch()[1](), work.is_combined)
