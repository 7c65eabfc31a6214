"""Whole training runs, checkpoints, and the examples."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ferry
import ferry.torch
from support.commands import ROOT, run
from support.dense_moe import EXPERTS, HIDDEN, TOPK, DenseMoE, seeded_moe, whole_state
from support.gradients import close
from support.meshes import SYMBOLS, Model, process_group

pytestmark = [
    pytest.mark.one_node("training makes only calls that are tested across nodes"),
    pytest.mark.unsanitized("it is mostly Python"),
]

EXAMPLES = ROOT / "examples"
STEPS, BATCH = 200, 64


def losses_of(model, device, rank=0, ranks=1):
    generator = torch.Generator().manual_seed(2)
    answers, one_hot = torch.randperm(SYMBOLS, generator=generator), torch.eye(SYMBOLS)
    # Adam would hide a gradient of the wrong scale.
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.15), []
    for symbols in torch.randint(SYMBOLS, (STEPS, ranks, BATCH // ranks), generator=generator)[:, rank]:
        loss = model(8 * one_hot[symbols].to(device), one_hot[answers[symbols]].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return np.array(losses)


def training_run(me, store):
    with process_group(me, store), me.exchange(EXPERTS, HIDDEN, TOPK) as ep:
        model = Model(seeded_moe(ep)).to(me.device)
        first = {key: value.numpy().copy() for key, value in whole_state(me, model.moe).items()}
        losses = losses_of(ferry.torch.data_parallel(model), me.device, me.rank, me.size)
        return first, losses, b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())


@pytest.mark.slow
def test_four_ranks_follow_one_process_for_200_steps_and_repeat_bit_for_bit(torch_ranks, tmp_path):
    first, second = (torch_ranks.run(4, training_run, tmp_path / name) for name in ("first", "second"))
    dense = DenseMoE({key: torch.from_numpy(value) for key, value in first[0][0].items()})
    expected = losses_of(Model(dense), "cpu")
    assert expected[-1] < expected[0] / 10
    np.testing.assert_allclose(np.mean([losses for _, losses, _ in first], axis=0), expected, rtol=1e-3)
    for (_, losses, weights), (_, losses_again, weights_again) in zip(first, second, strict=True):
        assert (losses.tobytes(), weights) == (losses_again.tobytes(), weights_again)


def wrapped_twice(me, store):
    with process_group(me, store), me.exchange(EXPERTS, HIDDEN, TOPK) as ep:
        layer, x = seeded_moe(ep), torch.ones(3, HIDDEN, device=me.device)
        dense = DenseMoE(whole_state(me, layer))
        dense(x.cpu()).sum().backward()
        for _ in range(2):
            wrapped = ferry.torch.data_parallel(layer)
        wrapped(x).sum().backward()
        close(layer.experts.down_proj.grad, dense.down_proj.grad.chunk(2)[me.rank])
        own = dist.new_subgroups(1)[0]
        with pytest.raises(ferry.InvalidValue, match="spread over 2 ranks, and process_group has 1"):
            ferry.torch.data_parallel(layer, process_group=own)


def test_data_parallel_averages_once_and_only_over_the_experts_ranks(torch_ranks, tmp_path):
    torch_ranks.run(2, wrapped_twice, tmp_path / "store")


def distributed_checkpoint(me, folder, saves):
    from torch.distributed import checkpoint

    placement = ferry.Placement.blocks(EXPERTS, me.size, spare=1)
    with process_group(me, folder / f"store{saves}"), me.exchange(EXPERTS, HIDDEN, TOPK, placement=placement) as ep:
        layer = seeded_moe(ep, seed=int(saves))
        state = layer.state_dict()
        (checkpoint.save if saves else checkpoint.load)(state, checkpoint_id=folder / "checkpoint")
        layer.load_state_dict(state)
        return layer(torch.ones(3, HIDDEN, device=me.device)).detach().cpu().numpy()


def test_a_distributed_checkpoint_loads_on_another_number_of_ranks(torch_ranks, tmp_path):
    saved = torch_ranks.run(2, distributed_checkpoint, tmp_path, True)
    loaded = torch_ranks.run(3, distributed_checkpoint, tmp_path, False)
    np.testing.assert_allclose(loaded[0], saved[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.command
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_training_example_learns_under_torchrun(device):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    printed = run(*torchrun, EXAMPLES / "train_moe.py", "--steps", 20, "--device", device).stdout
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.7 * first


def overlap_example(me):
    return runpy.run_path(EXAMPLES / "overlap.py")["compare"](me.group, me.device)


def test_the_overlap_example_matches_the_plain_layer(torch_ranks):
    for errors in torch_ranks.run(2, overlap_example):
        assert list(errors) == ["by hand", "overlap=True"]
        assert max(errors.values()) < (0.05 if torch_ranks.backend == "cuda" else 1e-5)
