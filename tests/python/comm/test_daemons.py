"""What a process does around its exchange: closing its standard streams, forking, and starting programs."""

import contextlib
import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support import internals
from support.commands import FERRY, run
from support.descriptors import descriptors_of
from support.serving import Batch, serving_exchange

STREAMS = (0, 1, 2)


@contextlib.contextmanager
def streams_kept():
    kept = [os.dup(stream) for stream in STREAMS]
    try:
        yield
    finally:
        for stream, copy in zip(STREAMS, kept, strict=True):
            os.dup2(copy, stream)
            os.close(copy)


def as_a_daemon(call):
    os.closerange(0, 3)
    result = call()
    held = {int(entry.name): target for entry, target in descriptors_of(os.getpid()).items()}
    assert [held.get(stream) for stream in STREAMS] == [os.devnull] * 3
    for stream in STREAMS:
        os.write(stream, b"a warning\n" * 1000)
    return result


def has_closed_its_streams(me):
    def admit():
        while not ep.admit():
            time.sleep(0.01)

    with streams_kept():
        ep = as_a_daemon(lambda: serving_exchange(me))
        Batch(me, ep, "padded").run()
        if me.rank == 2:
            ep.mask([2])
            ep.close()
            ep = as_a_daemon(lambda: serving_exchange(me.replacing(2, ep.ticket)))
        else:
            as_a_daemon(lambda: ep.mask([2]))
            as_a_daemon(admit)
        with ep:
            Batch(me, ep, "expert rings").run()


@pytest.mark.one_spread
def test_nothing_takes_the_number_of_a_closed_stream(ranks):
    ranks.run(3, has_closed_its_streams)


def starts_as_a_daemon(me, job):
    with streams_kept():
        assert not as_a_daemon(internals.ucx_info).problem
        return as_a_daemon(lambda: me.launched(job)).all_gather(b"%d" % me.rank)


@pytest.mark.cpu
def test_nor_does_a_group_or_ucx(newborn, tmp_path):
    assert newborn.run(2, starts_as_a_daemon, tmp_path) == [[b"0", b"1"]] * 2


@pytest.mark.command
def test_a_job_that_is_launched_with_no_streams_survives_a_warning(tmp_path):
    (tmp_path / "job.py").write_text(
        "import ferry.recorder, os, time\n"
        "with ferry.Exchange(ferry.Group.from_env(), 2, 8, 1) as ep:\n"
        "    time.sleep(ep.group.rank)\n"
        "    ep.barrier()\n"
        "    assert len(ferry.recorder.find_exchanges(os.getpid())[0]['ranks']) == 2\n"
    )
    run(
        "sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *FERRY, "run", "--no-mps", tmp_path / "job.py", FERRY_WARN_AFTER=0.1
    )


def parts_of_exchanges(pid="self"):
    held = [*Path(f"/proc/{pid}/maps").read_text().splitlines(), *descriptors_of(pid).values()]
    return [each for each in held if "memfd:ferry" in each]


def ending_of_a_child(work):
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            work()
            os._exit(0)
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def forks(me):
    held = {"exchange": serving_exchange(me)}
    held["tensor"], held["counter"] = held["exchange"].empty(5, me.dtype(np.float32)), held["exchange"].expert_load
    held["tensor"][...] = 3

    def collects_all():
        assert parts_of_exchanges() == []
        own = np.ones(1 << 22)  # must not come to lie where a window was
        held.clear()
        gc.collect()
        assert own.sum() == 1 << 22

    def writes():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # in place of faulthandler's, or of ASan's
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        held["tensor"][...] = 7

    for masked in ([], [2]):
        held["exchange"].mask(masked)
        if me.rank in masked:
            break
        Batch(me, held["exchange"], "padded").run(masked)
        assert parts_of_exchanges()
        gc.collect()  # so that the child collects only what it drops
        assert ending_of_a_child(collects_all) == 0
        if not me.on_gpu:
            assert ending_of_a_child(writes) == -signal.SIGSEGV
        assert me.get(held["tensor"]).tolist() == [3] * 5
    held["exchange"].close()


@pytest.mark.one_spread
def test_a_forked_child_has_no_part_of_an_exchange_before_or_after_a_mask(ranks):
    ranks.run(3, forks)


def starts_workers(me):
    with serving_exchange(me) as ep:
        multiprocessing.current_process().daemon = False  # or it may have no children
        with multiprocessing.get_context("fork").Pool(1) as workers:
            assert workers.map(np.sum, [[1, 2], [3, 4]]) == [3, 7]
            assert workers.apply(parts_of_exchanges) == []
            Batch(me, ep, "padded").run()
        listing = subprocess.check_output(["ls", "-l", "/proc/self/fd"], close_fds=False, text=True)
        assert "memfd:ferry" not in listing
        Batch(me, ep, "padded").run()


@pytest.mark.cpu
def test_workers_and_programs_run_beside_an_exchange(newborn):
    newborn.run(2, starts_workers)
