"""What an exchange takes from the machine and from its caller's allocator, and when it gives that back."""

import contextlib
import gc
import re
import statistics
from pathlib import Path

import numpy as np
import pytest

import ferry
from support import internals, reference
from support.cases import Case, World, assert_same_bits
from support.ranks import Pool
from support.reference import BF16

TOKENS, HIDDEN, CAPACITY = 4096, 2048, 9216


def wrong_round_trips(me, ep, count, asynchronous, between_calls):
    """Each trip has new values and drops its tensors at once. It checks them on the device, so the host runs ahead."""
    import torch

    rng = np.random.default_rng(me.rank)
    first = me.put(rng.integers(0, 50, (TOKENS, HIDDEN), np.int8).astype(BF16))
    ids, weights = me.put(rng.integers(0, 8, (TOKENS, 2))), me.put(np.full((TOKENS, 2), 0.5, np.float32))

    def call(name, *arguments, **options):
        if not asynchronous:
            result = getattr(ep, name)(*arguments, **options)
            between_calls()
            return result
        result, event = getattr(ep, f"{name}_async")(*arguments, **options)
        between_calls()
        event.wait()
        return result

    def is_wrong(step):
        got = call("dispatch", first + step, ids, weights, capacity=CAPACITY)
        out = call("combine", got.rows, got.route)
        return (out.view(torch.int16) != (first + step).view(torch.int16)).any()

    me.delay(0.2)
    wrong = sum(is_wrong(step) for step in range(count))
    ep.check()
    return int(wrong)


def callers_allocator(me, expandable):
    import torch

    def held():
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def peak_of(count, asynchronous):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        assert wrong_round_trips(me, ep, count, asynchronous, torch.cuda.empty_cache if expandable else int) == 0
        return torch.cuda.max_memory_reserved()

    gc.collect()
    _in_use = me.put(np.ones(1, np.float32))
    assert not expandable or {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()} == {True}
    before = held()
    with me.exchange(hidden=HIDDEN, arena_bytes=64 << 20) as ep:
        _in_arena = ep.empty(64 << 20, np.uint8)
        assert held() == before
        return peak_of(20, asynchronous=False), peak_of(200, asynchronous=True)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("expandable", [False, True])
def test_asynchronous_calls_do_not_swell_the_callers_allocator(pools, mps_variables, expandable):
    variables = mps_variables | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with contextlib.closing(Pool("cuda", variables, "spawn")) as expanding:
        peaks = (expanding if expandable else pools["cuda"]).run(2, callers_allocator, expandable)
    one_round_trip = (2 * TOKENS + CAPACITY) * HIDDEN * BF16.itemsize
    for synchronous, asynchronous in peaks:
        assert asynchronous <= synchronous + one_round_trip


def bytes_in_use(me):
    """On the whole card, while all ranks stand still; or in the windows that this process maps or has open."""
    me.barrier()
    if me.on_gpu:
        import torch

        free, total = torch.cuda.mem_get_info()
        used = total - free
    else:
        mapped = re.findall(r"^(\w+)-(\w+) .* (\d+) +/memfd:ferry-window", Path("/proc/self/maps").read_text(), re.M)
        sizes = {int(inode): int(end, 16) - int(start, 16) for start, end, inode in mapped}
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # the listing's own
                if "ferry-window" in str(descriptor.readlink()):
                    sizes[descriptor.stat().st_ino] = descriptor.stat().st_size
        used = sum(sizes.values())
    me.barrier()
    return used


def train_and_generate(me):
    worlds = [World(Case(tokens=(9, 5), seed=seed)) for seed in range(60 if me.on_gpu else 20)]
    kept, freed = [], []
    for world in worlds:
        inputs = [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]
        with me.exchange(hidden=4096, max_tokens=256) as ep:
            for closed, old, _ in kept[-1:]:
                for exchange, words in [(closed, "the Exchange is closed"), (ep, "made by another Exchange")]:
                    with pytest.raises(ferry.InvalidValue, match=words):
                        exchange.combine(old.rows, old.route)
            got = ep.dispatch(*inputs)
            kept.append((ep, got, ep.combine(me.put(world.expert_rows(me.rank)), got.route)))
            ep.check()
            while_open = bytes_in_use(me)
        freed.append(while_open - bytes_in_use(me))

    for world, (_, got, out) in zip(worlds, kept, strict=True):
        assert_same_bits("old rows", me.get(got.rows), reference.gather(world.plans[me.rank], world.x))
        assert_same_bits("an old sum", me.get(out), world.combined(me.rank))
    return statistics.mode(freed) / ep.window_bytes  # other programs come and go, each time by another amount


@pytest.mark.one_spread
def test_old_outputs_and_routes_do_not_keep_a_window(ranks):
    own_cards = ranks.backend == "cuda" and len(internals.cuda_info().gpus) > 1
    for windows_freed in ranks.run(2, train_and_generate):
        assert windows_freed > (1 if own_cards or ranks.spread else 2) - 0.25
