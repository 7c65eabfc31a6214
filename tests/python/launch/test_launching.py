"""A launched job ends as a whole, and says once why."""

import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support.commands import FERRY, at_startup, environment, finish, run, run_ferry, start
from support.faults import is_running

pytestmark = [pytest.mark.command, pytest.mark.cpu]

# Stands in for the MPS daemon, which also leaves its session.
MPS_CONTROL = """#!/bin/sh
if [ "$1" = -d ]; then
    setsid sleep 60 &
    echo $! > "$DAEMON"
else
    kill "$(cat "$DAEMON")"
fi
"""

ONE_GPU = """
    from support import internals
    internals.pretend_one_gpu()
"""

# A shell that stays, a rank that ignores SIGTERM, and a worker in a session of its own.
WRAPPER = """
trap '' TERM
sh -c 'setsid sleep 60 & echo $PPID $$ $!; exec sleep 60'
true
"""


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize("victim", ["the launcher", "its process group", "the ranks' parent"])
def test_sigkill_leaves_no_descendant_and_no_mps_daemon(tmp_path, victim):
    (tmp_path / "nvidia-cuda-mps-control").write_text(MPS_CONTROL)
    (tmp_path / "nvidia-cuda-mps-control").chmod(0o755)
    (temporary := tmp_path / "temporary").mkdir()
    variables = environment(DAEMON=tmp_path / "daemon", TMPDIR=temporary, **at_startup(tmp_path, ONE_GPU))
    variables["PATH"] = f"{tmp_path}:{variables['PATH']}"
    variables.pop("CUDA_MPS_PIPE_DIRECTORY", None)
    command = [*FERRY, "run", "sh", "-c", WRAPPER]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, start_new_session=True) as launcher:
        pids = [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()]
        pids += [int((tmp_path / "daemon").read_text()), parent_of(pids[0])]
        assert [is_running(pid) for pid in pids] == [True] * 8
        assert os.getpgid(pids[0]) == launcher.pid  # for the terminal's Ctrl-C
        while os.getsid(pids[-1]) == launcher.pid:  # it leaves once the ranks have started
            time.sleep(0.01)
        targets = {"the launcher": launcher.pid, "its process group": -launcher.pid, "the ranks' parent": pids[-1]}
        os.kill(targets[victim], signal.SIGKILL)
    deadline = time.monotonic() + 20
    while (left := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert left == []
    assert victim == "the ranks' parent" or os.listdir(temporary) == []


SAVER = """
import os, time
try:
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(1)
    os.write(1, b"saved\\n")
"""

FOUND_ONLY_BY_A_PATH = """
    import sys

    class Finder:
        def find_spec(name, *_):
            if name == "ferry" and "added" not in sys.path:
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Finder)
"""


def with_default_signals():
    for number in (signal.SIGINT, signal.SIGTSTP):  # a background job starts with them ignored
        signal.signal(number, signal.SIG_DFL)


def test_one_sigint_for_each_process_leaves_the_ranks_time_to_save():
    command = [*FERRY, "run", sys.executable, "-c", SAVER]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, preexec_fn=with_default_signals) as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        for pid in [*ranks, parent_of(ranks[0])]:
            os.kill(pid, signal.SIGINT)
        time.sleep(0.02)  # or the two signals that the ranks' parent gets could count as one
        job.send_signal(signal.SIGINT)
        assert job.stdout.read().split() == [b"saved"] * 2


def test_ctrl_z_does_not_stop_a_job_that_no_shell_could_continue():
    terminal, device = pty.openpty()
    command = ["setsid", "--ctty", *FERRY, "run", sys.executable, "-c", SAVER]
    options = {"stdin": device, "stdout": subprocess.PIPE, "preexec_fn": with_default_signals}
    with subprocess.Popen(command, env=environment(), **options) as job:
        try:
            for _ in range(2):
                job.stdout.readline()
            for key in (b"\x1a", b"\x03"):
                time.sleep(0.3)
                os.write(terminal, key)
            assert job.communicate(timeout=30)[0].split() == [b"saved"] * 2
        finally:
            job.kill()
            os.close(terminal)
            os.close(device)


def test_a_launcher_that_ignores_sigchld_still_gets_the_exit_code():
    ended = run("env", "--ignore-signal=CHLD", *FERRY, "run", "sh", "-c", "exit 7", code=7)
    assert "exited with code 7" in ended.stderr


def test_the_ranks_parent_imports_from_where_the_launcher_does(tmp_path):
    variables = at_startup(tmp_path, FOUND_ONLY_BY_A_PATH)
    launcher = "import sys; sys.path.append('added'); from ferry.cli import main; main()"
    assert run(sys.executable, "-c", launcher, "run", "echo", "ran", **variables).stdout.split() == ["ran"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_exits_before_it_joins_is_named_at_once(tmp_path, leaver):
    code = f"""
        import os, ferry
        try:
            os.environ["RANK"] == "{leaver}" or ferry.Group.from_env()
        except ferry.PeerLost as error:
            os.write(1, f"{{error.ranks}} {{'has exited' in str(error)}}\\n".encode())
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(code))
    assert run_ferry("run", "-n3", "--no-mps", tmp_path / "job.py", FERRY_TIMEOUT=20).stdout == f"[{leaver}] True\n" * 2


TINY = ("--device=cpu", "--tokens=4")
SHAPE = (*TINY, "--hidden=128", "--experts=4", "--topk=2", "--iterations=1")
COMMANDS = {"demo": ("demo", *TINY), "bench": ("bench", *SHAPE, "--no-baselines"), "sweep": ("sweep", *SHAPE)}


def breaking(folder, ranks, statement="raise MemoryError('no room')"):
    code = f"""
        import os, ferry
        def fail(*arguments, **options):
            {statement}
        if os.environ.get("RANK") in {[str(rank) for rank in ranks]}:
            ferry.Exchange.dispatch = fail
    """
    return at_startup(folder, code)


def messages_in(errors):
    return [line for line in errors.splitlines() if not line.startswith("Starting")]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_an_error_on_all_ranks_is_one_message(command):
    [message] = messages_in(run_ferry(*COMMANDS[command], "-n3", code=1, FERRY_FABRIC="maybe").stderr)
    assert re.match(r'ferry: rank \d, Exchange: FERRY_FABRIC is "maybe"', message)


def test_so_is_a_lack_of_ucx():
    errors = run_ferry(*COMMANDS["bench"], "-n4", "--nodes=2", code=1, FERRY_UCX_LIBRARY="/no/libucp.so.0").stderr
    [message] = messages_in(errors)
    assert re.match(r"ferry: rank \d, Exchange: ranks on several nodes need UCX", message)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [[0, 1, 2], [2]])
def test_any_other_error_is_one_message_that_names_the_cause(tmp_path, ranks):
    [message] = messages_in(run_ferry(*COMMANDS["bench"], "-n3", code=1, **breaking(tmp_path, ranks)).stderr)
    assert re.fullmatch(rf"ferry: rank {ranks}: MemoryError: no room \(at .*sitecustomize.py:\d+\)", message)


def test_a_killed_rank_is_one_message(tmp_path):
    variables = breaking(tmp_path, [1], "os.kill(os.getpid(), 9)")
    assert (
        run_ferry(*COMMANDS["demo"], "-n3", code=137, **variables).stderr
        == "ferry: rank 1 was ended by signal 9 (Killed)\n"
    )


@pytest.mark.slow
def test_the_doctor_quotes_that_message(tmp_path):
    report = run_ferry("doctor", code=1, CUDA_VISIBLE_DEVICES="", **breaking(tmp_path, [1])).stdout
    assert re.search(r"broken +two ranks on cpu +rank 1: MemoryError: no room", report)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [(COMMANDS["demo"], 1, "MemoryError: no room"), ((*COMMANDS["bench"], "--topk=9"), 2, "Invalid value for --topk")],
    ids=["an error", "a wrong option"],
)
def test_ranks_of_another_launcher_leave_the_message_to_one(tmp_path, arguments, code, words):
    variables = {"WORLD_SIZE": 3, "FERRY_JOB": tmp_path, **breaking(tmp_path, range(3))}
    ranks = [start(*FERRY, *arguments, "--join", RANK=rank, **variables) for rank in range(3)]
    [errors] = filter(None, [finish(rank, code).stderr for rank in ranks])
    assert errors.count(words) == 1
    assert "Traceback" not in errors
