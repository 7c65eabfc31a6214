"""The `ferry` command, run as a user would run it."""

import json
import os
import re
import signal
import sys
import textwrap
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

import ferry
from ferry.cli.conflicts import deep_ep_problem
from support import internals
from support.commands import FERRY, at_startup, finish, run_ferry, start
from support.faults import is_running

pytestmark = pytest.mark.command

MATCHES = "OK: every rank matches one process."


@pytest.fixture
def script(tmp_path):
    def write(code):
        header = "import os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"
        # One write a line, so that the ranks' lines do not mix.
        say = "def say(*words): os.write(1, (' '.join(map(str, words)) + '\\n').encode())\n"
        path = tmp_path / "script.py"
        path.write_text(header + say + textwrap.dedent(code))
        return path

    return write


def test_version():
    assert run_ferry("--version").stdout == f"ferry {ferry.__version__}\n"


class TestDemo:
    def test_every_token_reaches_its_experts(self):
        output = run_ferry("demo", "--device=cpu", "--ranks=3", "--tokens=20").stdout
        received = [int(rows) for rows in re.findall(r"^ +\d +\d+-\d+ +(\d+) .* same bits$", output, re.MULTILINE)]
        assert (len(received), sum(received)) == (3, 3 * 20 * 4)
        assert MATCHES in output

    def test_needs_no_torch(self, without_torch):
        output = run_ferry("demo", **without_torch).stdout
        assert re.search(r"4 ranks on \d+ cores", output)
        assert MATCHES in output

    def test_a_wrong_result_fails(self, tmp_path):
        code = """
            import ferry
            combine = ferry.Exchange.combine
            ferry.Exchange.combine = lambda *arguments: combine(*arguments) * 1.01
        """
        output = run_ferry("demo", "--device=cpu", "-n2", "--tokens=4", code=1, **at_startup(tmp_path, code)).stdout
        assert "FAILED" in output

    def test_says_why_it_cannot_use_gpus(self):
        errors = run_ferry("demo", "--device=cuda", code=1, CUDA_VISIBLE_DEVICES="").stderr
        assert errors.startswith("ferry: cannot run on GPUs: ")

    @pytest.mark.gpu
    def test_uses_the_gpu(self):
        output = run_ferry("demo").stdout
        assert internals.cuda_info().gpus[0].name in output
        assert MATCHES in output


class TestRun:
    def test_each_rank_gets_its_number_and_the_arguments(self, script):
        program = script("say(rank, os.environ['WORLD_SIZE'], os.environ['LOCAL_RANK'], sys.argv[1:])")
        output = run_ferry("run", "-n", 3, program, "-n", 7, "--help", "two words").stdout
        assert sorted(output.splitlines()) == [
            f"{rank} 3 {rank} ['-n', '7', '--help', 'two words']" for rank in range(3)
        ]

    def test_the_port_for_torch_is_kept_from_others_and_can_be_served(self, script):
        program = script("""
            import errno, socket
            port = int(os.environ["MASTER_PORT"])
            for host in ("127.0.0.1", "127.0.1.1"):
                with socket.socket() as stranger:
                    try:
                        stranger.bind((host, port))
                    except OSError as error:
                        say(errno.errorcode[error.errno])
            with socket.create_server(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)):
                say("served")
        """)
        assert run_ferry("run", "-n", 1, program).stdout.split() == ["EADDRINUSE", "EADDRINUSE", "served"]

    def test_a_module(self, script):
        program = script("say(__name__)")
        assert run_ferry("run", "-m", program.stem, PYTHONPATH=program.parent).stdout == "__main__\n" * 2

    def test_a_program_on_the_path(self):
        assert sorted(run_ferry("run", "printenv", "RANK").stdout.split()) == ["0", "1"]

    def test_only_rank_zero_reads_the_input(self, script):
        output = run_ferry("run", script("say(rank, repr(sys.stdin.read()))"), stdin="hello").stdout
        assert sorted(output.splitlines()) == ["0 'hello'", "1 ''"]

    @pytest.mark.parametrize(
        ("ending", "code", "words"),
        [
            ("sys.exit(7)", 7, "rank 1 exited with code 7"),
            ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was ended by signal 9"),
        ],
    )
    def test_the_exit_code_is_that_of_the_rank_that_failed(self, script, ending, code, words):
        assert words in run_ferry("run", "-n", 3, script(f"if rank == 1: {ending}"), code=code).stderr

    def test_a_failing_rank_ends_the_rest_and_leaves_nothing(self, script, tmp_path):
        program = script("""
            import ferry
            say(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            with ferry.Exchange(ferry.Group.from_env(), 8, 16, 2):
                if rank == 2:
                    os._exit(3)
                time.sleep(600)
        """)
        temporary = tmp_path / "temporary"
        temporary.mkdir()
        pids = run_ferry("run", "-n", 3, program, code=3, TMPDIR=temporary).stdout.split()
        assert [is_running(pid) for pid in pids] == [False] * 6
        assert not list(Path("/dev/shm").glob("*ferry*"))
        assert not os.listdir(temporary)

    def test_ranks_get_time_to_save_after_ctrl_c(self, script, tmp_path):
        program = script("""
            try:
                say(os.getpid())
                for _ in range(6000):  # Python sleeps through a signal that comes just before the sleep
                    time.sleep(0.1)
            except KeyboardInterrupt:
                time.sleep(0.5)
                say("saved")
        """)
        startup = at_startup(tmp_path, "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
        launcher = start(*FERRY, "run", "--no-mps", program, **startup)
        for pid in [int(launcher.stdout.readline()) for _ in range(2)] + [launcher.pid]:
            os.kill(pid, signal.SIGINT)
        assert finish(launcher, 130).stdout == "saved\n" * 2

    def test_ranks_get_that_time_while_others_are_still_to_start(self, script, tmp_path):
        code = """
            import subprocess
            begin = subprocess.Popen.__init__
            def interrupted(self, command, env, **options):
                if env["RANK"] == "1":
                    raise KeyboardInterrupt
                begin(self, command, env=env, **options)
            subprocess.Popen.__init__ = interrupted
        """
        program = script("time.sleep(0.5); say('saved')")
        assert run_ferry("run", "--no-mps", program, code=130, **at_startup(tmp_path, code)).stdout == "saved\n"

    def test_the_rest_can_be_left_to_carry_on(self, script):
        program = script("""
            import ferry
            with ferry.Exchange(ferry.Group.from_env(), 8, 16, 2) as ep:
                if rank == 0:
                    os._exit(3)
                ep.mask([0])
                time.sleep(5.5)  # longer than the launcher otherwise leaves them
                ep.barrier()
                say(rank, ep.masked)
        """)
        job = run_ferry("run", "-n", 3, "--keep-going", program, code=3)
        assert (sorted(job.stdout.splitlines()), job.stderr) == (
            ["1 [0]", "2 [0]"],
            "ferry: rank 0 exited with code 3\n",
        )

    @pytest.mark.parametrize(
        ("ending", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
    )
    def test_no_rank_outlives_the_launcher(self, script, tmp_path, ending, code):
        # Tests that run in the background or under nohup would hand down ignored signals.
        defaults = """
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
        """
        program = script("say(os.getpid()); time.sleep(600)")
        launcher = start(*FERRY, "run", "--no-mps", program, **at_startup(tmp_path, defaults))
        pids = [int(launcher.stdout.readline()) for _ in range(2)]
        assert all(map(is_running, pids))
        launcher.send_signal(ending)
        finish(launcher, code)  # which waits for the ranks too, since they hold the same pipes

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            (["no-such-script.py"], "there is no file 'no-such-script.py'"),
            (["-n", 73, "true"], "a node holds at most 72"),
            (["-n", 257, "--nodes", 8, "true"], "256"),
        ],
    )
    def test_bad_arguments(self, arguments, words):
        assert words in run_ferry("run", *arguments, code=2).stderr

    def test_a_program_that_cannot_start(self, tmp_path):
        program = tmp_path / "job"
        program.write_text("echo hello\n")
        program.chmod(0o755)
        errors = run_ferry("run", program, code=1).stderr
        assert errors == f"ferry: cannot start {program} as rank 0: Exec format error; begin a script with a #! line\n"


class TestDoctor:
    def findings(self, **options):
        report = json.loads(run_ferry("doctor", "--json", **options).stdout)
        return {finding["name"]: (finding["state"], finding["detail"]) for finding in report["findings"]}

    def test_the_table(self):
        output = run_ferry("doctor", FERRY_JOB="hush-hush").stdout
        assert "FERRY_JOB=(secret) FERRY_TIMEOUT=120" in output
        assert "hush-hush" not in output
        assert re.search(rf"ok +Ferry +{ferry.__version__}", output)
        assert re.search(r"ok +two ranks on cpu", output)

    @pytest.mark.slow
    def test_a_build_with_the_link_model_is_not_for_use(self, tmp_path):
        variables = at_startup(tmp_path, "from support import internals; internals.pretend_a_link_model()")
        findings = self.findings(code=1, **variables)
        assert [name for name, (state, _) in findings.items() if state == "broken"] == ["link model"]

    @pytest.mark.slow
    def test_what_is_absent_is_no_failure_and_has_a_cure(self, tmp_path):
        findings = self.findings(PATH=tmp_path, CUDA_VISIBLE_DEVICES="")
        assert findings["GPUs"][0] == findings["mpirun"][0] == "absent"
        assert "install Open MPI" in findings["mpirun"][1]

    @pytest.mark.slow
    def test_another_owner_of_deep_ep(self, tmp_path, monkeypatch):
        def install(name, record):
            (info := tmp_path / f"{name}-1.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
            (info / "RECORD").write_text(record)

        assert deep_ep_problem() is None
        monkeypatch.syspath_prepend(tmp_path)
        with monkeypatch.context() as shadowed:
            shadowed.setitem(
                sys.modules, "deep_ep", module_from_spec(spec_from_file_location("deep_ep", tmp_path / "x.py"))
            )
            assert f"{tmp_path} is imported in place of Ferry's" in deep_ep_problem()
        install("ferry_ep", "deep_ep/buffer.py,sha256=abc,3\n")
        assert re.search("changed or removed.*--force-reinstall --no-deps` on Ferry", deep_ep_problem())
        install("sgl-deep-ep", "deep_ep/__init__.py,,\n")
        assert re.search("pip uninstall -y sgl-deep-ep.*--force-reinstall", deep_ep_problem())
        state, detail = self.findings(code=1, PYTHONPATH=tmp_path)["deep_ep"]
        assert (state, detail) == ("broken", deep_ep_problem())

    @pytest.mark.parametrize("name", ["FERRY_CPU_ISA", "FERRY_TIMEOUT"])
    def test_a_bad_setting_is_found(self, name):
        state, detail = self.findings(code=1, **{name: "nonsense"})["two ranks on cpu"]
        assert state == "broken"
        assert f'{name} is "nonsense"' in detail
