"""One round trip, described by a value: its inputs, and a check of every output against the reference."""

import dataclasses
import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from support import reference
from support.ranks import nodes_of
from support.reference import BF16

GUARD = 0x5A  # fills the memory around an output


def assert_same_bits(name, got, expected):
    expected = np.asarray(expected, getattr(expected, "dtype", got.dtype))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (
        f"{name}: got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}"
    )
    bits = f"u{got.dtype.itemsize}"
    differs = np.atleast_1d(got.view(bits) != expected.view(bits))
    if differs.any():
        wrong = np.argwhere(differs)
        first = tuple(wrong[0][: got.ndim])
        raise AssertionError(f"{name}: {len(wrong)} wrong, first at {first}: {got[first]} for {expected[first]}")


def bits_of(value, dtype):
    return np.array(value, dtype).view(f"u{dtype.itemsize}")


STOCK = 1_000_003  # a prime


@functools.cache
def stock_of(dtype, wild, size):
    rng = np.random.default_rng(0)
    if wild or dtype.itemsize == 1 or dtype == np.int32:
        return rng.integers(0, 256, size * dtype.itemsize, np.uint8).view(dtype)
    return rng.standard_normal(size, np.float32).astype(dtype)


class Drawn:
    """Random rows that all differ, cut from one stock when they are read. Every rank needs some rows of every other."""

    def __init__(self, rng, rows, columns, dtype, wild):
        self.shape, self.dtype = (rows, columns), dtype
        self._starts = (rng.integers(STOCK) + rng.integers(1, STOCK) * np.arange(rows)) % STOCK
        self._cuts = sliding_window_view(stock_of(dtype, wild, STOCK + max(columns, 1 << 16)), columns)

    def __getitem__(self, rows):
        return self._cuts[self._starts[rows]]


@dataclasses.dataclass(frozen=True)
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
    global_scale: float | None = None
    scale_words: int = 0  # for rows that are cast already
    scale_dtype: type = np.float32
    scale_order: str = "row"
    room: int | None = None  # capacity, as rows beyond the most that a rank needs; below 0, rows are dropped
    strides: str = "dense"  # or "rows", "columns", "transposed", "shifted"
    arena: frozenset = frozenset()  # the ranks that use arena tensors
    biases: int = 0
    wild: bool = False  # any bit pattern: NaN, infinity, subnormals
    shuffled: bool = False  # experts are placed at random
    owners: tuple = ()  # the only ranks with experts, which are placed at random
    unchosen: int | None = None  # a rank whose experts no token picks
    masked: frozenset = frozenset()  # ranks that leave first; tokens go on choosing their experts
    small_ring: bool = False
    max_tokens: int | None = None  # by default just enough for the slots; with 0, every call takes the rings
    hooked: bool = False
    widens: bool = False  # the combine returns FP32
    casts_terms: bool = False  # it sends FP8
    num_sms: int | None = None
    seed: int = 0

    @property
    def ranks(self):
        return len(self.tokens)

    @property
    def combine_dtype(self):
        return BF16 if self.dtype.itemsize == 1 else self.dtype

    @property
    def padded(self):
        return self.layout == "padded"

    def combine_options(self, me):
        return {"out_dtype": me.dtype(np.float32) if self.widens else None, "cast": "fp8" if self.casts_terms else None}

    @property
    def token_limit(self):
        if self.max_tokens is not None:
            return self.max_tokens
        return max(self.tokens) if self.padded or self.hooked else min(128, max(self.tokens))


class World:
    """Every rank's inputs and expected outputs. `experts` may list those of each rank."""

    def __init__(self, case, experts=None):
        tokens = tuple(0 if rank in case.masked else count for rank, count in enumerate(case.tokens))
        self.case = case = dataclasses.replace(case, tokens=tokens, max_tokens=case.token_limit)
        self.rng = np.random.default_rng(case.seed)
        self.experts = experts or reference.expert_blocks(case.num_experts, case.ranks)
        self.expert_ranks = None
        if case.shuffled or case.owners:
            self.expert_ranks = self.rng.choice(case.owners or case.ranks, case.num_experts)
            self.experts = [np.flatnonzero(self.expert_ranks == rank).tolist() for rank in range(case.ranks)]
        self.ids = [self._ids(tokens) for tokens in case.tokens]
        self.experts = [[] if rank in case.masked else own for rank, own in enumerate(self.experts)]
        self.weights = [self.rng.standard_normal(ids.shape, np.float32) for ids in self.ids]
        self.x = [self.values(tokens, case.hidden, case.dtype) for tokens in case.tokens]
        self.scales = [self.values(tokens, case.scale_words, case.scale_dtype) for tokens in case.tokens]

        self.capacity, self.drops = None, case.room is not None and case.room < 0
        self.plans = self._plans(None)
        if case.room is not None:
            self.capacity = max(0, max(plan.needed for plan in self.plans) + case.room)
        if self.drops:
            self.capacity -= self.capacity % case.align
        # What the padded layout gives when it is asked for no capacity.
        self.group_rows = case.ranks * case.token_limit if self.capacity is None else self.capacity
        if case.padded and case.room is None and max(plan.needed for plan in self.plans) > self.group_rows:
            self.capacity = self.group_rows = max(plan.needed for plan in self.plans)
        if self.drops or case.padded:
            self.plans = self._plans(self.group_rows)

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
        if case.unchosen is not None:
            others = np.setdiff1d(np.arange(case.num_experts), self.experts[case.unchosen])
            ids = np.where(np.isin(ids, self.experts[case.unchosen]), self.rng.choice(others, shape), ids)
        return ids.astype(case.id_dtype)

    def drawn(self, rows, columns, dtype):
        return Drawn(self.rng, rows, columns, np.dtype(dtype), self.case.wild)

    def values(self, rows, columns, dtype):
        return self.drawn(rows, columns, dtype)[:]

    def rows_on(self, rank):
        return len(self.plans[rank].rows) if self.capacity is None or self.case.padded else self.capacity

    def grouped(self, rank, array):
        """Rows in the shape that the layout gives them."""
        if not self.case.padded:
            return array
        return array.reshape(len(self.experts[rank]), self.group_rows, *array.shape[1:])

    @functools.cached_property
    def _drawn_results(self):
        return [
            self.drawn(self.rows_on(rank), self.case.hidden, self.case.combine_dtype) for rank in range(self.case.ranks)
        ]

    def expert_rows(self, rank):
        """What the rank's experts give back. Rows that combine must not read are NaN."""
        drawn = self._drawn_results[rank]
        used = [index for index, row in enumerate(self.plans[rank].rows) if row is not None]
        rows = np.full(drawn.shape, bits_of(np.nan, drawn.dtype)).view(drawn.dtype)
        rows[used] = drawn[used]
        return rows

    def travelling(self, xs):
        """Each rank's rows and scales as they cross."""
        if self.case.cast:
            return zip(*(reference.cast(x, self.case.cast, self.case.global_scale or 1) for x in xs), strict=True)
        return xs, self.scales if self.case.scale_words else None

    def biases_of(self, rank):
        case = self.case
        return [[self.values(n, case.hidden, case.combine_dtype) for _ in range(case.biases)] for n in case.tokens][
            rank
        ]

    def combined(self, rank, biases=()):
        case = self.case
        weights = self.weights[rank] if case.weights else None
        nodes = nodes_of(len(self.plans))
        if len({node for each, node in enumerate(nodes) if each not in case.masked}) == 1:
            nodes = None
        return reference.combine(
            rank,
            case.tokens[rank],
            self.plans,
            self._drawn_results,
            case.layout,
            weights,
            biases,
            nodes,
            case.widens,
            case.casts_terms,
        )


def put_strided(me, array, strides):
    *groups, rows, columns = array.shape
    if strides == "transposed":
        return me.put(array.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
    shape, window = {
        "dense": ((rows, columns), np.s_[...]),
        "rows": ((2 * rows + 1, columns), np.s_[..., 1::2, :]),
        "columns": ((rows, 3 * columns), np.s_[..., ::3]),
        "shifted": ((rows, columns + 1), np.s_[..., 1:]),
    }[strides]
    whole = np.zeros((*groups, *shape), array.dtype)
    whole[window] = array
    return me.put(whole)[window]


def put_in_arena(me, ep, array):
    tensor = ep.empty(array.shape, me.dtype(array.dtype))
    tensor[...] = me.put(array)
    return tensor


def guarded(shape, dtype):
    return np.full((*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), GUARD, np.uint8).view(dtype)


def flat_rows(array):
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


class RoundTrip:
    """One rank's part in a case."""

    def __init__(self, me, ep, world):
        self.me, self.ep, self.world, self.case = me, ep, world, world.case
        self.plan = world.plans[me.rank]
        self.rows = world.rows_on(me.rank)
        self.in_arena = me.rank in self.case.arena

    def put(self, array):
        return put_strided(self.me, array, self.case.strides)

    def call(self, name, *arguments, **options):
        """Returns the result, and a function to call before it is used. A hooked call's input is spoilt at once."""
        options["num_sms"] = self.case.num_sms
        if not self.case.hooked:
            return getattr(self.ep, name)(*arguments, **options), lambda: None
        result, hook = getattr(self.ep, f"{name}_with_hook")(*arguments, **options)
        for sent in (arguments[0], *(options.get(each) for each in ("topk_ids", "topk_weights", "scales"))):
            if sent is not None:
                sent[...] = 0
        return result, hook

    def _arena_outputs(self, row, scales):
        """Each has two spare rows, and is filled with a guard."""
        me, world = self.me, self.world
        shape = (len(world.experts[me.rank]), world.group_rows + 2) if self.case.padded else (self.rows + 2,)
        outs = {"out": put_in_arena(me, self.ep, guarded((*shape, row.shape[1]), row.dtype))}
        if scales is not None:
            blank = guarded((*shape, scales.shape[1]), scales.dtype)
            if self.case.scale_order == "column":
                outs["out_scales"] = put_in_arena(me, self.ep, blank.swapaxes(-1, -2)).swapaxes(-1, -2)
            else:
                outs["out_scales"] = put_in_arena(me, self.ep, blank)
        return outs

    def _global_scale(self):
        scale = self.case.global_scale
        return self.me.put(np.full(1, scale, np.float32)) if scale and self.me.rank % 2 else scale

    def send(self, xs, **plan):
        """Dispatches each rank's `xs`. Returns a function that receives, checks, and gives the result."""
        me, case, world = self.me, self.case, self.world
        rows, scales = world.travelling(xs)
        outs = self._arena_outputs(rows[0], scales and scales[0]) if self.in_arena else {}
        if outs and case.padded and "route" not in plan:
            plan["capacity"] = world.group_rows
        got, hook = self.call(
            "dispatch",
            self.put(xs[me.rank]),
            scales=self.put(world.scales[me.rank]) if case.scale_words else None,
            cast=case.cast,
            global_scale=self._global_scale(),
            scale_order=case.scale_order,
            **outs,
            **plan,
        )

        def receive():
            hook()
            assert (got.scales is None) == (scales is None)
            self._check_rows("rows", got.rows, rows, outs.get("out"))
            if scales:
                self._check_rows("scales", got.scales, scales, outs.get("out_scales"))
            if scales and case.scale_order == "column" and not outs and min(got.scales.shape) > 1:
                strides = got.scales.stride() if me.backend != "cpu" else [s // 4 for s in got.scales.strides]
                column = -(-got.scales.shape[-2] // 4) * 4
                assert list(strides) == [column * got.scales.shape[-1], 1, column][-len(strides) :]
            return got

        return receive

    def _check_rows(self, name, got, sources, out):
        me, defined = self.me, self.plan.defined
        assert tuple(got.shape) == self.world.grouped(me.rank, np.empty((self.rows, sources[0].shape[1]), bool)).shape
        assert_same_bits(name, flat_rows(me.get(got))[defined], reference.gather(self.plan, sources)[defined])
        if out is not None:
            rest = me.get(out).copy()
            written = np.unravel_index(np.array(defined, int), got.shape[:-1]) if defined else np.s_[:0]
            rest[written] = guarded(rest.shape[-1:], rest.dtype)
            assert_same_bits(f"the rest of the {name}' out", rest, guarded(rest.shape, rest.dtype))

    def dispatch(self, xs, **plan):
        return self.send(xs, **plan)()

    def plan_and_send(self):
        me, case, world = self.me, self.case, self.world
        receive = self.send(
            world.x,
            topk_ids=self.put(world.ids[me.rank]),
            topk_weights=self.put(world.weights[me.rank]) if case.weights else None,
            layout=case.layout,
            align=case.align,
            capacity=world.capacity,
            overflow="drop" if world.drops else "error",
            num_experts=case.num_experts,
        )
        return lambda: self._check_plan(receive())

    def plan_and_dispatch(self):
        return self.plan_and_send()()

    def _check_plan(self, got):
        me, case, world, plan = self.me, self.case, self.world, self.plan
        assert_same_bits("counts", me.get(got.counts), plan.counts)
        assert_same_bits("offsets", me.get(got.offsets), plan.offsets)
        assert got.host_counts == (plan.counts if world.capacity is None and not case.padded else None)
        overflow = world.drops and any(each.needed > world.capacity for each in world.plans)
        assert (int(got.used), int(got.needed), int(got.overflow)) == (len(plan.defined), plan.needed, overflow)

        tail = self.rows - len(plan.rows)
        if case.layout == "rank":
            ids, weights = reference.local_topk(plan, world.ids, world.weights, world.experts[me.rank])
            assert_same_bits("topk_ids", me.get(got.topk_ids), np.pad(ids, ((0, tail), (0, 0)), constant_values=-1))
            weights = np.pad(weights, ((0, tail), (0, 0)))
        else:
            assert got.topk_ids is None
            weights = world.grouped(me.rank, np.pad(reference.row_weights(plan, world.weights), (0, tail)))
        if case.weights:
            assert_same_bits("topk_weights", me.get(got.topk_weights), weights)
        else:
            assert got.topk_weights is None
        return got

    def send_back(self, route):
        """Starts the combine, and returns a function that receives and checks it."""
        me, case, world = self.me, self.case, self.world
        rows = world.grouped(me.rank, world.expert_rows(me.rank))
        biases = world.biases_of(me.rank)
        on_device = put_in_arena(me, self.ep, rows) if self.in_arena else self.put(rows)
        out, hook = self.call("combine", on_device, route, bias=[*map(self.put, biases)], **case.combine_options(me))

        def receive():
            hook()
            assert_same_bits("combined", me.get(out), world.combined(me.rank, biases))
            return on_device  # an arena tensor must live until the call has ended

        return receive

    def combine(self, route):
        self.send_back(route)()

    def run(self):
        got = self.plan_and_dispatch()
        self.combine(got.route)
        others = [self.world.values(tokens, self.case.hidden, self.case.dtype) for tokens in self.case.tokens]
        self.dispatch(others, route=got.route)
        self.ep.check()


def run_case(me, case):
    run_world(me, World(case))


def run_world(me, world):
    case = world.case
    spare_rows = 2 * max(1, len(world.experts[me.rank])) if case.padded else 2
    with me.exchange(
        case.num_experts,
        case.hidden + case.scale_words,
        case.topk,
        max_tokens=case.token_limit,
        arena_bytes=16 * (world.rows_on(me.rank) + spare_rows) * case.hidden + 4096 if me.rank in case.arena else 0,
        ring_bytes=16384 * max(2, case.ranks) if case.small_ring else None,
        expert_ranks=world.expert_ranks,
    ) as ep:
        if case.masked:
            ep.mask(case.masked)
        if me.rank in case.masked:
            return
        assert ep.local_experts == world.experts[me.rank]
        RoundTrip(me, ep, world).run()


def prove_usable(me, ep, seed=1):
    """A checked round trip in each layout, as proof that an exchange has come through something unharmed."""
    for layout in ("padded", "expert", "rank"):
        room = 1 if layout == "padded" else None
        case = Case(tokens=(4,) * me.size, hidden=16, num_experts=ep.num_experts, layout=layout, room=room, seed=seed)
        RoundTrip(me, ep, World(case)).run()
