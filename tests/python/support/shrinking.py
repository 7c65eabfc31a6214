"""Buffers with `enable_shrink`, and an engine that decodes on one."""

import contextlib
import os
from unittest import mock

import torch

from support.deep_ep_v1 import LowLatencyBatch, low_latency_buffer, opened

TOKENS = (7, 8, 5)


def batch_without(me, absent=(), seed=0):
    return LowLatencyBatch(me, seed, tokens=TOKENS, absent=absent)


def masked(me, buffer):
    status = torch.full((me.size,), 9, dtype=torch.int32, device=me.device)
    assert buffer.low_latency_query_mask_buffer(status) is None
    flags = status.tolist()
    assert set(flags) <= {0, 1}
    return [rank for rank, flag in enumerate(flags) if flag]


@contextlib.contextmanager
def short_timeout_buffer(me):
    """A buffer that masks a rank after 2 s."""
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch_without(me).run(buffer)  # a new process may take longer than that to load its kernels
        masked(me, buffer)
    with mock.patch.dict(os.environ, FERRY_TIMEOUT="2"):
        buffer = low_latency_buffer(me, enable_shrink=True)
    with opened(buffer):
        me.barrier()
        yield buffer


class Engine:
    """Decodes as vLLM does: on a GPU only by replaying one graph, and trusting a step whose mask is clear.

    Rank r's expert multiplies by 2 ** r, so a layer's output has a bit for each rank that took part.
    """

    def __init__(self, me, buffer):
        self.me, self.buffer = me, buffer
        self.x = torch.ones(4, 2048, dtype=torch.bfloat16, device=me.device)
        self.ids = torch.arange(me.size, device=me.device).repeat(4, 1)
        self.weights = torch.ones(self.ids.shape, device=me.device)
        self.everyone = 2**me.size - 1
        self.outputs, self.graph = self.forward(), None
        if me.on_gpu:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.outputs = self.forward()
        assert self.step() == ({self.everyone}, [])

    def dispatch(self):
        rows, _, handle, _, hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, 4, self.me.size, use_fp8=False, return_recv_hook=True
        )
        hook()
        return rows * 2**self.me.rank, handle

    def combine(self, rows, handle):
        return self.buffer.low_latency_combine(rows, self.ids, self.weights, handle)[0]

    def forward(self):
        return torch.stack([self.combine(*self.dispatch()) for _ in range(2)])

    def step(self):
        """The values in the step's outputs, and the mask."""
        if self.graph is None:
            self.outputs = self.forward()
        else:
            self.graph.replay()
        mask = masked(self.me, self.buffer)
        values = set(self.outputs.float().nan_to_num(-1).unique().tolist())
        assert mask or values == {self.everyone}, f"{values} under a clear mask"
        return values, mask
