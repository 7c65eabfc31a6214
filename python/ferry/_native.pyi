from collections.abc import Sequence
from typing import Any, Protocol

import ferry
from ferry._arrays import View

class Group:
    @staticmethod
    def from_env() -> Group: ...
    @staticmethod
    def from_ticket(ticket: str, rank: int, /) -> Group: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def all_gather(self, blob: bytes, /) -> list[bytes]: ...

class Seats:
    experts: list[list[int]]
    shares: list[list[int]]
    def __init__(self, experts: Sequence[Sequence[int]], shares: Sequence[Sequence[int]], /) -> None: ...

class ExchangeOptions:
    num_experts: int
    hidden: int
    topk: int
    max_tokens: int
    expert_ranks: list[int]
    placement: Seats
    ring_bytes: int | None
    arena_bytes: int
    num_sms: int | None
    timeout_seconds: float | None
    refusal: str
    auto_mask: bool
    shrink: bool
    cuda_index: int

class Payload:
    def __init__(
        self,
        x: View,
        scales: View | None,
        cast: int,
        column_major: bool,
        out: View | None,
        out_scales: View | None,
        global_scale: float | None,
        global_scale_tensor: View | None,
    ) -> None: ...

class ReadySignals:
    def __init__(self, signals: View, block_rows: int | None, threshold: int) -> None: ...

class Hook: ...

class Routing:
    def __init__(
        self,
        ids: View,
        weights: View | None,
        layout: int,
        align: int,
        capacity: int | None,
        drop: bool,
        num_experts: int | None,
        extras: RoutingExtras | None = None,
    ) -> None: ...

class RoutingExtras:
    @staticmethod
    def by_ranks(chosen: View, counts: View, /) -> RoutingExtras: ...
    @staticmethod
    def with_arrivals() -> RoutingExtras: ...
    @staticmethod
    def listed(
        by_last_slot: bool,
        source_stride: int,
        source_ends: View,
        expert_ends: View,
        count_align: int,
        load: View | None,
        ids_copy: View | None,
    ) -> RoutingExtras: ...

class CombineExtras:
    def __init__(self, by_slot: bool, weights: View | None, weights_out: View | None, leaves_room: bool) -> None: ...

class CombineOptions:
    def __init__(
        self,
        biases: Sequence[View],
        weighted: bool,
        out: View | None,
        ready: ReadySignals | None,
        extras: CombineExtras | None = None,
        node_sums: bool = True,
    ) -> None: ...

class Place(Protocol):
    """Where a call runs, as in `ferry._launch.Launch`."""

    stream: int
    allocation_stream: int | None
    gradients: int
    num_sms: int | None

    @property
    def hook(self) -> Hook | None: ...
    @property
    def torch_outputs(self) -> list[Any] | None: ...
    def allocate(self, output: int, code: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> object: ...

class Route:
    layout: int
    num_experts: int
    local_experts: int
    topk: int
    align: int
    tokens: int
    rows: int
    group_rows: int
    max_arrivals: int
    def __init__(self, other: Route, /) -> None: ...
    def following(self, arrivals: View, source_stride: int, /) -> Route: ...

class Exchange:
    placement: Seats
    local_experts: list[int]
    num_sms: int
    window_bytes: int
    name: str
    ticket: str
    def __init__(self, group: ferry.Group, options: ExchangeOptions, /) -> None: ...
    def dispatch(self, payload: Payload, routing: Routing, place: Place, /) -> tuple[Route, list[int] | None]: ...
    def dispatch_along(self, payload: Payload, route: Route, place: Place, /) -> None: ...
    def combine(self, rows: View, route: Route, options: CombineOptions, place: Place, /) -> None: ...
    def list_experts(self, map: View, probs: View | None, ids: View, weights: View | None, place: Place) -> None: ...
    def in_arena(self, tensor: View, /) -> bool: ...
    def receive(self, place: Place, /) -> None: ...
    def barrier(self, stream: int, gradients: int = 0) -> None: ...
    def expert_load(self) -> Any: ...
    def wait_nanoseconds(self) -> Any: ...
    def arena_bytes(self, count: int, /) -> Any: ...
    def check(self, stream: int, /) -> None: ...
    def refuse(self, reason: str, stream: int, /) -> None: ...
    def mask(self, ranks: list[int], stream: int, /) -> None: ...
    def place(self, placement: Seats, stream: int, /) -> None: ...
    def admit(self, stream: int, /) -> list[int]: ...
    def mark_left_out(self, status: View, stream: int, /) -> None: ...
    def left_out(self, stream: int, /) -> list[int]: ...
    def take_back(self, ranks: Sequence[int], reached: int, required: int, stream: int, /) -> None: ...
    def masked(self) -> list[int]: ...
    def network(self) -> tuple[list[int], str, str, int, bool, bool, str]: ...
    def close(self) -> None: ...
    def finish_if_idle(self) -> None: ...

class Receiver:
    def __call__(self) -> None: ...

class ArenaBlock:
    address: int
    bytes: int
    def __init__(self) -> None: ...
    @staticmethod
    def largest_in(exchange: Exchange, /) -> ArenaBlock: ...
    def part(self, offset: int, size: int, /) -> ArenaBlock: ...

def segment_functions() -> tuple[int, int]: ...
def can_spill() -> bool: ...
def limit_segments(source: ArenaBlock | None, /) -> None:
    """Until it is given None, this thread gets at most one new segment, from `source`."""

def take_spills() -> list[tuple[int, int]]:
    """The address and size of each ordinary segment that this thread has got since the last call."""

class TensorReader:
    def __init__(self, torch: Any, uses_c_functions: bool, /) -> None: ...
    def read(self, tensor: Any, /) -> View | None: ...
    def bump_versions(self, arrays: tuple[Any, ...], /) -> None: ...

class PlainCalls:
    """See bindings/plain_calls.cc."""

    def __init__(self, exchange: Exchange, tools: object, cuda_index: int, /) -> None: ...
    def dispatch(self, x: Any, ids: Any, weights: Any, options: object, /) -> tuple[Any, ...] | None: ...
    def combine(self, rows: Any, route: Route, options: object, /) -> tuple[Any, int] | None: ...

class BufferCalls:
    """See bindings/buffer_calls.cc. Tensors are PyTorch's, and `flight` is None for the current stream."""

    def __init__(
        self,
        exchange: Exchange,
        tools: object,
        translated: object,
        rank: int,
        ranks: int,
        cuda_index: int,
        max_tokens: int,
        arena: object,
        /,
    ) -> None: ...
    def survey(self, topk_idx: Any, experts: int, nodes: int, flight: Place | None, /) -> tuple[Any, Any, Any, Any]: ...
    def dispatch(
        self,
        x: Any,
        scales: Any,
        in_rank: Any,
        per_expert: Any,
        topk_idx: Any,
        topk_weights: Any,
        capacity: int | None,
        by_nodes: bool,
        num_sms: int | None,
        flight: Place | None,
        /,
    ) -> tuple[Any, Any, Any, Any, list[int], Any]: ...
    def dispatch_along(
        self, x: Any, scales: Any, handle: Any, num_sms: int | None, flight: Place | None, /
    ) -> tuple[Any, Any]: ...
    def combine(
        self,
        x: Any,
        handle: Any,
        topk_weights: Any,
        biases: Sequence[Any],
        num_sms: int | None,
        flight: Place | None,
        /,
    ) -> tuple[Any, Any]: ...
    def dispatch_padded(
        self,
        x: Any,
        topk_idx: Any,
        most_tokens: int,
        experts: int,
        cast: int,
        global_scale: Any,
        out_scales: Any,
        load: Any,
        hooked: bool,
        flight: Place | None,
        /,
    ) -> tuple[Any, Any, Any, Any, Receiver | None]: ...
    def combine_padded(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Any,
        log_format: bool,
        out: Any,
        ready: ReadySignals | None,
        num_sms: int | None,
        hooked: bool,
        flight: Place | None,
        /,
    ) -> tuple[Any, Receiver | None]: ...
    def padded_route(self, handle: Any, /) -> Route: ...
    def follow(self) -> None: ...

class GpuInfo:
    name: str
    uuid: str
    major: int
    minor: int
    sms: int
    memory_bytes: int
    problem: str
    unreachable: list[int]

class CudaInfo:
    architectures: str
    problem: str
    driver_version: int
    runtime_version: int
    gpus: list[GpuInfo]

class UcxInfo:
    version: str
    path: str
    problem: str
    gpudirect_problem: str

class NicInfo:
    name: str
    reason: str
    is_rdma: bool

def reserve_standard_streams() -> None: ...
def ucx_info() -> UcxInfo: ...
def set_spare_ucx(path: str, /) -> None: ...
def nic_for(place: int, /) -> NicInfo: ...
def cuda_info() -> CudaInfo: ...
def cpu_instruction_set() -> str: ...
def inspect_exchanges(pid: int, /) -> list[dict[str, Any]]: ...
def most_sms(card_sms: int, ranks_on_card: int, /) -> int: ...
def version() -> str: ...
