"""A CUDA runtime that hands out host memory and runs no kernel. PyTorch's real caching allocator works on it."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_RUNTIME = """
#include <string.h>
#include <sys/mman.h>
int busy, capturing, contexts = CARDS == 1;
static long handles = 4096;
static __thread int current;
int cudaGetDeviceCount(int* count) { *count = CARDS; return 0; }
int cudaGetDevice(int* index) { *index = current; return 0; }
int cudaSetDevice(int index) { contexts |= 1 << index; current = index; return 0; }
int cudaDriverGetVersion(int* version) { *version = 99000; return 0; }
int cudaGetDeviceProperties(char* properties) { memset(properties, 0, 700); return 0; }
int cudaMemGetInfo(long* free, long* total) { *free = *total = 1L << 36; return 0; }
int cudaMalloc(void** to, long bytes) { *to = mmap(0, bytes, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); return 0; }
int cudaStreamIsCapturing(long stream, int* status) { *status = capturing; return 0; }
int cudaStreamGetCaptureInfo(long stream, int* status) { *status = capturing; return 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { *least = 0; *most = -3; return 0; }
int cudaStreamCreateWithPriority(long* stream) { *stream = handles += 64; return 0; }
int cudaEventCreateWithFlags(long* event) { *event = handles += 64; return 0; }
long waits[512], recorded_on[1 << 16];
int num_waits;
int cudaEventRecord(long event, long stream) { recorded_on[event / 64 % (1 << 16)] = stream; return 0; }
int cudaEventRecordWithFlags(long event, long stream) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(long stream, long event) {
  long* wait = waits + 2 * (num_waits++ % 256);
  wait[0] = stream, wait[1] = recorded_on[event / 64 % (1 << 16)];
  return 0;
}
int cudaEventQuery(long event) { return busy ? 600 : 0; }
"""

_DRIVER = """
extern int contexts;
int cuDevicePrimaryCtxGetState(int card, int* flags, int* active) { *active = contexts >> card & 1; return *flags = 0; }
int cuCtxGetCurrent(long* context) { *context = 8; return 0; }
"""

NAME = "libcudart.so.13"


def real_runtime():
    """None unless PyTorch is built for CUDA 13."""
    return next(Path(importlib.util.find_spec("torch").origin).parents[1].glob(f"nvidia/*/lib/{NAME}"), None)


def build(folder, cards=1):
    """The variables that make a new process use it. Every function that is not written out only succeeds."""
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", real_runtime()], text=True).splitlines()
    names = {line.split()[2].split("@")[0] for line in symbols if line.split()[1] == "T"}
    rest = "".join(f"int {name}(void) {{ return 0; }}\n" for name in names if f" {name}(" not in _RUNTIME)
    (folder / "versions").write_text(f"{NAME} {{ global: *; }};")
    for name, source in ((NAME, _RUNTIME + rest), ("libcuda.so.1", _DRIVER)):
        options = ["-shared", "-fPIC", f"-DCARDS={cards}", f"-Wl,-soname,{name},--version-script=versions", "-o", name]
        subprocess.run(["gcc", *options, "-xc", "-"], input=source, text=True, cwd=folder, check=True)
    return {"LD_PRELOAD": str(folder / NAME), "LD_LIBRARY_PATH": str(folder)}


def run(folder, function):
    """Calls a test module's function in a new process that uses it."""
    variables = os.environ | build(folder) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"from {function.__module__} import {function.__name__} as function; function()"
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
