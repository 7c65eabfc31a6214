"""`ferry.torch.MoE` in one process and in plain PyTorch: every expert takes every token."""

import torch

import ferry
import ferry.torch

EXPERTS, HIDDEN, INTERMEDIATE, TOPK = 8, 16, 8, 2
NAMES = ("gate_up_proj", "down_proj")


class DenseMoE(torch.nn.Module):
    def __init__(self, state, topk=TOPK):
        super().__init__()
        self.topk, self.router = topk, torch.nn.Parameter(state["router.weight"].float().cpu().clone())
        for name in NAMES:
            stacked = torch.stack([state[f"experts.{expert}.{name}"] for expert in range(len(self.router))])
            setattr(self, name, torch.nn.Parameter(stacked.float().cpu()))

    def forward(self, x, ids=None):
        probabilities = (x @ self.router.T).softmax(-1)
        ids = probabilities.topk(self.topk).indices if ids is None else ids
        chosen = probabilities * torch.zeros_like(probabilities).scatter(-1, ids, 1)
        gate, up = torch.einsum("...h,eih->...ei", x, self.gate_up_proj).chunk(2, -1)
        results = torch.einsum("...ei,ehi->...eh", gate * gate.sigmoid() * up, self.down_proj)
        return (results * (chosen / chosen.sum(-1, keepdim=True))[..., None]).sum(-2)


def seeded_moe(ep, seed=0, **options):
    torch.manual_seed(seed)
    return ferry.torch.MoE(ep, INTERMEDIATE, **options)


def whole_state(me, module):
    """All ranks' state dicts as one."""
    own = {key: value.float().cpu().numpy() for key, value in module.state_dict().items()}
    return {key: torch.from_numpy(value) for each in me.share(own) for key, value in each.items()}
