import contextlib
import json
import tempfile


@contextlib.contextmanager
def launched_kernels():
    """Yields a list, which afterwards holds the profiler's record of every kernel, copy and fill on the GPU."""
    import torch

    kernels = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield kernels
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        with open(trace.name) as file:
            events = json.load(file)["traceEvents"]
    kernels += [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
