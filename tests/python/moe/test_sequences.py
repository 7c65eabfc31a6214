"""Long runs of calls, with ranks drifting apart."""

import numpy as np
import pytest

from support import reference
from support.cases import Case, RoundTrip, World, flat_rows, put_in_arena
from support.reference import BF16


def as_bits(array):
    if isinstance(array, np.ndarray):
        return array.view(np.int16)
    import torch

    return array.view(torch.int16)


class Rehearsed:
    """A case whose inputs and expected outputs are on the device, so that checking it needs no host sync."""

    def __init__(self, me, ep, case):
        world = World(case)
        self.ep, self.case, self.capacity = ep, case, world.capacity
        self.inputs = [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]
        self.defined = me.put(np.array(world.plans[me.rank].defined, np.int64))
        self.rows = me.put(reference.gather(world.plans[me.rank], world.x))[self.defined]
        self.combined = me.put(world.combined(me.rank))
        rows = world.grouped(me.rank, world.expert_rows(me.rank))
        self.expert_rows = me.put(rows)
        self.arena = put_in_arena(me, ep, rows) if me.rank in case.arena else None

    def _call(self, name, delay, *arguments, **options):
        delay()
        if not self.case.hooked:
            return getattr(self.ep, name)(*arguments, num_sms=self.case.num_sms, **options)
        result, hook = getattr(self.ep, f"{name}_with_hook")(*arguments, num_sms=self.case.num_sms, **options)
        delay()
        hook()
        return result

    def wrong_values(self, delay):
        case = self.case
        got = self._call(
            "dispatch",
            delay,
            *self.inputs,
            layout=case.layout,
            align=case.align,
            capacity=self.capacity,
            out=self.arena,
        )
        wrong = (as_bits(flat_rows(got.rows)[self.defined]) != as_bits(self.rows)).sum()
        got.rows[...] = self.expert_rows
        out = self._call("combine", delay, got.rows, got.route)
        got.rows[...] = 0  # a peer that was still reading would now sum zeros
        return wrong + (as_bits(out) != as_bits(self.combined)).sum()


def back_to_back(me, calls):
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + me.rank)

    def random_case(seed):
        layout = str(shared.choice(["expert", "rank", "padded"]))
        hooked = bool(shared.random() < 0.25)
        in_slots = hooked or layout == "padded"
        sizes = [0, 1, 7, 33] if in_slots else [0, 1, 7, 33, 120]
        return Case(
            tokens=tuple(int(shared.choice(sizes)) for _ in range(me.size)),
            hidden=int(shared.choice([8, 100, 1024, 2048])),
            topk=int(shared.integers(1, 6)),
            num_experts=16,
            layout=layout,
            align=int(shared.choice([1, 4])) if layout == "expert" else 1,
            routing=str(shared.choice(["uniform", "holes"] + ["one"] * (layout != "padded"))),
            room=3 if in_slots or seed % 2 else None,
            hooked=hooked,
            arena=frozenset(np.flatnonzero(shared.random(me.size) < shared.choice([0, 0.5, 1])).tolist()),
            num_sms=int(own.choice([1, 2, 16])),
            seed=seed,
        )

    def delay():
        if own.random() < 0.05:
            me.delay(own.random() * 1e-3)

    with me.exchange(16, 2048, 5, max_tokens=40, arena_bytes=64 << 20, ring_bytes=16384 * me.size) as ep:
        rehearsed = [Rehearsed(me, ep, random_case(seed)) for seed in range(32)]
        wrong = sum(rehearsed[choice].wrong_values(delay) for choice in shared.integers(0, 32, calls // 2))
        ep.check()
    return int(wrong)


@pytest.mark.large
def test_ten_thousand_calls_of_varying_size_with_random_delays(ranks):
    assert ranks.run(4, back_to_back, ranks.scaled(10_000)) == [0] * 4


def rare_bad_row(me, layout, rounds):
    wrong = 0
    with me.exchange(8, 7168, 2, max_tokens=1024 if layout == "padded" else 256) as ep:
        for tokens in (256, 1024):
            own = tokens if me.rank == 0 else 0
            ids = me.put(np.tile([2, 5] if layout == "rank" else [4, 5], (own, 1)))
            pool = me.put(np.random.default_rng(0).integers(-100, 100, (own + rounds, 7168)).astype(BF16))
            for start in range(rounds):
                x = pool[start : start + own]
                got = ep.dispatch(x, ids, layout=layout, capacity=2 * tokens)
                wrong += (as_bits(ep.combine(got.rows, got.route)) != as_bits(x + x)).sum()
        ep.check()
    return int(wrong)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
def test_no_rare_bad_row(cuda_ranks, layout):
    assert cuda_ranks.run(4, rare_bad_row, layout, cuda_ranks.scaled(2500)) == [0] * 4


def empty_ranks(me, layout):
    """One rank has no tokens and its neighbour gets no rows. They rotate, and use the rings and the slots in turn."""
    rng = np.random.default_rng(me.rank)

    def case_of(tokens, **changes):
        return Case(tokens=tuple(tokens), hidden=128, layout=layout, max_tokens=6, **changes)

    def delay():
        if rng.random() < 0.1:  # so that an idle rank has the chance to run ahead
            me.delay(1e-3)

    cases = [
        case_of(np.roll([0, 6, 6, 6], turn).tolist(), unchosen=(turn + 3) % 4, room=[None, 1][turn // 4], seed=turn)
        for turn in range(8)
    ]
    with me.exchange(hidden=128, max_tokens=6) as ep:
        rehearsed = [Rehearsed(me, ep, case) for case in cases]
        if me.backend != "cpu":  # NumPy gives even an empty array an address
            assert [each.data_ptr() for each in rehearsed[me.rank].inputs] == [0] * 3
        wrong = sum(rehearsed[turn % 8].wrong_values(delay) for turn in range(100))
        for case in [*cases, case_of([0] * 4)]:  # these check the shapes and dtypes too
            RoundTrip(me, ep, World(case)).run()
    return int(wrong)


@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
def test_ranks_with_no_tokens_and_no_rows(ranks, layout):
    assert ranks.run(4, empty_ranks, layout) == [0] * 4


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
def test_empty_torch_tensors_have_null_pointers_on_the_cpu_too(pools, layout):
    assert pools["torch"].run(4, empty_ranks, layout) == [0] * 4
