"""A round trip in the source layout, checked against the reference's rank layout."""

import dataclasses

import numpy as np

from support import reference
from support.cases import World, assert_same_bits, flat_rows, put_strided


def source_world(case, experts=None):
    """The case's `arena` names the ranks that use `combine_buffer`."""
    return World(
        dataclasses.replace(case, layout="rank", room=None, max_tokens=case.max_tokens or max(1, *case.tokens)), experts
    )


class SourceTrip:
    """One rank's part."""

    def __init__(self, me, ep, world, capacity=None):
        self.me, self.ep, self.world, self.case, self.capacity = me, ep, world, world.case, capacity
        self.plan = world.plans[me.rank]
        self.shape = me.size, capacity or ep.max_tokens
        self.places = np.array([source * self.shape[1] + token for source, token, _ in self.plan.rows], int)

    def put(self, array):
        return put_strided(self.me, array, self.case.strides)

    def spread(self, rows, blank):
        """The rank layout's rows, each in its place."""
        spread = np.full((self.shape[0] * self.shape[1], rows.shape[1]), blank, rows.dtype)
        spread[self.places] = rows
        return spread.reshape(*self.shape, rows.shape[1])

    def inputs(self):
        case, world, rank = self.case, self.world, self.me.rank
        return {
            "x": self.put(world.x[rank]),
            "topk_ids": self.put(world.ids[rank]),
            "topk_weights": self.put(world.weights[rank]) if case.weights else None,
            "scales": self.put(world.scales[rank]) if case.scale_words else None,
        }

    def dispatch(self, inputs=None):
        case = self.case
        options = {"cast": case.cast, "global_scale": case.global_scale, "num_sms": case.num_sms}
        return self.ep.dispatch(**(inputs or self.inputs()), layout="source", capacity=self.capacity, **options)

    def check_dispatched(self, got):
        me, world, plan = self.me, self.world, self.plan
        rows, scales = world.travelling(world.x)
        for name, array, sent in (("rows", got.rows, rows), ("scales", got.scales, scales)):
            assert (array is None) == (sent is None)
            if sent is not None:
                assert tuple(array.shape) == (*self.shape, sent[0].shape[1])
                assert_same_bits(name, flat_rows(me.get(array))[self.places], reference.gather(plan, sent))
        ids, weights = reference.local_topk(plan, world.ids, world.weights, world.experts[me.rank])
        assert_same_bits("topk_ids", me.get(got.topk_ids), self.spread(ids.astype(np.int32), -1))
        assert (got.topk_weights is not None) == self.case.weights
        if self.case.weights:
            assert_same_bits("topk_weights", me.get(got.topk_weights), self.spread(weights, 0))
        assert_same_bits("counts", me.get(got.counts), plan.counts)
        assert (int(got.used), int(got.overflow), got.host_counts) == (len(plan.rows), 0, None)

    def results(self):
        """Rows that combine must not read are NaN."""
        return self.spread(self.world.expert_rows(self.me.rank), np.nan)

    def check_combine(self, route):
        me, case, world = self.me, self.case, self.world
        rows = self.put(self.results())
        if me.rank in case.arena:
            buffer = self.ep.combine_buffer(route, rows.dtype, rows.shape[2])
            buffer[...] = rows
            rows = buffer
        biases = world.biases_of(me.rank)
        out = self.ep.combine(
            rows, route, bias=[*map(self.put, biases)], num_sms=case.num_sms, **case.combine_options(me)
        )
        assert_same_bits("combined", me.get(out), world.combined(me.rank, biases))

    def run(self):
        got = self.dispatch()
        self.check_dispatched(got)
        self.check_combine(got.route)
