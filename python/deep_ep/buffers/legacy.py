"""`Buffer`, DeepEP's first API."""

import functools
import numbers
from typing import Any

import torch

from deep_ep._buffer_runtime import BufferRuntime, agree, ferry_group
from deep_ep._config import Config, nodes_of
from deep_ep._errors import InvalidValue
from deep_ep._low_latency import LowLatencyCalls
from deep_ep._masks import Masks, timeout_seconds
from deep_ep._normal import NormalCalls
from deep_ep._sizes import NODE_RANKS, RING_BYTES, LowLatencyRoom, low_latency_bytes
from deep_ep._tensors import Tensor, count
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry._runtime.stream_scope import new_communication_stream

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "Runtime"]

_MOST_BYTES = 1 << 50


class Runtime:
    """What callers ask of `Buffer.runtime`."""

    def __init__(self, runtime: BufferRuntime) -> None:
        self._runtime = runtime

    def is_available(self) -> bool:
        return True

    def get_num_rdma_ranks(self) -> int:
        return max(1, self._runtime.ranks // NODE_RANKS)

    def get_rdma_rank(self) -> int:
        return self._runtime.rank // NODE_RANKS

    def get_root_rdma_rank(self, is_global: bool, /) -> int:
        return self._runtime.rank % NODE_RANKS if is_global else 0

    def get_local_device_id(self) -> int:
        return self._runtime.cuda_index


class Buffer(NormalCalls, LowLatencyCalls):
    """One rank's end of an expert-parallel exchange. Construction is collective, and fixes no shape.

    Args:
        group: A `torch.distributed` group of any backend, or None with `comm`.
        num_nvl_bytes: Beyond 8 MiB, an arena for `dispatch`'s rows and for `use_arena`. Any call works with any.
        num_rdma_bytes: The memory for low-latency calls; see `get_low_latency_rdma_size_hint`.
        low_latency_mode: Allows those calls.
        enable_shrink: Lets them go on without a lost or late rank.
        comm: An mpi4py communicator.

    The other arguments change nothing.
    """

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        allow_nvlink_for_normal_mode: bool = True,
    ) -> None:
        members = ferry_group(group, comm)
        self.group = comm if group is None else group
        self.rank, self.group_size = members.rank, members.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        self._nodes = nodes_of(members.size)
        self._scratch: dict[bool, Tensor] = {}

        def settings() -> dict[str, Any]:
            return {
                "low_latency_mode": bool(low_latency_mode),
                "num_rdma_bytes": count("num_rdma_bytes", num_rdma_bytes, 0, _MOST_BYTES) if low_latency_mode else 0,
                "enable_shrink": bool(enable_shrink),
            }

        self._room = LowLatencyRoom(members.size, agree(members, "Buffer", settings)["num_rdma_bytes"])
        # The modes have an exchange each, so that a mask or an open hook in one leaves the other alone.
        stream_of = functools.cache(new_communication_stream)
        granted = int(num_nvl_bytes) if isinstance(num_nvl_bytes, numbers.Real) else 0
        self._runtime = BufferRuntime(members, stream_of, granted - RING_BYTES)
        if low_latency_mode:
            timeout = timeout_seconds() if enable_shrink else None
            self._low_latency = BufferRuntime(
                members, stream_of, shrinks=bool(enable_shrink), timeout=timeout, **self._room.settings()
            )
            self._masks = Masks(self._low_latency) if enable_shrink else None
        self.runtime: Runtime | None = Runtime(self._runtime)

    def destroy(self) -> None:
        """Lets this rank's calls finish, and frees the memory. Idempotent; ranks may destroy in any order."""
        self.runtime = self._arena = self._combine_buffer = None
        self._scratch = {}
        try:
            self._runtime.close()
        finally:
            if self._low_latency is not None:
                self._low_latency.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, and it always does."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """The ceiling of all buffers' normal calls that are given no `Config`."""
        if count("new_num_sms", new_num_sms) % 2 != 0:
            raise InvalidValue(f"new_num_sms is {new_num_sms}; pass an even number")
        Buffer.num_sms = int(new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Bytes for low-latency calls of this shape and any top-k, with the buffer of a zero-copy combine."""
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Scratch memory of the buffer's size, from byte `offset` on. It is taken on first use; no call uses it."""
        num_bytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        length = (num_bytes - count("offset", offset, 0, num_bytes)) // dtype.itemsize
        wanted = length if size is None else torch.Size(size).numel()
        if offset % dtype.itemsize != 0 or wanted > length:
            raise InvalidValue(
                f"{wanted} values of {dtype} from byte {offset} on do not lie within {num_bytes} bytes; "
                "ask for fewer, from a multiple of their size"
            )
        if use_rdma_buffer not in self._scratch:
            device = (self._low_latency if use_rdma_buffer and self._low_latency else self._runtime).device
            self._scratch[use_rdma_buffer] = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        flat = self._scratch[use_rdma_buffer][offset : offset + wanted * dtype.itemsize].view(dtype)
        return flat if size is None else flat.view(size)
