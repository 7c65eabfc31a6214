"""Runs programs as a user would from a shell."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

FERRY = (sys.executable, "-m", "ferry")
ROOT = Path(__file__).parents[3]  # of the checkout

# Whatever started the tests must not pass for the launcher of their ranks.
_LAUNCHER_PREFIXES = ("FERRY_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "OMPI_COMM_", "PMI", "SLURM_")


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_PREFIXES)}
    folders = [variables.pop("PYTHONPATH", None), Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    defaults = {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "FERRY_TIMEOUT": "120",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "COLUMNS": "400",  # so that no message is wrapped
        "TERM": "dumb",
    }
    return kept | defaults | {name: str(value) for name, value in variables.items()}


def start(*command, **variables):
    pipe = subprocess.PIPE
    words = [str(word) for word in command]
    return subprocess.Popen(words, env=environment(**variables), stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def finish(process, code=0, stdin=""):
    """The process's output, once it has exited with `code`."""
    try:
        stdout, stderr = process.communicate(stdin, timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, f"exit code {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def run(*command, code=0, stdin="", **variables):
    return finish(start(*command, **variables), code, stdin)


def run_ferry(*arguments, **options):
    return run(*FERRY, *arguments, **options)


def at_startup(folder, code):
    """Variables with which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
    return {"PYTHONPATH": folder}
