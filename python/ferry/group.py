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
    """The ranks that take part in an exchange. You usually get one from `from_env` or `from_torch`.

    An `Exchange` uses its group only while it is being created, to swap addresses and settings. No rows pass through
    the group. Call the constructor yourself only to use a launcher or a transport of your own. `rank` and `size`
    become attributes.

    Args:
        rank: This process's rank, from 0 to `size - 1`.
        size: The number of ranks.
        all_gather: A collective function that takes this rank's `bytes`, and returns every rank's in rank order.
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
        """Returns the group that `ferry run`, torchrun, mpirun or srun started. Collective.

        With no launcher, the group has one rank. The call returns once every rank has made it, and waits up to
        `FERRY_TIMEOUT` for that. The rank and the size come from the first of these pairs that is set:

        - `FERRY_RANK` and `FERRY_WORLD_SIZE`, from `ferry run`
        - `RANK` and `WORLD_SIZE`, from torchrun
        - `OMPI_COMM_WORLD_RANK` and `OMPI_COMM_WORLD_SIZE`, from Open MPI
        - `PMI_RANK` and `PMI_SIZE`, from MPICH and other PMI launchers
        - `SLURM_PROCID` and `SLURM_STEP_NUM_TASKS`, from srun

        Unless the program has started CUDA or chosen a GPU, this call makes the rank's own GPU PyTorch's current
        device. So does `Exchange(device="cuda")`. That GPU is the local rank modulo the number of visible GPUs. The
        local rank is the first that is set of `LOCAL_RANK`, `OMPI_COMM_WORLD_LOCAL_RANK`, `MPI_LOCALRANKID` and
        `SLURM_LOCALID`. Ferry does not change which GPUs are visible.

        Raises:
            PeerTimeout: A rank did not come in time. You may call it again.
            PeerLost: Under `ferry run`, a rank exited before it made this call.
        """
        default_to_own_card()
        joined = _native.Group.from_env()
        return cls(joined.rank, joined.size, joined.all_gather)

    @classmethod
    def from_torch(cls, process_group: Any = None) -> Group:
        """Returns a group with the ranks of a `torch.distributed` process group.

        Args:
            process_group: A process group of any backend, of which this rank is a member. The default is the world.
                One that you wrote yourself needs only `rank()`, `size()` and `allgather`.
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
        """Returns a group with the ranks of an MPI communicator.

        Args:
            comm: An mpi4py intracommunicator. The default is `COMM_WORLD`.
        """
        from mpi4py import MPI

        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise InvalidType(f"Group.from_mpi: comm is {comm!r}; pass an intracommunicator that this rank is in")
        return cls(comm.Get_rank(), comm.Get_size(), comm.allgather)

    @classmethod
    def from_ticket(cls, ticket: str, rank: int) -> Group:
        """Returns a group for a new process, which joins a running exchange as one of its masked ranks.

        Create an `Exchange` with this group, the running exchange's settings and its current placement. That
        constructor waits, up to its `timeout`, until the other ranks call `Exchange.admit`. It raises if the admission
        fails, and you may then try again.

        Load the weights first, because the peers wait for this rank from the moment that it is admitted. Its first call
        meets the one that they make after `admit`, so it must not call `admit` first.

        The process may be on any node, with two exceptions if the exchange has always been on one node. Such an
        exchange takes no connections from other hosts. Once it has captured a CUDA graph, it admits no rank from
        another node. Creating it with `across_nodes=True` lifts both limits.

        Args:
            ticket: The `Exchange.ticket` of any of its ranks.
            rank: The masked rank that this process becomes.
        """
        if not isinstance(ticket, str):
            raise InvalidType(f"Group.from_ticket: ticket is a {type(ticket).__name__}; pass Exchange.ticket")
        joined = _native.Group.from_ticket(ticket.encode("ascii", "ignore").decode(), integer("rank", rank, bits=32))
        return cls(joined.rank, joined.size, joined.all_gather)

    def all_gather(self, blob: bytes) -> list[bytes]:
        """Returns every rank's `blob`, in rank order. Collective.

        It is meant for a few kilobytes. A group from `from_env` takes blobs of up to 64 KiB.
        """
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
