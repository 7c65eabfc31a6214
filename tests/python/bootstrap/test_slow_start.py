"""Ranks that have given up waiting for one another while they start can try again."""

import contextlib
import os
import signal
import time

import pytest

import ferry
from ferry.launch.processes import reserved_port
from support.faults import FOREVER, blames, ctrl_c_after, die, signal_at
from support.ranks import Rank, trials
from support.serving import Batch, serving_exchange


@pytest.fixture(params=["unix", "tcp"])
def job(request, tmp_path):
    """The variables that a launcher would set."""
    with reserved_port() as port:
        yield {"FERRY_JOB": str(tmp_path)} | (
            {"FERRY_RENDEZVOUS": f"127.0.0.1:{port}"} if request.param == "tcp" else {}
        )


def launched(me, job, timeout=FOREVER):
    os.environ.update(job)
    return Rank(me.launched(job["FERRY_JOB"], timeout), "cpu")


def serve(me):
    with serving_exchange(me) as ep:
        Batch(me, ep, "padded").run()


def late_to_create(me, job, late, tries):
    joined = launched(me, job)
    for _ in range(tries if me.rank != late else 0):
        with blames(ferry.PeerTimeout, [late], "timeout="):
            serving_exchange(joined, timeout=0.5)
    me.barrier()
    serve(launched(me, job))


@pytest.mark.cpu
@pytest.mark.parametrize(("late", "tries"), [(0, 1), (0, 3), (2, 1)])
def test_the_argument_limits_the_wait_and_the_ranks_meet_at_the_next_try(newborn, job, late, tries):
    newborn.run(3, late_to_create, job, late, tries)


def late_to_start(me, job, late, giving_up):
    if me.rank != late:
        with blames(ferry.PeerTimeout, [late], "to join the group"):
            launched(me, job, 1 if me.rank in giving_up else FOREVER)
    me.barrier()
    serve(launched(me, job))


@pytest.mark.cpu
@pytest.mark.parametrize(("late", "giving_up"), [(0, [1, 2]), (2, [0]), (2, [0, 1])])
def test_a_group_can_be_asked_for_again(newborn, job, late, giving_up):
    newborn.run(3, late_to_start, job, late, giving_up)


def one_asks_again(me, job):
    if me.rank == 1:
        with blames(ferry.PeerTimeout, [2]):
            launched(me, job, 1)
    if me.rank > 0:
        me.among([1, 2]).barrier()
    serve(launched(me, job))


@pytest.mark.cpu
def test_a_rank_may_ask_again_while_the_others_go_on_waiting(newborn, job):
    newborn.run(3, one_asks_again, job)


def late_in_a_round(me, job, late):
    group = launched(me, job).group
    os.environ["FERRY_TIMEOUT"] = "0.5"
    if me.rank == late:
        me.barrier()
    with blames(ferry.PeerTimeout, [late], "came too late" if me.rank == late else "has waited"):
        group.all_gather(b"old")
    if me.rank != late:
        me.barrier()
    os.environ["FERRY_TIMEOUT"] = str(FOREVER)
    me.barrier()
    return group.all_gather(b"new %d" % me.rank)


@pytest.mark.cpu
@pytest.mark.parametrize("late", [0, 2])
def test_an_all_gather_that_timed_out_fails_on_the_late_rank_too_and_leaves_no_blob_behind(newborn, job, late):
    assert newborn.run(3, late_in_a_round, job, late) == [[b"new 0", b"new 1", b"new 2"]] * 3


def interrupted(me, job, victim):
    joined = launched(me, job)
    if me.rank == victim:
        with ctrl_c_after(1):
            serving_exchange(joined)
    elif me.rank != 2:
        with blames(ferry.PeerLost, [victim], "but it was interrupted"):
            serving_exchange(joined)
    me.barrier()
    serve(joined)


@pytest.mark.cpu
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_was_interrupted_is_not_said_to_have_exited(newborn, job, victim):
    newborn.run(3, interrupted, job, victim)


def dies_between_tries(me, job, note):
    joined = launched(me, job)
    if me.rank != 2:
        with blames(ferry.PeerTimeout, [2]):
            serving_exchange(joined, timeout=0.5)
    me.barrier()
    if me.rank == 2:
        die(note)
    for _ in range(2):
        with blames(ferry.PeerLost, [2], "but it has exited"):
            serving_exchange(launched(me, job))


@pytest.mark.cpu
def test_a_death_between_tries_is_named_at_each_later_one(newborn, job, tmp_path):
    newborn.run(3, dies_between_tries, job, tmp_path / "death", may_die={2})


def fails_alone_in_the_last_round(me):
    rounds = []

    def all_gather(blob):
        rounds.append(me.group.all_gather(blob))
        if me.rank == 1 and len(rounds) == last:
            raise TimeoutError
        return rounds[-1]

    last, counting = None, Rank(ferry.Group(me.rank, me.size, all_gather), me.backend)
    serving_exchange(counting).close()
    last = 2 * len(rounds)
    if me.rank == 1:
        with pytest.raises(TimeoutError):
            serving_exchange(counting)
        return
    with serving_exchange(counting) as ep, blames(ferry.PeerLost, [1], "which gave up"):
        ep.barrier()
        ep.check()


@pytest.mark.one_spread
def test_a_rank_that_gives_up_as_the_others_finish_is_not_said_to_have_exited(ranks):
    for _ in range(trials(5)):  # UCX may be in the middle of connecting the two
        ranks.run(2, fails_alone_in_the_last_round)


def replaces_at_the_third_try(me):
    with serving_exchange(me) as ep:
        ep.mask([1])
        if me.rank == 0:
            me.barrier()
            while not ep.admit():
                time.sleep(0.01)
            return Batch(me, ep, "padded").run()
        again = me.replacing(1, ep.ticket)
        with pytest.raises(ferry.PeerTimeout, match=r"waited 0 s .* admit.*timeout="):
            serving_exchange(again, timeout=0.3)
        me.barrier()
        with pytest.raises(ferry.Mismatch):
            serving_exchange(again, hidden=8)
        with serving_exchange(again) as new:
            return Batch(me, new, "padded").run()


@pytest.mark.one_spread
def test_a_replacement_obeys_its_timeout_and_may_try_again_with_the_same_group(ranks):
    ranks.run(2, replaces_at_the_third_try, seconds=60)


def stops_before_it_reads(me, job):
    """The blobs are more than the sockets hold."""
    group, pids = launched(me, job).group, me.share(os.getpid())
    if me.rank == 0:
        time.sleep(1)
        os.kill(pids[5], signal.SIGSTOP)
        os.environ["FERRY_TIMEOUT"] = "1"
        with blames(ferry.PeerTimeout, [5]):
            group.all_gather(bytes(1 << 16))
        os.kill(pids[5], signal.SIGKILL)
    else:
        assert group.all_gather(bytes(1 << 16)) == [bytes(1 << 16)] * 6


@pytest.mark.cpu
def test_a_rank_that_stops_reading_is_waited_for_only_until_the_timeout(newborn, tmp_path):
    newborn.run(6, stops_before_it_reads, {"FERRY_JOB": str(tmp_path)}, may_die={5}, seconds=30)


def of_another_job(me, job):
    if me.rank == 1:
        with blames(ferry.PeerLost, [0], "hung up; .* the same FERRY_JOB"):
            launched(me, job | {"FERRY_JOB": "another"})
    launched(me, job)


@pytest.mark.cpu
def test_a_rank_with_another_secret_is_told_so(newborn, tmp_path):
    with reserved_port() as port:
        newborn.run(2, of_another_job, {"FERRY_JOB": str(tmp_path), "FERRY_RENDEZVOUS": f"127.0.0.1:{port}"})


def forks(me, job):
    launched(me, job)
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            group = ferry.Group.from_env()
            with pytest.raises(ferry.Error, match="a forked child cannot use its parent's group"):
                group.all_gather(b"")
            os._exit(group.rank)
        os._exit(9)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == me.rank
    serve(launched(me, job))


@pytest.mark.cpu
def test_a_forked_child_knows_its_rank_and_is_not_told_that_its_peers_have_exited(newborn, tmp_path):
    newborn.run(2, forks, {"FERRY_JOB": str(tmp_path)})


def gives_up_while_the_root_forwards(me, job):
    """Rank 1 stops after it has sent its blob, and so holds up those for rank 2, which times out."""
    pid, group, blob = me.share(os.getpid())[1], launched(me, job).group, bytes(1 << 16)
    me.barrier()
    if me.rank == 2:
        os.environ["FERRY_TIMEOUT"] = "3"
        with pytest.raises(ferry.PeerTimeout):
            group.all_gather(blob)
        os.environ["FERRY_TIMEOUT"] = str(FOREVER)
        os.kill(pid, signal.SIGCONT)
    else:
        time.sleep(1.5 * (me.rank == 0))
        with signal_at(time.monotonic() + 0.7, signal.SIGSTOP) if me.rank == 1 else contextlib.nullcontext():
            assert group.all_gather(blob) == [blob] * me.size
        with pytest.raises(ferry.PeerTimeout):
            group.all_gather(b"the next")
    for _ in range(2):
        with blames(ferry.Mismatch, [2], "different calls"):
            group.all_gather(blob if me.rank == 2 else b"the next")


@pytest.mark.cpu
def test_a_gather_that_is_tried_again_does_not_meet_the_next_one_of_the_others(newborn, tmp_path):
    newborn.run(8, gives_up_while_the_root_forwards, {"FERRY_JOB": str(tmp_path)}, seconds=60)
