"""As much of DeepEP's first API as `ferry bench --peer` calls, over gloo. Tests copy it to deep_ep/__init__.py."""

import torch
import torch.distributed as dist

# The call whose result is spoilt on the last rank, if any.
SPOILT = None


class Config:
    def __init__(self, sms, send_tokens, queue_tokens):
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes, ranks):
        return hidden_bytes * ranks


class Buffer:
    def __init__(self, group, nvl_bytes, rdma_bytes, explicitly_destroy):
        self.group, self.ranks = group, group.size()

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
        return self._spoil("dispatch", self._swap(x, coming, going, sent)), None, None, None, handle, None

    def combine(self, rows, handle, config):
        tokens, sent, coming, going = handle
        out = torch.zeros((tokens, rows.shape[1])).index_add_(0, sent, self._swap(rows, going, coming).float())
        return self._spoil("combine", out.to(rows.dtype)), None, None

    def _swap(self, rows, coming, going, chosen=slice(None)):
        sent = rows.contiguous().view(torch.uint8)[chosen]
        out = sent.new_empty((sum(coming), sent.shape[1]))
        dist.all_to_all_single(out, sent, coming, going, group=self.group)
        return out.view(rows.dtype)

    def _spoil(self, call, rows):
        if call == SPOILT and self.group.rank() == self.ranks - 1:
            rows[-1, -1] += 1
        return rows
