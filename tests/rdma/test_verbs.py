"""Calls, changes of members and puts, over RDMA verbs."""

import json
import os

import pytest
from soft_roce import PORT, sends_by_verbs

from comm.test_replacing import killed_and_replaced
from support.cases import Case, run_case
from support.commands import ROOT, run, run_ferry

MB = 10**6


@pytest.mark.parametrize("layout", ["rank", "expert", "padded"])
def test_a_round_trip_matches_the_reference(ranks, layout):
    case = Case(tokens=(150,) * 4, hidden=2048, topk=4, layout=layout, small_ring=True)
    with sends_by_verbs(6 * MB):  # three calls, each with some 560 rows of 4 kB for the other node
        ranks.run(4, run_case, case)


@pytest.mark.parametrize(("victim", "auto_mask"), [(0, False), (2, True)])
def test_a_killed_rank_is_masked_and_replaced(ranks, tmp_path, victim, auto_mask):
    with sends_by_verbs(2 * MB):
        names = ranks.run(4, killed_and_replaced, victim, auto_mask, tmp_path / "death", may_die={victim})
    assert names.pop(victim) is None
    assert len(set(names)) == 1


def test_the_doctor_checks_each_path():
    doctor = "-m", "ferry", "doctor", "--join", "--json", "--device=cpu", "--megabytes=1"
    with sends_by_verbs(5 * MB):
        job = run_ferry("run", "-n2", "--nodes=2", *doctor, FERRY_UCX_LIBRARY=os.environ["FERRY_UCX_LIBRARY"])
    report = json.loads(job.stdout)
    states = {finding["name"]: finding["state"] for finding in report["findings"]}
    assert states["rows"] == states["RDMA"] == "ok"
    assert [(rank["nic"], rank["nic_gbps"] > 0) for rank in report["ranks"]] == [(PORT, True)] * 2


def test_puts_need_no_emulation(tmp_path):
    """Only GPUs' exchanges use puts, so the C++ tests make them on host memory."""
    only_over_tcp = "*StoppedPeer*:*SlowPuts*:*OnlyEmulate*"  # a real put lands even if its target is stopped
    with sends_by_verbs(20 * MB):
        run(
            ROOT / "build/release/tests/cpp/ferry_tests",
            f"--gtest_filter=DirectRowsTest.*-{only_over_tcp}",
            f"--gtest_output=json:{tmp_path}/report.json",
            FERRY_TEST_NIC=PORT,
            FERRY_UCX_LIBRARY=os.environ["FERRY_UCX_LIBRARY"],
            UCX_RC_RETRY_COUNT=6,  # soft-RoCE takes the default, 7, to mean for ever; a NIC does not
        )
    (suite,) = json.loads((tmp_path / "report.json").read_text())["testsuites"]
    assert {test["result"] for test in suite["testsuite"]} == {"COMPLETED"}
