from collections.abc import Sequence
from typing import Any

import ferry
from ferry._arrays import View
from ferry._launch import Launch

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
    ) -> None: ...

class Route:
    layout: int
    num_experts: int
    local_experts: int
    topk: int
    align: int
    tokens: int
    rows: int
    group_rows: int

class Exchange:
    local_experts: list[int]
    num_sms: int
    window_bytes: int
    name: str
    ticket: str
    def __init__(self, group: ferry.Group, options: ExchangeOptions, /) -> None: ...
    def dispatch(self, payload: Payload, routing: Routing, place: Launch, /) -> tuple[Route, list[int] | None]: ...
    def dispatch_along(self, payload: Payload, route: Route, place: Launch, /) -> None: ...
    def combine(
        self,
        rows: View,
        route: Route,
        biases: Sequence[View],
        weighted: bool,
        out: View | None,
        ready: ReadySignals | None,
        place: Launch,
    ) -> None: ...
    def receive(self, place: Launch, /) -> None: ...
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
def version() -> str: ...
