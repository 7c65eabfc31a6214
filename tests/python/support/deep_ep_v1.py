"""Batches for `deep_ep.Buffer`, with what it must make of them worked out in NumPy.

Every rank draws all ranks' inputs from one seed. A batch puts its tensors on the device when it is made, so that its
calls only queue work, and `verify` alone waits.
"""

import contextlib
import re

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from support import internals, reference
from support.cases import assert_same_bits
from support.reference import BF16, round_to

NODE_RANKS = 8
MOST_TOKENS = 8


def low_latency_buffer(me, most=MOST_TOKENS, hidden=2048, **options):
    """It has normal mode too."""
    num_bytes = deep_ep.Buffer.get_low_latency_rdma_size_hint(most, hidden, me.size, 4 * me.size)
    return deep_ep.Buffer(me.group, 1 << 20, num_bytes, low_latency_mode=True, **options)


@contextlib.contextmanager
def opened(buffer):
    try:
        yield buffer
    except BaseException:
        with contextlib.suppress(ferry.Error):
            buffer.destroy()
        raise
    buffer.destroy()


@contextlib.contextmanager
def fails(me, buffer, kind, words, ranks=None):
    """The block's call must fail. A GPU's queued call would tell a later one, so here it is asked at once."""
    with pytest.raises(kind, match=words) as caught:  # noqa: PT012
        yield
        if me.on_gpu:
            for exchange in internals.exchanges_of(buffer):
                internals.check_as_deep_ep(exchange)
    assert isinstance(caught.value, RuntimeError), repr(caught.value)
    assert re.match(rf"rank {me.rank}\b", str(caught.value)), caught.value
    assert ranks is None or caught.value.ranks == ranks, caught.value


def each_is_refused(me, buffer, mistakes):
    """The ranks take turns at making a call with options of which the first is wrong. Every rank must name it."""
    problems = []
    for turn, (call, options) in enumerate(mistakes):
        culprit, name, handle = turn % me.size, next(iter(options)), call.__self__.handle
        kind = (ferry.InvalidValue, ferry.InvalidType) if me.rank == culprit else ferry.PeerRefused
        try:
            with fails(me, buffer, kind, rf"\b{name}\b", [culprit]):
                call(buffer, **options if me.rank == culprit else {})
        except (Exception, pytest.fail.Exception) as problem:
            problems.append(f"mistake {turn}, in {name}: {problem!r}")
        call.__self__.handle = handle  # on a GPU a dispatch that fails may return a void one
    assert not problems, "\n".join(problems)


def same(me, name, tensor, expected):
    assert tensor.device == torch.device(me.device), f"{name} is on {tensor.device}"
    assert_same_bits(name, me.get(tensor), expected)


def touchy(rng, shape, dtype=BF16):
    """Huge values that cancel among small ones, so that a sum in another order has other bits."""
    huge = rng.choice([-(2.0**30), 2.0**30], shape)
    return np.where(rng.random(shape) < 0.5, huge, rng.standard_normal(shape)).astype(dtype)


def draw_ids(rng, tokens, experts, topk):
    """Distinct in each row. A fifth are -1, and so are all of the second token's."""
    ids = rng.random((tokens, experts)).argsort(1)[:, :topk]
    ids[rng.random(ids.shape) < 0.2] = -1
    ids[1:2] = -1
    return ids


def layout_of(ids, experts, ranks):
    """The first four results of `get_dispatch_layout`."""
    valid = (ids >= 0) & (ids < experts)
    in_rank = ((ids // (experts // ranks))[..., None] == np.arange(ranks)) & valid[..., None]
    in_rank, per_node = in_rank.any(1), None
    if ranks > NODE_RANKS:
        per_node = in_rank.reshape(len(ids), ranks // NODE_RANKS, NODE_RANKS).any(2).sum(0, dtype=np.int32)
    per_expert = np.bincount(ids[valid], minlength=experts).astype(np.int32)
    return in_rank.sum(0, dtype=np.int32), per_node, per_expert, in_rank


def sum_at_home(answers, in_rank, start, node_ranks=None):
    """`answers` is [tokens, ranks, width]. With `node_ranks`, each node's sum is rounded first."""
    total = start.astype(np.float32)
    for first in range(0, in_rank.shape[1], node_ranks or 1):
        node = slice(first, first + (node_ranks or 1))
        part = answers[:, first]
        if node_ranks:
            part = sum_at_home(answers[:, node], in_rank[:, node], np.zeros_like(total))
        total = np.where(in_rank[:, node].any(1)[:, None], total + part.astype(np.float32), total)
    return total.astype(answers.dtype)


class NormalBatch:
    """`tokens` is repeated to give each rank its number. `routes` may replace a rank's `is_token_in_rank`."""

    def __init__(self, me, seed=0, tokens=(19, 0, 26), hidden=40, local=2, topk=3, ids_dtype=np.int64, routes=None):
        rng = np.random.default_rng(seed)
        self.me, self.local, self.experts = me, local, local * me.size
        sizes = np.resize(tokens, me.size).tolist()
        self.tokens = sizes[me.rank]
        self.all_x = [rng.standard_normal((size, hidden), np.float32).astype(BF16) for size in sizes]
        self.all_ids = [draw_ids(rng, size, self.experts, topk).astype(ids_dtype) for size in sizes]
        self.all_weights = [rng.random((size, topk), np.float32) + 1 for size in sizes]
        self.layouts = [layout_of(ids, self.experts, me.size) for ids in self.all_ids]
        self.all_in_rank = [each[3] if routes is None else routes(rng, each[3]) for each in self.layouts]
        self.in_rank = self.all_in_rank[me.rank]
        self.arrivals = [np.flatnonzero(each[:, me.rank]) for each in self.all_in_rank]
        self.rows = sum(map(len, self.arrivals))
        # What each rank's experts give back for each token.
        self.all_answers = [touchy(rng, (size, me.size, hidden)) for size in sizes]
        self.all_gradients = [touchy(rng, (size, me.size, topk), np.float32) for size in sizes]
        self.own_biases = touchy(np.random.default_rng([seed, me.rank]), (2, self.tokens, hidden))

        _, per_node, per_expert, _ = self.layouts[me.rank]
        self.x, self.biases = me.put(self.all_x[me.rank]), [me.put(bias) for bias in self.own_biases]
        self.layout = {
            "num_tokens_per_rank": me.put(self.in_rank.sum(0, dtype=np.int32)),
            "num_tokens_per_rdma_rank": None if per_node is None else me.put(per_node),
            "num_tokens_per_expert": me.put(per_expert),
            "is_token_in_rank": me.put(self.in_rank),
        }
        self.topk = {"topk_idx": me.put(self.all_ids[me.rank]), "topk_weights": me.put(self.all_weights[me.rank])}
        self.answers, self.gradients = (
            me.put(self.received([each[:, me.rank] for each in arrays]))
            for arrays in (self.all_answers, self.all_gradients)
        )

    def received(self, arrays):
        """This rank's rows of each rank's array."""
        return np.concatenate([array[tokens] for array, tokens in zip(arrays, self.arrivals, strict=True)])

    def counts(self, alignment=1):
        total = sum(layout[2] for layout in self.layouts).reshape(self.me.size, self.local)[self.me.rank]
        return (-(-total // alignment) * alignment).tolist()

    def summed(self, answers, start=None):
        answers = answers[self.me.rank]
        start = np.zeros(answers[:, 0].shape) if start is None else start
        return sum_at_home(answers, self.in_rank, start, NODE_RANKS if self.me.size > NODE_RANKS else None)

    def lay_out(self, buffer, **options):
        """Puts the library's layout in the place of the reference's."""
        *layout, event = buffer.get_dispatch_layout(self.topk["topk_idx"], self.experts, **options)
        self.layout = dict(zip(self.layout, layout, strict=True))
        return event

    def dispatch(self, buffer, **options):
        arguments = {"x": self.x} | self.layout | self.topk | options
        *self.got, self.count_list, self.handle, event = buffer.dispatch(**arguments)
        return event

    def combine(self, buffer, **options):
        arguments = {"x": self.answers, "handle": self.handle, "topk_weights": self.gradients} | options
        self.combined, self.combined_weights, event = buffer.combine(**arguments)
        return event

    def verify_layout(self):
        for (name, tensor), expected in zip(self.layout.items(), self.layouts[self.me.rank], strict=True):
            if expected is None:
                assert tensor is None, name
            else:
                same(self.me, name, tensor, expected)

    def verify_dispatch(self, worst=0):
        me, (rows, ids, weights) = self.me, self.got
        sent = self.received(self.all_ids)
        is_here = (sent >= 0) & (sent // self.local == me.rank)
        assert len(rows) == len(ids) == len(weights) == (worst or self.rows)
        assert all(each.is_contiguous() for each in self.got)
        same(me, "recv_x", rows[: self.rows], self.received(self.all_x))
        local_ids = np.pad(
            np.where(is_here, sent % self.local, -1), ((0, len(ids) - self.rows), (0, 0)), constant_values=-1
        )
        same(me, "recv_topk_idx", ids, local_ids)
        same(me, "recv_topk_weights", weights[: self.rows], self.received(self.all_weights) * is_here)
        assert self.count_list == ([] if worst else self.counts())

    def verify_combine(self):
        same(self.me, "combined_x", self.combined, self.summed(self.all_answers))
        same(self.me, "combined_topk_weights", self.combined_weights, self.summed(self.all_gradients))

    def verify(self):
        self.verify_dispatch()
        self.verify_combine()

    def run(self, buffer, **options):
        self.dispatch(buffer, **options)
        self.combine(buffer, **options)
        self.verify()
        return self

    def give_room(self, worst):
        """The experts' rows for a handle of `num_worst_tokens`. Those that are not in use are NaN."""
        self.answers, self.gradients = (
            torch.nn.functional.pad(each, (0, 0, 0, worst - self.rows), value=float("nan"))
            for each in (self.answers, self.gradients)
        )


CAST_OPTIONS = {
    None: {"use_fp8": False},
    "fp8": {},
    "fp8_pow2": {"round_scale": True},
    "fp8_ue8m0": {"round_scale": True, "use_ue8m0": True},
}


class LowLatencyBatch:
    """`absent` ranks are masked from the dispatch on. `edit` may change any of the `all_` arrays."""

    def __init__(
        self, me, seed=0, tokens=(7, 0, 8), hidden=128, local=2, topk=4, most=MOST_TOKENS, absent=(), edit=None
    ):
        rng = np.random.default_rng(seed)
        self.me, self.local, self.experts = me, local, local * me.size
        self.hidden, self.most, self.room, self.absent = hidden, most, most * me.size, absent
        sizes = np.resize(tokens, me.size).tolist()
        self.tokens = sizes[me.rank]
        self.all_x = [rng.standard_normal((size, hidden), np.float32).astype(BF16) for size in sizes]
        self.all_ids = [draw_ids(rng, size, self.experts, topk) for size in sizes]
        # Two values, so that huge products still cancel. Neither is short, so that fusing shows.
        self.all_weights = [rng.choice(np.float32([0.3, 0.7]), (size, topk)) for size in sizes]
        self.all_answers = [touchy(rng, (size, self.experts, hidden)) for size in sizes]
        if edit is not None:
            edit(self)
        self.own_experts = range(me.rank * local, (me.rank + 1) * local)
        # For each local expert and source, the tokens that come.
        self.arrivals = [
            [np.nonzero((ids == expert) & (source not in absent))[0] for source, ids in enumerate(self.all_ids)]
            for expert in self.own_experts
        ]
        self.counts = np.array([sum(map(len, by_source)) for by_source in self.arrivals], np.int32)
        answers = np.full((local, self.room, hidden), np.nan, BF16)
        for index, expert in enumerate(self.own_experts):
            answers[index, : self.counts[index]] = self.received(index, [each[:, expert] for each in self.all_answers])
        self.x, self.ids, self.weights = (
            me.put(each[me.rank]) for each in (self.all_x, self.all_ids, self.all_weights)
        )
        self.answers = me.put(answers)

    def received(self, index, arrays):
        return np.concatenate([array[tokens] for array, tokens in zip(arrays, self.arrivals[index], strict=True)])

    def summed(self, ids=None, absent=(), answers=None):
        """In FP32, not yet rounded."""
        rank = self.me.rank
        ids = self.all_ids[rank] if ids is None else ids
        answers = self.all_answers[rank] if answers is None else answers
        total = np.zeros((self.tokens, answers.shape[2]), np.float32)
        for slot, experts in enumerate(ids.T):
            counts = (experts >= 0) & ~np.isin(experts // self.local, [*self.absent, *absent])
            rows = answers[np.arange(self.tokens), experts].astype(np.float32)
            weights = self.all_weights[rank][:, slot, None]
            total = np.where(counts[:, None], reference.fused_multiply_add(rows, weights, total), total)
        return total

    def dispatch(self, buffer, cast=None, **options):
        self.cast = cast
        shape = {"num_max_dispatch_tokens_per_rank": self.most, "num_experts": self.experts}
        arguments = {"x": self.x, "topk_idx": self.ids} | shape | CAST_OPTIONS[cast] | options
        self.got, self.got_counts, self.handle, self.event, self.hook = buffer.low_latency_dispatch(**arguments)

    def combine(self, buffer, **options):
        arguments = {"x": self.answers, "topk_idx": self.ids, "topk_weights": self.weights, "handle": self.handle}
        self.combined, self.event, self.hook = buffer.low_latency_combine(**arguments | options)

    def finish(self):
        if self.hook is not None:
            assert self.hook() is None
        elif self.event.event is not None:
            self.event.current_stream_wait()

    def verify_handle(self):
        me, (tokens, ranges, *shape) = self.me, self.handle
        same(me, "recv_count", self.got_counts, self.counts)
        assert [(type(each), each) for each in shape] == [(int, self.most), (int, self.hidden), (int, self.experts)]
        assert tokens.shape == (self.local, self.room)
        sizes = np.array([list(map(len, by_source)) for by_source in self.arrivals], np.int64)
        same(me, "layout_range", ranges, ((sizes.cumsum(1) - sizes) << 32) + sizes)
        for index, count in enumerate(self.counts):
            same(me, "src_info", tokens[index, :count], np.concatenate(self.arrivals[index]).astype(np.int32))

    def verify_dispatch(self):
        self.verify_handle()
        got, sent = (self.got,), [(x,) for x in self.all_x]
        if self.cast is not None:
            got, sent = self.got, [reference.cast(x, self.cast) for x in self.all_x]
            words = sent[0][1].shape[1]
            assert got[1].shape == (self.local, self.room, words)
            assert got[1].stride() == (self.room * words, 1, self.room)
        assert got[0].shape == (self.local, self.room, self.hidden)
        assert got[0].is_contiguous()
        for name, tensor, arrays in zip(("recv_x", "scales"), got, zip(*sent, strict=True), strict=False):
            for index, count in enumerate(self.counts):
                same(self.me, name, tensor[index, :count], self.received(index, arrays))

    def verify_combine(self, **changes):
        same(self.me, "combined_x", self.combined, round_to(self.summed(**changes), BF16))

    def verify(self):
        self.verify_dispatch()
        self.verify_combine()

    def queue(self, buffer, cast=None, **options):
        self.dispatch(buffer, cast, **options)
        self.finish()
        self.combine(buffer, **options)
        self.finish()

    def run(self, buffer, cast=None, **options):
        self.queue(buffer, cast, **options)
        self.verify()
        return self


def through_log_format(rows):
    """The rows as they come out of LogFMT, in float64, and each value's step in octaves: 0 where it stays exact."""
    hidden = rows.shape[-1]
    values = rows.astype(np.float64).reshape(-1, (512 if hidden % 1024 else 1024) // 128, 128)
    with np.errstate(all="ignore"):
        logs = np.log2(np.abs(values))
        high = logs.max(2, keepdims=True)
        low = np.maximum(logs.min(2, keepdims=True), high - 32)
        step = (high - low) / 510
        codes = np.floor(np.maximum(0, (logs - low) / step + 2 - np.log2((1 + 2**step) / 2) / step))
        decoded = np.where(codes > 0, np.sign(values) * 2 ** (low + (codes - 1) * step), 0)
    is_encoded = np.broadcast_to(((low < high) & (high < 0)).all(1, keepdims=True), values.shape)
    return np.where(is_encoded, decoded, values).reshape(rows.shape), np.where(is_encoded, step, 0).reshape(rows.shape)
