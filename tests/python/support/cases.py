"""One round trip, described by a value: its inputs, and a check of every output against the reference."""

import functools
from dataclasses import dataclass

import numpy as np

from support import reference
from support.reference import BF16, FP8

GUARD = 0x5A  # fills the memory around an output


def assert_same_bits(name, got, expected):
    expected = np.asarray(expected, getattr(expected, "dtype", got.dtype))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (
        f"{name}: got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}"
    )
    bits = f"u{got.dtype.itemsize}"
    wrong = np.argwhere(np.atleast_1d(got.view(bits) != expected.view(bits)))
    if len(wrong):
        first = tuple(wrong[0][: got.ndim])
        raise AssertionError(f"{name}: {len(wrong)} wrong, first at {first}: {got[first]} for {expected[first]}")


@dataclass(frozen=True)
class Case:
    tokens: tuple  # on each rank
    hidden: int = 64
    topk: int = 2
    num_experts: int = 8
    layout: str = "expert"
    dtype: np.dtype = BF16
    id_dtype: type = np.int64
    routing: str = "uniform"  # or "holes", "repeats", "one", "none"
    align: int = 1
    weights: bool = True
    cast: str | None = None
    scale_words: int = 0  # for rows that are FP8 already
    scale_dtype: type = np.float32
    scale_order: str = "row"
    room: int | None = None  # capacity, as rows beyond the most that a rank needs; below 0, rows are dropped
    strides: str = "dense"  # or "rows", "columns", "transposed", "shifted"
    arena: frozenset = frozenset()  # the ranks that use arena tensors
    biases: int = 0
    wild: bool = False  # any bit pattern: NaN, infinity, subnormals
    shuffled: bool = False  # experts are placed at random
    small_ring: bool = False
    num_sms: int | None = None
    seed: int = 0

    @property
    def ranks(self):
        return len(self.tokens)

    @property
    def combine_dtype(self):
        return BF16 if self.dtype == FP8 else self.dtype


class World:
    """Every rank's inputs and expected outputs."""

    def __init__(self, case):
        self.case = case
        self.rng = np.random.default_rng(case.seed)
        self.experts = reference.expert_blocks(case.num_experts, case.ranks)
        self.expert_ranks = None
        if case.shuffled:
            self.expert_ranks = self.rng.integers(0, case.ranks, case.num_experts)
            self.experts = [np.flatnonzero(self.expert_ranks == rank).tolist() for rank in range(case.ranks)]
        self.ids = [self._ids(tokens) for tokens in case.tokens]
        self.weights = [self.rng.standard_normal(ids.shape, np.float32) for ids in self.ids]
        self.x = [self.values(tokens, case.hidden, case.dtype) for tokens in case.tokens]
        self.scales = [self.values(tokens, case.scale_words, case.scale_dtype) for tokens in case.tokens]

        self.capacity, self.drops = None, case.room is not None and case.room < 0
        self.plans = self._plans(None)
        if case.room is not None:
            self.capacity = max(0, max(plan.needed for plan in self.plans) + case.room)
        if self.drops:
            self.capacity -= self.capacity % case.align
            self.plans = self._plans(self.capacity)

    def _plans(self, drop_past):
        case = self.case
        return [reference.plan_rank(self.ids, own, case.layout, case.align, drop_past) for own in self.experts]

    def _ids(self, tokens):
        case, shape = self.case, (tokens, self.case.topk)
        ids = self.rng.integers(0, min(case.num_experts, 3) if case.routing == "repeats" else case.num_experts, shape)
        if case.routing == "holes":
            ids[(self.rng.random(shape) < 0.3) | (self.rng.random((tokens, 1)) < 0.3)] = -1
        elif case.routing in ("one", "none"):
            ids[:] = case.seed % case.num_experts if case.routing == "one" else -1
        return ids.astype(case.id_dtype)

    def values(self, rows, columns, dtype):
        dtype = np.dtype(dtype)
        if self.case.wild or dtype in (FP8, np.int32):
            return self.rng.integers(0, 256, (rows, columns * dtype.itemsize), np.uint8).view(dtype)
        return self.rng.standard_normal((rows, columns), np.float32).astype(dtype)

    def rows_on(self, rank):
        return len(self.plans[rank].rows) if self.capacity is None else self.capacity

    @functools.cached_property
    def expert_rows(self):
        """What the experts give back. Rows that combine must not read are NaN."""
        result = []
        for rank, plan in enumerate(self.plans):
            rows = self.values(self.rows_on(rank), self.case.hidden, self.case.combine_dtype)
            rows[len(plan.rows) :] = np.nan
            rows[[index for index, row in enumerate(plan.rows) if row is None]] = np.nan
            result.append(rows)
        return result

    def travelling(self, xs):
        """Each rank's rows and scales as they cross."""
        if self.case.cast:
            return zip(*(reference.cast_to_fp8(x, self.case.cast) for x in xs), strict=True)
        return xs, self.scales if self.case.scale_words else None

    def combined(self, rank, biases=()):
        case = self.case
        weights = self.weights[rank] if case.weights else None
        return reference.combine(rank, case.tokens[rank], self.plans, self.expert_rows, case.layout, weights, biases)


def put_strided(me, array, strides):
    rows, columns = array.shape
    if strides == "transposed":
        return me.put(array.T.copy()).T
    shape, window = {
        "dense": ((rows, columns), np.s_[:, :]),
        "rows": ((2 * rows, columns), np.s_[::2, :]),
        "columns": ((rows, 3 * columns), np.s_[:, ::3]),
        "shifted": ((rows, columns + 1), np.s_[:, 1:]),
    }[strides]
    whole = np.zeros(shape, array.dtype)
    whole[window] = array
    return me.put(whole)[window]


def put_in_arena(me, ep, array):
    tensor = ep.empty(array.shape, me.dtype(array.dtype))
    tensor[...] = me.put(array)
    return tensor


def guarded(shape, dtype):
    return np.full((shape[0], shape[1] * np.dtype(dtype).itemsize), GUARD, np.uint8).view(dtype)


class RoundTrip:
    """One rank's part in a case."""

    def __init__(self, me, ep, world):
        self.me, self.ep, self.world, self.case = me, ep, world, world.case
        self.plan = world.plans[me.rank]
        self.rows = world.rows_on(me.rank)
        self.in_arena = me.rank in self.case.arena

    def put(self, array):
        return put_strided(self.me, array, self.case.strides)

    def dispatch(self, xs, **plan):
        """Dispatches each rank's `xs`, and checks the rows and their scales."""
        me, case, used = self.me, self.case, len(self.plan.rows)
        rows, scales = self.world.travelling(xs)
        expected = {"rows": reference.gather(self.plan, rows), "scales": scales and reference.gather(self.plan, scales)}
        outs = {}
        if self.in_arena:
            outs["out"] = put_in_arena(me, self.ep, guarded((self.rows + 2, case.hidden), rows[0].dtype))
            if scales:
                blank = guarded((self.rows + 2, scales[0].shape[1]), scales[0].dtype)
                by_column = case.scale_order == "column"
                outs["out_scales"] = (
                    put_in_arena(me, self.ep, blank.T).T if by_column else put_in_arena(me, self.ep, blank)
                )
        got = self.ep.dispatch(
            self.put(xs[me.rank]),
            scales=self.put(self.world.scales[me.rank]) if case.scale_words else None,
            cast=case.cast,
            scale_order=case.scale_order,
            num_sms=case.num_sms,
            **outs,
            **plan,
        )
        assert tuple(got.rows.shape) == (self.rows, case.hidden)
        assert_same_bits("rows", me.get(got.rows)[:used], expected["rows"])
        assert (got.scales is None) == (scales is None)
        if scales:
            assert_same_bits("scales", me.get(got.scales)[:used], expected["scales"])
            if case.scale_order == "column" and not outs and min(got.scales.shape) > 1:
                strides = got.scales.stride() if me.backend != "cpu" else [s // 4 for s in got.scales.strides]
                assert list(strides) == [1, -(-self.rows // 4) * 4]
        for name, out in outs.items():
            assert_same_bits(f"the rest of {name}", me.get(out)[used:], guarded(out[used:].shape, me.get(out).dtype))
        return got

    def plan_and_dispatch(self):
        me, case, world, plan = self.me, self.case, self.world, self.plan
        got = self.dispatch(
            world.x,
            topk_ids=self.put(world.ids[me.rank]),
            topk_weights=self.put(world.weights[me.rank]) if case.weights else None,
            layout=case.layout,
            align=case.align,
            capacity=world.capacity,
            overflow="drop" if world.drops else "error",
            num_experts=case.num_experts,
        )
        assert_same_bits("counts", me.get(got.counts), plan.counts)
        assert_same_bits("offsets", me.get(got.offsets), plan.offsets)
        assert got.host_counts == (plan.counts if world.capacity is None else None)
        overflow = any(each.needed > len(each.rows) for each in world.plans)
        assert (int(got.used), int(got.needed), int(got.overflow)) == (len(plan.rows), plan.needed, overflow)

        tail = self.rows - len(plan.rows)
        if case.layout == "rank":
            ids, weights = reference.local_topk(plan, world.ids, world.weights, world.experts[me.rank])
            assert_same_bits("topk_ids", me.get(got.topk_ids), np.pad(ids, ((0, tail), (0, 0)), constant_values=-1))
            weights = np.pad(weights, ((0, tail), (0, 0)))
        else:
            assert got.topk_ids is None
            weights = np.pad(reference.row_weights(plan, world.weights), (0, tail))
        if case.weights:
            assert_same_bits("topk_weights", me.get(got.topk_weights), weights)
        else:
            assert got.topk_weights is None
        return got

    def combine(self, route):
        me, case, world = self.me, self.case, self.world
        rows = world.expert_rows[me.rank]
        biases = [[world.values(n, case.hidden, rows.dtype) for _ in range(case.biases)] for n in case.tokens][me.rank]
        out = self.ep.combine(
            put_in_arena(me, self.ep, rows) if self.in_arena else self.put(rows),
            route,
            bias=[self.put(bias) for bias in biases],
            num_sms=case.num_sms,
        )
        assert_same_bits("combined", me.get(out), world.combined(me.rank, biases))

    def run(self):
        got = self.plan_and_dispatch()
        self.combine(got.route)
        others = [self.world.values(tokens, self.case.hidden, self.case.dtype) for tokens in self.case.tokens]
        self.dispatch(others, route=got.route)
        self.ep.check()


def run_case(me, case):
    world = World(case)
    arena_bytes = 16 * (world.rows_on(me.rank) + 2) * case.hidden + 4096 if me.rank in case.arena else 0
    ring_bytes = 16384 * max(2, case.ranks) if case.small_ring else None
    with me.exchange(
        case.num_experts,
        case.hidden,
        case.topk,
        arena_bytes=arena_bytes,
        ring_bytes=ring_bytes,
        expert_ranks=world.expert_ranks,
    ) as ep:
        assert ep.local_experts == world.experts[me.rank]
        RoundTrip(me, ep, world).run()


def prove_usable(me, ep, seed=1):
    """A checked round trip in each layout, as proof that an exchange has come through something unharmed."""
    for layout in ("expert", "rank"):
        case = Case(tokens=(5,) * me.size, num_experts=ep.num_experts, layout=layout, seed=seed)
        RoundTrip(me, ep, World(case)).run()
