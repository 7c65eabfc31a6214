import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import ferry
from ferry._runtime.arrays import View
from ferry._runtime.scope import CallScope

Scope: TypeAlias = CallScope | None  # None is the current stream

MAX_RANKS: int
MAX_NODE_RANKS: int
MAX_TOPK: int
MAX_EXPERTS: int
MAX_HIDDEN: int
MAX_SLOT_TOKENS: int

# The native library takes a name's position.
DTYPE_NAMES: tuple[str, ...]
LAYOUTS: tuple[str, ...]
CASTS: tuple[str | None, ...]

class Gradients(enum.IntEnum):
    NONE = ...
    ROWS = ...
    ROWS_AND_WEIGHTS = ...

class Output(enum.IntEnum):
    ROWS = ...
    SCALES = ...
    TOPK_IDS = ...
    TOPK_WEIGHTS = ...
    SUMMARY = ...
    SENT = ...
    RECEIVED = ...
    ROW_TOKENS = ...
    ARRIVALS = ...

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

class ReadySignals:
    def __init__(self, signals: View, block_rows: int | None, threshold: int, /) -> None: ...

class Hook: ...

class RoutingExtras:
    in_blocks: bool
    @staticmethod
    def to_ranks() -> RoutingExtras: ...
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

class TensorAdapter:
    def __init__(
        self,
        view: object,
        empty: object,
        stream: object,
        cuda_index: int,
        reader: TensorReader | None,
        is_strict: bool,
        /,
    ) -> None:
        """`view(name, array, is_written)` converts or refuses what `reader` does not read. `empty(cuda_index, code,
        shape, strides)` returns an array and its address; the code -1 is bool. `stream(cuda_index)` is the current one.
        """

class DispatchCall:
    def __init__(
        self,
        adapter: TensorAdapter,
        x: Any,
        ids: Any,
        weights: Any,
        route: Route | None,
        options: object,
        extras: RoutingExtras | None,
        /,
    ) -> None: ...
    def run(self, exchange: Exchange, scope: Scope, /) -> tuple[list[Any], int, Any, list[int] | None]: ...

class CombineCall:
    def __init__(
        self,
        adapter: TensorAdapter,
        rows: Any,
        route: Route,
        biases: Sequence[Any],
        options: object,
        extras: CombineExtras | None,
        /,
    ) -> None: ...
    def run(self, exchange: Exchange, scope: Scope, /) -> tuple[Any, int]: ...

class Route:
    layout: int
    local_experts: int
    topk: int
    tokens: int
    rows: int
    group_rows: int
    max_arrivals: int
    def __init__(self, other: Route, /) -> None: ...
    def by_token(self, tokens: int, /) -> Route: ...
    def following(self, arrivals: View, source_stride: int, /) -> Route: ...

class Exchange:
    placement: Seats
    local_experts: list[int]
    num_sms: int
    window_bytes: int
    name: str
    ticket: str
    def __init__(self, group: ferry.Group, options: ExchangeOptions, /) -> None: ...
    def list_experts(
        self, map: View, probs: View | None, ids: View, weights: View | None, num_sms: int | None, stream: int, /
    ) -> None: ...
    def reduce(self, rows: View, route: Route, arrivals: View, out: View, stream: int, /) -> None: ...
    def in_arena(self, tensor: View, /) -> bool: ...
    def receive(self, hook: Hook, num_sms: int | None, stream: int, /) -> None: ...
    def barrier(self, gradients: Gradients, stream: int, /) -> None: ...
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
def can_fall_back() -> bool: ...
def limit_segments(source: ArenaBlock | None, /) -> None:
    """Until it is given None, this thread gets at most one new segment, from `source`."""

def take_fallback_segments() -> list[tuple[int, int]]:
    """The address and size of each ordinary segment that this thread has got since the last call."""

class TensorReader:
    def __init__(self, torch: Any, uses_c_functions: bool, /) -> None: ...
    def read(self, tensor: Any, /) -> View | None: ...
    def bump_versions(self, arrays: tuple[Any, ...], /) -> None: ...

class BufferCalls:
    """See bindings/deep_ep/buffer_calls.cc. Tensors are PyTorch's."""

    def __init__(
        self,
        exchange: Exchange,
        adapter: TensorAdapter,
        translated: object,
        rank: int,
        ranks: int,
        max_tokens: int,
        arena: object,
        /,
    ) -> None: ...
    def survey(self, topk_idx: Any, experts: int, nodes: int, scope: Scope, /) -> tuple[Any, Any, Any, Any]: ...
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
        scope: Scope,
        /,
    ) -> tuple[Any, Any, Any, Any, list[int], Any]: ...
    def dispatch_along(
        self, x: Any, scales: Any, handle: Any, num_sms: int | None, scope: Scope, /
    ) -> tuple[Any, Any]: ...
    def combine(
        self,
        x: Any,
        handle: Any,
        topk_weights: Any,
        biases: Sequence[Any],
        num_sms: int | None,
        scope: Scope,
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
        scope: Scope,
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
        scope: Scope,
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
def nic_for(scope: int, /) -> NicInfo: ...
def cuda_info() -> CudaInfo: ...
def cpu_instruction_set() -> str: ...
def inspect_exchanges(pid: int, /) -> list[dict[str, Any]]: ...
def most_sms(card_sms: int, ranks_on_card: int, /) -> int: ...
def version() -> str: ...
