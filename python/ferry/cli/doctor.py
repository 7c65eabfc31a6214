import importlib.metadata
import os
import platform
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

import ferry
from ferry import _native
from ferry._hardware import DeviceChoice, choose_device, describe, hardware_for, why_no_gpu
from ferry.cli.cluster_findings import judge_cluster
from ferry.cli.cluster_probe import probe_cluster
from ferry.cli.conflicts import deep_ep_problem
from ferry.cli.findings import Finding, print_findings
from ferry.cli.options import Join, Json
from ferry.launch import MAX_NODE_RANKS, mps


def doctor(
    as_json: Json = False,
    join: Join = False,
    device: Annotated[
        DeviceChoice, typer.Option(help="With --join, where the rows are. By default GPUs, where there are some.")
    ] = DeviceChoice.AUTO,
    megabytes: Annotated[
        int, typer.Option(min=1, max=1024, help="With --join, the size of a test message. Large groups use less.")
    ] = 32,
) -> None:
    """Show what this machine supports, and how to get what it lacks.

    It reports the GPUs, UCX, each rank's NIC and GPUDirect, and checks that
    `import deep_ep` gives Ferry's package. Then it tries a round trip on one node
    and on two. Each finding is ok, absent, slow or broken, and the command exits
    with 1 if one is broken.

    \b
    Examples:
      ferry doctor
      srun -N 2 --ntasks-per-node 8 --cpus-per-task 4 ferry doctor --join

    With --join it checks a cluster instead. It creates an exchange as a job
    would, and sends rows each way between every pair of ranks. Rank 0 lists each
    node's host, ranks and NICs, and the lowest limit on locked memory. The
    command exits with 1 if the exchange cannot be created, or if rows arrive
    wrong.

    \b
    --join marks these findings:
      RDMA, GPUDirect  The exchange does without them.
      cores            A rank has fewer than three, or two on CPUs.
      bandwidth        A path has under half of its share of its port's
                       rate or, if that is unknown, of the median.
      latency          A round trip takes over 200 us with RDMA, or 1 ms
                       with TCP. These limits are rules of thumb.

    --json prints "version" (1) and "findings", each with "name", "state" and
    "detail". With --join it adds every rank in "ranks", and every path in
    "paths".
    """
    if join:
        findings = _check_cluster(choose_device(device), megabytes, as_json)
    else:
        findings = [*_basics(), *_gpus(), *_network(), *_companions(), *_trials()]
        print_findings(findings, as_json)
    raise typer.Exit(any(finding.state == "broken" for finding in findings))


def _check_cluster(device: str, megabytes: int, as_json: bool) -> list[Finding]:
    group = ferry.Group.from_env()
    if group.size == 1:
        cure = "start one task for each GPU, as in `srun -N 2 --ntasks-per-node 8 ferry doctor --join`"
        raise typer.BadParameter(f"the job has one rank, so no path to check; {cure}", param_hint="--join")
    ranks, paths = probe_cluster(group, hardware_for(device, group.rank), megabytes)
    findings = list(judge_cluster(ranks, paths, on_gpu=device == "cuda"))
    if group.rank == 0:
        print_findings(findings, as_json, ranks=ranks, paths=paths)
        sys.stdout.flush()
    group.all_gather(b"")  # a launcher ends all ranks once one has failed
    return findings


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
    if not nics[0].is_rdma:
        where = f" on {nics[0].name}" if nics[0].name else ""
        yield Finding("NIC", "absent", f"rows to other nodes go over TCP{where}, because {nics[0].reason}")
    elif ucx.verbs_problem:
        yield Finding("NIC", "absent", f"{nics[0].name} is up, but {ucx.verbs_problem}")
    else:
        names = " ".join(nic.name for nic in nics)
        yield Finding("NIC", "ok", f"{names}, by a rank's place on its node, because {nics[0].reason}")
        yield Finding("locked memory", "broken" if nics[0].problem else "ok", nics[0].problem or "enough for RDMA")
        if ucx.gpudirect_problem:
            yield Finding("GPUDirect", "absent", ucx.gpudirect_problem)
        else:
            yield Finding("GPUDirect", "ok", "each exchange tries it; `ferry doctor --join` says whether it works")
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
