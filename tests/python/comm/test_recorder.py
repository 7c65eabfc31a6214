"""The flight recorder, as `ferry status` and `ferry trace` show it."""

import itertools
import json
import os
import re
import signal
import socket
import time

import pytest

import ferry
from ferry.recorder import find_exchanges
from support.commands import FERRY, run
from support.faults import blames, die
from support.serving import Batch, serving_exchange


def stuck_job(me, trace):
    """The late rank plays the other terminal."""
    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "padded")
        batch.run()
        pids, seen = me.share(os.getpid()), None
        if me.rank == 1:
            while [rank["state"] for rank in find_exchanges(name=ep.name)[0]["ranks"]].count("waiting") < 2:
                time.sleep(0.01)
            seen = (
                run(*FERRY, "status", ep.name[:8]).stdout,
                json.loads(run(*FERRY, "status", ep.name, "--json", "--pid", pids[1 if me.is_spread else 0]).stdout),
                run(*FERRY, "trace", ep.name, "-o", trace).stdout,
            )
        batch.run()
        return ep.name, me.device, pids, seen


def spans_by_track(path):
    """Checks the file's form too. Keys are a rank and "calls" or "steps"."""
    trace = json.loads(path.read_text())
    assert trace["metadata"] == {"ferry_trace_version": 1}
    titles = {each["pid"]: each["args"]["name"] for each in trace["traceEvents"] if each["name"] == "process_name"}
    tracks = {}
    for span in (each for each in trace["traceEvents"] if each["ph"] == "X"):
        tracks.setdefault((int(re.search(r"rank (\d+)", titles[span["pid"]])[1]), span["cat"]), []).append(span)
    for spans in tracks.values():
        assert all(span["dur"] >= 0 for span in spans)
        assert all(first["ts"] <= second["ts"] for first, second in itertools.pairwise(spans))
    return list(titles.values()), tracks


@pytest.mark.command
def test_status_and_trace_show_who_waits_for_whom(ranks, tmp_path):
    path = tmp_path / "a timeline.json"
    name, device, pids, (table, report, said) = ranks.run(3, stuck_job, path)[1]

    assert f"Exchange {name}: 3 ranks" in table
    assert "Ranks 0 and 2: waiting in step 3 (dispatch) for rank 1." in table
    assert re.search(
        rf"1 +{pids[1]} +{socket.gethostname()} +{device} +running +2 +check, returned [\d.]+ s ago", table
    )

    (exchange,) = report["exchanges"]
    assert report["version"] == 1
    assert [(rank["pid"], rank["waits_for"]) for rank in exchange["ranks"]] == list(
        zip(pids, [[1], [], [1]], strict=True)
    )
    assert exchange["ranks"][1]["calls"][0]["details"] == "7 tokens of 256 float32, padded layout"

    assert f"3 ranks to {path}" in said
    _, tracks = spans_by_track(path)
    assert [span["name"] for span in tracks[1, "calls"]] == ["dispatch", "combine", "check"]
    assert [span["args"]["number"] for span in tracks[1, "steps"]] == [1, 2]
    assert tracks[0, "calls"][-1]["args"]["unfinished"]
    for step in tracks[1, "steps"]:  # on a GPU they have another clock; microseconds
        assert (
            tracks[1, "calls"][0]["ts"] - 50_000
            < step["ts"]
            < tracks[1, "calls"][-1]["ts"] + 50_000 + tracks[1, "calls"][-1]["dur"]
        )


def survivor_saves_a_trace(me, folder):
    with serving_exchange(me) as ep:
        for _ in range(600):
            ep.barrier()
        ep.check()
        if me.rank == 1:
            die(folder / "death")
        with blames(ferry.PeerLost, [1]):
            ep.barrier()
            ep.check()
        ep.save_trace(folder / "trace.json")
        ep.mask(1)
        assert [rank["state"] for rank in find_exchanges(name=ep.name)[0]["ranks"]] == ["running", "masked"]
        with pytest.raises(ferry.InvalidType, match="path is None"):
            ep.save_trace(None)
        with pytest.raises(ferry.ResourceError, match=r"cannot write .*No such file or directory"):
            ep.save_trace(folder / "missing" / "trace.json")
    with pytest.raises(ferry.InvalidValue, match="save the trace before closing"):
        ep.save_trace(folder / "late.json")


def test_a_survivor_can_save_the_last_calls_of_a_dead_rank(lone_ranks, tmp_path):
    lone_ranks.run(2, survivor_saves_a_trace, tmp_path, may_die={1})
    titles, tracks = spans_by_track(tmp_path / "trace.json")
    assert [title.split(": ")[-1] for title in titles] == ["halted", "dead"]
    if lone_ranks.spread:  # of a rank on another node, only the last call that it told of
        assert len(tracks.get((1, "calls"), [])) <= 1
    else:
        assert [span["args"]["number"] for span in tracks[1, "calls"]] == list(range(346, 602))
        assert [span["args"]["number"] for span in tracks[1, "steps"]] == list(range(89, 601))
    assert tracks[0, "calls"][-1]["args"]["error"] == "PeerLost"
    assert tracks[0, "steps"][-1]["args"]["outcome"] == "aborted"


@pytest.mark.cpu
def test_steps_that_move_no_rows_have_their_names():
    with ferry.Exchange(ferry.Group(0, 1, lambda blob: [blob]), 2, 4, 1) as ep:
        ep.barrier()
        ep.admit()
        ep.place(ferry.Placement(2, [[1, 0]]))
        (rank,) = find_exchanges(os.getpid(), ep.name)[0]["ranks"]
    assert [step["name"] for step in rank["steps"]] == ["barrier", "admission", "placement"]


def stopped_and_masked(me):
    pids = me.share(os.getpid())
    with serving_exchange(me) as ep:
        ep.mask([2])
        if me.rank == 1:
            os.kill(pids[1], signal.SIGSTOP)
        if me.rank == 0:
            time.sleep(2.2)
            table = run(*FERRY, "status", ep.name).stdout
            os.kill(pids[1], signal.SIGCONT)
            return table
    return None


@pytest.mark.cpu
@pytest.mark.command
def test_status_shows_stopped_and_masked_ranks(pools):
    table = pools["cpu"].run(3, stopped_and_masked)[0]
    assert "Rank 1: not running, so stopped or dead" in table
    assert "Rank 2: masked." in table
    assert "No rank is waiting" not in table


def waits_elsewhere(me):
    with serving_exchange(me) as ep:
        ep.barrier()
        me.barrier()
        return me.share(run(*FERRY, "status", ep.name).stdout if me.rank == 0 else "")[0]


@pytest.mark.cpu
@pytest.mark.command
def test_status_says_so_if_no_rank_waits_in_ferry(pools):
    assert "No rank is waiting in Ferry" in pools["cpu"].run(2, waits_elsewhere)[0]


@pytest.mark.command
@pytest.mark.parametrize("command", ["status", "trace"])
def test_no_exchange_is_an_error_with_its_cure(command):
    errors = run(*FERRY, command, "[bold]none", code=1).stderr
    assert "found no open exchange named '[bold]none'; run this on the job's host" in errors
