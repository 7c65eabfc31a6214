import importlib.metadata
import json
import os
import platform
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import ferry
from ferry import _native
from ferry._hardware import describe, why_no_gpu
from ferry.cli.conflicts import deep_ep_problem
from ferry.cli.options import Json
from ferry.launch import MAX_NODE_RANKS, mps

_COLOURS = {"ok": "green", "absent": "yellow", "broken": "red"}


@dataclass
class Finding:
    name: str
    state: Literal["ok", "absent", "broken"]
    detail: str


def doctor(as_json: Json = False) -> None:
    """Show what this machine supports, and the remedy for what it lacks. Exits with 1 if something is broken."""
    findings = [*_basics(), *_gpus(), *_network(), *_companions(), *_trials()]
    if as_json:
        print(json.dumps({"version": 1, "findings": [asdict(finding) for finding in findings]}, indent=2))
    else:
        table = Table(box=None, show_header=False)
        for finding in findings:
            table.add_row(Text(finding.state, _COLOURS[finding.state]), Text(finding.name), Text(finding.detail))
        Console().print(table)
    raise typer.Exit(any(finding.state == "broken" for finding in findings))


def _basics() -> Iterator[Finding]:
    yield Finding("Ferry", "ok", f"{ferry.__version__}, Python {platform.python_version()}, {platform.platform()}")
    try:
        yield Finding("CPU", "ok", describe("cpu", 1))
    except ferry.Error as error:
        yield Finding("CPU", "broken", str(error))
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < 4 * MAX_NODE_RANKS:
        yield Finding("open files", "absent", f"{limit}, and an exchange holds two a rank; run `ulimit -n 1024`")
    else:
        yield Finding("open files", "ok", f"{limit} a process" if limit >= 0 else "no limit")
    if settings := {name: value for name, value in sorted(os.environ.items()) if name.startswith("FERRY_")}:
        if "FERRY_JOB" in settings:
            settings["FERRY_JOB"] = "(secret)"  # people paste this report
        yield Finding("settings", "ok", " ".join(f"{name}={value}" for name, value in settings.items()))


def _gpus() -> Iterator[Finding]:
    info = _native.cuda_info()
    if info.architectures:
        yield Finding("CUDA build", "ok", f"{info.architectures}, with CUDA {_version(info.runtime_version)}")
    if info.link_model_nanoseconds:
        yield Finding("link model", "broken", "this build delays every call, for benchmarks; install Ferry without it")
    if info.problem:
        yield Finding("GPUs", "absent", info.problem)
        return
    yield Finding("CUDA driver", "ok", f"for CUDA {_version(info.driver_version)}")
    for index, gpu in enumerate(info.gpus):
        copies = "bulk copies" if gpu.major >= 9 else "vector copies"
        facts = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.sms} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"
        yield Finding(f"GPU {index}", "absent" if gpu.problem else "ok", f"{facts}; {gpu.problem or copies}")
        if gpu.unreachable:
            remedy = "put only GPUs that reach each other in one exchange (see `nvidia-smi topo -m`)"
            yield Finding(f"GPU {index} peers", "absent", f"no peer access to GPUs {gpu.unreachable}; {remedy}")
    if shutil.which(mps.CONTROL):
        yield Finding("MPS", "ok", "ranks that share a GPU run side by side")
    else:
        yield Finding("MPS", "absent", f"ranks that share a GPU take turns; put the driver's {mps.CONTROL} on PATH")
    if problem := why_no_gpu():
        yield Finding("GPU tensors", "absent", problem)


def _network() -> Iterator[Finding]:
    ucx = _native.ucx_info()
    if ucx.problem:
        yield Finding("UCX", "absent", ucx.problem)
        return
    yield Finding("UCX", "ok", f"{ucx.version}, {ucx.path}")
    nics = [_native.nic_for(place) for place in range(max(1, len(_native.cuda_info().gpus)))]
    if nics[0].name:
        names = " ".join(nic.name for nic in nics)
        yield Finding("NIC", "ok", f"{names}, by a rank's place on its node, because {nics[0].reason}")
        if ucx.gpudirect_problem:
            yield Finding("GPUDirect", "absent", ucx.gpudirect_problem)
        else:
            yield Finding("GPUDirect", "ok", "each exchange tries it; `ferry bench --join` says whether it works")
    else:
        yield Finding("NIC", "absent", f"rows to other nodes go over TCP, because {nics[0].reason}; see `ibstat`")
    if node := os.environ.get("FERRY_NODE"):
        yield Finding("node", "ok", f"FERRY_NODE is {node!r}, so ranks with another value are reached over the network")
    else:
        yield Finding("node", "ok", "ranks share memory if they are one user's in one network namespace of one host")


def _companions() -> Iterator[Finding]:
    for package, use in (("torch", "tensors and Group.from_torch"), ("mpi4py", "Group.from_mpi")):
        try:
            yield Finding(package, "ok", importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(package, "absent", f"needed only for {use}; run `pip install {package}`")
    problem = deep_ep_problem()
    yield Finding("deep_ep", "broken" if problem else "ok", problem or "`import deep_ep` gives Ferry's")
    if path := shutil.which("mpirun"):
        yield Finding("mpirun", "ok", path)
    else:
        yield Finding("mpirun", "absent", "needed only for MPI jobs and the MPI baseline; install Open MPI")


def _trials() -> Iterator[Finding]:
    """Runs the real thing, because only that shows what a container or a driver forbids."""
    trials = {f"two ranks on {device}": [f"--device={device}"] for device in ["cpu"] + ["cuda"] * (not why_no_gpu())}
    if not _native.ucx_info().problem:
        trials["two nodes on this host"] = ["--nodes=2"]
    for name, options in trials.items():
        command = [sys.executable, "-m", "ferry", "demo", "--ranks=2", "--tokens=8", *options]
        environment = {"FERRY_TIMEOUT": "60", **os.environ}
        trial = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if trial.returncode == 0:
            yield Finding(name, "ok", "a round trip matches one process")
        else:
            lines = [
                line
                for line in trial.stderr.splitlines()
                if line and not line.startswith((" ", "Traceback")) and "go over TCP" not in line
            ]
            cause = lines[0] if lines else f"run `ferry demo {' '.join(options)}` to see why"
            yield Finding(name, "broken", cause.removeprefix("ferry: "))


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
