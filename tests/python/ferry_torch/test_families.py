"""The MoE families of the installed transformers against one process. `FERRY_TEST_TRIALS=100` takes them all."""

import contextlib
import copy
import random

import pytest

from support.families import output_of, tiny, with_interface, without_interface
from support.ranks import trials

pytestmark = [
    pytest.mark.one_node("a model makes only ordinary calls, and each pool would import transformers again"),
    pytest.mark.unsanitized("it is mostly Python"),
]

SAMPLE = sorted(random.Random(0).sample(with_interface(), len(with_interface()))[: trials(10)])
# Between them they have biases, transposed weights, no gate and a norm after the experts.
UNUSUAL = [each for each in ("gpt_oss", "nemotron_h", "ergo") if each in with_interface()]


def like_one_process(me, family, folder):
    import torch

    import ferry.torch

    def loss_of(model, rank):
        ids = torch.randint(1, 64, (2 + rank, 8), generator=torch.Generator().manual_seed(rank)).to(me.device)
        out = output_of(model, ids)
        return out, (out * torch.linspace(-1, 1, out.numel(), device=me.device).view_as(out).cos()).mean()

    whole = tiny(family).to(me.device)
    model = ferry.torch.shard_experts(copy.deepcopy(whole), me.group, timeout=60)
    with contextlib.closing(model.sharding):
        out, loss = loss_of(model, me.rank)
        torch.testing.assert_close(out, loss_of(whole, me.rank)[0], rtol=1e-4, atol=1e-4)
        loss.backward()
        sum(loss_of(whole, rank)[1] for rank in range(me.size)).backward()
        gradients = {name: each.grad.cpu().numpy() for name, each in model.named_parameters() if each.grad is not None}
        experts, shared = set(ferry.torch.expert_parameters(model)), me.share(gradients)
        assert any(each.grad is not None and each.grad.any() for each in experts)
        for name, parameter in whole.named_parameters():
            if parameter.grad is not None:
                parts = [torch.from_numpy(each[name]) for each in shared if name in each]
                actual = torch.cat(parts) if model.get_parameter(name) in experts else sum(parts)
                error = (actual - parameter.grad.cpu()).abs().max()
                assert error <= 1e-7 + 1e-3 * parameter.grad.abs().max().cpu(), name
        model.sharding.save_pretrained(folder)

    loaded = ferry.torch.load_sharded(folder, me.group, timeout=60).to(me.device)
    with contextlib.closing(loaded.sharding), torch.no_grad():
        torch.testing.assert_close(loss_of(loaded, me.rank)[0], out, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", sorted({*SAMPLE, *UNUSUAL}))
def test_a_family_has_the_outputs_and_gradients_of_one_process_and_loads_in_parts(torch_ranks, tmp_path, family):
    torch_ranks.run(2, like_one_process, family, tmp_path)


def refused(me):
    import ferry.torch

    for family in without_interface():
        with pytest.raises(ferry.InvalidValue, match="transformers' experts interface"):
            ferry.torch.shard_experts(tiny(family), me.group)


@pytest.mark.cpu
def test_most_families_have_the_interface_and_the_rest_are_refused(pools):
    assert len(with_interface()) >= 45
    pools["torch"].run(1, refused)
