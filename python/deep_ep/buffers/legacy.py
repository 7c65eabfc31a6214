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
    """The type of `Buffer.runtime`. It counts each 8 consecutive ranks as a node, whatever the hardware."""

    def __init__(self, runtime: BufferRuntime) -> None:
        self._runtime = runtime

    def is_available(self) -> bool:
        """Returns True."""
        return True

    def get_num_rdma_ranks(self) -> int:
        """Returns the number of ranks divided by 8, and at least 1."""
        return max(1, self._runtime.ranks // NODE_RANKS)

    def get_rdma_rank(self) -> int:
        """Returns this rank divided by 8."""
        return self._runtime.rank // NODE_RANKS

    def get_root_rdma_rank(self, is_global: bool, /) -> int:
        """Returns this rank modulo 8 if `is_global`, and otherwise 0."""
        return self._runtime.rank % NODE_RANKS if is_global else 0

    def get_local_device_id(self) -> int:
        """Returns the index of the buffer's GPU, or -1 on CPUs."""
        return self._runtime.cuda_index


class Buffer(NormalCalls, LowLatencyCalls):
    """DeepEP's first API, with a normal mode for large batches and a low-latency mode for decoding.

    Creating a buffer is collective, and fixes no shape. If the ranks do not divide the experts evenly, the first ranks
    hold one more each. Ferry ignores `num_qps_per_rank`, `allow_nvlink_for_low_latency_mode`,
    `allow_nvlink_for_normal_mode`, `allow_mnnvl`, `use_fabric` and `explicitly_destroy`.

    With `enable_shrink`, a low-latency call masks any rank that has died, has destroyed its buffer, or is 100 s late
    (`FERRY_TIMEOUT`, if that is set). It completes without that rank and raises nothing, so check
    `low_latency_query_mask_buffer`. On a GPU the kernels do the masking, so it works in a graph replay too, and the
    host waits for no call. Masks do not affect normal mode.

    Masking has a cost. Each call is four kernels: a wait, the send, a wait and the receive. Rows are staged even with
    `zero_copy`, and do not go by GPUDirect. On CPUs, a call with a hook has already ended when it returns.

    Args:
        group: A `torch.distributed` group of any backend or a `ferry.Group`, or None with `comm`.
        num_nvl_bytes: The bytes beyond 8 MiB become an arena, as `use_arena` describes. Calls work with any size.
        num_rdma_bytes: The memory for low-latency calls, from `get_low_latency_rdma_size_hint`. The same on all ranks.
        low_latency_mode: Allows the low-latency calls. The same on all ranks.
        enable_shrink: Lets those calls go on without a lost or late rank. The same on all ranks.
        comm: An mpi4py communicator.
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
        """Waits for this rank's calls, and frees the memory.

        It is always allowed, and may be called twice. It waits for no peer, so ranks may destroy in any order. With an
        arena it also waits for the GPU, and may empty PyTorch's cache. Dropping the buffer does the same.
        """
        self.runtime = self._arena = self._combine_buffer = None
        self._scratch = {}
        try:
            self._runtime.close()
        finally:
            if self._low_latency is not None:
                self._low_latency.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Returns True. Callers ask this to learn whether FP8 works, and in Ferry it always does."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the most SMs for normal-mode calls with no `Config`, in all buffers. It is even, and 20 at first."""
        if count("new_num_sms", new_num_sms) % 2 != 0:
            raise InvalidValue(f"new_num_sms is {new_num_sms}; pass an even number")
        Buffer.num_sms = int(new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        """Returns an event that follows all work queued on the current stream, to pass as `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """Returns a `Config` with the SM limit of `set_num_sms`. It takes any number of ranks.

        `get_combine_config` is the same call.
        """
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Returns the `num_rdma_bytes` for low-latency calls of this shape, with any top-k.

        A buffer gives a quarter of its bytes to the messages, and the rest to the tensor of a zero-copy combine. So the
        hint is the larger of `8 * tokens * max(ranks, 32)` rows and 4/3 of that tensor. A row takes about `2 * hidden`
        bytes, and at least 4096.
        """
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Returns a view of scratch memory. That memory is allocated when first asked for, and no call uses it.

        Args:
            dtype: The dtype of the view.
            size: Its shape. By default it is flat, and reaches to the end.
            offset: Its first byte.
            use_rdma_buffer: Takes the scratch memory of `num_rdma_bytes` in place of that of `num_nvl_bytes`.
        """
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
