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

class ExchangeOptions:
    num_experts: int
    hidden: int
    topk: int
    max_tokens: int
    expert_ranks: list[int]
    ring_bytes: int | None
    arena_bytes: int
    num_sms: int | None
    timeout_seconds: float | None
    refusal: str
    auto_mask: bool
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
    def by_ranks(
        chosen: View, counts: View, source_ends: View | None, token_rows: View | None, row_tokens: bool
    ) -> RoutingExtras: ...
    @staticmethod
    def padded(source_runs: View, load: View | None) -> RoutingExtras: ...
    @staticmethod
    def listed(
        by_last_slot: bool,
        source_stride: int,
        source_ends: View,
        expert_ends: View | None,
        count_align: int,
        load: View | None,
        ids_copy: View | None,
    ) -> RoutingExtras: ...

class CombineExtras:
    @staticmethod
    def padded(ids: View, weights: View, log_format: bool, /) -> CombineExtras: ...
    @staticmethod
    def unweighted(
        by_slot: bool, node_ranks: int, side: View | None, side_out: View | None, from_owners: bool
    ) -> CombineExtras: ...

class CombineOptions:
    def __init__(
        self,
        biases: Sequence[View],
        weighted: bool,
        out: View | None,
        ready: ReadySignals | None,
        extras: CombineExtras | None = None,
    ) -> None: ...

class Placed:
    def __init__(self, block: int, parts: tuple[int, ...], /) -> None:
        """`parts` holds an output's number, its offset and its bytes, for each output in turn."""

class Place(Protocol):
    """Where a call runs, as in `ferry._launch.Launch`."""

    stream: int

    def allocate(self, output: int, code: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int | str: ...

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
    @staticmethod
    def by_ranks(
        rank: int,
        ranks: int,
        experts: int,
        local_experts: int,
        topk: int,
        tokens: int,
        rows: int,
        sent: View,
        received: View,
        /,
    ) -> Route: ...

class Exchange:
    local_experts: list[int]
    num_sms: int
    window_bytes: int
    name: str
    ticket: str
    def __init__(self, group: ferry.Group, options: ExchangeOptions, /) -> None: ...
    def dispatch(self, payload: Payload, routing: Routing, place: Place, /) -> tuple[Route, list[int] | None]: ...
    def dispatch_along(self, payload: Payload, route: Route, place: Place, /) -> None: ...
    def combine(self, rows: View, route: Route, options: CombineOptions, place: Place, /) -> None: ...
    def survey(
        self, ids: View, chosen: View, per_rank: View, per_expert: View, per_node: View | None, place: Place
    ) -> None: ...
    def list_experts(self, map: View, probs: View | None, ids: View, weights: View | None, place: Place) -> None: ...
    def receive(self, place: Place, /) -> None: ...
    def barrier(self, stream: int, /) -> None: ...
    def expert_load(self) -> Any: ...
    def wait_nanoseconds(self) -> Any: ...
    def arena_bytes(self, count: int, /) -> Any: ...
    def check(self, stream: int, /) -> None: ...
    def refuse(self, reason: str, stream: int, /) -> None: ...
    def mask(self, ranks: list[int], stream: int, /) -> None: ...
    def admit(self, stream: int, /) -> list[int]: ...
    def masked(self) -> list[int]: ...
    def close(self) -> None: ...
    def finish_if_idle(self) -> None: ...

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

def cuda_info() -> CudaInfo: ...
def cpu_instruction_set() -> str: ...
def inspect_exchanges(pid: int, /) -> list[dict[str, Any]]: ...
def most_sms(card_sms: int, ranks_on_card: int, /) -> int: ...
def padded_words(
    ranks: int, experts: int, local_experts: int, topk: int, tokens: int, capacity: int, max_arrivals: int, /
) -> tuple[int, int]: ...
def version() -> str: ...
