"""Runs a test's function in one process a rank. The processes are kept, because starting them takes longest."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from multiprocessing.connection import wait

import ml_dtypes
import numpy as np

import ferry
from support import internals

_SHOW_STACKS = signal.SIGUSR2


def preload(*modules):
    """Ranks are forked from a server that has made these imports once."""
    always = ["ferry", "hypothesis.strategies", "numpy.ma", "numpy.random", "pytest", "unittest.mock"]
    multiprocessing.set_forkserver_preload([*always, *modules])


# Ways to spread a group over nodes, named for what they make of four ranks. Each parts any two.
SPREADS = {
    "2x2": lambda rank, size: 2 * rank // size,
    "3+1": lambda rank, size: int(rank == 1),
    "4x1": lambda rank, size: rank % 4,
}
USUAL_SPREAD = "2x2"


def trials(usual):
    """How often to try something that may go wrong only now and then. `FERRY_TEST_TRIALS` asks for another number."""
    return int(os.environ.get("FERRY_TEST_TRIALS", usual))


def nodes_of(size):
    """Each rank's node, in a process of a pool."""
    spread = SPREADS.get(os.environ.get("SPREAD")) if os.environ.get("FERRY_TEST_LOCAL_FABRIC") != "1" else None
    return [spread(rank, size) if spread and size > 1 else 0 for rank in range(size)]


class Rank:
    """What a function gets: its group, and arrays of the backend's kind from NumPy's and back."""

    def __init__(self, group, backend, group_of=None):
        self.group, self.rank, self.size = group, group.rank, group.size
        self._group_of = group_of
        self.backend = backend
        self.on_gpu = backend == "cuda"
        self.is_spread = "SPREAD" in os.environ
        self.device = "cpu"
        if self.on_gpu:
            import torch

            self.device = f"cuda:{self.rank % torch.cuda.device_count()}"
            torch.cuda.set_device(self.device)

    def exchange(self, num_experts=8, hidden=16, topk=2, **options):
        options = {"device": self.device, "timeout": float(os.environ.get("FERRY_TIMEOUT", 60))} | options
        return ferry.Exchange(self.group, num_experts, hidden, topk, **options)

    def barrier(self):
        self.group.all_gather(b"")

    def share(self, value):
        """Every rank's `value`."""
        return [pickle.loads(blob) for blob in self.group.all_gather(pickle.dumps(value))]

    def among(self, ranks):
        """This process in a group of only these of the pool's ranks."""
        return Rank(self._group_of(tuple(ranks)), self.backend)

    def launched(self, job, timeout=30):
        """The group that `ferry run` would give this process, which can have only one in its life."""
        place = {"FERRY_RANK": str(self.rank), "FERRY_WORLD_SIZE": str(self.size)}
        os.environ.update(place, FERRY_JOB=str(job), FERRY_TIMEOUT=str(timeout))
        return ferry.Group.from_env()

    def replacing(self, rank, ticket):
        return Rank(ferry.Group.from_ticket(ticket, rank), self.backend)

    def dtype(self, dtype):
        if self.backend == "cpu":
            return np.dtype(dtype)
        import torch

        return getattr(torch, np.dtype(dtype).name)

    def put(self, array):
        if self.backend == "cpu":
            return array.copy()
        import torch

        if array.size == 0:
            return torch.empty(array.shape, dtype=self.dtype(array.dtype), device=self.device)
        flat = torch.from_numpy(array.copy().reshape(-1).view(np.uint8))
        return flat.to(self.device).view(self.dtype(array.dtype)).view(array.shape)

    def get(self, array):
        if isinstance(array, np.ndarray):
            return array
        import torch

        name = str(array.dtype).removeprefix("torch.")
        bits = getattr(torch, {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}[array.element_size()])
        return array.view(bits).cpu().numpy().view(getattr(ml_dtypes, name, name))

    def delay(self, seconds):
        """Holds up this rank's next call: on the device, where the host would run ahead."""
        if self.on_gpu:
            import torch

            torch.cuda._sleep(int(seconds * 1.5e9))
        else:
            time.sleep(seconds)


def _serve(pipe, variables):
    gc.freeze()  # or each collection would walk, and so copy, all that the fork brought along
    os.environ.update(variables)
    faulthandler.register(_SHOW_STACKS, file=2)

    def group_of(members):
        def all_gather(blob):
            pipe.send(("gather", (members, blob)))
            return pipe.recv()

        return ferry.Group(members.index(rank), len(members), all_gather)

    while job := pipe.recv():
        function, arguments, rank, size, backend, spread = job
        if spread:
            os.environ.update(SPREAD=spread, FERRY_NODE=str(SPREADS[spread](rank, size)), FERRY_NIC="lo")
        try:
            result = function(Rank(group_of(tuple(range(size))), backend, group_of), *arguments)
            gc.collect(0)
            pipe.send(("done", result))
        except BaseException:
            pipe.send(("failed", traceback.format_exc()))


def _quickest_start(backend):
    """A fork of this process spares a rank the import of PyTorch, but could not start CUDA."""
    if backend != "torch" or internals.cuda_info().gpus:
        return "forkserver"
    importlib.import_module("torch").set_num_threads(1)  # a fork would wait for threads that it does not have
    importlib.import_module("torch._inductor.config")  # deterministic mode would import it in every rank
    return "fork"


class Pool:
    def __init__(self, backend, variables=None, start_method=None, spread=None):
        self.backend, self.spread = backend, spread
        self._variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | (variables or {})
        self._context = multiprocessing.get_context(start_method or _quickest_start(backend))
        self._workers = []

    def scaled(self, count):
        """How often to repeat something: a tenth as often across nodes, where each call takes longer."""
        return -(-count // 10) if self.spread else count

    def run(self, size, function, *arguments, may_die=(), seconds=240):
        """Each rank's result; None for a rank in `may_die` that did. The survivors serve again."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, self._variables), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        pipes = [pipe for _, pipe in self._workers[:size]]
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((function, arguments, rank, size, self.backend, self.spread))
            return self._collect(pipes, may_die, time.monotonic() + seconds)
        except BaseException:
            self.close(wait_seconds=0)
            raise
        finally:
            self._end([worker for worker in self._workers if worker[1].closed], wait_seconds=0)

    def _collect(self, pipes, may_die, deadline):
        results, blobs, failures = {}, {}, []
        while running := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
            ready = wait(running, max(0, deadline - time.monotonic()))
            if not ready:
                late = [pipes.index(pipe) for pipe in running]
                failures.append(f"still running: ranks {late}; their stacks are on standard error")
                self._show_stacks(late)
                break
            for pipe in ready:
                rank = pipes.index(pipe)
                try:
                    kind, value = pipe.recv()
                except (EOFError, ConnectionError):
                    pipe.close()
                    kind, value = ("done", None) if rank in may_die else ("failed", "the process died")
                (blobs if kind == "gather" else results)[rank] = value
                if kind == "failed":
                    failures.append(f"rank {rank}: {value}")
                    deadline = min(deadline, time.monotonic() + 2)
            for members in {members for members, _ in blobs.values()}:
                if all(blobs.get(rank, [None])[0] == members for rank in members):
                    gathered = [blobs.pop(rank)[1] for rank in members]
                    for rank in members:
                        with contextlib.suppress(ConnectionError):  # its death is read in the next turn
                            pipes[rank].send(gathered)
        assert not failures, "\n".join(failures[:3])
        return [results[rank] for rank in range(len(pipes))]

    def _show_stacks(self, ranks):
        for rank in ranks:
            os.write(2, f"rank {rank}:\n".encode())
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._workers[rank][0].pid, _SHOW_STACKS)
            time.sleep(0.1)  # so that they do not mix

    def close(self, wait_seconds=30):
        self._end(self._workers, wait_seconds)

    def _end(self, workers, wait_seconds):
        self._workers = [worker for worker in self._workers if worker not in workers]
        for process, pipe in workers:
            if wait_seconds and process.is_alive():
                with contextlib.suppress(BrokenPipeError):  # a killed process closes its pipe before it ends
                    pipe.send(None)
        for process, pipe in workers:
            process.join(wait_seconds)
            process.kill()
            process.join()
            pipe.close()


@contextlib.contextmanager
def pools_with(variables):
    """By backend: "cpu" (NumPy), "torch" (PyTorch on the CPU) or "cuda". Or by spread: "2x2", "2x2 cuda"."""
    made = {backend: Pool(backend, variables) for backend in ("cpu", "torch", "cuda")}
    for spread in SPREADS:
        made[spread] = Pool("cpu", spread=spread)
        made |= {f"{spread} {backend}": Pool(backend, variables, spread=spread) for backend in ("torch", "cuda")}
    yield made
    for pool in made.values():
        pool.close()
