"""The placements of vLLM, SGLang and TensorRT-LLM, read and written."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import ferry
from ferry import Placement
from ferry.balance import export_placements, read_placements
from ferry.cli.replay_options import read_replay

from test_engine_records import doubled, pt
from test_load_files import saved

MAPS = [[0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 3, 3]]
PLACED = [Placement(4, [row[:3], row[3:]]) for row in MAPS]
BY_LAYER = {10: MAPS[1], 9: MAPS[0]}
CONFIG = {"num_slots": 6, "initial_global_assignments": BY_LAYER}

FORMS = {
    "vLLM's": (saved(np.savez, note="", phys2log=MAPS[::-1], layer_ids=[10, 9], world_size=2), None, [9, 10]),
    "SGLang's": ({"physical_to_logical_map": MAPS}, 2, [0, 1]),
    "SGLang's as a tensor": (pt({"physical_to_logical_map": torch.tensor(MAPS)}), 2, [0, 1]),
    "TensorRT-LLM's": (yaml.safe_dump(CONFIG, default_flow_style=None), 2, [9, 10]),
    "TensorRT-LLM's with ep_size": (yaml.safe_dump(CONFIG | {"ep_size": 2}), None, [9, 10]),
    "TensorRT-LLM's as JSON": (CONFIG, 2, [9, 10]),
    "TensorRT-LLM's options, from Windows": (
        ("# mine\n" + yaml.safe_dump({"moe_config": {"load_balancer": CONFIG}})).replace("\n", "\r\n").encode("utf-16"),
        2,
        [9, 10],
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loads.csv").write_text("layer,e0,e1,e2,e3\n2,1,1,1,1\n3,0,9,0,0\n")


@pytest.mark.parametrize("form", FORMS)
def test_reading(file, form):
    content, ranks, layer_ids = FORMS[form]
    read = read_placements(file(content), ranks)
    assert (read.layers, read.layer_ids) == (PLACED, layer_ids)


@pytest.mark.parametrize(
    ("content", "ranks", "words"),
    [
        ({"physical_to_logical_map": MAPS}, None, "does not say how many ranks share its 6 seats; pass --ranks"),
        ({"physical_to_logical_map": MAPS}, 4, "do not divide among 4 ranks"),
        ({"physical_to_logical_map": [[0, 1], [1, 1]]}, 2, "layer 1: expert 0 has no seat"),
        ({"physical_to_logical_map": [0, 1]}, 2, "with a row for each layer"),
        ({"physical_to_logical_map": [[0.5, 1]]}, 2, "save integers"),
        ([{"physical_to_logical_map": MAPS}] * 2, 2, "holds 2 placements"),
        ({"logical_count": MAPS}, 2, "not a placement file"),
        (CONFIG | {"num_slots": 8}, 2, "num_slots is 8"),
        (saved(np.savez, phys2log=MAPS, layer_ids=[3, 3]), 2, "a number of its own"),
        ("initial_global_assignments: !!python/object/apply:list [[1]]", 2, "not plain YAML"),
        ("initial_global_assignments: !!bool maybe", 2, "not plain YAML"),
        ("a: &a {0: [0, 1]}\ninitial_global_assignments: {<<: *a}", 2, "not plain YAML"),
        (yaml.safe_dump({"initial_global_assignments": doubled(22)}), 2, "unpack to too many values"),
        ({"initial_global_assignments": {"1" * 5000: [0, 1]}}, 2, "pass an integer"),
        ({"physical_to_logical_map": [[0, 1]] * 1025}, 2, "the limit is 1024"),
        ("initial_global_assignments:\n  first: [0, 1]", 2, "'first'; pass an integer"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_placements(file, content, ranks, words):
    with pytest.raises(ferry.InvalidValue, match=f"data.*{words}"):
        read_placements(file(content), ranks)


def test_layers_may_share_a_row_in_yaml(file):
    content = yaml.safe_dump({"initial_global_assignments": dict.fromkeys([3, 4], MAPS[0])})
    assert "*id001" in content
    assert read_placements(file(content), 2).layers == [PLACED[0]] * 2


def test_bench_does_not_pair_different_layers():
    export_placements("in.npz", PLACED, "vllm", layer_ids=[3, 4])
    with pytest.raises(ferry.InvalidValue, match=r"layers from 3 to 4, and loads\.csv has others"):
        read_replay(Path("loads.csv"), None, Path("in.npz"), 0, experts=None)


def test_each_engine_gets_only_the_members_that_it_takes():
    for name, engine in (("a.npz", "vllm"), ("a.json", "sglang"), ("a.yaml", "tensorrt-llm")):
        export_placements(name, PLACED, engine, layer_ids=[1, 3])
    with np.load("a.npz") as arrays:
        written = {name: array.tolist() for name, array in arrays.items()}
    assert written == {"phys2log": MAPS, "layer_ids": [1, 3], "world_size": 2}
    dense = [0, 1, 2, 3, 0, 1]
    assert json.loads(Path("a.json").read_text()) == {"physical_to_logical_map": [dense, MAPS[0], dense, MAPS[1]]}
    assert yaml.safe_load(Path("a.yaml").read_text()) == {
        "num_slots": 6,
        "layer_updates_per_iter": 0,
        "initial_global_assignments": {1: MAPS[0], 3: MAPS[1]},
    }


@pytest.mark.parametrize(
    ("placements", "options", "words"),
    [
        ([Placement.blocks(2, 2, spare=1)], {}, "no empty seat, and rank 0 has one"),
        ([Placement.blocks(3, 2)], {}, "as many seats on every rank"),
        ([Placement(1, [[0], [0]], [[1], [2]])], {}, "equal shares"),
        ([Placement.blocks(2, 2), Placement.blocks(2, 1)], {}, "in every layer"),
        (PLACED, {"layer_ids": [3]}, "a number of its own"),
        (PLACED, {"engine": "other"}, "use one of 'vllm'"),
    ],
)
def test_what_an_engine_would_refuse_is_not_written(placements, options, words):
    with pytest.raises(ferry.InvalidValue, match=words):
        export_placements("a.npz", placements, **{"engine": "vllm"} | options)
    assert not Path("a.npz").exists()


@pytest.mark.command
class TestCommand:
    @pytest.mark.parametrize(
        ("options", "name", "layer_ids"),
        [
            ("-o a.npz", "a.npz", [2, 3]),
            ("-o a.YML --first-layer 5", "a.YML", [5, 6]),
            ("--format tensorrt-llm", "ferry-placement.yaml", [2, 3]),
            ("--format sglang", "ferry-placement.json", [0, 1, 2, 3]),
            ("--format ferry -o a.npz --equal-shares", "a.npz", None),
        ],
    )
    def test_a_plan_fills_every_seat_and_is_read_again(self, run, options, name, layer_ids):
        run(f"balance loads.csv -n 2 --spare 4 {options}")
        read = read_placements(name, 2)
        assert read.layer_ids == layer_ids
        assert all(-1 not in row for each in read.layers for row in each.seats)
        assert read.layers[-1].rank_loads([0, 9, 0, 0]).tolist() == [4.5, 4.5]
        report = json.loads(run(f"balance loads.csv -n 2 --current {name} {options} -o b.json --json"))
        assert not any(layer["moves"] for layer in report["layers"])

    def test_layers_are_paired_by_the_models_numbers(self, run):
        Path("in.json").write_text(json.dumps({"physical_to_logical_map": [*MAPS, *MAPS, MAPS[1]]}))
        printed = run("balance loads.csv -n 2 --current in.json --format sglang -o out.json")
        assert "3 of the 5 layers of in.json have no loads" in printed
        old, new = (read_placements(name, 2).layers for name in ("in.json", "out.json"))
        assert [before == after for before, after in zip(old, new, strict=True)] == [True, True, True, False, True]

    def test_dense_layers_need_no_place_in_the_current_placement(self, run):
        Path("counts.json").write_text(json.dumps({"logical_count": [[0] * 4, [1] * 4, [2] * 4]}))
        export_placements("in.npz", PLACED, "vllm", layer_ids=[1, 2])
        run("balance counts.json --current in.npz -o out.npz")
        assert read_placements("out.npz").layer_ids == [1, 2]

    @pytest.mark.parametrize(
        ("options", "words"), [("", "number the loads' layers with --first-layer"), ("--first-layer 0", "for layer 0")]
    )
    def test_layers_that_cannot_be_paired(self, run, options, words):
        np.save("bare.npy", np.ones((3, 4)))
        export_placements("in.npz", PLACED, "vllm", layer_ids=[1, 2])
        with pytest.raises(ferry.InvalidValue, match=words):
            run(f"balance bare.npy --current in.npz {options}")
        with pytest.raises(ferry.InvalidValue, match="pass files with the same layers"):
            read_replay(Path("bare.npy"), None, Path("in.npz"), 1, experts=None)

    def test_an_engines_one_layer_does_not_stand_for_others(self, run):
        export_placements("in.npz", PLACED[:1], "vllm", layer_ids=[3])
        with pytest.raises(ferry.InvalidValue, match="has loads for layer 2"):
            run("balance loads.csv --current in.npz")

    def test_dense_layers_that_are_skipped_twice_are_remarked_on(self, run):
        Path("counts.json").write_text(json.dumps({"logical_count": [[0] * 4, [1] * 4]}))
        assert "drop --first-layer" in run("balance counts.json -n 2 -o a.npz --first-layer 1")
        assert "drop --first-layer" not in run("balance loads.csv -n 2 -o a.npz --first-layer 1")

    def test_loads_without_layer_numbers_are_remarked_on(self, run):
        np.save("bare.npy", np.ones((3, 4)))
        assert "pass --first-layer" in run("balance bare.npy -n 2 -o a.npz")

    def test_a_change_of_format_is_remarked_on(self, run):
        export_placements("in.json", PLACED * 2, "sglang")
        assert "out.json is in Ferry's format" in run("balance loads.csv -n 2 --current in.json -o out.json")

    def test_an_engines_plan_has_only_the_ranks_that_stay(self, run):
        run("balance loads.csv -n 3 --spare 2 -o three.npz")
        assert "only the 2 ranks that stay" in run("balance loads.csv --current three.npz --without 1 -o two.npz")
        for old, new in zip(*(read_placements(name).layers for name in ("three.npz", "two.npz")), strict=True):
            assert (old.ranks, new.ranks) == (3, 2)
