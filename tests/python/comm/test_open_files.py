"""A rank that runs out of descriptors fails the call on all ranks, and the call works once it has some."""

import contextlib
import os
import resource
import time

import pytest

import ferry
from support.faults import FOREVER
from support.ranks import pools_with
from support.serving import Batch, serving_exchange
from support.shrinking import Engine, short_timeout_buffer

pytestmark = pytest.mark.unsanitized("UBSan needs a free descriptor to check a virtual call")

LIMIT = 512


@pytest.fixture(scope="module")
def own_pools(mps_variables):
    """A hard limit cannot be raised again."""
    with pools_with(mps_variables) as made:
        yield made


@pytest.fixture
def limited_ranks(ranks, own_pools):
    return own_pools[
        f"{ranks.spread} cuda" if ranks.spread and ranks.backend == "cuda" else ranks.spread or ranks.backend
    ]


@contextlib.contextmanager
def only_free(count, hard=LIMIT):
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, LIMIT), hard))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


def counts(me):
    return [0, 1, 7, 200] if me.on_gpu else [*range(20), *range(20, 65, 4), 200]


def tried(me, short, free, call):
    """The call's result, or None if it has failed on all ranks for the lack on rank `short`."""
    result = error = None
    with only_free(free) if me.rank == short else contextlib.nullcontext():
        try:
            result = call()
        except ferry.Error as raised:
            error = raised
    assert len(set(me.share(error is None))) == 1, f"with {free} free, only some ranks raised: {error}"
    if error is not None:
        kind = ferry.ResourceError if me.rank == short else ferry.PeerRefused
        assert (type(error), error.ranks) == (kind, [short]), f"with {free} free: {error}"
        assert "ulimit -Hn" in str(error)
    return result


def creates(me, short):
    serving_exchange(me).close()  # loads CUDA and UCX
    worked = []
    for free in counts(me):
        if ep := tried(me, short, free, lambda: serving_exchange(me, timeout=FOREVER)):
            with ep:
                Batch(me, ep, "padded").run()
        worked.append(ep is not None)
    assert worked == sorted(worked)
    assert (worked[0], worked[-1]) == (False, True)


@pytest.mark.one_spread
@pytest.mark.parametrize("short", [0, 2])
def test_creating(limited_ranks, short):
    limited_ranks.run(3, creates, short)


def first_count_that_works(me, short, call):
    return next(free for free in counts(me) if tried(me, short, free, call))


def masks_and_admits(world, short):
    with serving_exchange(world, timeout=FOREVER) as ep:
        if world.rank == 3:
            ep.mask([3])
            world.barrier()
            for _ in counts(world):  # it is turned away whenever it has been called in vain
                with contextlib.suppress(ferry.PeerRefused, ferry.PeerLost):
                    again = serving_exchange(world.replacing(3, ep.ticket))
                    break
            with again:
                return Batch(world, again, "padded").run()
        me = world.among(range(3))
        assert first_count_that_works(me, short, lambda: ep.mask([3]) or True) > 0
        Batch(world, ep, "padded").run([3])
        world.barrier()

        def admit():
            start = time.monotonic()
            try:
                while not ep.admit():
                    time.sleep(0.01)
            finally:  # Only the clock shows that no wait ran out: those of admit end after 10 s, whatever the timeout.
                assert time.monotonic() - start < 9
            return True

        assert first_count_that_works(me, short, admit) > 0
        return Batch(world, ep, "padded").run()


@pytest.mark.parametrize("short", [0, 2], ids=["the rank that the others call", "another"])
def test_masking_and_admitting(limited_ranks, short):
    limited_ranks.run(4, masks_and_admits, short)


def at_the_soft_limit(me):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with only_free(0, hard):
        ep = serving_exchange(me, timeout=FOREVER)
    with ep:
        with only_free(0, hard):
            ep.mask([2])
        if me.rank != 2:
            Batch(me, ep, "padded").run([2])


@pytest.mark.cpu
def test_a_soft_limit_is_raised(newborn):
    newborn.run(3, at_the_soft_limit)


def rejoins(me):
    with short_timeout_buffer(me) as buffer:
        engine = Engine(me, buffer)
        if me.rank == 1:
            buffer.low_latency_update_mask_buffer(0, True)
            assert engine.step() == ({2}, [0])
        me.barrier()
        buffer.low_latency_clean_mask_buffer()
        if me.rank == 0:  # enough for all but the last round
            with only_free(10), pytest.raises(RuntimeError, match="the 2 ranks of this node need"):
                engine.step()
        assert engine.step() == ({3}, [])


@pytest.mark.cpu
def test_a_rank_whose_rejoin_fails_in_the_last_round_can_try_again(own_pools):
    own_pools["torch"].run(2, rejoins, seconds=30)
