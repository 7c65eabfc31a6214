"""Runs a command in a virtual machine that has RDMA verbs, through soft-RoCE, and exits with its status.

    python tests/rdma/guest.py                      the tests in this folder
    python tests/rdma/guest.py -k dead_path         some of them: leading options go to pytest
    python tests/rdma/guest.py ucx_info -d          any other command

The guest sees the host's files, cannot change them, and has no network. It needs Debian on x86-64, and no KVM.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = ROOT / "build/rdma"

UCX = "ucx=1.22"  # Debian's 1.13 fails on soft-RoCE
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "dummy", "crc32_generic", "rdma_rxe"]
PACKAGE_OF = {"qemu-system-x86_64": "qemu-system-x86", "kmod": "kmod", "rdma": "iproute2"}
PYTEST = [sys.executable, "-m", "pytest", str(HERE), "--verbose", "--disable-plugin-autoload", "-p", "timeout"]
MOST_SECONDS = 1800
TIMED_OUT = 124  # the status of `timeout`

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def output_of(*command: str | Path, cwd: Path = ROOT, stdin: bytes = b"") -> bytes:
    # Without PYTHONDONTWRITEBYTECODE, for `compile_imports`.
    variables = os.environ | {"PATH": PATH, "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, cwd=cwd, env=variables, input=stdin, capture_output=True)
    if done.returncode != 0:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{(done.stdout + done.stderr).decode(errors='replace')}")
    return done.stdout


def install_programs() -> None:
    if missing := [package for program, package in PACKAGE_OF.items() if not shutil.which(program, path=PATH)]:
        output_of(ROOT / "scripts/system-packages", *missing)


def fetch_ucx() -> Path:
    prefix = CACHE / UCX.replace("=", "-")
    if not (prefix / ".complete").exists():
        if not shutil.which("micromamba"):
            sys.exit(f"The guest needs {UCX} from conda-forge. Install micromamba, and put it on PATH.")
        print(f"Fetching {UCX}", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        output_of("micromamba", "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", UCX)
        (prefix / ".complete").touch()
    return prefix


def unpack_debian_packages(folder: Path) -> None:
    """The current kernel and a static busybox. The lists are apt's own copy, because the system's may be stale."""
    (folder / "lists/partial").mkdir(parents=True)
    options = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    output_of("apt-get", *options, "update")
    depends = output_of("apt-cache", *options, "depends", "linux-image-amd64").decode()
    kernels = re.findall(r"Depends: (linux-image-\S+)", depends)
    output_of("apt-get", *options, "download", "busybox-static", *kernels, cwd=folder)
    for package in folder.glob("*.deb"):
        output_of("dpkg-deb", "--extract", package, folder)


def fetch_kernel() -> Path:
    """A folder with the kernel, busybox, and the modules, whose names sort in the order to load them."""
    kept = CACHE / "-".join(["linux", *MODULES])
    if kept.exists():
        return kept
    print("Fetching Debian's kernel", flush=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        unpacked, chosen = Path(name), Path(name, "chosen")
        unpack_debian_packages(unpacked)
        (chosen / "modules").mkdir(parents=True)
        (kernel,) = unpacked.glob("boot/vmlinuz-*")
        version = kernel.name.removeprefix("vmlinuz-")
        output_of("depmod", "--basedir", unpacked, version)
        steps = output_of("modprobe", "--dirname", unpacked, "-S", version, "--show-depends", "--all", *MODULES)
        for place, module in enumerate(dict.fromkeys(re.findall(r"(?m)^insmod (.*\.ko\S*)", steps.decode()))):
            shutil.copy(module, chosen / f"modules/{place:02}-{Path(module).name}")
        shutil.copy(kernel, chosen / "vmlinuz")
        shutil.copy(unpacked / "bin/busybox", chosen)
        return chosen.rename(kept)


def compile_imports() -> None:
    """On the host, because the guest is many times slower, and could not keep the bytecode."""
    output_of(*PYTEST, "--collect-only")


def write_initramfs(folder: Path, kernel: Path, ucx: Path, command: list[str]) -> Path:
    files = shutil.copytree(kernel, folder / "files", ignore=shutil.ignore_patterns("vmlinuz"))
    shutil.copy(HERE / "init", files)
    variables = [
        f"PATH={Path(sys.executable).parent}:{ucx}/bin:{PATH}",
        f"FERRY_UCX_LIBRARY={ucx}/lib/libucp.so.0",
        "OPENBLAS_NUM_THREADS=1",
        "TERM=dumb",
    ]
    (files / "command").write_text(shlex.join(["env", f"--chdir={Path.cwd()}", *variables, *command]))
    names = "\n".join(str(path.relative_to(files)) for path in sorted(files.rglob("*")))
    archive = folder / "initramfs"
    archive.write_bytes(output_of(files / "busybox", "cpio", "-o", "-H", "newc", cwd=files, stdin=names.encode()))
    return archive


def boot(folder: Path, kernel: Path, initramfs: Path) -> int:
    """Returns the status of the command, whose output goes to this process's."""
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "4096"),
        *("-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"),
        *("-kernel", str(kernel / "vmlinuz"), "-initrd", str(initramfs)),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-serial", "file:console", "-serial", "stdio", "-serial", "file:status"),
    ]
    # Through a pipe, because qemu would leave this process's own output non-blocking.
    limited = ["timeout", "--foreground", str(MOST_SECONDS), *qemu]
    with subprocess.Popen(limited, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0) as guest:
        assert guest.stdout
        while output := guest.stdout.read(4096):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    if guest.returncode not in (0, TIMED_OUT):
        sys.exit(f"qemu failed with status {guest.returncode}")
    if status := (folder / "status").read_text().strip():
        return int(status)
    problem = f"was still running after {MOST_SECONDS} s" if guest.returncode else "stopped before its command ended"
    sys.exit(f"The guest {problem}. Its console:\n{(folder / 'console').read_text(errors='replace')}")


def main(command: list[str]) -> int:
    if not command or command[0].startswith("-"):
        command = [*PYTEST, *command]
    CACHE.mkdir(parents=True, exist_ok=True)
    install_programs()
    ucx, kernel = fetch_ucx(), fetch_kernel()
    compile_imports()
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name)
        return boot(folder, kernel, write_initramfs(folder, kernel, ucx, command))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
