"""Cards other than the one at hand: those with little shared memory, and code that was compiled for older ones."""

import os
import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import ferry
from support.cases import Case, World, assert_same_bits, prove_usable, run_case
from support.commands import ROOT
from support.faults import blames
from support.graphs import captured_and_replayed, runs_code_for_sm90
from support.reference import FP8

SMALLEST_CARD = 101_376  # an L40S, an A10 or an RTX card
FP32 = np.dtype(np.float32)

CASES = {
    "wide": Case(tokens=(64, 64), hidden=2048, dtype=FP32, room=256, max_tokens=128),
    "wide padded": Case(tokens=(64, 3), hidden=7168, topk=8, num_experts=64, layout="padded", cast="mxfp8", room=0),
    "wide rings": Case(tokens=(300, 40), hidden=8192, dtype=FP32, biases=2, max_tokens=0),
    "wide copies": Case(tokens=(300, 40), hidden=7168, layout="rank", max_tokens=0),
    "wide sums": Case(tokens=(300, 40), hidden=7168, topk=8, num_experts=16, max_tokens=0),
    "a retry": Case(tokens=(4, 300), hidden=4096, dtype=FP32, num_experts=4096, room=0, max_tokens=256),
    "many experts": Case(tokens=(9, 30), hidden=1024, dtype=FP32, topk=32, num_experts=4096, owners=(1,), room=0),
    "many scales": Case(tokens=(9, 30), hidden=1024, dtype=FP8, scale_words=1024, num_experts=256, room=0),
}


def with_shared_bytes(most):
    return mock.patch.dict(os.environ, FERRY_TEST_SHARED_BYTES=str(most))


def on_a_small_card(me, case):
    with with_shared_bytes(SMALLEST_CARD):
        run_case(me, case)


@pytest.mark.parametrize("name", CASES)
def test_calls_fit_the_smallest_card(cuda_ranks, name):
    cuda_ranks.run(2, on_a_small_card, CASES[name])


def too_little_on_one_rank(me):
    with with_shared_bytes(80_000 if me.rank == 1 else SMALLEST_CARD), me.exchange(num_experts=8) as ep:
        x, ids = me.put(np.ones((2, 16), np.float32)), me.put(np.zeros((2, 2), np.int32))
        kind = ferry.ResourceError if me.rank == 1 else ferry.PeerRefused
        with blames(kind, [1], "shared memory.*lower num_experts"):
            ep.dispatch(x, ids, num_experts=4096, capacity=8)
            ep.check()
        prove_usable(me, ep)


def test_a_launch_that_cannot_fit_is_refused_on_every_rank(cuda_ranks):
    cuda_ranks.run(2, too_little_on_one_rank)


def kernels_of_decoding(me):
    world = World(Case(tokens=(16, 5), hidden=7168, topk=8, num_experts=64, layout="padded", cast="fp8", room=0))
    x, ids, weights = (me.put(each[me.rank]) for each in (world.x, world.ids, world.weights))
    rows = me.put(world.grouped(me.rank, world.expert_rows(me.rank)))
    with me.exchange(64, 7168, 8, max_tokens=16) as ep:
        with captured_and_replayed() as kernels:
            got = ep.dispatch(x, ids, weights, layout="padded", cast="fp8", capacity=world.capacity)
            out = ep.combine(rows, got.route)
        ep.check()
        assert_same_bits("combined", me.get(out), world.combined(me.rank))
    most = int(os.environ.get("FERRY_TEST_SHARED_BYTES", 1 << 20))
    assert all(0 < kernel.shared_bytes <= most for kernel in kernels)
    return sorted((re.search(r"[a-z]+_[a-z]+_kernel", each.name)[0], each.starts_early) for each in kernels)


@pytest.mark.gpu
def test_decoding_takes_the_fast_kernels_and_dependent_launch_where_the_code_is_for_sm90(pools):
    is_sm90 = runs_code_for_sm90()
    kind = "fast" if is_sm90 else "slot"
    expected = [(f"{kind}_combine_kernel", is_sm90), (f"{kind}_dispatch_kernel", False)]
    assert pools["cuda"].run(2, kernels_of_decoding) == [expected, expected]


BULK_LOAD = """
#include "device/cuda/memory.cuh"
using namespace ferry::gpu;
__global__ void load(const std::byte* from) {
  extern __shared__ __align__(128) std::byte to[];
  bulk_load(to + 128, from, 1024, reinterpret_cast<ferry::u64*>(to), CachePolicy::of(L2Policy::kNormal));
}
"""


@pytest.mark.command
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc 12.8 or later")
def test_sm120_has_code_of_its_own_whose_bulk_loads_call_nothing(tmp_path):
    source, assembly = tmp_path / "load.cu", tmp_path / "load.cubin"
    source.write_text(BULK_LOAD)
    includes = f"-I{ROOT}/src", f"-I{ROOT}/include"
    subprocess.run(["nvcc", "-std=c++20", "-arch=sm_120", "-cubin", *includes, source, "-o", assembly], check=True)
    assert b"load" in assembly.read_bytes()
    assert b"__cuda_syscall" not in assembly.read_bytes()
    assert "120-real" in (ROOT / "cmake/cuda.cmake").read_text()
