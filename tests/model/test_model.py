"""Searches every state of the protocol's Promela models with Spin. See docs/protocol.md."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parent

# Each configuration is a model's name and its preprocessor switches.
CORRECT = [
    "calls STEPS=3 FAULTS=2",
    "calls STEPS=3 FAULTS=1 DEATH",
    "rows SCENARIO=dispatch_then_combine HOME_WARPS=2 DEATH",
    "rows SCENARIO=combine_then_dispatch HOME_WARPS=2 DEATH",
    "rows SCENARIO=direct_between_laps HOME_WARPS=2 DEATH",
    "rows SCENARIO=direct_between_laps CPU DEATH",
    "rows SCENARIO=expert_layout HOME_WARPS=2 DEATH",
    "rows SCENARIO=all_exposed DEATH",
    "rows SCENARIO=failed_step_between DEATH",
    "rows SCENARIO=any_route HOME_WARPS=2",
    "slots STEPS=4 FAULTS=1",
    "slots STEPS=3 FAULTS=0 DEATH",
    "views STEPS=4 FAULTS=0",
    "views STEPS=3 FAULTS=1",
    "views STEPS=3 FAULTS=0 DEATH",
]

CALLS = "calls STEPS=3 FAULTS=1"
MIXED = "rows SCENARIO=dispatch_then_combine"
EXPOSED = "rows SCENARIO=all_exposed"
TURNS = "rows SCENARIO=direct_between_laps HOME_WARPS=2"
SLOTS = "slots STEPS=3 FAULTS=0"
FAILING_SLOTS = "slots STEPS=3 FAULTS=1"
VIEWS = "views STEPS=3 FAULTS=0"

SEEDED_BUGS = [
    (f"{CALLS} BUG_NO_WAIT_BEFORE_PUBLISH", "headers_are_read_before_reuse"),
    (f"{CALLS} BUG_REFUSAL_COUNTS_AS_AGREED", "headers_are_read_before_reuse"),
    (f"{CALLS} BUG_ONE_HEADER_BUFFER", "headers_are_of_this_step"),
    (f"{CALLS} BUG_NO_SKIPPING", "calls_meet_their_counterparts"),
    (f"{CALLS} BUG_NO_DRAIN", "calls_meet_their_counterparts"),
    (f"{CALLS} DEATH BUG_NO_WATCHDOG", "no_survivor_is_stuck"),
    (f"{CALLS} DEATH BUG_ABORT_EVERY_STEP", "finished_steps_are_not_aborted"),
    (f"{MIXED} DEATH BUG_FINISHED_AT_PUBLISH", "no_survivor_is_stuck"),
    (f"{MIXED} DEATH BUG_WARP_HIDES_ABORT", "success_has_every_row"),
    (f"{MIXED} DEATH BUG_NO_WITHDRAWAL", "success_has_every_row"),
    (f"{MIXED} DEATH BUG_NO_CHECK", "success_has_every_row"),
    (f"{MIXED} DEATH BUG_CHECK_BEFORE_READS", "success_has_every_row"),
    (f"{EXPOSED} DEATH BUG_NO_CHECK_IN_DISPATCH", "success_has_every_row"),
    (f"{EXPOSED} DEATH BUG_LATER_WITHDRAWAL_COUNTS", "finished_steps_are_not_aborted"),
    (f"{MIXED} BUG_NO_WAIT_FOR_REPLY", "slots_are_read_before_reuse"),
    (f"{MIXED} BUG_NO_WAIT_FOR_INVITE", "slots_are_read_before_reuse"),
    (f"{MIXED} BUG_NO_WAIT_FOR_DONE", "tensors_are_touched_only_while_exposed"),
    (f"{MIXED} BUG_NO_EPOCH", "reads_get_their_item"),
    (f"{MIXED} BUG_EPOCH_FROM_OWN_RING", "signals_only_grow"),
    (f"{TURNS} BUG_NO_DISPATCH_TURN", "slots_are_read_before_reuse"),
    (f"{TURNS} BUG_NO_COMBINE_TURN", "slots_are_read_before_reuse"),
    ("rows SCENARIO=ring_smaller_than_a_sum", "no_survivor_is_stuck"),
    (f"{SLOTS} BUG_ONE_BANK", "banks_are_read_before_reuse"),
    (f"{SLOTS} BUG_NO_WAIT_FOR_CREDIT", "banks_are_read_before_reuse"),
    (f"{FAILING_SLOTS} BUG_DOOMED_STEP_WRITES", "banks_are_read_before_reuse"),
    (f"{FAILING_SLOTS} BUG_ROWS_BEFORE_HEADERS", "banks_are_read_before_reuse"),
    (f"{SLOTS} BUG_NO_WAIT_FOR_FLAGS", "receives_get_their_rows"),
    (f"{FAILING_SLOTS} BUG_OVERFLOW_KEEPS_BANK", "receives_get_their_metadata"),
    (f"{FAILING_SLOTS} BUG_FAILURE_USES_UP_BANK", "receives_get_their_metadata"),
    (f"{SLOTS} BUG_HEADERS_NOT_KEPT", "receives_get_their_headers"),
    (f"{SLOTS} BUG_NO_SETTLING", "headers_are_read_before_reuse"),
    (f"{FAILING_SLOTS} BUG_NEVER_DOOMED", "no_survivor_is_stuck"),
    (f"{SLOTS} BUG_NO_EARLY_RECEIVE", "no_survivor_is_stuck"),
    (f"{FAILING_SLOTS} BUG_OVERFLOW_GIVES_NO_CREDIT", "no_survivor_is_stuck"),
    (f"{SLOTS} BUG_DISCARD_GIVES_NO_CREDIT", "no_survivor_is_stuck"),
    ("slots STEPS=1 FAULTS=0 DEATH BUG_FINISHED_AT_PUBLISH", "no_survivor_is_stuck"),
    (f"{VIEWS} BUG_DISPATCH_NEVER_WAITS", "views_hold_until_the_next_call"),
    (f"{VIEWS} BUG_MESSAGE_IGNORES_VIEWS", "views_hold_until_the_next_call"),
    (f"{VIEWS} BUG_ANY_ROUTE_SERVES", "sums_get_their_results"),
    (f"{VIEWS} DEATH BUG_NO_CHECK", "sums_get_their_results"),
    (f"{VIEWS} DEATH BUG_ONLY_A_COMBINE_REVOKES", "sums_get_their_results"),
]


class Violation(Exception):
    """A search reached a state that breaks the property named."""


def run(folder, *command):
    if shutil.which(command[0]) is None:
        pytest.fail(f"{command[0]} is not on PATH; install Spin and gcc, as in `apt-get install spin gcc`")
    result = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def search(folder, configuration):
    """Returns only if the search saw every state and found no error."""
    model, *switches = configuration.split()
    for source in MODELS.glob("*.pml"):
        shutil.copy(source, folder)
    run(folder, "spin", "-a", *(f"-D{switch}" for switch in switches), f"{model}.pml")
    # Only the full searches of models other than rows.pml are long enough to repay the optimiser.
    options = ["-Og" if model != "rows" and configuration in CORRECT else "-O0"]
    if configuration not in CORRECT:
        # Compiling is most of a seeded bug's time, and checks of array bounds are up to a third of that.
        options.append("-DNOBOUNDCHECK")
    # Partial-order reduction is not sound with `provided` clauses. NOCOMP stores states whole, which is faster.
    run(folder, "gcc", "-w", *options, "-DSAFETY", "-DNOREDUCE", "-DNOCOMP", "-DMEMLIM=1024", "-o", "pan", "pan.c")
    # -E: warps and dead ranks stay blocked for good, so `Fate` judges end states in Spin's place.
    report = run(folder, str(folder / "pan"), "-E", "-n", "-w22", "-m10000")

    if violated := re.search(r"assertion violated (\w+) \(at depth", report):
        raise Violation(violated[1])
    assert "Full statespace search" in report, report
    assert re.search(r"errors: 0$", report, re.MULTILINE), report
    assert not re.search("depth too small|Search not completed|out of memory|MEMLIM bound", report), report


# Each of these takes several seconds, and a shorter search covers the same model.
LONG = (
    "slots STEPS=4 FAULTS=1",
    "rows SCENARIO=any_route HOME_WARPS=2",
    "views STEPS=4 FAULTS=0",
    "views STEPS=3 FAULTS=1",
)


@pytest.mark.parametrize(
    "configuration", [pytest.param(each, marks=[pytest.mark.slow] * (each in LONG)) for each in CORRECT]
)
def test_every_property_holds(tmp_path, configuration):
    search(tmp_path, configuration)


@pytest.mark.slow
@pytest.mark.parametrize(("configuration", "broken"), SEEDED_BUGS)
def test_seeded_bug_is_found(tmp_path, configuration, broken):
    with pytest.raises(Violation, match=f"^{broken}$"):
        search(tmp_path, f"{configuration} ONLY={broken}")
