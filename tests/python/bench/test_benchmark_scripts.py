"""The scripts in benchmarks/, with Ferry's own `deep_ep` as the baseline."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.commands import run_ferry
from support.families import HAS_EP_INTERFACE

pytestmark = pytest.mark.command

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
OWN = Path(find_spec("deep_ep").origin).parent

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

# Runs a script on a baseline whose `Buffer.combine` is a tenth too large on the last rank, when it is given weights.
CORRUPTER = """
import runpy, sys
import deep_ep

def combine(self, *arguments, plain=deep_ep.Buffer.combine, **more):
    out, *rest = plain(self, *arguments, **more)
    return out * (1.1 if "topk_weights" in more and self.rank == 1 else 1), *rest

deep_ep.Buffer.combine = combine
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def benchmark(*command, device="cpu", **options):
    return run_ferry("run", *command, f"--peer={OWN}", f"--device={device}", "--iterations=1", **options).stdout


@on_each_device
def test_the_layers_agree(device):
    table = benchmark(BENCHMARKS / "layer.py", "--shape=128,64,16", "--tokens=16", device=device)
    assert re.search(r"128, 64, 16( +[\d.,]+){2}( +[\d.,]+ \([\d.]+x\)){3}", table)


@on_each_device
@pytest.mark.slow
def test_the_host_times_every_call_both_ways(device):
    table = benchmark(BENCHMARKS / "host_time.py", "--hidden=128", device=device)
    assert len(re.findall(r"^ [a-z_ ]*(?:dispatch|combine)[a-z_ ]* [\d,]+ +[\d,]+ *$", table, re.MULTILINE)) == 6


@on_each_device
@pytest.mark.slow
def test_a_wrong_sum_on_one_rank_fails_its_line_alone(device, tmp_path):
    (corrupter := tmp_path / "corrupter.py").write_text(CORRUPTER)
    command = [corrupter, BENCHMARKS / "combine_arguments.py", "--hidden=512", "--tokens=16"]
    table = benchmark(*command, device=device, code=1, PYTHONPATH=BENCHMARKS)
    assert len(re.findall(r" 16 +[\d,]+ +[\d,]+ *$", table, re.MULTILINE)) == 7
    assert re.findall("WRONG: (.*)", table) == ["Buffer.combine, topk_weights changes the sums"]


if HAS_EP_INTERFACE:

    @on_each_device
    @pytest.mark.slow
    def test_transformers_implementations_agree(device):
        options = "--hidden=64", "--intermediate=32", "--experts=16", "--tokens=16", "--iterations=1"
        table = run_ferry("run", BENCHMARKS / "transformers_layer.py", *options, f"--device={device}").stdout
        assert len(re.findall(r"(?:training|decoding), \d+(?: +[\d,]+){3}", table)) == 4
