"""A process between the launcher and its ranks. If either of the two is killed, the other ends the job."""

import contextlib
import ctypes
import errno
import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TextIO

from ferry.errors import Error, ResourceError
from ferry.launch.failures import FOLDER_VARIABLE, first_failure, say
from ferry.launch.mps import share_gpus
from ferry.launch.orphans import end_orphans

# Time for the others to report a failure in their own words, and then to obey SIGTERM.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.02
# A scheduler signals every process, and the launcher passes its own signal on, so one SIGINT can come twice.
_SAME_SIGNAL_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


@dataclass
class Job:
    command: list[str]
    processes: dict[str, dict[str, str]]  # each one's variables, by what messages call it
    mps: bool = False
    keep_going: bool = False


def supervise(job: Job, stdout: TextIO | None = None) -> int:
    """Returns 0, or the exit code of the first process to fail."""
    ours, theirs = Pipe()
    # The kernel discards exit codes where SIGCHLD is ignored, which a process inherits.
    with ours, _handling([signal.SIGCHLD], signal.SIG_DFL), end_orphans(lambda waited: waited > _GRACE_SECONDS):
        with theirs:
            os.set_inheritable(theirs.fileno(), True)
            # A program of its own and not a fork, so that `pkill -f "ferry run"` spares it.
            supervisor = os.posix_spawn(
                sys.executable,
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, stdout.fileno(), 1)] if stdout else [],
                setsigmask=_ENDINGS,  # until it can handle them
            )
        outcome: int | BaseException | None = None
        with _handling_endings(lambda number: os.kill(supervisor, number)), contextlib.suppress(EOFError, OSError):
            ours.send((job, os.getpid()))
            outcome = ours.recv()
        code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    if outcome is None:
        raise Error(f"the process that watches the ranks {_ending_text(code)}, so they were ended")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class _Supervisor:
    def __init__(self, job: Job, launcher: int) -> None:
        self._job, self._launcher = job, launcher
        self._processes: list[subprocess.Popen[bytes]] = []
        self._folder: Path | None = None
        self._is_ending = False
        self._interrupted_at = -math.inf

    def run(self) -> int:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_handling_endings(self._end_on_signal))
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            shared = stack.enter_context(share_gpus(len(self._job.processes))) if self._job.mps else {}
            with contextlib.suppress(OSError):  # a job needs no writable file system
                self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ferry-run-")))
            shared = shared | {FOLDER_VARIABLE: str(self._folder or "")}
            stack.enter_context(end_orphans(self._is_overdue))
            stack.callback(self._end_all)
            try:
                for name, variables in self._job.processes.items():
                    self._start(name, variables | shared)
                # The ranks stay in the launcher's process group, for the terminal's Ctrl-C and Ctrl-Z. This process
                # leaves, to outlive a SIGKILL of the group. From within the session it would pass for their shell.
                os.setsid()
                return self._watch()
            except KeyboardInterrupt:
                self._wait_for_all()  # a terminal has interrupted them too, and they may have something to save
                raise

    def _end_on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            if time.monotonic() - self._interrupted_at > _SAME_SIGNAL_SECONDS:
                self._interrupted_at = time.monotonic()
                raise KeyboardInterrupt
        elif not self._is_ending:
            self._is_ending = True
            sys.exit(128 + number)

    def _has_lost_launcher(self) -> bool:
        return os.getppid() != self._launcher

    def _is_overdue(self, waited: float) -> bool:
        return waited > _GRACE_SECONDS or self._has_lost_launcher()

    def _start(self, name: str, variables: dict[str, str]) -> None:
        command = self._job.command
        prepare = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
        stdin = subprocess.DEVNULL if self._processes else None
        try:
            process = subprocess.Popen(command, env=os.environ | variables, stdin=stdin, preexec_fn=prepare)
        except OSError as error:
            remedy = "; begin a script with a #! line" if error.errno == errno.ENOEXEC else ""
            raise ResourceError(f"cannot start {command[0]} as {name}: {error.strerror}{remedy}") from error
        self._processes.append(process)

    def _watch(self) -> int:
        running, names, first_code = dict(enumerate(self._processes)), list(self._job.processes), 0
        while running and not self._has_lost_launcher():
            time.sleep(_POLL_SECONDS)
            ended = {rank: code for rank, process in running.items() if (code := process.poll()) is not None}
            # A rank that was killed is more likely the cause than one that then raised.
            for rank, code in sorted(ended.items(), key=lambda each: each[1] > 0):
                del running[rank]
                self._note_exit(rank)
                if code == 0:
                    continue
                first_code = first_code or (code if code > 0 else 128 - code)
                if not self._job.keep_going:
                    self._wait_for_all()
                reported = first_failure(self._folder) if self._folder and code > 0 else None
                say(reported or f"{names[rank]} {_ending_text(code)}")
                if not self._job.keep_going:
                    return first_code
        return first_code

    def _note_exit(self, rank: int) -> None:
        """For `Group.from_env`, which would otherwise wait for a rank that exited before it called."""
        if self._folder:
            with contextlib.suppress(OSError), (self._folder / f"exited-of-{len(self._processes)}").open("a") as file:
                print(rank, file=file)

    def _wait_for_all(self) -> None:
        start = time.monotonic()
        while any(each.poll() is None for each in self._processes) and not self._is_overdue(time.monotonic() - start):
            time.sleep(_POLL_SECONDS)

    def _end_all(self) -> None:
        self._is_ending = True
        for process in self._processes:
            process.terminate()
        self._wait_for_all()
        for process in self._processes:
            process.kill()
            process.wait()


def _ending_text(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


@contextlib.contextmanager
def _handling(signals: list[signal.Signals], handler: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in signals:
            stack.callback(signal.signal, each, signal.signal(each, handler))
        yield


def _handling_endings(handler: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """An ignored signal stays ignored, as under nohup."""
    heeded = [each for each in _ENDINGS if signal.getsignal(each) != signal.SIG_IGN]
    return _handling(heeded, lambda number, _: handler(number))


def serve(descriptor: int) -> None:
    """The supervisor's program. `descriptor` leads to the launcher."""
    launcher = Connection(descriptor)
    outcome: int | BaseException
    try:
        outcome = _Supervisor(*launcher.recv()).run()
    except BaseException as error:
        outcome = error
    with contextlib.suppress(OSError):  # it has been killed
        launcher.send(outcome)
