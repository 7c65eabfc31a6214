"""Counts the rows that reach a rank's experts through each of Ferry's APIs, and the all-to-alls that bypass Ferry."""

import collections
import functools

import torch.distributed as dist

import deep_ep
import ferry

ALL_TO_ALL = "all-to-all"


def count_traffic():
    """Returns a counter that every later dispatch adds to. One along an earlier route, as in backward, adds nothing."""
    traffic = collections.Counter()

    def watch(owner, method, name, amount):
        original = getattr(owner, method)

        @functools.wraps(original)
        def counted(*arguments, **options):
            result = original(*arguments, **options)
            if options.get("handle") is None:
                traffic[name] += int(amount(result))
            return result

        setattr(owner, method, counted)

    watch(ferry.Exchange, "dispatch", "Exchange", lambda got: got.counts.sum())
    watch(deep_ep.Buffer, "dispatch", "Buffer", lambda got: sum(got[3]))
    watch(deep_ep.ElasticBuffer, "dispatch", "ElasticBuffer", lambda got: sum(got[3].num_recv_tokens_per_expert_list))
    watch(deep_ep.HybridEPBuffer, "dispatch_with_permute", "HybridEPBuffer", lambda got: got[3].sum())
    watch(dist, "all_to_all_single", ALL_TO_ALL, lambda _: 1)
    return traffic


def summed_over_ranks(traffic):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, traffic)
    return dict(sum(parts, collections.Counter()))
