"""The method of measurement, on made-up times: each call returns the microseconds that it stands for."""

import itertools

import numpy as np

import ferry
from ferry.bench.case import Case
from ferry.bench.driver import Driver, in_turns


class FakeGpu:
    """Starting a graph takes 100 us."""

    def time_each(self, call, count):
        return [call() for _ in range(count)]

    def replayable(self, call):
        return {length: lambda length=length: 100 + length * call() for length in (20, 100)}


def two_ranks(other=lambda values: values):
    """The driver of rank 0. `other` gives rank 1's values from rank 0's."""
    group = ferry.Group(0, 2, lambda own: [own, other(np.frombuffer(own)).tobytes()])
    driver = Driver(group, "cpu", warm_up_calls=2)
    driver.hardware = FakeGpu()
    return driver


def test_warm_ups_are_dropped_and_each_call_takes_the_slowest_rank():
    times = iter([900, 900, 1, 2, 3])
    assert two_ranks(np.flip).slowest(lambda: next(times), 3).tolist() == [3, 2, 3]


def test_the_variant_with_the_best_median_is_timed_afresh():
    uneven = itertools.chain([900, 900, 1, 1, 900], itertools.repeat(7))
    case = Case("call", "library", lambda: 5, bool, variants={"even": lambda: 5, "uneven": lambda: next(uneven)})
    assert two_ranks().time(case, count=2, tuning_calls=3).tolist() == [7, 7]
    assert case.chosen == "uneven"


def test_graphs_are_compared_by_the_time_of_one_call():
    case = Case("call", "library", lambda: 10, bool)
    assert two_ranks().time(case, count=1, tuning_calls=1, in_graph=True).tolist() == [11]
    assert case.chosen == "100 in a row"


def test_a_case_must_be_right_on_every_rank():
    case = Case("call", "library", lambda: 4, lambda got: got == 4)
    assert two_ranks().is_right(case)
    assert not two_ranks(np.zeros_like).is_right(case)


def test_runs_take_turns():
    clock = itertools.count()
    times = in_turns(dict.fromkeys("ab", clock.__next__), lambda run: run(), 3)
    assert times == {"a": [0, 2, 4], "b": [1, 3, 5]}
    assert two_ranks(np.flip).medians(times) == {"a": 4, "b": 5}
