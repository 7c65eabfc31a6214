"""The few array operations that `ferry demo` and the benchmarks need: NumPy on CPUs, PyTorch on GPUs."""

import enum
import importlib.util
import itertools
import os
import platform
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferry import _native
from ferry._cards import local_rank
from ferry._runtime.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array
from ferry.errors import ResourceError

_Call = Callable[[], Any]

# Starting a graph takes up to 100 us when ranks share a GPU, but some libraries are slower in a long one.
_GRAPH_LENGTHS = (20, 100)


class DeviceChoice(str, enum.Enum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def why_no_gpu() -> str | None:
    """What keeps Python programs here from using a GPU, or None."""
    info = _native.cuda_info()
    if problem := info.problem or next((gpu.problem for gpu in info.gpus if gpu.problem), None):
        return problem
    if importlib.util.find_spec("torch") is None:
        return "GPU tensors come from PyTorch, which is not installed; run `pip install torch`"
    import torch

    return None if torch.version.cuda else "this PyTorch was built without CUDA; install a CUDA build of it"


def choose_device(choice: DeviceChoice) -> str:
    problem = None if choice == DeviceChoice.CPU else why_no_gpu()
    if problem and choice == DeviceChoice.CUDA:
        raise ResourceError(f"cannot run on GPUs: {problem}")
    return "cpu" if problem or choice == DeviceChoice.CPU else "cuda"


def ranks_on_a_gpu(ranks: int) -> int:
    """The most that share one, when this host has so many ranks."""
    return -(-ranks // len(_native.cuda_info().gpus))


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def describe(device: str, ranks: int) -> str:
    if device == "cpu":
        return f"{len(os.sched_getaffinity(0))} cores of {cpu_name()} ({_native.cpu_instruction_set()})"
    info = _native.cuda_info()
    gpus, delay = info.gpus[:ranks], info.link_model_nanoseconds
    shared = ", shared by the ranks" if len(gpus) < ranks else ""
    modelled = f", with a modelled link of {delay / 1000:g} us in Ferry's kernels only" if delay else ""
    return f"{len(gpus)} x {gpus[0].name}{shared}{modelled}"


class Cpu:
    device = "cpu"
    xp: Any = np

    def put(self, array: Array) -> Array:
        return array

    def dtype(self, name: str) -> Any:
        return NUMPY_DTYPES[DTYPE_NAMES.index(name)]

    def convert(self, array: Array, name: str) -> Array:
        return array.astype(self.dtype(name))

    def to_torch(self, array: Array) -> Array:
        import torch

        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))

    def from_torch(self, tensor: Array) -> Array:
        if isinstance(tensor, np.ndarray):
            return tensor
        import torch

        flat = tensor.reshape(-1).view(torch.uint8).numpy()
        return flat.view(self.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)

    def replayable(self, call: _Call, counts: Sequence[int] = _GRAPH_LENGTHS) -> dict[int, _Call]:
        """For each count, a CUDA graph that makes the call so many times. A CPU has only the call itself."""
        return {1: call}

    def time_each(self, call: _Call, count: int) -> list[float]:
        """Microseconds from the end of each of `count` back-to-back calls to the end of the next."""
        call()
        ends = [time.perf_counter()]
        for _ in range(count):
            call()
            ends.append(time.perf_counter())
        return [1e6 * (later - earlier) for earlier, later in itertools.pairwise(ends)]

    def peak_bytes(self, call: _Call) -> int:
        """The most that the call has allocated at once."""
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def free_cache(self) -> None:
        """Gives memory back for ranks that share the device."""

    def synchronize(self) -> None:
        """Waits until the device is idle."""


class Gpu(Cpu):
    def __init__(self, rank: int) -> None:
        import torch

        self.xp = torch
        self.device = f"cuda:{local_rank(default=rank) % torch.cuda.device_count()}"
        torch.cuda.set_device(self.device)

    def put(self, array: Array) -> Array:
        return self.xp.from_numpy(array).to(self.device)

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def convert(self, array: Array, name: str) -> Array:
        return array.to(self.dtype(name))

    def to_torch(self, array: Array) -> Array:
        return array

    def from_torch(self, tensor: Array) -> Array:
        return tensor

    def replayable(self, call: _Call, counts: Sequence[int] = _GRAPH_LENGTHS) -> dict[int, _Call]:
        return {repeats: self._captured(call, repeats) for repeats in counts}

    def _captured(self, call: _Call, repeats: int) -> _Call:
        graph = self.xp.cuda.CUDAGraph()
        with self.xp.cuda.graph(graph):
            for _ in range(repeats - 1):
                call()
            result = call()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def time_each(self, call: _Call, count: int) -> list[float]:
        ends = [self.xp.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for end in ends:
            call()
            end.record()
        ends[-1].synchronize()
        return [1e3 * earlier.elapsed_time(later) for earlier, later in itertools.pairwise(ends)]

    def peak_bytes(self, call: _Call) -> int:
        self.xp.cuda.reset_peak_memory_stats()
        before = self.xp.cuda.memory_allocated()
        call()
        return int(self.xp.cuda.max_memory_allocated() - before)

    def free_cache(self) -> None:
        self.xp.cuda.empty_cache()

    def synchronize(self) -> None:
        self.xp.cuda.synchronize()


def hardware_for(device: str, rank: int) -> Cpu:
    return Cpu() if device == "cpu" else Gpu(rank)
