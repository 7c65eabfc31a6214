"""`ferry balance`, and `ferry bench` on a user's files."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import ferry
from ferry.balance import load_placements
from ferry.bench.replay import Replay

pytestmark = pytest.mark.command

LOADS = [[90, 50, 10, 10], [10, 10, 10, 10]]
BENCH = "bench --hidden=128 --iterations=2 --no-baselines"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(ferry.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    Path("loads.csv").write_text("layer,e0,e1,e2,e3\n0,90,50,10,10\n1,10,10,10,10\n")
    Path("ids.csv").write_text("0,1\n0,-1\n0,0\n1,0\n")
    ferry.Placement(4, [[1, 0, -1], [2, 0, 3]]).save("placed.json")


def test_balance_writes_and_draws(run):
    printed = run("balance loads.csv -n 2 --spare 2 --plot ranks.svg")
    for placement, loads in zip(load_placements("ferry-placement.json"), LOADS, strict=True):
        assert placement.rank_loads(loads).tolist() == [sum(loads) / 2] * 2
    assert re.search(r"0 +1\.750 █{26} +1\.000 █{15}\n +1 +0\.250 █{4} +1\.000 █{15}\n", printed)
    assert "the busiest goes from 1.750 to 1.000 times the mean" in printed
    assert "before: up to 1.750" in Path("ranks.svg").read_text()


def test_balance_from_the_current_placement(run):
    run("balance loads.csv --seats 3,3 -o first.json")
    report = json.loads(run("balance loads.csv --current first.json -o second.json --json"))
    assert [layer["moves"] for layer in report["layers"]] == [0, 0]
    assert load_placements("second.json") == load_placements("first.json")


def test_balance_counts_recordings(run):
    report = json.loads(run("balance ids.csv ids.csv --axes tokens,topk --experts 4 -n 2 --json"))
    assert [layer["loads"] for layer in report["layers"]] == [[10, 4, 0, 0]]


def test_balance_without_a_rank(run):
    run("balance loads.csv --seats 2,2,2 -o first.json")
    printed = run("balance loads.csv --current first.json --without 1 -o second.json")
    assert [set(each.seats[1]) for each in load_placements("second.json")] == [{-1}] * 2
    assert re.search(r"On 2 ranks with 0 spare seats, the busiest goes from \S+ to 1.250 times", printed)


@pytest.mark.parametrize(("nodes", "together"), [("0,1,-1,1,0", [(0, 4), (1, 3)]), ("2 -n 4", [(0, 1), (2, 3)])])
def test_balance_keeps_groups_within_nodes(run, nodes, together):
    run(f"balance loads.csv --nodes {nodes} --groups 2 --seats 2")
    for placement in load_placements("ferry-placement.json"):
        held = [sorted({*placement.seats[first], *placement.seats[second]} - {-1}) for first, second in together]
        assert sorted(held) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("balance loads.csv -n 2 -o loads.csv", "would overwrite"),
        ("balance loads.csv -n 2 -o link.json", "would overwrite"),
        ("balance loads.csv --current placed.json -o placed.json", "would overwrite"),
        ("balance loads.csv -n 2 -o a.png --plot a.png", "would overwrite"),
        ("balance loads.csv -n 2 -o nowhere/a.json", "a folder that exists"),
        ("balance loads.csv -n 2 --plot a.txt", "end the name with"),
        ("balance loads.csv -n 2 --layer 2", "use 0 to 1"),
        ("balance loads.csv -n 2 --without 0", "2 seats are left for 4 experts"),
        ("balance loads.csv -n 2 --groups 2", "pass nodes too"),
        ("balance loads.csv -n 2 --spare 1 -o a.npz", "vLLM needs as many seats on every rank.*--seats 3"),
        ("balance loads.csv -n 2 --format sglang -o a.pt", "end the name with .json"),
        ("balance loads.csv placed.json -n 2", "placed.json: it is a placement"),
        ("balance loads.csv --current loads.csv", "not a placement file"),
        ("bench --recording placed.json", "it is a placement"),
        ("balance loads.csv -n 2 --axes steps,layers,experts", r"which is not \[steps,layers,experts\]"),
        ("balance missing.csv -n 2", "cannot read missing.csv"),
        ("bench --loads loads.csv", "holds 2 layers; choose one with --layer"),
        ("bench --loads loads.csv --recording ids.csv", "pass one of them"),
        ("bench --placement placed.json -n 3 --topk 2", "is for 2 ranks, not 3"),
        ("bench --placement placed.json --experts 8", "is for 4 experts, not 8"),
        ("bench --recording ids.csv --topk 1", "is top-2, not top-1"),
        ("bench --layer 1", "chooses from a file"),
    ],
)
def test_a_refusal_writes_nothing(run, command, words):
    Path("link.json").symlink_to("loads.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(ferry.InvalidValue, match=words):
        run(command)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_plot_without_matplotlib(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ferry.ResourceError, match="pip install matplotlib"):
        run("balance loads.csv -n 2 --plot a.png")


@pytest.mark.parametrize(
    ("loads", "chances"), [([45, 25, 0, 20, 10], [0.9, 0.5, 0, 0.4, 0.2]), ([96, 2, 1, 1], [1, 0.5, 0.25, 0.25])]
)
def test_tokens_choose_in_proportion_to_the_loads(loads, chances):
    ids = Replay(loads=np.array(loads, float)).choose_experts(tokens=4000, topk=2, seed=0, rank=0)
    assert (ids[:, 0] != ids[:, 1]).all()
    assert np.bincount(ids.ravel()) / 4000 == pytest.approx(chances, abs=0.025)


def test_bench_replays_loads_beside_a_placement(run):
    options = "--device=cpu --tokens=400 --topk=1 --loads loads.csv --layer 0 --placement placed.json --plot bench.svg"
    printed = run(f"{BENCH} {options}")
    assert len(re.findall(r"Ferry, placed .* ok", printed)) == 5
    blocks, placed = re.search(r"get ([\d.]+) times the mean in blocks, and ([\d.]+) times", printed).groups()
    assert [float(blocks), float(placed)] == pytest.approx([140 / 80, 95 / 80], abs=0.07)
    assert "Ferry, placed" in Path("bench.svg").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("style", ["--layout=expert", "--decode"])
def test_bench_replays_a_recording_with_holes_repeats_and_an_idle_rank(run, device, style):
    options = f"--device={device} {style} --tokens=128 --recording ids.csv --placement placed.json --json"
    report = json.loads(run(f"{BENCH} {options}"))
    assert all(each["correct"] for each in report["measurements"])
    slots = {each["library"]: each["rank_slots"] for each in report["measurements"]}
    assert slots["Ferry"] == [448, 0]
    assert slots["Ferry, placed"] == pytest.approx([128 + 160, 160], abs=6)
    assert "The recording's 4 tokens are repeated to make 256." in report["notes"]


def test_bench_passes_on_what_the_reader_of_a_recording_assumed(run):
    Path("ids.csv").write_text("0,1,2\n3,1,0\n2,3,1\n")
    assert "Each row of 0,1,2 is taken as pandas' header" in run(f"{BENCH} --device=cpu --tokens=1 --recording ids.csv")
