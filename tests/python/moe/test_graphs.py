"""Decoding inside CUDA graphs."""

import numpy as np
import pytest

import ferry
from support import reference
from support.cases import Case, RoundTrip, World, assert_same_bits, flat_rows, prove_usable
from support.graphs import captured_and_replayed

pytestmark = pytest.mark.gpu

EXPERTS, TOPK, HIDDEN = 32, 4, 512


class Layer:
    """A decode step that makes its own routing from a counter on the device, and checks itself there.

    Every rank can compute every rank's tokens, so each received row is checked in its place. The values are
    small integers, and an expert adds its own id, so every sum is exact.
    """

    def __init__(self, me, ep, tokens, hooked=False, in_arena=False):
        import torch

        self.me, self.ep, self.hooked = me, ep, hooked
        self.room = me.size * ep.max_tokens
        self.experts = torch.tensor(ep.local_experts, device=me.device)
        self.out = ep.empty((len(self.experts), self.room, HIDDEN), torch.bfloat16) if in_arena else None
        self.tokens = torch.arange(sum(tokens), device=me.device)[:, None]
        self.own = slice(sum(tokens[: me.rank]), sum(tokens[: me.rank + 1]))
        self.slots, self.columns = (torch.arange(size, device=me.device) for size in (TOPK, HIDDEN))
        self.weights = (self.slots + 1.0).expand(tokens[me.rank], TOPK)
        self.wrong = torch.zeros((), dtype=torch.int64, device=me.device)

    def inputs(self, step):
        mixed = (step * 7919 + self.tokens * 104729) * (step + self.tokens + 13) % 1000003
        # An odd stride gives distinct experts; some steps send every token to the same few.
        ids = (mixed * (step % 5 > 0) + (mixed // 32 * 2 + 1) * self.slots) % EXPERTS
        ids = ids.masked_fill((mixed >> self.slots) % 11 == 0, -1)
        return ((mixed + self.columns * (1 + self.tokens)) % 61).bfloat16(), ids

    def call(self, name, *arguments, **options):
        if not self.hooked:
            return getattr(self.ep, name)(*arguments, **options), int
        return getattr(self.ep, f"{name}_with_hook")(*arguments, **options)

    def send(self, step):
        self.x, self.ids = self.inputs(step)
        own = self.x[self.own], self.ids[self.own], self.weights
        self.got, self.hook = self.call("dispatch", *own, layout="padded", capacity=self.room, out=self.out)

    def compute(self, check_rows):
        self.hook()
        rows = self.got.rows
        if check_rows:
            chosen = (self.ids[None] == self.experts[:, None, None]).any(2)
            places = (chosen.cumsum(1) - 1).clamp(min=0)
            arrived = rows.gather(1, places[..., None].expand(-1, -1, HIDDEN))
            self.wrong += ((arrived != self.x) & chosen[..., None]).sum() + (self.got.counts != chosen.sum(1)).sum()
        rows += self.experts[:, None, None]
        self.combined, self.hook = self.call("combine", rows, self.got.route)

    def finish(self):
        self.hook()
        x, ids = self.x[self.own].float(), self.ids[self.own]
        weights = self.weights * (ids >= 0)
        expected = x * weights.sum(1, keepdim=True) + (weights * ids).sum(1, keepdim=True)
        self.wrong += (self.combined != expected.bfloat16()).sum()


def decode_step(micro_batches, step, check_rows=True):
    for layer in micro_batches:
        step += 1
        layer.send(step)
    for layer in micro_batches:
        layer.compute(check_rows)
    for layer in micro_batches:
        layer.finish()


def captured(*arguments, **options):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decode_step(*arguments, **options)
    return graph


def many_replays(me, replays):
    """Takes turns at a plain layer, a layer in the arena, and two hooked micro-batches."""
    tokens = (16, 1, 7, 0)
    with me.exchange(EXPERTS, HIDDEN, TOPK, max_tokens=16, arena_bytes=1 << 22) as ep:
        kinds = [
            [Layer(me, ep, tokens)],
            [Layer(me, ep, tokens[::-1], in_arena=True)],
            [Layer(me, ep, tokens, hooked=True) for _ in range(2)],
        ]
        step = me.put(np.zeros(1, np.int64))
        graphs = [captured(layers, step) for layers in kinds]
        for replay, skew in enumerate(np.random.default_rng(me.rank).exponential(1e-5, replays)):
            me.delay(skew)
            graphs[replay % 3].replay()
        ep.check()
        return int(step), sum(int(layer.wrong) for layers in kinds for layer in layers), int(ep.expert_load.sum())


@pytest.mark.large
def test_a_hundred_thousand_replays_with_changing_routing_and_skew(cuda_ranks):
    replays = cuda_ranks.scaled(100_000)
    steps = replays * 4 // 3
    results = cuda_ranks.run(4, many_replays, replays)
    assert [result[:2] for result in results] == [(steps, 0)] * 4
    assert sum(result[2] for result in results) > steps * 24 * 3  # so there were rows to check


def many_graphs(me):
    """Each rank chooses its own size for each replay, so it checks only its own tokens."""
    with me.exchange(EXPERTS, HIDDEN, TOPK, max_tokens=8) as ep:
        step = me.put(np.zeros(1, np.int64))
        layers = [Layer(me, ep, (size, size)) for size in (1, 2, 4, 8)]
        graphs = [captured([layer], step, check_rows=False) for layer in layers]  # with no call before them
        prefill = RoundTrip(me, ep, World(Case(tokens=(512, 512), num_experts=EXPERTS)))
        for replay, choice in enumerate(np.random.default_rng(me.rank).integers(0, 4, 1000)):
            graphs[choice].replay()
            if replay % 100 == 7:
                prefill.run()
        ep.check()
        return int(step), sum(int(layer.wrong) for layer in layers)


def test_graphs_of_many_sizes_share_a_window_with_prefill(pools):
    assert pools["cuda"].run(2, many_graphs) == [(1000, 0)] * 2


def set_up_during_capture(me):
    import torch

    with me.exchange(EXPERTS, HIDDEN, TOPK, max_tokens=8) as ep:
        step, layer = me.put(np.zeros(1, np.int64)), Layer(me, ep, (8, 3))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with pytest.raises(ferry.InvalidValue, match="during CUDA graph capture"):
                me.exchange()
            decode_step([layer], step)  # an illegal CUDA call would have spoilt the capture
        for _ in range(3):
            graph.replay()
        ep.check()
    with me.exchange() as later:
        prove_usable(me, later)
    return int(step), int(layer.wrong)


def test_creating_an_exchange_is_refused_in_a_capture_and_leaves_it_valid(cuda_ranks):
    assert cuda_ranks.run(2, set_up_during_capture) == [(3, 0)] * 2


def other_calls_in_a_graph(me):
    """A barrier, an asynchronous dispatch, a reused route with a scale on the device, and a gated combine."""
    import torch

    worlds = [World(Case(tokens=(9, 5), hidden=16, layout="padded", max_tokens=9, seed=seed)) for seed in range(3)]
    x, ids, weights = (me.put(each[me.rank]) for each in (worlds[0].x, worlds[0].ids, worlds[0].weights))
    scale, ready = me.put(np.ones(1, np.float32)), me.put(np.ones(4, np.int32))
    rows = me.put(np.zeros((4, 18, 16), reference.BF16))
    with me.exchange(max_tokens=9) as ep:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ep.barrier()
            got, event = ep.dispatch_async(x, ids, weights, layout="padded")
            event.wait()
            again = ep.dispatch(x, route=got.route, cast="nvfp4", global_scale=scale)
            out = ep.combine(rows, got.route, ready=ready)
        for factor, world in enumerate(worlds, 2):
            for held, fresh in zip((x, ids, weights), (world.x, world.ids, world.weights), strict=True):
                held.copy_(me.put(fresh[me.rank]))
            rows.copy_(me.put(world.grouped(me.rank, world.expert_rows(me.rank))))
            scale.fill_(factor)
            graph.replay()
            plan = world.plans[me.rank]
            cast = zip(*(reference.cast(each, "nvfp4", factor) for each in world.x), strict=True)
            for received, sent in zip((got.rows, again.rows, again.scales), (world.x, *cast), strict=True):
                assert_same_bits(
                    "rows", flat_rows(me.get(received))[plan.defined], reference.gather(plan, sent)[plan.defined]
                )
            assert_same_bits("combined", me.get(out), world.combined(me.rank))


def test_every_other_call_can_be_captured(cuda_ranks):
    cuda_ranks.run(2, other_calls_in_a_graph)


def kernels_of_a_round_trip(me, layout):
    world = World(Case(tokens=(5, 9), hidden=16, layout=layout, room=1))
    inputs = [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]
    with me.exchange() as ep:
        with captured_and_replayed() as kernels:
            got = ep.dispatch(*inputs, layout=layout, capacity=world.capacity)
            ep.combine(got.rows, got.route)
        ep.check()
        return len(kernels)


@pytest.mark.parametrize("layout", ["padded", "expert", "rank"])
def test_a_small_call_is_one_kernel(cuda_ranks, layout):
    assert cuda_ranks.run(2, kernels_of_a_round_trip, layout) == [2, 2]


def hooks_across_a_capture(me):
    import torch

    world = World(Case(tokens=(5, 9), hidden=16, layout="padded", room=1, hooked=True))
    inputs = [me.put(each[me.rank]) for each in (world.x, world.ids)]
    with me.exchange() as ep:
        receive = RoundTrip(me, ep, world).plan_and_send()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            inputs[0] += 0
            with pytest.raises(ferry.InvalidValue, match="from before this CUDA graph capture is still open"):
                ep.dispatch(*inputs, layout="padded")
            with pytest.raises(ferry.InvalidValue, match="call the hook outside it"):
                receive()
        receive()

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ep.dispatch(*inputs, layout="padded")
        graph.replay()
        prove_usable(me, ep)

        _open = ep.dispatch_with_hook(*inputs, layout="padded")
        if me.rank == 1:
            _open[1]()
        graph.replay()
        kind, words = [(ferry.InvalidValue, "replayed while a hooked call was open"), (ferry.PeerLost, "rank 0")][
            me.rank
        ]
        with pytest.raises(kind, match=words):
            ep.check()


def test_an_open_hook_and_a_graph_do_not_mix(cuda_ranks):
    cuda_ranks.run(2, hooks_across_a_capture)


def a_replay_over_a_hook_that_no_peer_has_joined(me):
    import torch

    world = World(Case(tokens=(5, 9), hidden=16, layout="padded", room=1))
    inputs = [me.put(each[me.rank]) for each in (world.x, world.ids)]
    with me.exchange() as ep:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ep.dispatch(*inputs, layout="padded")
        if me.rank == 0:
            _open = ep.dispatch_with_hook(*inputs, layout="padded")
            graph.replay()
            with pytest.raises(ferry.InvalidValue, match="replayed while a hooked call was open"):
                ep.check()
        me.group.all_gather(b"")


def test_a_hook_that_is_aborted_afterwards_does_not_hide_the_mistake(cuda_ranks):
    cuda_ranks.run(2, a_replay_over_a_hook_that_no_peer_has_joined)
