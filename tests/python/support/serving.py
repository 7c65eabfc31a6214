"""An MoE layer that is cheap to check, whichever ranks are masked, for tests that break a job while it runs."""

from dataclasses import dataclass

import numpy as np

import ferry
from support import reference
from support.cases import assert_same_bits

EXPERTS, HIDDEN, TOPK, MAX_TOKENS = 12, 256, 3, 40


@dataclass(frozen=True)
class Style:
    layout: str
    tokens: int
    host_waits: bool = False
    hooked: bool = False
    in_arena: bool = False


# Between them they reach every wait of the protocol.
STYLES = {
    "expert rings": Style("expert", 150, host_waits=True),
    "rank rings": Style("rank", 150),
    "rank arena": Style("rank", 150, host_waits=True, in_arena=True),
    "expert slots": Style("expert", 7),
    "padded": Style("padded", 7),
    "padded arena": Style("padded", MAX_TOKENS, in_arena=True),
    "hooked": Style("padded", 7, hooked=True),
}


def serving_exchange(me, **options):
    sizes = {"num_experts": EXPERTS, "hidden": HIDDEN, "topk": TOPK, "max_tokens": MAX_TOKENS}
    return me.exchange(**sizes | {"ring_bytes": 1 << 17, "arena_bytes": 2 << 20} | options)


class Batch:
    """Rank r's experts multiply by r + 1. Values are small integers, so every sum is exact."""

    def __init__(self, me, ep, style, seed=0):
        self.me, self.ep, self.style = me, ep, STYLES[style]
        tokens, layout = self.style.tokens, self.style.layout
        rng = np.random.default_rng([seed, me.rank])
        self._x = rng.integers(1, 100, (tokens, HIDDEN)).astype(np.float32)
        self._ids = rng.random((tokens, EXPERTS)).argsort()[:, :TOPK]
        self._weights = rng.integers(1, 5, (tokens, TOPK)).astype(np.float32)
        self.inputs = [me.put(each) for each in (self._x, self._ids, self._weights)]

        room = me.size * tokens * (TOPK if layout == "expert" else 1)
        self.options = {"layout": layout, "capacity": None if self.style.host_waits else room}
        if self.style.in_arena:
            groups = (len(ep.local_experts),) if layout == "padded" else ()
            self.options["out"] = ep.empty((*groups, room, HIDDEN), me.dtype(np.float32))
        self.got = self.out = None
        self._round = 0

    def _call(self, name, *arguments, **options):
        if self.style.hooked:
            return getattr(self.ep, f"{name}_with_hook")(*arguments, **options)
        return getattr(self.ep, name)(*arguments, **options), lambda: None

    def dispatch(self):
        self.out = None
        self._round += 1  # so that what an earlier round left in memory is no right answer
        x, *routing = self.inputs
        self.got, hook = self._call("dispatch", x + self._round, *routing, **self.options)
        hook()

    def compute(self):
        weights = self.got.topk_weights
        with np.errstate(all="ignore"):  # rows that are not in use hold anything
            self.got.rows *= (self.me.rank + 1) * (weights.sum(1) if self.style.layout == "rank" else weights)[
                ..., None
            ]

    def send_back(self):
        """Returns the function that receives."""
        out, hook = self._call("combine", self.got.rows, self.got.route, weighted=False)

        def receive():
            hook()
            self.out = out

        return receive

    def queue(self):
        """On a GPU the host runs ahead."""
        self.dispatch()
        self.compute()
        self.send_back()()

    def expected(self, masked=()):
        blocks = reference.expert_blocks(EXPERTS, self.me.size)
        factors = [0 if rank in masked else rank + 1 for rank, block in enumerate(blocks) for _ in block]
        return (self._x + self._round) * (self._weights * np.float32(factors)[self._ids]).sum(1, keepdims=True)

    def verify(self, masked=()):
        assert_same_bits("combined", self.me.get(self.out), self.expected(masked))

    def verify_unless_poisoned(self):
        """A call that could not raise leaves nothing but NaN."""
        if self.out is not None and not np.isnan(self.me.get(self.out)).all():
            self.verify()

    def run(self, masked=()):
        self.queue()
        self.ep.check()
        self.verify(masked)


def run_every_style(me, ep, masked=()):
    for style in STYLES:
        Batch(me, ep, style).run(masked)
    assert ep.masked == sorted(masked)


def warm_up(me):
    """Before a test with a short time limit: a new process may take longer than that to load PyTorch's kernels."""
    if me.on_gpu:
        with serving_exchange(me) as ep:
            for style in ("rank rings", "expert slots", "padded arena"):
                Batch(me, ep, style).run()


class Server:
    """Expert e multiplies by e + 1. On a GPU the layer is captured once, and only replayed from then on."""

    TOKENS = 9

    def __init__(self, me, ep):
        self._rows = self.TOKENS, ep.hidden
        self.me, self.ep, self._rng = me, ep, np.random.default_rng(me.rank)
        self._x, self._ids = (
            me.put(np.zeros(self._rows, np.float32)),
            me.put(np.zeros((self.TOKENS, ep.topk), np.int64)),
        )
        self._factors = me.put(np.zeros((len(ep.local_experts), 1, 1), np.float32))
        self._graph = None
        if me.on_gpu:
            import torch

            self._factors * self._factors  # loads the kernel, which a capture cannot
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._out = self._layer()

    def _layer(self):
        got = self.ep.dispatch(self._x, self._ids, layout="padded", capacity=self.TOKENS * self.ep.group.size)
        with np.errstate(all="ignore"):  # rows that are not in use hold anything
            return self.ep.combine(got.rows * self._factors, got.route)

    def serve(self):
        x = self._rng.integers(1, 100, self._rows).astype(np.float32)
        ids = self._rng.random((self.TOKENS, self.ep.num_experts)).argsort()[:, : self.ep.topk]
        factors = np.float32(self.ep.local_experts)[:, None, None] + 1
        self._x[...], self._ids[...], self._factors[...] = map(self.me.put, (x, ids, factors))
        if self._graph:
            self._graph.replay()
        else:
            self._out = self._layer()
        self.ep.check()
        assert np.array_equal(self.me.get(self._out), x * (ids + 1).sum(1, keepdims=True))

    def spread(self, without):
        self.ep.place(ferry.balance.plan(np.ones(self.ep.num_experts), current=self.ep.placement, without=without))
