"""The package on a machine with no CUDA toolkit and no library path, or with the wrong card."""

import os
import re
import subprocess
import sys

import pytest

from support import internals
from support.commands import finish, run

pytestmark = pytest.mark.command

ROUND_TRIP = """
x = torch.arange(6.0).reshape(2, 3)
with ferry.Exchange(ferry.Group.from_env(), 2, 3, 1) as ep:
    got = ep.dispatch(x, torch.tensor([[1], [0]]))
    print(got.rows.tolist(), ep.combine(got.rows, got.route).equal(x))
"""

CREATE_ON_THE_GPU = """
import sys
import ferry
try:
    ferry.Exchange(ferry.Group.from_env(), 8, 16, 2, device="cuda:0")
except ferry.ResourceError as error:
    print(error)
assert "torch" not in sys.modules
"""


@pytest.mark.cpu
def test_the_package_loads_before_and_after_pytorch_in_a_bare_environment():
    bare = {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    processes = [
        subprocess.Popen([sys.executable, "-c", f"import {imports}{ROUND_TRIP}"], env=bare, text=True, **pipes)
        for imports in ("ferry, torch", "torch, ferry")
    ]
    for process in processes:
        assert finish(process).stdout == "[[3.0, 4.0, 5.0], [0.0, 1.0, 2.0]] True\n"


@pytest.mark.cpu
def test_the_native_module_needs_only_the_system_libraries():
    """A machine that builds Ferry has a toolkit, so an import there would find CUDA's libraries in any case."""
    listing = run("readelf", "--dynamic", internals.NATIVE_FILE, LC_ALL="C").stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(ld|[^.]+)", listing))
    assert "libc" in needed
    assert needed <= {"ld", "libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}


@pytest.mark.gpu
def test_a_card_that_the_build_has_no_code_for_is_named():
    # The driver must ignore the machine code, and may neither compile the PTX nor find it compiled.
    no_code = {"CUDA_FORCE_PTX_JIT": 1, "CUDA_DISABLE_PTX_JIT": 1, "CUDA_CACHE_DISABLE": 1}
    message = run(sys.executable, "-c", CREATE_ON_THE_GPU, **no_code).stdout
    info = internals.cuda_info()
    assert info.gpus[0].name in message
    assert f"this build has code for {info.architectures}" in message
