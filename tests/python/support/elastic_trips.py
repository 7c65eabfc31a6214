"""Round trips through `deep_ep.ElasticBuffer` and `EPBuffer`, checked against the reference."""

import contextlib

import numpy as np
import torch

import deep_ep
from support.cases import assert_same_bits, put_strided
from support.deep_ep_v2 import Routing, any_bits, distinct_ids, finish, round_up, summands, with_unused_rows
from support.reference import BF16, FP8

RANKS, EXPERTS, TOPK, HIDDEN = 3, 12, 5, 64
MIB = 1 << 20

# Expanded or not, with or without CPU sync. Small batches without it take the slots, and all others the rings.
MODES = [{"do_expand": expands, "do_cpu_sync": syncs} for expands in (False, True) for syncs in (True, False)]


@contextlib.contextmanager
def opened(me, kind=deep_ep.ElasticBuffer, **options):
    shape = {"num_max_tokens_per_rank": 16, "hidden": 256, "num_topk": TOPK}
    buffer = kind(me.group, explicitly_destroy=True, **shape | options)
    yield buffer
    finish(buffer)
    buffer.destroy()


def batch(seed, tokens=(13, 5, 9), topk=TOPK, experts=EXPERTS, alignment=1, holes=0.2, id_dtype=np.int64):
    rng = np.random.default_rng(seed)
    ids = [distinct_ids(rng, count, topk, experts, holes).astype(id_dtype) for count in tokens]
    return Routing(ids, experts, alignment)


class Trip:
    """One rank's part in a dispatch and the calls along its handle. Every rank draws all ranks' values."""

    def __init__(self, me, buffer, routing, do_expand=False, do_cpu_sync=True, hidden=HIDDEN, most_tokens=None):
        self.me, self.buffer, self.routing, self.hidden = me, buffer, routing, hidden
        self.expands, self.syncs = do_expand, do_cpu_sync
        self.rng = np.random.default_rng(int((routing.ids + 1).sum()))
        self.side = routing.sides[me.rank]
        self.most_tokens = most_tokens or max(*routing.tokens, 1) + 2
        self.topk = routing.ids.shape[1]
        self.arrivals, self.expanded_rows = len(self.side.tokens), self.side.rows
        if not do_cpu_sync:
            self.arrivals = me.size * self.most_tokens
            worst = self.arrivals * min(self.topk, routing.local_experts)
            self.expanded_rows = round_up(worst + (routing.alignment - 1) * routing.local_experts, routing.alignment)

    def put(self, values):
        return self.me.put(self.routing.own(self.me.rank, values)).clone()

    def same(self, name, got, expected):
        assert got.device == torch.device(self.me.device), name
        assert_same_bits(name, self.me.get(got.clone()), expected)  # a storage that NumPy has seen cannot be resized

    def call(self, name, *arguments, **options):
        """The results less the event, which has been waited for."""
        returned = getattr(self.buffer, name)(*arguments, **options)
        if options.get("defer_epilogue"):
            return returned.wait()
        *results, event = returned
        assert (event.event is not None) == bool(options.get("async_with_compute_stream"))
        with event:
            return results

    def draw(self, dtype=BF16, hidden=None, scales=None, weighted=True, scale_strides="dense"):
        """New rows, weights, and with `scales` as (columns, dtype) scales. Returns this rank's `x` and weights."""
        tokens = len(self.routing.ids)
        self.x = any_bits(self.rng, tokens, hidden or self.hidden, FP8 if scales else dtype)
        self.scales = scales and any_bits(self.rng, tokens, *scales)
        self.weights = self.rng.standard_normal((tokens, self.topk), np.float32) if weighted else None
        x = self.put(self.x)
        if scales:
            x = x, put_strided(self.me, self.routing.own(self.me.rank, self.scales), scale_strides)
        return x, self.put(self.weights) if weighted else None

    def plan(self):
        return {
            "topk_idx": self.put(self.routing.ids),
            "num_experts": self.routing.experts,
            "num_max_tokens_per_rank": self.most_tokens,
            "expert_alignment": self.routing.alignment,
            "do_cpu_sync": self.syncs,
            "do_expand": self.expands,
            "do_zero_padding": self.expands,
        }

    def dispatch(self, inputs=None, **options):
        x, weights = inputs or self.draw()
        self.sent = self.plan() | options
        *self.received, self.handle = self.call("dispatch", x, topk_weights=weights, **self.sent)
        self.check_received(self.received, self.expands, options.get("use_tma_aligned_col_major_sf"))
        self.check_handle(self.handle)
        return self

    def dispatch_again(self, inputs=None, do_expand=False, **options):
        x, weights = inputs or self.draw()
        if do_expand:  # it is not inherited
            options |= {"do_expand": True, "do_zero_padding": True}
        *received, handle = self.call("dispatch", x, topk_weights=weights, handle=self.handle, **options)
        assert handle is self.handle
        self.check_received(received, do_expand, options.get("use_tma_aligned_col_major_sf"))
        return self

    def check_received(self, received, expands, column_major=False):
        (x, ids, weights), side = received, self.side
        rows, used = (self.expanded_rows, side.rows) if expands else (self.arrivals, len(side.tokens))

        def arranged(values):
            return side.expand(values) if expands else values[side.tokens]

        if self.scales is not None:
            x, scales = x
            columns = self.scales.shape[1]
            assert scales.shape == (rows, columns)
            assert rows == 0 or scales.stride() == ((1, round_up(rows, 4)) if column_major else (columns, 1))
            self.same("scales", scales[:used], arranged(self.scales))
        assert len(x) == rows
        assert x.is_contiguous()
        assert not x.requires_grad
        self.same("recv_x", x[:used], arranged(self.x))
        if expands:
            assert ids is None
        else:
            self.same("recv_topk_idx", ids, np.pad(side.local_ids, ((0, rows - used), (0, 0)), constant_values=-1))
        if self.weights is None:
            assert weights is None
        else:
            assert len(weights) == rows
            assert not weights.requires_grad
            expected = side.expand_slots(self.weights) if expands else self.weights[side.tokens]
            self.same("recv_topk_weights", weights[:used], expected)

    def check_handle(self, handle):
        routing, side, rank = self.routing, self.side, self.me.rank
        numbers = {
            "num_experts": routing.experts,
            "expert_alignment": routing.alignment,
            "num_max_tokens_per_rank": self.most_tokens,
            "num_recv_tokens": self.arrivals,
            "num_expanded_tokens": self.expanded_rows,
        }
        assert {name: getattr(handle, name) for name in numbers} == numbers
        assert handle.num_recv_tokens_per_expert_list == (side.padded.tolist() if self.syncs else [])
        counts = *(getattr(handle, name) for name in numbers), *handle.num_recv_tokens_per_expert_list
        assert all(type(each) is int for each in counts)
        assert handle.do_expand is self.expands
        assert (handle.token_metadata_at_forward, handle.channel_linked_list) == (None, None)
        assert isinstance(handle.dst_buffer_slot_idx, torch.Tensor)
        self.same("topk_idx", handle.topk_idx, routing.own(rank, routing.ids))

        sources = routing.source[side.tokens]
        for name, expected in {
            "psum_num_recv_tokens_per_scaleup_rank": np.bincount(sources, minlength=self.me.size).cumsum(),
            "psum_num_recv_tokens_per_expert": side.starts + (side.counts if self.expands else side.padded),
            "num_unaligned_recv_tokens_per_expert": side.counts,
        }.items():
            assert getattr(handle, name).is_contiguous()
            self.same(name, getattr(handle, name), expected.astype(np.int32))

        metadata = handle.recv_src_metadata
        assert metadata.shape == (self.arrivals, 2 + self.topk)
        assert metadata.is_contiguous()
        source_ids = sources * self.most_tokens + routing.index[side.tokens]
        last_slots = sources * self.topk + routing.last_slot_on(rank)[side.tokens]
        expected = np.column_stack([source_ids, last_slots, *([side.places] if self.expands else [])])
        self.same("recv_src_metadata", metadata[: len(expected), : expected.shape[1]], expected.astype(np.int32))

    def draw_results(self, biases=0, weighted=True, hidden=None):
        """This rank's `x`, weights and biases for a combine. What it must not read is NaN."""
        me, routing, rng, hidden = self.me, self.routing, self.rng, hidden or self.hidden
        self.biases = [summands(rng, len(routing.ids), hidden) for _ in range(biases)]
        if self.expands:
            rows = self.expanded_rows
            self.results = [side.with_nan_in_gaps(summands(rng, side.rows, hidden)) for side in routing.sides]
            weights = [side.with_nan_in_gaps(rng.standard_normal(side.rows, np.float32)) for side in routing.sides]
        else:
            rows = self.arrivals
            self.results = [summands(rng, len(side.tokens), hidden) for side in routing.sides]
            weights = [
                np.where(side.kept, rng.standard_normal(side.kept.shape, np.float32), np.float32("nan"))
                for side in routing.sides
            ]
        self.returned_weights = weights if weighted else None
        return (
            me.put(with_unused_rows(self.results[me.rank], rows)),
            me.put(with_unused_rows(weights[me.rank], rows)) if weighted else None,
            tuple(self.put(bias) for bias in self.biases),
        )

    def combine(self, inputs=None, **options):
        x, weights, biases = inputs or self.draw_results()
        bias = (biases[0] if len(biases) == 1 else biases) if biases else None
        self.check_combined(*self.call("combine", x, self.handle, weights, bias, **options))
        return self

    def check_combined(self, combined, weights):
        routing, rank = self.routing, self.me.rank
        if self.expands and not self.buffer.allow_multiple_reduction:
            expected = routing.sum_at_home(self.results, self.biases)
        else:
            terms = routing.sum_on_each_rank(self.results) if self.expands else self.results
            each = self.buffer.num_scaleup_ranks if self.buffer.allow_multiple_reduction else self.me.size
            expected = routing.sum_by_last_slot(terms, self.biases, [rank // each for rank in range(self.me.size)])
        assert combined.is_contiguous()
        assert not combined.requires_grad
        self.same("combined_x", combined, routing.own(rank, expected))
        if self.returned_weights is None:
            assert weights is None
        else:
            self.same("combined_topk_weights", weights, routing.own(rank, routing.from_owners(self.returned_weights)))

    def run(self, **options):
        self.dispatch(**options)
        for weighted in False, True:  # a combine with weights always takes the rings
            self.combine(self.draw_results(1, weighted), **options)
        return self.dispatch_again(do_expand=self.expands, **options)
