"""`ferry bench` and `ferry sweep`, run as a user would run them."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.commands import at_startup, run_ferry

pytestmark = pytest.mark.command

OWN_DEEP_EP = Path(find_spec("deep_ep").origin).parent
TINY = ("--device=cpu", "--tokens=16", "--iterations=2")
CALLS = {"dispatch", "dispatch, route reused", "dispatch FP8", "combine", "round trip"}

FAILS_TO_DECODE_ON_TWO_RANKS = """
import os, ferry

def dispatch(self, *arguments, plain=ferry.Exchange.dispatch, **options):
    got = plain(self, *arguments, **options)  # first, so that rank 0 has got this far too
    if options["layout"] == "padded" and os.environ["WORLD_SIZE"] == "2":
        raise MemoryError
    return got

ferry.Exchange.dispatch = dispatch
"""

# Adds one to the last value that a collective gives.
CORRUPTS = """
import torch.distributed as dist

def corrupted(out, *arguments, plain=dist.{name}, **options):
    plain(out, *arguments, **options)
    out[-1, 0] += 1

dist.{name} = corrupted
"""


def bench(*arguments, **options):
    return json.loads(run_ferry("bench", "--json", *TINY, *arguments, **options).stdout)


def checks(report, library):
    return {each["call"]: each["correct"] for each in report["measurements"] if each["library"] == library}


def write_baseline(folder, corrupted=None):
    source = (Path(__file__).parents[1] / "support" / "fake_deep_ep.py").read_text()
    (folder / "deep_ep").mkdir()
    (folder / "deep_ep" / "__init__.py").write_text(f"{source}\nCORRUPTED = {corrupted!r}\n")
    return f"--peer={folder}"


class TestBench:
    @pytest.mark.parametrize(
        ("preset", "routing", "shape"),
        [
            ("deepseek-v3", "group-limited", [7168, 256, 8]),
            ("qwen3-235b", "skewed", [4096, 128, 8]),
            ("mixtral", "uniform", [4096, 8, 2]),
            ("gpt-oss", "uniform", [2880, 128, 4]),
        ],
    )
    @pytest.mark.slow
    def test_presets_and_routings(self, preset, routing, shape):
        report = bench(f"--preset={preset}", f"--routing={routing}", "--no-baselines")
        assert [report["settings"][name] for name in ("hidden", "experts", "topk", "routing")] == [*shape, routing]
        assert checks(report, "Ferry") == checks(report, "Ferry, arena") == dict.fromkeys(CALLS, True)
        floors = {each["call"]: each["floor_microseconds"] for each in report["measurements"]}
        assert floors["round trip"] == pytest.approx(floors["dispatch"] + floors["combine"])

    def test_the_bytes_that_crossed(self):
        report = bench("--ranks=3", "--hidden=256", "--experts=3", "--topk=3", "--no-baselines")
        crossed = {each["call"]: each["bytes_crossed"] for each in report["measurements"]}
        rows = 3 * 16 * 2  # every token goes to both other ranks
        assert crossed["dispatch"] == crossed["combine"] == rows * 512
        assert crossed["dispatch FP8"] == rows * (256 + 8)
        assert crossed["round trip"] == rows * 1024

    @pytest.mark.parametrize("layout", ["rank", "expert"])
    @pytest.mark.slow
    def test_the_baselines(self, layout):
        report = bench("--hidden=128", f"--layout={layout}")
        assert checks(report, "Ferry") == dict.fromkeys(CALLS, True)
        for library in ("all_to_all_single", "MPI_Alltoallv"):
            assert checks(report, library) == dict.fromkeys(("dispatch", "combine", "round trip"), True)
        assert checks(report, "all_gather, reduce_scatter") == ({"round trip": True} if layout == "rank" else {})

    @pytest.mark.parametrize("name", ["all_gather_into_tensor", "reduce_scatter_tensor"])
    @pytest.mark.slow
    def test_an_all_gather_with_one_wrong_value(self, tmp_path, name):
        variables = at_startup(tmp_path, CORRUPTS.format(name=name))
        report = bench("--hidden=128", "--experts=2", "--topk=2", "--nodes=2", code=1, **variables)
        wrong = [(each["library"], each["bytes_crossed"]) for each in report["measurements"] if not each["correct"]]
        assert wrong == [("all_gather, reduce_scatter", 2 * 16 * 512)]

    def test_in_focus_only_rows_to_and_from_rank_0_cross(self):
        shape = ("--setup=focus", "--ranks=3", "--hidden=4096", "--experts=3", "--topk=3", "--no-baselines")
        lines = {each["call"]: each for each in bench(*shape)["measurements"] if each["library"] == "Ferry"}
        assert lines["dispatch"]["bytes_crossed"] == (2 * 16 + 16 + 16) * 8192
        assert lines["dispatch"]["rank_slots"] == [3 * 16, 16, 16]
        assert all(each["correct"] for each in lines.values())
        table = run_ferry("bench", *TINY, *shape).stdout
        microseconds, rate = re.search(r"combine +Ferry +([\d,]+) +[\d,]+ +0.5 +([\d.]+) +ok", table).groups()
        assert float(rate) == pytest.approx(32 * 8192 / 1e3 / int(microseconds.replace(",", "")), rel=0.05, abs=0.05)

    @pytest.mark.parametrize(
        "more",
        [["--tokens=16,1"], ["--decode"], ["--api=elastic"], ["--api=elastic", "--layout=expert"], ["--api=hybrid"]],
        ids=" ".join,
    )
    @pytest.mark.slow
    def test_in_focus_the_other_ranks_may_have_few_tokens_or_none(self, more):
        shape = ("--setup=focus", "--ranks=3", "--hidden=128", "--experts=6", "--topk=2", "--no-baselines")
        report = bench(*shape, f"--peer={OWN_DEEP_EP}", *more)
        assert all(each["correct"] for each in report["measurements"])
        assert checks(report, "deep_ep")
        to_rank_0, *to_others = report["measurements"][1]["rank_slots"]
        assert sum(to_others) < 16 * 2 < to_rank_0 + sum(to_others) < 3 * 16 * 2

    def test_own_card_decodes_on_two_ranks_with_no_budget(self):
        report = bench("--setup=own-card", "--hidden=128")
        assert [report["settings"][name] for name in ("ranks", "experts", "decode", "sms")] == [2, 64, True, []]
        for line in ("rank layout, arena", "source layout", "source layout, buffer"):
            assert checks(report, f"Ferry, {line}")["round trip FP8"]

    def test_the_table_without_torch(self, without_torch):
        result = run_ferry("bench", *TINY, "--hidden=128", **without_torch)
        assert re.search(r"round trip +Ferry +[\d,]+ +[\d,]+ +[\d.]+ +ok", result.stdout)
        assert "No baselines: they permute with PyTorch" in result.stdout
        assert "Ferry: round trip" in result.stderr

    @pytest.mark.parametrize(("api", "calls"), [("buffer", 5), ("elastic", 4), ("hybrid", 4)])
    @pytest.mark.slow
    def test_ferry_as_its_own_baseline(self, api, calls):
        report = bench("--hidden=128", "--no-baselines", f"--peer={OWN_DEEP_EP}", f"--api={api}")
        assert not checks(report, "Ferry, deep_ep")
        assert list(checks(report, "deep_ep").values()) == [True] * calls

    @pytest.mark.parametrize(
        ("corrupted", "lines"),
        [("dispatch", ["dispatch", "dispatch, route reused"]), ("combine", ["combine", "round trip"])],
    )
    @pytest.mark.slow
    def test_a_baseline_with_one_wrong_value(self, tmp_path, corrupted, lines):
        baseline = write_baseline(tmp_path, corrupted)
        table = run_ferry("bench", *TINY, "--hidden=128", "--no-baselines", baseline, code=1).stdout
        # A call is named on the first of its four lines, and deep_ep has the last.
        assert re.findall(r"^ *(\S.*?)  +Ferry  (?:.* ok *\n){3} +deep_ep .* WRONG", table, re.MULTILINE) == lines
        assert len(re.findall(r"Ferry, deep_ep .* ok", table)) == len(CALLS)
        assert table.count("WRONG") == len(lines)

    @pytest.mark.slow
    def test_decoding(self, tmp_path):
        report = bench("--decode", "--hidden=128", "--experts=2", "--topk=2", "--tokens=5,1", write_baseline(tmp_path))
        lines = {(each["tokens"], each["call"], each["library"]): each for each in report["measurements"]}
        assert len(lines) == 1 + 2 * (4 * 8 + 6)  # the floor; then sizes, calls, libraries, and the other round trips
        assert all(line["correct"] for line in lines.values())
        assert lines[5, "round trip, cast to FP8", "Ferry"]["bytes_crossed"] == 2 * 5 * (128 + 4 + 256)
        assert lines[5, "combine", "deep_ep"]["window_bytes"] == 7_000_000

    @pytest.mark.parametrize(
        ("corrupted", "lines"),
        [("cast", ["dispatch, cast to FP8"]), ("combine", ["combine", "round trip, cast to FP8"])],
    )
    @pytest.mark.slow
    def test_decoding_beside_a_baseline_with_one_wrong_value(self, tmp_path, corrupted, lines):
        arguments = ["--decode", "--hidden=128", "--experts=2", "--topk=2", write_baseline(tmp_path, corrupted)]
        table = run_ferry("bench", *TINY, *arguments, code=1).stdout
        assert re.findall(r"^ *(\S.*?)  +Ferry  (?:.* ok *\n)+ +deep_ep .* WRONG", table, re.MULTILINE) == lines
        assert re.search(r"The latency floor, .* is [\d.]+ us.*\nFerry holds \d+ MB.*\ndeep_ep holds 7 MB", table)

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            (["--decode", "--layout=rank"], "times every layout"),
            (["--tokens=0"], "not a list of positive numbers"),
            (["--preset=gpt-7"], "deepseek-v3"),
            (["--experts=4", "--topk=5"], "cannot choose 5 of 4 experts"),
            (["--sms=16,many"], "not a list of positive numbers"),
            (["--peer={folder}"], "holds no deep_ep/__init__.py"),
            (["--peer={folder}", "--layout=expert"], "only the rank layout"),
            (["--beside-gemm"], "it times large batches on GPUs"),
            (["--flashinfer"], "it needs GPUs"),
            (["--setup=focus", "--placement={folder}"], "focus keeps the experts in blocks"),
            (["--api=elastic"], "name the peer with --peer"),
        ],
    )
    def test_bad_arguments(self, tmp_path, arguments, words):
        arguments = [argument.format(folder=tmp_path) for argument in arguments]
        assert words in run_ferry("bench", *TINY, *arguments, code=2).stderr

    @pytest.mark.gpu
    def test_a_limit_of_mps_that_would_make_the_sms_wrong_is_refused(self):
        refused = run_ferry("bench", "--device=cuda", code=2, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="12.5")
        assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in refused.stderr

    @pytest.mark.gpu
    @pytest.mark.slow
    def test_beside_products(self):
        report = bench("--device=cuda", "--ranks=2", "--hidden=128", "--beside-gemm")
        timed = {(each["library"], each["call"]): each["beside_gemm"] for each in report["measurements"]}
        assert {line for line, times in timed.items() if times} == {
            ("Ferry", "round trip"),
            ("Ferry, arena", "round trip"),
        }
        assert timed["Ferry", "round trip"].keys() == {"alone", "slowed_by", "both_later_by"}


class TestSweep:
    SHAPE = ("sweep", "--device=cpu", "--hidden=128", "--experts=2", "--topk=2", "--iterations=1")

    def test_every_shape_is_timed_and_checked(self):
        report = json.loads(run_ferry(*self.SHAPE, "--ranks=1,2", "--tokens=200,3", "--json").stdout)
        points = {(each["ranks"], each["routing"], each["tokens"], each["call"]): each for each in report["points"]}
        assert len(points) == 2 * 2 * (3 + 2)  # only the small batch is decoded
        assert all(each["correct"] for each in points.values())
        large = points[2, "skewed", 200, "dispatch"]
        assert large["rows"] == 400  # every token goes to both ranks
        assert 400 * 256 < large["peak_bytes"] < 2 * 400 * 256

    @pytest.mark.slow
    def test_a_baseline_with_one_wrong_value(self, tmp_path):
        picture = tmp_path / "ratios.svg"
        arguments = ["--tokens=3", "--routing=uniform", write_baseline(tmp_path, "combine"), f"--plot={picture}"]
        tables = run_ferry(*self.SHAPE, *arguments, code=1).stdout
        assert len(re.findall(r"2 +128 +uniform +[\d,]+ [\d.]+x deep_ep WRONG", tables)) == 3
        assert "Decoding round trip, 2 ranks" in picture.read_text()

    def test_a_failure_keeps_the_points_so_far_and_ends_the_sweep(self, tmp_path):
        variables = at_startup(tmp_path, FAILS_TO_DECODE_ON_TWO_RANKS)
        arguments = ["--ranks=2,1", "--tokens=3", "--routing=uniform", "--json"]
        report = json.loads(run_ferry(*self.SHAPE, *arguments, code=1, **variables).stdout)
        assert [(each["ranks"], each["call"]) for each in report["points"]] == [(2, "dispatch"), (2, "combine")]
        assert report["notes"] == ["The run ended early; the messages above say why."]

    @pytest.mark.parametrize(
        ("argument", "words"),
        [("--ranks=2,99", "holds at most 72"), ("--hidden=wide", "not a list"), ("--topk=3", "cannot choose 3 of 2")],
    )
    def test_bad_arguments(self, argument, words):
        assert words in run_ferry(*self.SHAPE, argument, code=2).stderr
