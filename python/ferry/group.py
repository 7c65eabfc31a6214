"""The ranks that take part in an exchange."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferry import _native
from ferry._cards import default_to_own_card
from ferry._runtime.arguments import integer
from ferry.errors import Error, InvalidType, InvalidValue


class Group:
    """A rank, a size, and a way to swap a few bytes while an `Exchange` is being built.

    `all_gather` takes this rank's bytes and returns every rank's, in rank order. No rows pass through it, and an
    exchange does not need its group once it exists.
    """

    def __init__(self, rank: int, size: int, all_gather: Callable[[bytes], Sequence[bytes]]) -> None:
        self.rank = integer("rank", rank, bits=32)
        self.size = integer("size", size, bits=32)
        self._all_gather = all_gather
        self._gathers_on_gpu = False
        if not 0 <= self.rank < self.size:
            raise InvalidValue(f"rank is {rank} in a group of size {size}; it must be from 0 to size - 1")

    @classmethod
    def from_env(cls) -> Group:
        """The group that `ferry run`, torchrun, mpirun or srun started; with no launcher, one rank. Collective."""
        default_to_own_card()
        joined = _native.Group.from_env()
        return cls(joined.rank, joined.size, joined.all_gather)

    @classmethod
    def from_torch(cls, process_group: Any = None) -> Group:
        """A `torch.distributed` group of any backend; by default the whole world.

        It may have been made by hand: only its `rank`, `size` and `allgather` are used.
        """
        import torch.distributed as dist

        members = _or_world(process_group)
        if members == dist.GroupMember.NON_GROUP_MEMBER:
            raise InvalidValue(
                f"Group.from_torch: rank {dist.get_rank()} is not in process_group; call this on its members only"
            )
        if not is_process_group(members):
            raise InvalidType(
                f"Group.from_torch: process_group is a {type(process_group).__name__}; pass a ProcessGroup"
            )
        device = _gathering_device(members)
        group = cls(members.rank(), members.size(), functools.partial(_gather, process_group, device))
        group._gathers_on_gpu = device == "cuda"
        return group

    @classmethod
    def from_mpi(cls, comm: Any = None) -> Group:
        """An mpi4py communicator; by default `COMM_WORLD`."""
        from mpi4py import MPI

        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise InvalidType(f"Group.from_mpi: comm is {comm!r}; pass an intracommunicator that this rank is in")
        return cls(comm.Get_rank(), comm.Get_size(), comm.allgather)

    @classmethod
    def from_ticket(cls, ticket: str, rank: int) -> Group:
        """For a process that replaces masked rank `rank` of the exchange whose `ticket` this is.

        Creating an `Exchange` with it, and the same settings, waits until the other ranks call `admit()`.
        """
        if not isinstance(ticket, str):
            raise InvalidType(f"Group.from_ticket: ticket is a {type(ticket).__name__}; pass Exchange.ticket")
        joined = _native.Group.from_ticket(ticket.encode("ascii", "ignore").decode(), integer("rank", rank, bits=32))
        return cls(joined.rank, joined.size, joined.all_gather)

    def all_gather(self, blob: bytes) -> list[bytes]:
        """Every rank's `blob`, in rank order. Collective, and meant for a few kilobytes."""
        try:
            return list(self._all_gather(blob))
        except RuntimeError as error:
            raise Error(f"rank {self.rank}: the group's all-gather failed, so a peer may have died: {error}") from error

    def _with_room_for(self, size: int) -> Group:
        """As a rank that comes later sees the group. The blobs of those ranks are empty."""
        if size == self.size:
            return self
        return Group(self.rank, size, lambda blob: self.all_gather(blob) + [b""] * (size - self.size))

    def __deepcopy__(self, _: object) -> Group:
        """A copy of a model shares the group."""
        return self

    def __repr__(self) -> str:
        return f"ferry.Group(rank={self.rank}, size={self.size})"


def is_process_group(group: Any) -> bool:
    return all(callable(getattr(group, name, None)) for name in ("rank", "size", "allgather"))


def _or_world(process_group: Any) -> Any:
    """The world is not kept, so that `destroy_process_group` frees it."""
    import torch.distributed as dist

    if process_group is not None:
        return process_group
    if not dist.is_available() or not dist.is_initialized():
        raise InvalidValue("Group.from_torch: call torch.distributed.init_process_group first")
    return dist.group.WORLD


def _gathering_device(process_group: Any) -> str:
    """The CPU, unless the group has no backend for it."""
    kinds = [device.type for device in getattr(process_group, "_device_types", ())]
    if not kinds:  # a bare backend, or a group written in Python
        return "cuda" if type(process_group).__name__ == "ProcessGroupNCCL" else "cpu"
    return "cpu" if "cpu" in kinds else str(kinds[0])


def _gather(process_group: Any, device: str, blob: bytes) -> list[bytes]:
    """The functions of `torch.distributed` look the group up in their registry, if only to report an error."""
    import torch
    from torch.distributed.distributed_c10d import AllgatherOptions  # type: ignore[attr-defined]

    process_group = _or_world(process_group)

    def everyones(values: Sequence[int], dtype: torch.dtype) -> list[list[int]]:
        own = torch.tensor(values, dtype=dtype, device=device)
        parts = [torch.empty_like(own) for _ in range(process_group.size())]
        if (work := process_group.allgather([parts], [own], AllgatherOptions())) is not None:
            work.wait()
        return [part.tolist() for part in parts]

    with torch.inference_mode(False):  # a backend's own thread writes the parts
        lengths = [length for (length,) in everyones([len(blob)], torch.int64)]
        padded = everyones(list(blob.ljust(max(1, *lengths))), torch.uint8)
    return [bytes(each[:length]) for each, length in zip(padded, lengths, strict=True)]
