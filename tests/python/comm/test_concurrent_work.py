"""What else goes on in a rank's process while a call waits: other threads, other collectives and new kernels."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import internals, reference
from support.cases import Case, World, assert_same_bits, flat_rows, prove_usable
from support.faults import die, loses
from support.ranks import Pool


class Trip:
    """A round trip whose tensors are on the device already, so that its calls copy nothing and load no kernel."""

    def __init__(self, me, ep, case):
        self.me, self.ep, self.world = me, ep, World(case)
        self.inputs = [me.put(each[me.rank]) for each in (self.world.x, self.world.ids, self.world.weights)]
        self.expert_rows = me.put(self.world.grouped(me.rank, self.world.expert_rows(me.rank)))
        self.options = {"layout": case.layout, "capacity": self.world.capacity}

    def dispatch(self):
        self.got = self.ep.dispatch(*self.inputs, **self.options)

    def combine(self):
        self.out = self.ep.combine(self.expert_rows, self.got.route)

    def verify(self):
        """Also frees the outputs, for the next round trip to reuse."""
        self.ep.check()
        me, plan = self.me, self.world.plans[self.me.rank]
        rows = flat_rows(me.get(self.got.rows))
        assert_same_bits("rows", rows[plan.defined], reference.gather(plan, self.world.x)[plan.defined])
        assert_same_bits("combined", me.get(self.out), self.world.combined(me.rank))
        del self.got, self.out


class Sideline:
    """Makes one call beside the caller's own: on a second stream, or on CPUs in a second thread."""

    def __init__(self, me):
        self.on_gpu = me.on_gpu
        if self.on_gpu:
            import torch

            self.stream = torch.cuda.Stream()

    def start(self, call):
        if self.on_gpu:
            import torch

            with torch.cuda.stream(self.stream):
                call()
        else:
            threads = ThreadPoolExecutor(1)
            self.future = threads.submit(call)
            threads.shutdown(wait=False)

    def is_busy(self):
        return not (self.stream.query() if self.on_gpu else self.future.done())

    def finish(self):
        if self.on_gpu:
            self.stream.synchronize()
        else:
            self.future.result()


ONE_KERNEL = Case(tokens=(8, 8), hidden=16, layout="padded", room=1, seed=1)


def woken_by_a_thread(me):
    @contextlib.contextmanager
    def peer_comes_after(seconds):
        """Rank 1 goes on only once another thread of rank 0 has written to the group's pipe."""
        if me.rank == 1:
            me.barrier()
            yield
            return
        timer = threading.Timer(seconds, me.barrier)
        timer.start()
        yield
        timer.join()

    with me.exchange() as ep:
        trip, hooked = Trip(me, ep, Case(tokens=(40, 50))), Trip(me, ep, ONE_KERNEL)
        with peer_comes_after(1):
            trip.dispatch()
        with peer_comes_after(0.1):
            trip.combine()
            ep.check()
        trip.verify()
        with peer_comes_after(0.1):
            hooked.got, hook = ep.dispatch_with_hook(*hooked.inputs, **hooked.options)
            hook()
            ep.check()
        hooked.combine()
        hooked.verify()
        with peer_comes_after(0.1):
            ep.barrier()
            ep.close()


def test_every_wait_releases_the_interpreter_lock(ranks):
    ranks.run(2, woken_by_a_thread)


def lock_is_held(me, seconds):
    with me.exchange() as ep:
        if me.rank == 1:
            assert ctypes.PyDLL(None).sleep(seconds) == 0  # unlike CDLL, it keeps the lock
        prove_usable(me, ep)


@pytest.mark.large
@pytest.mark.one_spread
def test_a_rank_that_holds_the_interpreter_lock_is_not_lost(ranks):
    ranks.run(2, lock_is_held, 10)


def beside_a_collective(me, num_sms):
    """The other collective is a second exchange's dispatch: one kernel of 4 blocks, which waits for its twin."""
    side = Sideline(me)
    with me.exchange(hidden=512, num_sms=num_sms, timeout=20) as ep, me.exchange(num_sms=4, timeout=20) as other:
        twin = Trip(me, other, ONE_KERNEL)
        for case in (Case(tokens=(300, 200), hidden=512), Case(tokens=(90, 70), hidden=512, layout="padded", room=1)):
            trip = Trip(me, ep, case)
            for crossed in (False, True):  # the first turn makes every allocation
                if not crossed:
                    side.start(twin.dispatch)
                    side.finish()
                elif me.rank == 0:
                    side.start(twin.dispatch)
                trip.dispatch()
                trip.combine()
                ep.check()
                assert side.is_busy() == (crossed and me.rank == 0)
                me.barrier()
                if crossed and me.rank == 1:
                    side.start(twin.dispatch)
                side.finish()
                twin.combine()
                twin.verify()
                trip.verify()
        return ep.num_sms


def test_a_round_trip_ends_while_another_collective_waits(ranks, mps_variables):
    # Streams that share a hardware queue hold each other up.
    variables = mps_variables | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    with contextlib.closing(Pool(ranks.backend, variables, spread=ranks.spread)) as pool:
        pool.run(2, beside_a_collective, None)
        budgets = pool.run(2, beside_a_collective, 1000)
    if ranks.backend == "cuda":
        assert all(16 < budget <= internals.cuda_info().gpus[0].sms for budget in budgets)


def first_launch_during_a_wait(me, note):
    """CUDA's load of a kernel waits for Ferry's kernel, so that must end with no help from this thread or CUDA."""
    side, values = Sideline(me), me.put(np.arange(1, 9, dtype=np.float32))
    with me.exchange() as ep:
        trip = Trip(me, ep, ONE_KERNEL)
        if me.rank == 1:
            me.barrier()
            time.sleep(0.5)
            if note:
                die(note)
            trip.dispatch()
        else:
            side.start(trip.dispatch)
            assert side.is_busy()
            me.barrier()
            with loses(1, note) if note else contextlib.nullcontext():
                negated = -values  # the process has launched none of PyTorch's kernels so far
                side.finish()
                ep.check()
            assert me.get(negated).tolist() == list(range(-1, -9, -1))
        if not note:
            trip.combine()
            trip.verify()
    return True


@pytest.fixture
def lazy_ranks(ranks):
    """New processes, which have loaded no kernel. They go without MPS, because one may be killed."""
    with contextlib.closing(Pool(ranks.backend, {"CUDA_MODULE_LOADING": "LAZY"})) as pool:
        yield pool


def test_a_kernel_is_loaded_while_a_call_waits_for_a_late_peer(lazy_ranks):
    assert lazy_ranks.run(2, first_launch_during_a_wait, None) == [True, True]


def test_a_kernel_is_loaded_while_a_call_waits_for_a_peer_that_dies(lazy_ranks, tmp_path):
    assert lazy_ranks.run(2, first_launch_during_a_wait, tmp_path / "death", may_die={1}) == [True, None]
