"""The shapes to visit, and what is learnt at each."""

from dataclasses import dataclass

from ferry.bench.settings import DECODE_SHAPE, Layout, Settings

MOST_DECODED_TOKENS = 128


@dataclass(frozen=True)
class Grid:
    device: str
    ranks: list[int]
    hidden: list[int]
    routings: list[str]
    tokens: list[int]
    experts: int
    topk: int
    sms: list[int]  # at most one budget
    iterations: int
    seed: int
    peer: str | None

    def settings(self, ranks: int, hidden: int, routing: str, decode: bool = False) -> Settings:
        return Settings(
            device=self.device,
            ranks=ranks,
            batches=[each for each in self.tokens if not decode or each <= MOST_DECODED_TOKENS],
            decode=decode,
            hidden=hidden,
            experts=min(self.experts, DECODE_SHAPE[1]) if decode else self.experts,
            topk=self.topk,
            routing=routing,
            layout="padded" if decode else Layout.RANK.value,
            sms=self.sms,
            iterations=self.iterations,
            seed=self.seed,
            baselines=[],
            peer=self.peer,
        )


@dataclass(frozen=True)
class Point:
    call: str
    library: str
    ranks: int
    hidden: int
    routing: str
    tokens: int
    microseconds: float  # the median, over iterations, of the slowest rank
    correct: bool
    rows: int  # that the busiest rank receives
    held_bytes: int  # on each rank, between calls
    peak_bytes: int | None  # that the call allocates on the busiest rank, with its outputs; not in a graph
