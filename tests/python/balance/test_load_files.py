"""Loads and recorded routings, as users save them."""

import io
import json
import pickle

import numpy as np
import pytest

import ferry
from ferry.balance import read_loads, save_loads
from ferry.balance.recordings import read_recording

ONE = [[1200, 35, 0, 410]]
THREE = [[1200, 35, 0, 410], [7, 8, 2500, 9], [60, 50, 40, 30]]
WIDE = "layer,e0,e1,e2,e3\n0,1200,35,0,410\n1,7,8,2500,9\n2,60,50,40,30\n"
LONG = [(layer, expert, load) for layer, row in enumerate(THREE) for expert, load in enumerate(row)]


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


FORMS = {
    "a column": ("1200\n35\n0\n410\n", ONE),
    "a row": ("1200, 35, 0, 410", ONE),
    "a named column": ("tokens\n1200\n35\n0\n410\n", ONE),
    "pairs": ("0,1200\n1,35\n2,0\n3,410\n", ONE),
    "pairs by load, without the idle": ("Expert ID,Count\n0,1200\n3,410\n1,35\n", ONE),
    "pairs from 1": ("expert,load\n1,1200\n2,35\n3,0\n4,410\n", ONE),
    "named experts": ("expert_3\t410\nexpert_0\t1200\nexpert_1\t35\nexpert_2\t0\n", ONE),
    "pairs from savetxt": (saved(np.savetxt, list(enumerate(ONE[0]))), ONE),
    "ids as floats": ([{"expert": float(n), "load": load} for n, load in enumerate(ONE[0])], ONE),
    "a Series": (",0\n0,1200\n1,35\n2,0\n3,410\n", ONE),
    "a sorted Series": (",count\n0,1200\n3,410\n1,35\n2,0\n", ONE),
    "steps": ("step,expert,load\n1,0,1000\n1,1,35\n1,2,0\n1,3,400\n2,0,200\n2,3,10\n", ONE),
    "decimal commas": ("expert;load\n0;1.200,0\n1;35,0\n2;0\n3;410,0\n", ONE),
    "thousands": ('expert,load\n0,"1,200.0"\n1,35\n2,0\n3,410\n', ONE),
    "thin spaces": ("1\u202f200\n35\n0\n410\n", ONE),
    "plain spaces": ("1 200\n35\n0\n410\n", ONE),
    "a matrix": (lines(THREE), THREE),
    "savetxt": (saved(np.savetxt, THREE, header="loads of run 7"), THREE),
    "savetxt with names": (saved(np.savetxt, LONG, "%d", header="layer expert load"), THREE),
    "savetxt with ranks": (saved(np.savetxt, [(0, *row) for row in LONG], header="rank layer expert n"), THREE),
    "a printed DataFrame": ("      0   1     2    3\n" + lines(((n, *r) for n, r in enumerate(THREE)), "  "), THREE),
    "wide": (WIDE, THREE),
    "a DataFrame": (WIDE.replace("layer", "").replace("e", ""), THREE),
    "a DataFrame without its index": ("0,1,2,3\n" + lines(THREE), THREE),
    "a DataFrame without its header": (WIDE.partition("\n")[2], THREE),
    "a pivot table": (WIDE.replace(",e", ","), THREE),
    "named layers": (lines([f"model.layers.{n}.mlp", *THREE[n - 9]] for n in (11, 9, 10)), THREE),
    "a column for each layer": ("expert,layer_0,layer_1,layer_2\n" + lines(zip(range(4), *THREE, strict=True)), THREE),
    "long": ("layer,expert,load\n" + lines(LONG[::-1]), THREE),
    "long without a header": (lines(LONG, "\t"), THREE),
    "long with an index": (",layer,expert,n\n" + lines((n, *row) for n, row in enumerate(LONG)), THREE),
    "Markdown": ("| expert | load |\n|---|---|\n| 0 | 1200 |\n| 1 | 35 |\n| 2 | 0 |\n| 3 | 410 |\n", ONE),
    "UTF-16": (WIDE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), THREE),
    "a BOM": (WIDE.encode("utf-8-sig"), THREE),
    "a report": (f"Läufe 2026,,,,\nSteps,500\n\n{WIDE},,,,\nTotal,1267,93,2540,449\n# By Jo\n", THREE),
    "totals on top": (WIDE.replace("\n", "\nTotal,1267,93,2540,449\n", 1), THREE),
    "a column of totals": ("e0,e1,e2,e3,Total\n1200,35,0,410,1645\n", ONE),
    "empty steps and remarks": ("step,e0,e1,e2,e3,remark\n" + lines(("", *row, "") for row in THREE), THREE),
    "rows that stop before the remarks": ("expert,load,remark\n0,1200,\n1,35\n2,0\n3,410\n", ONE),
    "a JSON list": (ONE[0], ONE),
    "JSON lists": (THREE, THREE),
    "a Counter": ({"3": 410, "0": 1200.0, "1": 35}, ONE),
    "JSON by layer": ({f"layer_{n}": row for n, row in enumerate(THREE)}, THREE),
    "JSON by layer and expert": ({n: dict(enumerate(row)) for n, row in enumerate(THREE)}, THREE),
    "JSON with other members": ({"model": "m", "top8": True, "expert_counts": THREE}, THREE),
    "JSON columns": ({"expert": dict(enumerate(range(4))), "load": dict(enumerate(ONE[0]))}, ONE),
    "JSON records": ([dict(zip(("layer", "expert", "tokens"), row, strict=True)) for row in LONG], THREE),
    "JSON lines": ("\n".join(json.dumps({"layer": n, "loads": row}) for n, row in enumerate(THREE)), THREE),
    "npy": (saved(np.save, np.array(ONE[0], ">i4")), ONE),
    "npy of steps": (saved(np.save, np.array([THREE, THREE]) / 2), THREE),
    "npz": (saved(np.savez_compressed, anything=THREE), THREE),
}


@pytest.mark.parametrize("form", FORMS)
def test_loads(file, form):
    content, expected = FORMS[form]
    assert read_loads(file(content)).layers.tolist() == expected


@pytest.mark.parametrize(
    ("content", "words", "options"),
    [
        ("expert;load\n0;1.200\n1;35\n2;0\n3;410\n", "line 2: 1.200 may have a decimal mark", {"decimal": "comma"}),
        ("expert,a,b\n0,1,1200\n1,1,35\n2,1,0\n3,1,410\n", "choose one with --column", {"column": "B"}),
        ("0\n1200\n35\n0\n410\n", "pass --experts 4 or --experts 5", {"experts": 4}),
        (saved(np.savez, a=[1], b=ONE), "choose one with --column", {"column": "b"}),
        ("expert,tokens,share\n0,1200,73%\n1,35,2%\n2,0,0%\n3,410,25%\n", "with --column", {"column": "tokens"}),
        ({"shape": [1, 4], "counts": ONE}, "choose one with --column", {"column": "counts"}),
        ([{"shape": [4], "counts": ONE[0]}], "choose one with --column", {"column": "counts"}),
    ],
)
def test_a_doubt_is_settled_by_the_option_that_the_message_names(file, content, words, options):
    with pytest.raises(ferry.InvalidValue, match=words):
        read_loads(file(content))
    assert read_loads(file(content), **options).layers.tolist() == ONE


def test_experts_in_rows(file):
    path = file(saved(np.save, np.array(THREE).T))
    with pytest.raises(ferry.InvalidValue, match="pass --transpose"):
        read_loads(path, experts=4)
    assert read_loads(path, experts=4, transpose=True).layers.tolist() == THREE


def test_what_is_taken_for_granted_is_said(file):
    read = read_loads(file("layer,expert,load\n3,0,5\n4,2,6\n"), experts=4)
    assert read.layers.tolist() == [[5, 0, 0, 0], [0, 0, 6, 0]]
    assert read.notes == [
        "2 of 4 experts are not listed, and are taken to have no load.",
        "The file's layers '3' to '4' are counted from 0.",
    ]
    assert read_loads(file(lines(LONG))).notes == [
        "There is no header, and the columns before column 3 are taken as ids."
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\n", "is empty"),
        ("expert,load\n", "holds no numbers"),
        (WIDE.replace("2500", "-1"), "line 3, column 4: '-1' is not a load"),
        (WIDE.replace("1200", "NaN"), "line 2, column 2: 'NaN' is not a load"),
        (WIDE.replace("1200", "many"), "line 2, column 2: 'many' is not a load"),
        (WIDE.replace("1200", ""), "line 2, column 2: '' is not a load"),
        ("load\nNaN\n1\n2\n3\n", "line 2, column 1: 'NaN' is not a load"),
        ("1\n2\nx\n3\n", "line 3, column 1: 'x' is not a load"),
        (WIDE[:-4], "line 4 has 4 cells, of 5"),
        ("5,NaN,7", "line 1, column 2: 'NaN' is not a load"),
        ("5,,7\n6,,8", "line 1, column 2: '' is not a load"),
        ("[null, 5, 7]", "'null' is not a load"),
        ("[5, true, 7]", "'true' is not a load"),
        ("e0,e1,e2\n5,7,\n", "line 2, column 3: '' is not a load"),
        ("expert,load\n#DIV/0!,5\n1,7\n2,9\n", "'#DIV/0!' is not an expert's id"),
        ("layer,expert,load\nNaN,0,5\n0,1,7\n", "'NaN' is not a layer's number"),
        ("layer,expert,load\n0,0,5\n,1,7\n", "'' is not a layer's number; give every row"),
        (WIDE + "By Jo,,,,\n", "line 5 has only 'By Jo'; remove it, or start it with #"),
        ("1 200\n3 500\n35\n", "line 3 has 1 cells, of 2"),
        (f"Läufe\n{WIDE}".encode("cp1252"), "not UTF-8; save it as CSV or JSON in UTF-8"),
        (WIDE.encode("utf-16-le"), "not UTF-8"),
        ({"columns": ["expert", "load"], "data": [[0, 5]]}, "save records"),
        ("expert,load\n0,1\n1,2\n0,3\n", "line 2 and line 4 give the load of the same expert"),
        ("expert,load\n0,1\n-1,2\n", "'-1' is not an expert's id"),
        ("expert,load\n0,1\n999999999,2\n", "1 to 4096 experts"),
        ("12,5\n7,25\n3,5\n9,75\n4,5\n", "2 columns and no header"),
        ("[[1, 2], [3]]", "entry 1 has 1 values"),
        ("expert,load\n,5\n,7\n", "'' is not an expert's id"),
        ("step,e0,e1\n,1,2\n1,3,4\n", "line 2 may be a header or data; fill in its first cell"),
        ("layer,expert,load\n,0,5\n,1,7\n", "'' is not a layer's number"),
        ("# run 7\n[[1, 2], [3, 4]]", "a comment before its JSON"),
        ('// run 7\r\n\r\n// by Jo\r\n{"loads": [1, 2]}', "a comment before its JSON"),
        ("/* run\n7 */ [1, 2]", "a comment before its JSON"),
        ("[1, 2", "starts like JSON"),
        ("[" * 100_000, "starts like JSON"),
        ({"format": "ferry-loads", "version": 2}, "upgrade Ferry"),
        ({"format": "ferry-placement"}, "it is a placement"),
        (pickle.dumps(ONE), "it is a pickle"),
        (saved(np.save, np.array([{}])), "holds no plain array"),
        (saved(np.save, THREE)[:-8], "cut short"),
        (saved(np.save, np.ones(4097)), "1 to 4096 experts"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_loads(file, content, words):
    with pytest.raises(ferry.InvalidValue, match=f"data.*{words}"):
        read_loads(file(content))


def test_ferrys_own_file(tmp_path):
    save_loads(path := tmp_path / "loads.json", [np.array(row) for row in THREE])
    assert json.loads(path.read_text()) == {"format": "ferry-loads", "version": 1, "layers": THREE}
    assert read_loads(path).layers.tolist() == THREE


IDS = [[6, 1, 2], [5, 3, -1], [7, 0, 4]]
TWO_LAYERS = [IDS * 50, IDS[::-1] * 50]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (saved(np.save, np.array(IDS, np.int16)), [IDS]),
        (saved(np.savetxt, IDS), [IDS]),
        (lines(IDS), [IDS]),
        (",0,1,2\n" + lines((n, *row) for n, row in enumerate(IDS)), [IDS]),
        ("token;layer;a;b;c;weight\n" + lines(((9, n, *row, 0.5) for row in IDS for n in (0, 1)), ";"), [IDS, IDS]),
        ([IDS, IDS[:1]], [IDS, IDS[:1]]),
        ({"topk_ids": IDS}, [IDS]),
        ([{"token": n, "experts": row} for n, row in enumerate(IDS)], [IDS]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_recordings(file, content, expected):
    notes = []
    assert [ids.tolist() for ids in read_recording(file(content), None, notes)] == expected
    assert not notes


@pytest.mark.parametrize("content", [saved(np.savez, ids=TWO_LAYERS), {"topk_ids": TWO_LAYERS}], ids=["npz", "JSON"])
def test_a_recording_says_which_axis_it_took_for_the_layers(file, content):
    notes = []
    assert [ids.tolist() for ids in read_recording(file(content), None, notes)] == TWO_LAYERS
    assert "[layers,tokens,topk]" in notes[0]


def test_a_recording_says_when_a_token_may_have_passed_for_a_header(file):
    tokens, notes = [[0, 1, 2], *IDS, [0, 1, 2]], []
    assert read_recording(file(lines(tokens)), None, notes)[0].tolist() == IDS
    assert "Each row of 0,1,2 is taken as pandas' header" in notes.pop()
    assert read_recording(file("id0,id1,id2\n" + lines(tokens)), None, notes)[0].tolist() == tokens
    assert not notes


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("3,4\n0.5,1\n", "line 2, column 1: '0.5' is not an expert's id"),
        ("a,b,remark\n3,4,checked\n", "line 2, column 3: 'checked' is not an expert's id; keep only whole numbers"),
        ("a,b,c\n3,,4\n5,,6\n", "line 2, column 2: '' is not an expert's id"),
        ("layer,a,b\n0,3,4\nNaN,1,2\n", "'NaN' is not a layer's number"),
        ({"0": IDS, "1": IDS}, "is not an expert's id"),
        ({"ids": [IDS], "shape": [1, 3, 3]}, "choose one with --column"),
        (saved(np.save, [[0.25]]), "token 0 chose 0.25"),
        ("3,4\n-2,1\n", "token 1 chose -2"),
        (saved(np.save, np.zeros((2, 33))), "33 ids a token"),
        (saved(np.save, [1, 2]), r"shape \(2,\)"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_recordings(file, content, words):
    with pytest.raises(ferry.InvalidValue, match=words):
        read_recording(file(content), None, [])
