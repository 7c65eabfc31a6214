"""What vLLM, SGLang and TensorRT-LLM record, in the shapes that they save it."""

import base64
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import ferry
from ferry._files import MAX_FILE_BYTES
from ferry.balance import read_loads
from ferry.balance.recordings import read_recording
from ferry.cli.replay_options import read_replay

from test_load_files import lines, saved

# 200 tokens, of which layer 0 always chooses experts 0 and 1, and layer 1 experts 6 and 7.
ROUTED = np.tile([[0, 1], [6, 7]], (200, 1, 1))
ROUTED_LOADS = [[200, 200, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 200, 200]]

STEPS = np.array([[[0, 0, 0, 0], [5, 1, 1, 1], [2, 2, 4, 0]], [[0, 0, 0, 0], [3, 3, 0, 2], [0, 1, 6, 1]]], np.int32)
SEATS = torch.tensor([[0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 3, 3]])


def pt(value):
    return saved(lambda file: torch.save(value, file))


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def response(array):
    encoded = None if array is None else base64.b64encode(saved(np.save, array.astype(np.uint8))).decode()
    return {"id": "a", "choices": [{"text": "a\u2028b", "routed_experts": encoded}], "usage": {"total_tokens": 9}}


def routes(ids_name="topk_ids", layer_name="layer"):
    return [
        {"layer_type": "moe", "token_idx": token, layer_name: layer, ids_name: ids, "topk_weights": [0.75, 0.25]}
        for token, layers in enumerate(ROUTED.tolist())
        for layer, ids in enumerate(layers)
    ]


def passes(name, values):
    records = [{"forward_pass_id": n, "rank": 0, name: torch.tensor(each)} for n, each in enumerate(values)]
    return pt({"records": records, "last_physical_to_logical_map": SEATS})


ROUTINGS = {
    "npy": saved(np.save, ROUTED.astype(np.uint8)),
    "npy with the layers first": saved(np.save, ROUTED.swapaxes(0, 1)),
    "npz": saved(np.savez, routed_experts=ROUTED, token_ids=np.arange(200)),
    "a tensor": pt(torch.tensor(ROUTED)),
    "a tensor for each layer": pt(list(torch.tensor(ROUTED).unbind(1))),
    "safetensors": safetensors.numpy.save({"routed_experts": ROUTED}),
    "JSON lists": ROUTED.tolist(),
    "short requests as lists": [{"routed_experts": each.tolist()} for each in np.split(ROUTED, 200)],
    "a response": response(ROUTED),
    "responses": json_lines([response(ROUTED[:3]), response(None), {"response": {"body": response(ROUTED[3:])}}]),
    "a record for each token": json_lines([{"type": "meta", "layers_logged": [0, 1], "top_k": 2}, *routes()]),
    "records in an object": {"model": "m", "routes": routes("selected_experts", "layer_index")},
    "a record for each batch": json_lines(
        {"layer": n, "topk_ids": part[:, n].tolist()} for part in np.split(ROUTED, [0, 1, 50]) for n in (1, 0)
    ),
    "columns": saved(np.savez, layer=np.tile([0, 1], 200), topk_ids=ROUTED.reshape(-1, 2)),
}


@pytest.mark.parametrize("form", ROUTINGS)
def test_a_routing_is_counted_and_replayed(file, form):
    path = file(ROUTINGS[form])
    read = read_loads(path)
    assert read.layers.tolist() == ROUTED_LOADS
    assert "8 experts are assumed" in read.notes[-1]
    assert read_loads(path, experts=10).layers.tolist() == [[*row, 0, 0] for row in ROUTED_LOADS]
    assert np.array_equal(read_recording(path, None, []), ROUTED.swapaxes(0, 1))


@pytest.mark.parametrize("topk", [1, 2])
def test_a_dense_layer_has_no_load(file, topk):
    path = file(saved(np.save, np.concatenate([0 * ROUTED[:, :1], ROUTED[:, :, ::-1]], 1)[..., :topk]))
    assert read_loads(path).layers.sum(1).tolist() == [0, 200 * topk, 200 * topk]
    with pytest.raises(ferry.InvalidValue, match="no token in this layer"):
        read_replay(None, path, None, 0, experts=None, column=None)


def test_a_routing_of_some_layers_may_number_them(file):
    assert read_loads(file(saved(np.savez, routed_experts=ROUTED, layer_ids=[3, 5]))).layer_ids == [3, 5]
    read = read_loads(file({"layer_ids": [5, 3], "topk_ids": [[0], [1]]}))
    assert (read.layers.tolist(), read.layer_ids) == ([[0, 1], [1, 0]], [3, 5])


def test_a_routing_is_not_read_along_the_axes_of_loads(file):
    with pytest.raises(ferry.InvalidValue, match=r"it holds experts' ids.*drop --axes"):
        read_loads(file(ROUTINGS["npz"]), axes="steps,layers,experts")


def test_a_token_that_has_an_id_twice_does_not_make_loads_of_a_routing(file):
    ids = np.tile([[0, 1, 2], [5, 6, 7]], (200, 1, 1))
    ids[9, 1] = [5, 0, 0]
    with pytest.raises(ferry.InvalidValue, match="does it hold loads, or experts' ids"):
        read_loads(path := file(saved(np.save, ids)))
    assert read_loads(path, experts=8).layers[1].tolist() == [2, 0, 0, 0, 0, 200, 199, 199]


@pytest.mark.parametrize(("tokens", "experts"), [(500, None), (20, 256)])
def test_few_tokens_of_many_experts_are_not_taken_for_layers(file, tokens, experts):
    ids = np.random.default_rng(0).random((tokens, 256)).argsort()[:, :2]
    with pytest.raises(ferry.InvalidValue, match="are they tokens' experts"):
        read_loads(file(saved(np.save, ids)), experts=experts)


def test_three_tokens_of_a_deep_model_are_not_taken_for_layers(file):
    with pytest.raises(ferry.InvalidValue, match="which axis is the layers"):
        read_loads(file(saved(np.save, np.tile([0, 1], (3, 58, 1)))), experts=8)


def test_random_routings_and_loads_are_read_rightly_or_asked_about(file):
    rng, answered = np.random.default_rng(0), 0
    for _ in range(150):
        experts, topk, layers = rng.choice([4, 8, 32, 64]), rng.integers(2, 4), rng.choice([1, 2, 12, 48])
        tokens = rng.choice([6, 30, 300])
        ids = (rng.random((tokens, layers, experts)) * rng.random(experts)).argsort()[..., -topk:]
        counts = np.eye(experts, dtype=int)[ids].sum(2)
        steps = np.array([part.sum(0) for part in np.array_split(counts, 3)])
        array = [ids, ids.swapaxes(0, 1), steps][rng.integers(3)]
        try:
            read = read_loads(file(saved(np.save, array))).layers
        except ferry.InvalidValue as error:
            doubt = str(error)
        else:
            doubt, answered = "--axes", answered + 1
            assert np.pad(read, [(0, 0), (0, experts - read.shape[1])]).tolist() == counts.sum(0).tolist()
        assert "--axes" in doubt
    assert answered > 75


SQUARE = np.tile(np.arange(12).reshape(6, 2), (6, 1, 1))
SQUARE_LOADS = (6 * np.eye(6).repeat(2, 1)).tolist()


@pytest.mark.parametrize(
    ("content", "words", "axes", "expected"),
    [
        (saved(np.save, SQUARE), "does it hold loads, or experts' ids", "tokens,layers,topk", SQUARE_LOADS),
        ({"topk_ids": SQUARE.swapaxes(0, 1).tolist()}, "which axis is the layers", "layers,tokens,topk", SQUARE_LOADS),
        ([[[9, 1], [3, 7]], [[8, 2], [4, 6]]], "does it hold loads", "steps,layers,experts", [[17, 3], [7, 13]]),
        ([{"topk_ids": each} for each in ROUTED.tolist()], "what are the rows", "tokens,layers,topk", ROUTED_LOADS),
        ([{"topk_ids": [[0, 1]]}, {"topk_ids": [[1, 2]] * 2}], "what are the rows", "tokens,topk", [[1, 3, 2]]),
        ("id0,id1\n" + lines([[0, 1], [2, 1]] * 50), "are they tokens' experts", "tokens,topk", [[50, 100, 50]]),
        (saved(np.save, [[0, 1], [2, 1]] * 50), "or layers' loads", "layers,experts", [[0, 1], [2, 1]] * 50),
        ("id0,id1\n" + lines([[0, 1]] * 2000), "If its rows are tokens", "tokens,topk", [[2000, 2000]]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_axes_in_doubt_are_asked_for(file, content, words, axes, expected):
    with pytest.raises(ferry.InvalidValue, match=f"{words}.*--axes {axes}"):
        read_loads(file(content))
    assert read_loads(file(content), axes=axes).layers.tolist() == expected


def test_bench_asks_which_axis_is_the_layers(file):
    path, reading = file(saved(np.save, SQUARE)), {"experts": None, "column": None}
    with pytest.raises(ferry.InvalidValue, match="which axis is the layers"):
        read_replay(None, path, None, 1, **reading)
    assert read_replay(None, path, None, 1, **reading, axes="tokens,layers,topk")[0].ids.tolist() == [[2, 3]] * 6


def by_iteration(layers):
    return safetensors.numpy.save({f"{100 + n}_{layer}": STEPS[n, row] for n in (0, 1) for layer, row in layers})


COUNTS = {
    "SGLang's dump": (pt({"rank": 0, "logical_count": torch.tensor(STEPS), "average": None}), [0, 1, 2]),
    "SGLang's dump as JSON": ({"logical_count": STEPS.tolist(), "rank": 0}, [0, 1, 2]),
    "SGLang's dump, added up": ({"logical_count": STEPS.sum(0).tolist()}, [0, 1, 2]),
    "several of SGLang's dumps": (json_lines({"logical_count": [each]} for each in STEPS.tolist()), [0, 1, 2]),
    "steps in JSON": (STEPS.tolist(), None),
    "steps in bfloat16": (pt(torch.tensor(STEPS).bfloat16()), None),
    "tensors by layer": (pt({n + 4: torch.tensor(row) for n, row in enumerate(STEPS.sum(0))}), [4, 5, 6]),
    "TensorRT-LLM's": (by_iteration([(10, 2), (3, 0), (9, 1)]), [3, 9, 10]),
    "vLLM's": (saved(np.savez, counts_decode=STEPS[0], counts_prefill=STEPS[1], layer_ids=[1, 2, 4]), [1, 2, 4]),
    "named layers": (lines([f"model.layers.{n + 9}.mlp", *row] for n, row in enumerate(STEPS.sum(0))), [9, 10, 11]),
}


@pytest.mark.parametrize("form", COUNTS)
def test_counts(file, form):
    content, layer_ids = COUNTS[form]
    read = read_loads(file(content))
    assert (read.layers.tolist(), read.layer_ids) == (STEPS.sum(0).tolist(), layer_ids)


def test_one_of_vllms_counts(file):
    read = read_loads(file(COUNTS["vLLM's"][0]), column="counts_prefill")
    assert (read.layers.tolist(), read.layer_ids) == (STEPS[1].tolist(), [1, 2, 4])


def test_sglangs_passes_go_by_seat(file):
    counts = passes("global_physical_count", [[[1, 2, 3, 4, 5, 6]] * 2] * 2)
    assert read_loads(file(counts)).layers.tolist() == [[12, 16, 6, 8], [8, 6, 4, 24]]
    tokens = passes("topk_ids_of_layer", [[[[4, 2, -1]], [[0, 1, -1]]], [[[5, 0, -1]], [[3, 5, -1]]]])
    layers = [ids.tolist() for ids in read_recording(file(tokens), None, [])]
    assert layers == [[[0, 2, -1], [1, 0, -1]], [[3, 2, -1], [0, 3, -1]]]


def test_the_files_of_ranks_are_added_up_by_layer(file):
    read = read_loads([file(by_iteration([(3, 1), (4, 2)])), file(by_iteration([(4, 2), (7, 1)]))])
    assert (read.layers.tolist(), read.layer_ids) == ((STEPS.sum(0)[[1, 2, 1]] * [[1], [2], [1]]).tolist(), [3, 4, 7])
    assert sum("a file for each rank" in note for note in read.notes) == 1
    with pytest.raises(ferry.InvalidValue, match="pass files of the same model"):
        read_loads([file([1, 2]), file([1, 2, 3])])


def test_a_file_without_layer_numbers_takes_those_of_the_others(file):
    bare, third, fourth = file([1, 1, 1, 1]), file(by_iteration([(3, 1)])), file(by_iteration([(4, 1)]))
    assert read_loads([bare, third]).layer_ids == [3]
    with pytest.raises(ferry.InvalidValue, match="pass files of the same model"):
        read_loads([bare, third, fourth])


def doubled(times):
    return [1] if not times else [doubled(times - 1)] * 2


@pytest.mark.parametrize(
    "content",
    [
        pt({"loads": doubled(22)}),
        pt({"logical_count": torch.ones(1, dtype=torch.int8).expand(2**12, 8, 2**8)}),
        saved(np.savez_compressed, loads=np.zeros((2**12, 8, 2**8), np.int8)),
        safetensors.numpy.save({"logical_count": np.zeros((0, 2**25, 2**25))}),
        saved(np.savez, logical_count=np.zeros((0, 2**25, 2**25))),
    ],
    ids=["references", "strides", "compression", "empty safetensors", "empty npz"],
)
def test_a_small_file_cannot_stand_for_a_huge_one(file, content):
    with pytest.raises(ferry.InvalidValue, match="unpack to too many values"):
        read_loads(file(content))


@pytest.mark.parametrize("members", [{"format": "ferry-loads", "version": 1}, {}])
def test_numbers_are_not_padded_to_the_length_of_a_text(file, members):
    path = file(members | {"layers" if members else "logical_count": [["x" * 10_000, *[1] * 10_000]]})
    tracemalloc.start()
    try:
        with pytest.raises(ferry.InvalidValue, match="numbers"):
            read_loads(path)
        assert tracemalloc.get_traced_memory()[1] < MAX_FILE_BYTES + 2**24  # the buffer for the file, and little else
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        saved(np.savez, routed_experts=np.ones((1, 1025, 1), int)),
        saved(np.savez, layer=np.arange(1025), topk_ids=np.ones((1025, 1), int)),
    ],
    ids=["an axis", "labels"],
)
def test_a_recording_has_the_limit_on_layers_too(file, content):
    with pytest.raises(ferry.InvalidValue, match="1,025 layers, and the limit is 1024"):
        read_recording(file(content), None, [])


def test_a_bare_placement_is_remarked_on(file):
    assert "Is this a placement" in read_loads(file([[seat % 64 for seat in range(72)]] * 2)).notes[0]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_in_a_file_is_run(file, tmp_path):
    touches = Touches(tmp_path / "touched")
    for content in (pt({"logical_count": touches}), saved(np.savez, routed_experts=np.array([touches]))):
        with pytest.raises(ferry.InvalidValue, match=r"only running code could restore|no plain array"):
            read_loads(file(content))
    assert not touches.path.exists()


def test_pytorchs_files_need_a_pytorch_that_reads_them_safely(file, monkeypatch):
    path = file(pt(torch.ones(4)))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(ferry.ResourceError, match=r"PyTorch before 2\.6"):
        read_loads(path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ferry.ResourceError, match="needs PyTorch"):
        read_loads(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"physical_to_logical_map": SEATS.tolist()}, "it is a placement"),
        (pt({"physical_to_logical_map": SEATS}), "it is a placement"),
        (saved(np.savez, phys2log=SEATS, layer_ids=[0, 1], world_size=2), "it is a placement"),
        ("num_slots: 2\ninitial_global_assignments:\n  3: [0, 1]\n", "it is a placement"),
        ({"meta_info": {"routed_experts": base64.b64encode(ROUTED.tobytes()).decode()}}, "does not say its shape"),
        ({"routed_experts": "k05VTVBZ..."}, "not whole Base64"),
        ([response(ROUTED), response(ROUTED[:, :1])], "differ in their layers"),
        (json_lines(routes())[:-9], "line 400 is not whole JSON"),
        ([*routes(), {"topk_ids": [1, 2]}], "is not a layer's number"),
        ([*routes(), {"layer": 0, "topk_ids": [1]}], "rows of different lengths"),
        ([{"layer": 0, "topk_ids": [0.75, 0.25]}], "token 0 chose 0.75"),
        ([{"layer_ms": n, "topk_ids": [0, 1]} for n in (7, 9)], "'layer_ms'; name it layer if it is the layer"),
        (saved(np.savez, routed_experts=ROUTED, layer_ids=[3, 4, 5]), "for 2 layers"),
        ("1: 2\ninitial_global_assignments: {}", "it is a placement"),
        ({"logical_count": [[1, -1]]}, "is -1"),
        (safetensors.numpy.save({"7_3": STEPS[0]}), r"not \[experts\]"),
        (by_iteration([(3, 1)])[:-4], "cut short"),
        (pt(torch.ones(4))[:-4], "cut short"),
        (passes("global_physical_count", []), "no record with global_physical_count"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_records(file, content, words):
    with pytest.raises(ferry.InvalidValue, match=f"data.*{words}"):
        read_loads(file(content))


def test_counts_are_not_a_recording(file):
    with pytest.raises(ferry.InvalidValue, match="pass it to --loads"):
        read_recording(file({"logical_count": STEPS.tolist()}), None, [])
