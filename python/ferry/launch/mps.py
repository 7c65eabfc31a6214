"""A private MPS daemon, so that ranks which share a GPU run side by side instead of taking turns."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from ferry import _native

CONTROL = "nvidia-cuda-mps-control"
MOST_CLIENTS_A_GPU = 48


@contextlib.contextmanager
def share_gpus(ranks: int) -> Iterator[dict[str, str]]:
    """Runs a daemon if `ranks` outnumber the GPUs, and yields the variables that lead the ranks to it."""
    gpus = _native.cuda_info().gpus
    if not gpus or ranks <= len(gpus) or "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="ferry-mps-", ignore_cleanup_errors=True) as folder:
        # The daemon numbers its GPUs anew, so they are named by UUID.
        variables = {
            "CUDA_MPS_PIPE_DIRECTORY": folder,
            "CUDA_MPS_LOG_DIRECTORY": folder,
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus),
        }
        environment = os.environ | variables
        if problem := _start(environment, ranks, len(gpus)):
            print(f"ferry: ranks will take turns on the GPU, which is right but slow: {problem}", file=sys.stderr)
            yield {}
            return
        try:
            yield variables
        finally:
            subprocess.run([CONTROL], input=b"quit -t 5\n", env=environment, capture_output=True, check=False)


def _start(environment: dict[str, str], ranks: int, gpus: int) -> str | None:
    """Why the daemon could not start, or None."""
    if ranks > MOST_CLIENTS_A_GPU * gpus:
        return f"MPS serves at most {MOST_CLIENTS_A_GPU} processes a GPU"
    if shutil.which(CONTROL) is None:
        return f"{CONTROL} is not on PATH"
    quiet = subprocess.DEVNULL
    started = subprocess.run([CONTROL, "-d"], env=environment, stdin=quiet, stdout=quiet, stderr=quiet, check=False)
    return f"{CONTROL} -d exited with code {started.returncode}" if started.returncode else None
