"""Which GPU a rank takes, with the real PyTorch on a stand-in for a host with four."""

import json
import sys
import textwrap

import pytest

from support import fake_cuda
from support.commands import FERRY, run

pytestmark = [
    pytest.mark.command,
    pytest.mark.cpu,
    pytest.mark.skipif(fake_cuda.real_runtime() is None, reason="this PyTorch is not built for CUDA 13"),
]

# An Exchange cannot open on the stand-in, so this reads the card that it asks for.
REPORT = """
import ctypes, json, os
from support import internals
card = internals.card_asked_for(lambda: ferry.Exchange(ferry.Group(0, 1, list), 8, 16, 2, device="cuda"))
contexts = ctypes.c_int.in_dll(ctypes.CDLL(None), "contexts").value
cards = [card, x.device.index, torch.empty(1, device="cuda").device.index]
os.write(1, json.dumps([cards, [each for each in range(4) if contexts >> each & 1]]).encode() + b"\\n")
"""

TENSOR = "x = torch.empty(1, device='cuda')\n"


@pytest.fixture(scope="module")
def four_cards(tmp_path_factory):
    # PyTorch counts a real GPU through NVML unless the variable holds something that it cannot parse.
    return fake_cuda.build(tmp_path_factory.mktemp("cuda"), cards=4) | {"CUDA_VISIBLE_DEVICES": "MIG-stand-in"}


@pytest.fixture
def program(tmp_path):
    def write(code):
        (tmp_path / "job.py").write_text(textwrap.dedent(code) + REPORT)
        return tmp_path / "job.py"

    return write


def on_card(card):
    """The exchange and the tensors are there, and no other card has a context."""
    return [[card] * 3, [card]]


def test_each_rank_of_ferry_run_takes_its_own_card(program, four_cards):
    job = program("import ferry, torch\n" + TENSOR)
    variables = [f"{name}={value}" for name, value in four_cards.items()]
    lines = run(*FERRY, "run", "-n4", "--no-mps", "env", *variables, sys.executable, job).stdout.splitlines()
    assert sorted(map(json.loads, lines)) == [on_card(card) for card in range(4)]


UNDER_FERRY_RUN = {"FERRY_RANK": 0, "FERRY_WORLD_SIZE": 1, "LOCAL_RANK": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "code", "card"),
    [
        (UNDER_FERRY_RUN, "import torch, ferry\n", 2),
        (UNDER_FERRY_RUN, "import ferry, torch; torch.cuda.set_device(0)\n", 0),
        (UNDER_FERRY_RUN, "import torch; torch.cuda.set_device(3); import ferry\n", 3),
        ({"LOCAL_RANK": 5, "SLURM_LOCALID": 3}, "import ferry; ferry.Group.from_env(); import torch\n", 1),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": 3}, "import ferry, torch; ferry.Group.from_env()\n", 3),
        ({"SLURM_LOCALID": 2}, "import ferry, torch; torch.empty(1, device='cuda'); ferry.Group.from_env()\n", 0),
    ],
    ids=[
        "torch first",
        "card 0 is chosen",
        "chosen before the import",
        "torchrun in srun",
        "mpirun",
        "card 0 is in use",
    ],
)
def test_the_local_rank_counts_unless_the_program_has_chosen(program, four_cards, variables, code, card):
    output = run(sys.executable, program(code + TENSOR), **four_cards, **variables).stdout
    assert json.loads(output) == on_card(card)
