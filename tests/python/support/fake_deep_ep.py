"""As much of DeepEP's first API as `ferry bench --peer` calls, over gloo. Tests copy it to deep_ep/__init__.py."""

import torch
import torch.distributed as dist

# The call whose result is corrupted on the last rank, if any.
CORRUPTED = None


class Config:
    def __init__(self, sms, send_tokens, queue_tokens):
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes, ranks):
        return hidden_bytes * ranks


class Buffer:
    def __init__(self, group, nvl_bytes, rdma_bytes, explicitly_destroy, low_latency_mode=False, num_qps_per_rank=1):
        self.group, self.ranks = group, group.size()

    @staticmethod
    def get_low_latency_rdma_size_hint(max_tokens, hidden, ranks, experts):
        return 7_000_000

    def destroy(self):
        pass

    def get_dispatch_layout(self, ids, experts):
        in_rank = torch.zeros((len(ids), self.ranks), dtype=torch.bool).scatter_(1, ids * self.ranks // experts, True)
        return in_rank.sum(0), None, None, in_rank, None

    def dispatch(self, x, handle=None, num_tokens_per_rank=None, is_token_in_rank=None, **_):
        if handle is None:
            coming = self._swap(num_tokens_per_rank[:, None], [1] * self.ranks, [1] * self.ranks)[:, 0].tolist()
            handle = (len(is_token_in_rank), is_token_in_rank.T.nonzero()[:, 1], coming, num_tokens_per_rank.tolist())
        _, sent, coming, going = handle
        if isinstance(x, tuple):
            return tuple(self._swap(part, coming, going, sent) for part in x), None, None, None, handle, None
        return self._corrupt("dispatch", self._swap(x, coming, going, sent)), None, None, None, handle, None

    def combine(self, rows, handle, config):
        tokens, sent, coming, going = handle
        out = torch.zeros((tokens, rows.shape[1])).index_add_(0, sent, self._swap(rows, going, coming).float())
        return self._corrupt("combine", out.to(rows.dtype)), None, None

    def low_latency_dispatch(self, x, ids, max_tokens, experts, use_fp8):
        """Like DeepEP's, in an order of its own: sources and tokens are both reversed."""
        local, room = experts // self.ranks, self.ranks * max_tokens
        rows, tokens = x.new_zeros((local, room, x.shape[1])), torch.zeros((local, room), dtype=torch.int32)
        ranges, counts = torch.zeros((local, self.ranks), dtype=torch.int64), [0] * local
        for source, (theirs, their_ids) in reversed(list(enumerate(self._gather((x, ids))))):
            for expert, first in enumerate(counts):
                chosen = (their_ids == self.group.rank() * local + expert).nonzero()[:, 0].flip(0)
                counts[expert] += len(chosen)
                rows[expert, first : counts[expert]], tokens[expert, first : counts[expert]] = theirs[chosen], chosen
                ranges[expert, source] = (first << 32) + len(chosen)
        if use_fp8:
            groups = rows.float().unflatten(2, (-1, 128))
            scales = groups.abs().amax(3).clamp(min=1e-4) / 448
            rows = ((groups / scales[..., None]).flatten(2).to(torch.float8_e4m3fn), self._corrupt("cast", scales))
        return rows, torch.tensor(counts), (tokens, ranges), None, None

    def low_latency_combine(self, rows, ids, weights, handle):
        out = torch.zeros((len(ids), rows.shape[2]))
        for rank, (theirs, tokens, ranges) in enumerate(self._gather((rows, *handle))):
            for expert, run in enumerate(ranges[:, self.group.rank()].tolist()):
                mine = slice(run >> 32, (run >> 32) + run % 2**32)
                weight = (weights * (ids == rank * len(rows) + expert)).sum(1)[tokens[expert, mine], None]
                out.index_add_(0, tokens[expert, mine], weight * theirs[expert, mine])
        return self._corrupt("combine", out.to(rows.dtype)), None, None

    def _gather(self, value):
        values = [None] * self.ranks
        dist.all_gather_object(values, value, group=self.group)
        return values

    def _swap(self, rows, coming, going, chosen=slice(None)):
        sent = rows.contiguous().view(torch.uint8)[chosen]
        out = sent.new_empty((sum(coming), sent.shape[1]))
        dist.all_to_all_single(out, sent, coming, going, group=self.group)
        return out.view(rows.dtype)

    def _corrupt(self, call, rows):
        if call == CORRUPTED and self.group.rank() == self.ranks - 1:
            rows[-1, 0 if call == "cast" else -1] += 1
        return rows
