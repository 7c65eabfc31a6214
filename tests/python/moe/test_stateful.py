"""Random histories that mix what the other tests try apart. Every rank draws the same one from a seed.

`FERRY_TEST_TRIALS` sets the number of seeds.
"""

import contextlib
import copy
import dataclasses
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from support import elastic_trips, reference
from support.cases import Case, RoundTrip, World, assert_same_bits
from support.deep_ep_v1 import CAST_OPTIONS, LowLatencyBatch, NormalBatch, fails, low_latency_buffer, opened
from support.faults import fails_by_check
from support.ranks import trials
from support.reference import BF16, FP8
from support.source_trips import SourceTrip, source_world

RANKS, EXPERTS, MOST_TOKENS, MOVES = 4, 12, 12, 60


def on_own_threads(me, jobs):
    """On a GPU they take turns, since all ranks must queue the kernels of different exchanges in the same order."""

    def run(job):
        if not me.on_gpu:
            return job()
        torch.cuda.set_device(me.device)
        with torch.cuda.stream(torch.cuda.Stream()):
            job()
            return torch.cuda.current_stream().synchronize()

    with ThreadPoolExecutor(1 if me.on_gpu else len(jobs)) as threads:
        list(threads.map(run, jobs))


class History:
    """Its moves are methods. A rank that is masked draws as the others do, and skips their calls."""

    def __init__(self, me, seed):
        self.me, self.rng, self.log = me, random.Random(seed), []

    def play(self, weights):
        (move,) = self.rng.choices(list(weights), list(weights.values()))
        self.log.append(move)
        getattr(self, move)()


@contextlib.contextmanager
def telling(seed, histories):
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"seed {seed}, after {[each.log[-8:] for each in histories]}") from error


class NativeHistory(History):
    """Of one exchange."""

    CALLS = {"dispatch": 8, "combine": 8, "dispatch_again": 2, "receive": 5, "mistake": 3, "by_source": 3}  # noqa: RUF012
    CHANGES = {"place": 1, "mask_or_admit": 0.7, "capture_or_replay": 2}  # noqa: RUF012

    def __init__(self, me, seed):
        super().__init__(me, seed)
        self.experts = reference.expert_blocks(EXPERTS, me.size)
        self.settings = {"hidden": 512, "topk": 4, "max_tokens": MOST_TOKENS, "arena_bytes": 64 << 20}
        self.settings["ring_bytes"] = self.rng.choice([None, 1 << 17])
        self.ep = me.exchange(EXPERTS, **self.settings)
        self.masked, self.routes, self.void_routes, self.hooks, self.graph = frozenset(), [], [], [], None

    @property
    def _takes_part(self):
        return self.me.rank not in self.masked

    def _case(self):
        rng = self.rng
        layout, hooked = rng.choice(["expert", "rank", "padded"]), rng.random() < 0.4 and len(self.hooks) < 2
        is_small = layout == "padded" or hooked
        dtype, align = rng.choice([BF16, BF16, np.dtype(np.float32), np.dtype(np.float16), FP8]), rng.choice([1, 1, 4])
        rooms = [0, 3, -2] if layout == "padded" else [0, 3] if hooked else [None, None, 0, 3, -2]
        return Case(
            tokens=tuple(rng.randint(0, MOST_TOKENS if is_small or rng.random() < 0.8 else 90) for _ in range(RANKS)),
            hidden=rng.choice([8, 37, 256, 512]),
            topk=rng.randint(1, 4),
            num_experts=EXPERTS,
            layout=layout,
            dtype=dtype,
            id_dtype=rng.choice([np.int32, np.int64]),
            routing=rng.choice(["uniform", "uniform", "holes", "repeats", "one"]),
            align=align if layout == "expert" else 1,
            weights=rng.random() < 0.8,
            cast=None if dtype == FP8 else rng.choice([None, None, None, "fp8", "fp8_ue8m0", "mxfp8", "nvfp4"]),
            scale_words=rng.randint(0, 2) if dtype == FP8 else 0,
            scale_order=rng.choice(["row", "column"]),
            room=rng.choice(rooms),
            strides=rng.choice(["dense", "dense", "rows", "shifted"]),
            arena=frozenset(rank for rank in range(RANKS) if rng.random() < 0.3),
            biases=rng.choice([0, 0, 1, 2]),
            masked=self.masked,
            max_tokens=MOST_TOKENS,
            hooked=hooked,
            widens=rng.random() < 0.2,
            num_sms=rng.choice([None, 1, 3]),
            seed=rng.randrange(1 << 30),
        )

    def _start(self, hooked, send, then=lambda _: None):
        receive = send() if self._takes_part else lambda: None
        if hooked:
            self.hooks.append(lambda: then(receive()))
        else:
            then(receive())

    def _old_route(self):
        trip, got = self.rng.choice(self.routes)
        hooked = self.rng.random() < 0.4 and len(self.hooks) < 2 and max(trip.case.tokens) <= MOST_TOKENS
        trip.case = dataclasses.replace(trip.case, hooked=hooked)
        return trip, got and got.route

    def dispatch(self):
        trip = RoundTrip(self.me, self.ep, World(self._case(), self.experts))

        def keep(got):
            self.routes = [*self.routes[-4:], (trip, got)]

        self._start(trip.case.hooked, trip.plan_and_send, keep)

    def combine(self):
        if self.routes:
            trip, route = self._old_route()
            self._start(trip.case.hooked, lambda: trip.send_back(route))

    def dispatch_again(self):
        if self.routes:
            trip, route = self._old_route()
            self._start(trip.case.hooked, lambda: trip.send(trip.world.x, route=route))

    def by_source(self):
        """Up to three dispatches, most of them with their combines."""
        for _ in range(self.rng.randint(1, 3)):
            case, combines = self._case(), self.rng.random() < 0.8
            tokens = tuple(min(each, MOST_TOKENS) for each in case.tokens)
            case = dataclasses.replace(case, tokens=tokens, hidden=256, align=1)
            if self._takes_part and max(self.ep.network.nodes) == 0:
                trip = SourceTrip(self.me, self.ep, source_world(case, self.experts))
                trip.run() if combines else trip.check_dispatched(trip.dispatch())

    def receive(self):
        if self.hooks:
            self.hooks.pop(self.rng.randrange(len(self.hooks)))()

    def receive_all(self):
        while self.hooks:
            self.receive()

    def mistake(self):
        me, ep, rng = self.me, self.ep, self.rng
        is_culprit = me.rank == rng.choice(sorted(set(range(RANKS)) - self.masked))
        kind, layout = rng.choice(["refusal", "id", "width", "room", "void"]), rng.choice(["expert", "padded"])
        void = rng.choice(self.void_routes) if self.void_routes else None
        if not self._takes_part or (kind == "void" and void is None):
            return
        x = me.put(np.ones((2, 16 if is_culprit and kind == "width" else 8), np.float32))
        ids = me.put(np.full((2, 1), 99 if is_culprit and kind == "id" else self._an_expert()))
        words = {"refusal": "align", "id": "holds 99", "width": "hidden", "room": "has room for 1", "void": "route"}
        with fails_by_check(ep, ferry.Error, words[kind]):
            if kind == "void":
                trip, got = void
                rows = trip.world.grouped(me.rank, trip.world.expert_rows(me.rank))
                ep.combine(me.put(rows), got and got.route)
            else:
                align = -1 if is_culprit and kind == "refusal" else 1
                ep.dispatch(x, ids, layout=layout, align=align, capacity=1 if kind == "room" else 16)

    def _an_expert(self):
        return next(own[0] for rank, own in enumerate(self.experts) if rank not in self.masked)

    def place(self):
        self.receive_all()
        # What a masked rank seats stays there, since no other expert may take its place.
        reached = [expert for rank, own in enumerate(self.experts) if rank not in self.masked for expert in own]
        order = self.rng.sample(reached, len(reached))
        self.experts = [
            own if rank in self.masked else [order.pop() for _ in own] for rank, own in enumerate(self.experts)
        ]
        if self._takes_part:
            self.ep.place(ferry.Placement(EXPERTS, self.experts))
            assert self.ep.local_experts == self.experts[self.me.rank]

    def mask_or_admit(self):
        self.receive_all()
        me, rank = self.me, self.rng.randrange(RANKS)
        tickets = me.share(self.ep.ticket if self._takes_part else None)
        if not self.masked:
            self.ep.mask([rank])
            self.masked = frozenset({rank})
        elif self._takes_part:
            while not self.ep.admit():
                time.sleep(0.005)
            self.masked = frozenset()
        else:
            self.ep.close()
            placement = ferry.Placement(EXPERTS, self.experts)
            newcomer = me.replacing(me.rank, next(filter(None, tickets)))
            self.ep = newcomer.exchange(EXPERTS, placement=placement, **self.settings)
            self.masked, self.graph = frozenset(), None
        assert self.ep.masked == sorted(self.masked)
        # A replacement has no route from before.
        self.void_routes, self.routes = self.routes if self.masked else [], []

    def capture_or_replay(self):
        """The graph outlives placements, masks and admissions. A CPU makes the same calls."""
        self.receive_all()
        me, seed = self.me, self.rng.randrange(1 << 30)
        case = Case((6,) * RANKS, 256, 3, EXPERTS, "padded", masked=self.masked, max_tokens=18, seed=seed)
        if not self._takes_part:
            return
        world = World(case, self.experts)
        fresh = [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]
        fresh.append(me.put(world.grouped(me.rank, world.expert_rows(me.rank))))

        def round_trip(x, ids, weights, rows):
            return self.ep.combine(rows, self.ep.dispatch(x, ids, weights, layout="padded", capacity=72).route)

        if not me.on_gpu:
            out = round_trip(*fresh)
        else:
            if self.graph is None:
                graph, static = torch.cuda.CUDAGraph(), [each.clone() for each in fresh]
                with torch.cuda.graph(graph):
                    self.graph = graph, static, round_trip(*static)
            graph, static, out = self.graph
            torch._foreach_copy_(static, fresh)
            graph.replay()
        assert_same_bits("replayed", me.get(out), world.combined(me.rank))

    def play_calls(self, count):
        for _ in range(count):
            self.play(self.CALLS)
        self.receive_all()


def native_histories(me, seed):
    rng, histories = random.Random(seed), [NativeHistory(me, 2 * seed + each) for each in range(2)]
    with telling(seed, histories):
        for _ in range(MOVES):
            if rng.random() < 0.04:
                for each in histories:
                    each.receive_all()
                on_own_threads(me, [lambda each=each: each.play_calls(4) for each in histories])
            else:
                rng.choice(histories).play(NativeHistory.CALLS | NativeHistory.CHANGES)
        for each in histories:
            each.receive_all()
            each.ep.close()


def test_any_history_of_two_exchanges_matches_the_reference(ranks):
    for seed in range(trials(2 if ranks.spread else 6)):
        ranks.run(RANKS, native_histories, seed)


class DeepEpHistory(History):
    """Of two `Buffer`s, of which the second shrinks, and an `ElasticBuffer`."""

    MOVES = {  # noqa: RUF012
        "normal": 3,
        "old_normal": 3,
        "elastic": 3,
        "old_elastic": 3,
        "low_latency": 8,
        "old_low_latency": 6,
        "receive": 5,
        "mistake": 2,
        "mask_or_clear": 0.5,
        "threads": 0.7,
    }

    def __init__(self, me, seed, buffers, elastic):
        super().__init__(me, seed)
        self.buffers, self.elastic_buffer = buffers, elastic
        self.normals, self.trips, self.batches, self.hooks, self.absent = [], [], [], [], []

    def _tokens(self, most):
        return [self.rng.randint(0, most) for _ in range(RANKS)]

    def _seed(self):
        return self.rng.randrange(1 << 30)

    def _new_normal(self):
        batch = NormalBatch(self.me, self._seed(), self._tokens(60), self.rng.choice([8, 40, 1024]))
        return batch, self.rng.choice(self.buffers)

    def normal(self):
        batch, buffer = self._new_normal()
        with batch.dispatch(buffer, async_finish=self.rng.random() < 0.5):
            pass
        batch.verify_dispatch()
        self.normals = [*self.normals[-3:], batch]

    def old_normal(self):
        if self.normals:
            batch, buffer = self.rng.choice(self.normals), self.rng.choice(self.buffers)
            if self.rng.random() < 0.5:
                batch.handle = tuple(each.clone() for each in batch.handle)
            rows = buffer.dispatch(batch.x, batch.handle)[0]
            assert_same_bits("recv_x", self.me.get(rows), batch.received(batch.all_x))
            batch.combine(buffer)
            batch.verify_combine()

    def _new_trip(self):
        routing = elastic_trips.batch(self._seed(), self._tokens(20), alignment=self.rng.choice([1, 4]))
        return elastic_trips.Trip(self.me, self.elastic_buffer, routing, **self.rng.choice(elastic_trips.MODES))

    def elastic(self):
        self.trips = [*self.trips[-3:], self._new_trip().dispatch()]

    def old_elastic(self):
        if self.trips:
            trip = self.rng.choice(self.trips)
            trip.dispatch_again(do_expand=trip.expands and self.rng.random() < 0.5)
            trip.combine(trip.draw_results(biases=self.rng.randint(0, 2)))

    def _low_latency_call(self, which, call, verify):
        hooked = self.rng.random() < 0.5 and sum(each == which for each, _ in self.hooks) < 2
        receive = lambda: None  # noqa: E731
        if which == 0 or self.me.rank not in self.absent:
            batch = call(self.buffers[which], return_recv_hook=hooked)
            receive = lambda: (batch.finish(), verify(batch))  # noqa: E731
        self.hooks.append((which, receive))
        if not hooked:
            self.hooks.pop()[1]()

    def low_latency(self):
        which, cast = self.rng.randrange(2), self.rng.choice(list(CAST_OPTIONS))
        shape = self._tokens(8), self.rng.choice([128, 1024])
        batch = LowLatencyBatch(self.me, self._seed(), *shape, absent=list(self.absent) if which else [])
        hooks = len(self.hooks)
        self._low_latency_call(
            which,
            lambda buffer, **options: batch.dispatch(buffer, cast, **options) or batch,
            type(batch).verify_dispatch,
        )
        if len(self.hooks) == hooks:
            self.batches = [*self.batches[-3:], (which, batch)]

    def old_low_latency(self):
        if self.batches:
            which, batch = self.rng.choice(self.batches)
            own = copy.copy(batch)  # an earlier combine of it may be open
            self._low_latency_call(
                which, lambda buffer, **options: own.combine(buffer, **options) or own, type(own).verify_combine
            )

    def receive(self):
        if self.hooks:
            self.hooks.pop(self.rng.randrange(len(self.hooks)))[1]()

    def mistake(self):
        me, culprit, (batch, buffer) = self.me, self.rng.randrange(RANKS), self._new_normal()
        kind = self.rng.choice(["weights", "handle", "id"])
        if kind == "weights":
            with fails(me, buffer, ferry.Error, "topk_weights", [culprit]):
                batch.dispatch(buffer, **{"topk_weights": None} if me.rank == culprit else {})
        elif kind == "handle":
            batch.dispatch(buffer)
            batch.handle[1].data.add_(me.rank == culprit)
            with fails(me, buffer, ferry.Error, "has been changed", [culprit]):
                batch.combine(buffer)
        elif not self.absent:
            decoding = LowLatencyBatch(me, self._seed(), (5,))
            with fails(me, buffer, ferry.Error, "topk_idx holds", [culprit]):
                decoding.dispatch(buffer, topk_idx=decoding.ids + 99 * (me.rank == culprit))

    def mask_or_clear(self):
        while self.hooks:
            self.receive()
        buffer, rank = self.buffers[1], self.rng.randrange(RANKS)
        self.me.barrier()
        if self.absent:
            buffer.low_latency_clean_mask_buffer()
        elif self.me.rank != rank:
            buffer.low_latency_update_mask_buffer(rank, True)
        self.absent = [] if self.absent else [rank]
        if self.me.rank not in self.absent:
            LowLatencyBatch(self.me, absent=self.absent).run(buffer)
        self.me.barrier()
        self.batches = [each for each in self.batches if each[0] == 0]

    def threads(self):
        (batch, buffer), trip = self._new_normal(), self._new_trip()
        on_own_threads(self.me, [lambda: batch.run(buffer), lambda: trip.dispatch().combine()])


def deep_ep_history(me, seed):
    with contextlib.ExitStack() as stack:
        buffers = [stack.enter_context(opened(low_latency_buffer(me, enable_shrink=each))) for each in (False, True)]
        elastic = elastic_trips.opened(me, deep_ep.ElasticBuffer, allow_multiple_reduction=seed % 3 != 0)
        history = DeepEpHistory(me, seed, buffers, stack.enter_context(elastic))
        # A buffer's first call chooses its device, on all ranks together.
        for buffer in buffers:
            NormalBatch(me).run(buffer)
            LowLatencyBatch(me).run(buffer)
        history.elastic()
        with telling(seed, [history]):
            for _ in range(MOVES):
                history.play(history.MOVES)
            while history.hooks:
                history.receive()


@pytest.mark.sanitized_on_one_node
def test_any_history_of_deep_ep_buffers_matches_the_reference(torch_ranks):
    for seed in range(trials(2 if torch_ranks.spread else 4)):
        torch_ranks.run(RANKS, deep_ep_history, seed)
