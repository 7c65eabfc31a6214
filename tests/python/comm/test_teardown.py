"""An exchange may end in any way, in any order, and at any time after its rank's last call."""

import contextlib
import gc
import os
import signal
import sys
import textwrap
import time
import weakref

import numpy as np
import pytest

import ferry
from support.commands import FERRY, run
from support.faults import FOREVER, blames, handling, signal_at
from support.serving import STYLES, Batch, run_every_style, serving_exchange


def first_to_end(me, first, ending):
    """On a GPU the first rank's last call is still queued as it ends. On CPUs only a hook lets it get ahead."""
    for style in STYLES:
        ep = serving_exchange(me)
        batch = Batch(me, ep, style)
        batch.dispatch()
        batch.compute()
        if me.rank != first:
            me.delay(0.03)
        receive = batch.send_back()
        if me.rank == first:
            receive()
            if ending == "close":
                ep.close()
            gone = weakref.ref(ep)
            ep.itself = ep if ending == "cycle" else None
            ep = batch.ep = receive = None
            if ending == "cycle":
                gc.collect()
            assert gone() is None
            batch.got = batch.options = None  # the last of its arena
        me.barrier()
        if me.rank != first:
            receive()
            ep.check()  # a peer that finished its calls and left is not a lost peer
            with blames(ferry.PeerLost, [first], "which closed its Exchange"):
                batch.ep.barrier()
                ep.check()
            ep.close()
        batch.verify()


@pytest.mark.parametrize(("first", "ending"), [(0, "close"), (2, "close"), (1, "drop"), (0, "cycle")])
def test_a_rank_may_end_its_exchange_while_its_peers_still_need_its_window(ranks, first, ending):
    ranks.run(3, first_to_end, first, ending)


def leaves_after_its_send(me):
    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "hooked")
        batch.dispatch()
        batch.compute()
        if me.rank == 2:
            time.sleep(0.5)
        receive = batch.send_back()
        if me.rank > 0:
            receive()
            ep.check()
            batch.verify()


def test_a_rank_that_left_does_not_end_a_wait_for_another(ranks):
    ranks.run(3, leaves_after_its_send)


def outlives_its_exchange(me):
    ep = serving_exchange(me)
    batch = Batch(me, ep, "padded arena")
    batch.run()
    tensor, load = ep.empty(1 << 18, me.dtype(np.float32)), ep.expert_load
    rows_received = me.get(load).sum()
    tensor[...] = 3
    doubled = tensor + tensor
    ep.close()
    ep.close()
    with pytest.raises(ferry.InvalidValue, match="the Exchange is closed"):
        batch.run()
    del ep, batch
    me.barrier()
    assert me.get(load).sum() == rows_received > 0
    del load
    me.delay(0.1)
    doubled += tensor
    del tensor  # on a GPU, before the kernel that reads it has run
    assert set(me.get(doubled).tolist()) == {9}


def test_arena_tensors_and_counters_outlive_their_exchange(ranks):
    ranks.run(2, outlives_its_exchange)


def fork_a_child(me):
    with serving_exchange(me) as ep:
        tensor = ep.empty(5, me.dtype(np.float32))
        if (child := os.fork()) == 0:
            with contextlib.suppress(BaseException):
                with pytest.raises(ferry.Error, match="forked child"):
                    ep.barrier()
                ep.close()
                del tensor
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        run_every_style(me, ep)


def test_a_forked_child_disturbs_nothing(ranks):
    ranks.run(2, fork_a_child)


def closed_by_a_signal_handler(me):
    with serving_exchange(me) as ep:
        if me.rank == 0:
            with (
                handling(signal.SIGTERM, lambda *_: ep.close()),
                signal_at(time.monotonic() + 0.2, signal.SIGTERM),
                blames(ferry.Error, [0], "closed during a call"),
            ):
                ep.barrier()
                ep.check()
        me.barrier()
        if me.rank == 1:
            with blames(ferry.PeerLost, [0]):
                ep.barrier()
                ep.barrier()
                ep.check()


def test_a_signal_handler_may_close_an_exchange_that_is_waiting(ranks):
    ranks.run(2, closed_by_a_signal_handler)


def collected_during_a_capture(me):
    import torch

    total = torch.zeros(1, device=me.device) + 0
    with serving_exchange(me) as closed:
        doomed = [closed.empty(5, torch.float32), closed.expert_load, serving_exchange(me)]
    run_every_style(me, doomed[-1])
    gone = weakref.ref(doomed[-1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doomed.clear()
        assert gone() is None
        total += 1
    graph.replay()
    assert total.item() == 1


@pytest.mark.gpu
def test_collecting_an_exchange_or_its_last_tensor_does_not_spoil_a_capture(pools):
    pools["cuda"].run(1, collected_during_a_capture)


def is_gloos(line):
    """Some versions announce each group, and the ranks' announcements mix."""
    return not line.strip() or any(word in line for word in ("Gloo", "peer ranks")) or line.strip().isdecimal()


@pytest.mark.slow
@pytest.mark.command
@pytest.mark.one_spread
def test_the_end_of_a_good_job(ranks, mps_variables):
    variables = mps_variables | {"PYTHONWARNINGS": "ignore"}  # Python and PyTorch warn of forks and of few cores
    launch = *FERRY, "run", "-n4", f"--nodes={2 if ranks.spread else 1}", "--no-mps"
    job = run(*launch, "-m", "support.ending_job", ranks.backend, FERRY_NIC="lo", FERRY_TIMEOUT=FOREVER, **variables)
    assert [line for line in job.stdout.splitlines() if not is_gloos(line)] == ["done"] * 3
    assert [line for line in job.stderr.splitlines() if not is_gloos(line)] == []


@pytest.mark.command
def test_an_interpreter_exits_cleanly_in_a_forked_child_and_past_a_waiting_daemon_thread(tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
            import os, threading, time, ferry
            group = ferry.Group.from_env()
            ep = ferry.Exchange(group, 2, 8, 1)
            if (child := os.fork()) == 0:
                raise SystemExit  # runs the exit handlers and the destructors
            assert os.waitpid(child, 0)[1] == 0
            ep.barrier()
            if group.rank == 0:
                threading.Thread(target=ep.barrier, daemon=True).start()
                time.sleep(0.2)

                class SlowExit:
                    def __del__(self, sleep=time.sleep):
                        sleep(0.3)  # so that the thread looks for interrupts while the interpreter is ending

                slow = SlowExit()
            else:
                time.sleep(1.5)
        """)
    )
    assert run(*FERRY, "run", tmp_path / "job.py", PYTHONWARNINGS="ignore").stderr == ""


@pytest.mark.command
def test_an_error_that_nothing_has_raised_is_printed_at_exit():
    code = "import ferry, numpy as n; e = ferry.Exchange(ferry.Group.from_env(), 1, 1, 1); "
    code += "e.dispatch(n.ones((3, 1), 'f'), n.zeros((3, 1), int), capacity=2)"
    assert "rank 0 needs 3 rows and has room for 2" in run(sys.executable, "-c", code).stderr
