"""What to measure, and what a measurement says."""

import enum
from dataclasses import dataclass


class Routing(str, enum.Enum):
    UNIFORM = "uniform"
    SKEWED = "skewed"
    GROUPED = "group-limited"


class Layout(str, enum.Enum):
    RANK = "rank"
    EXPERT = "expert"


class Setup(str, enum.Enum):
    FULL = "full"
    FOCUS = "focus"
    OWN_CARD = "own-card"


class Api(str, enum.Enum):
    BUFFER = "buffer"
    ELASTIC = "elastic"
    HYBRID = "hybrid"


class Preset(str, enum.Enum):
    DEEPSEEK_V3 = "deepseek-v3"
    QWEN3_235B = "qwen3-235b"
    MIXTRAL = "mixtral"
    GPT_OSS = "gpt-oss"


# Hidden size, experts, top-k.
PRESET_SHAPES = {
    Preset.DEEPSEEK_V3: (7168, 256, 8),
    Preset.QWEN3_235B: (4096, 128, 8),
    Preset.MIXTRAL: (4096, 8, 2),
    Preset.GPT_OSS: (2880, 128, 4),
}

# Each rank of a decoding job owns fewer experts than the presets would give it.
DECODE_SHAPE = (7168, 128, 8)

# Two ranks leave each other so many SMs that they decode as on cards of their own.
OWN_CARD_RANKS = 2
OWN_CARD_SHAPE = (7168, 32 * OWN_CARD_RANKS, 8)

DISPATCH = "dispatch"
DISPATCH_REUSED = "dispatch, route reused"
DISPATCH_FP8 = "dispatch FP8"
COMBINE = "combine"
ROUND_TRIP = "round trip"
DISPATCH_CAST = "dispatch, cast to FP8"
ROUND_TRIP_FP8 = "round trip FP8"
ROUND_TRIP_CAST = "round trip, cast to FP8"
BARRIER = "signals only"
ROUND_TRIPS = (ROUND_TRIP, ROUND_TRIP_FP8, ROUND_TRIP_CAST)
CALLS = (DISPATCH, DISPATCH_REUSED, DISPATCH_FP8, DISPATCH_CAST, COMBINE, *ROUND_TRIPS, BARRIER)

FERRY = "Ferry"
FERRY_PLACED = "Ferry, placed"
FERRY_ARENA = "Ferry, arena"
FERRY_HOOKS = "Ferry, hooks"
FERRY_EXPERT = "Ferry, expert layout"
FERRY_RANK = "Ferry, rank layout"
FERRY_RANK_ARENA = "Ferry, rank layout, arena"
FERRY_SOURCE = "Ferry, source layout"
FERRY_SOURCE_BUFFER = "Ferry, source layout, buffer"
FERRY_DEEP_EP = "Ferry, deep_ep"
DEEP_EP = "deep_ep"
FLASHINFER = "FlashInfer"
FLASHINFER_IN_PLACE = "FlashInfer, workspace"
ALL_GATHER = "all_gather, reduce_scatter"
TORCH = "all_to_all_single"
MPI = "MPI_Alltoallv"
OWN = (
    FERRY,
    FERRY_PLACED,
    FERRY_ARENA,
    FERRY_HOOKS,
    FERRY_EXPERT,
    FERRY_RANK,
    FERRY_RANK_ARENA,
    FERRY_SOURCE,
    FERRY_SOURCE_BUFFER,
    FERRY_DEEP_EP,
)
PEERS = (DEEP_EP, FLASHINFER, FLASHINFER_IN_PLACE, ALL_GATHER, TORCH, MPI)
LIBRARIES = (*OWN, *PEERS)


@dataclass(frozen=True)
class Settings:
    device: str
    ranks: int
    batches: list[int]  # tokens on each rank
    decode: bool
    hidden: int
    experts: int
    topk: int
    routing: str
    layout: str
    sms: list[int]  # empty on CPUs, and where each library chooses
    iterations: int
    seed: int
    baselines: list[str]
    peer: str | None  # the folder of the deep_ep baseline, under the name that the flag and the JSON give it
    api: str = Api.BUFFER.value
    nodes: int = 1  # that this host stands in for
    # The files that are replayed, by name.
    loads: str | None = None
    recording: str | None = None
    placement: str | None = None
    layer: int | None = None

    beside_gemm: bool = False
    setup: str = Setup.FULL.value

    @property
    def budgets(self) -> list[int | None]:
        return [*self.sms] or [None]

    @property
    def max_tokens(self) -> int:
        """An engine sets the limit once, for its largest decoding batch."""
        return max(128, *self.batches) if self.decode else 0


@dataclass(frozen=True)
class Measurement:
    call: str
    library: str
    tokens: int
    sms: int | None
    microseconds: float  # the median, over iterations, of the slowest rank
    microseconds_p10: float
    microseconds_p90: float
    floor_microseconds: float
    bytes_crossed: int  # rows and scales, over all ranks
    window_bytes: int | None  # on each rank, when decoding
    correct: bool
    detail: str
    host_microseconds: float | None = None  # on GPUs: how long an ordinary call takes to return, on the slowest rank
    network_bytes: int | None = None  # across nodes: all that the ranks handed to UCX for one call
    network: str = ""  # across nodes: how the ranks are spread
    rank_slots: list[int] | None = None  # the top-k slots that each rank's experts serve
    # Microseconds: a chain of products `alone`; beside a round trip it is `slowed_by`, and they end `both_later_by`.
    beside_gemm: dict[str, float] | None = None
