"""`torch.distributed` among a pool's ranks, and a small training run to compare with one process's."""

import contextlib
import functools
import os

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import ferry
import ferry.torch
from support.dense_moe import EXPERTS, HIDDEN, TOPK, DenseMoE, seeded_moe

BATCH, SYMBOLS, MAX_NORM = 48, 32, 0.05


@functools.cache
def gather_without_coalescing():
    """Ranks that share a card cannot use NCCL, and gloo lacks the CUDA call that `DTensor` gathers with."""

    def all_gather_into_tensor(own, size, group):
        parts = [torch.empty_like(own) for _ in range(size)]
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        dist.all_gather(parts, own.contiguous(), group=group)
        return torch.cat(parts)

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", all_gather_into_tensor, "CUDA")
    return library


@contextlib.contextmanager
def process_group(me, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if me.on_gpu:
        gather_without_coalescing()
    # With a plain "gloo", a mesh would choose NCCL for CUDA tensors.
    backend = "cpu:gloo,cuda:gloo" if me.on_gpu else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=me.rank, world_size=me.size)
    try:
        yield
        me.barrier()
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it keeps meshes, which the next test's would equal


def mesh_of(me, **sizes):
    return init_device_mesh(torch.device(me.device).type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def exchange_on(me, mesh, placement=None):
    group = me.group if mesh is None else ferry.Group.from_torch(mesh.get_group("ep"))
    return ferry.Exchange(group, EXPERTS, HIDDEN, TOPK, device=me.device, timeout=60, placement=placement)


def shard(module, mesh, **options):
    fully_shard(module, mesh=mesh, **options)
    if mesh.device_type == "cuda":
        FSDPModule.set_force_sum_reduction_for_comms(module, True)  # gloo does not average CUDA tensors
    return module


def with_fsdp(me, model, mesh, **options):
    """As the docs say."""
    shard(model.moe.experts, mesh["dp"], **options)
    return shard(model, mesh_of(me, world=me.size), **options)


class Model(torch.nn.Module):
    """Learns a random map of symbols. It has no residual path, so all learning passes through the layer."""

    def __init__(self, moe):
        super().__init__()
        torch.manual_seed(1)
        self.embed, self.moe, self.head = torch.nn.Linear(SYMBOLS, HIDDEN), moe, torch.nn.Linear(HIDDEN, SYMBOLS)

    def forward(self, inputs, targets):
        return -(self.head(self.moe(self.embed(inputs))).log_softmax(-1) * targets).sum(-1).mean()


def lone_state(device):
    """The first values of every seeded layer on that kind of device, from an exchange of one rank."""
    with ferry.Exchange(ferry.Group(0, 1, lambda blob: [blob]), EXPERTS, HIDDEN, TOPK, device=device) as ep:
        return seeded_moe(ep).state_dict()


def batch_of(step, device, part=0, parts=1):
    answers = torch.randperm(SYMBOLS, generator=torch.Generator().manual_seed(0))
    symbols = torch.randint(SYMBOLS, (parts, BATCH // parts), generator=torch.Generator().manual_seed(step))[part]
    one_hot = torch.eye(SYMBOLS)
    return 8 * one_hot[symbols].to(device), one_hot[answers[symbols]].to(device)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, **options)


def train(me, model, optimizer, steps, clip=ferry.torch.clip_grad_norm_, micro_batches=1, after_backward=None):
    """[steps, 2]: the mean loss of all ranks, and the norm of the gradients."""
    curve = []
    for step in steps:
        total = 0
        for micro in range(micro_batches):
            if isinstance(model, FSDPModule):
                model.set_requires_gradient_sync(micro == micro_batches - 1)
            waits = micro < micro_batches - 1 and hasattr(model, "no_sync")
            with model.no_sync() if waits else contextlib.nullcontext():
                batch = batch_of(step, me.device, me.rank * micro_batches + micro, me.size * micro_batches)
                (loss := model(*batch) / micro_batches).backward()
            total += loss.item()
        if after_backward:
            after_backward()
        curve.append((total, clip(model.parameters(), MAX_NORM).item()))
        optimizer.step()
        optimizer.zero_grad()
    curves = np.array(me.share(curve))
    assert (curves[:, :, 1] == curves[0, :, 1]).all(), "the ranks' norms differ"
    return curves.mean(0)


@functools.cache
def one_process_curve(device, steps):
    """Plain PyTorch on the CPU."""
    model = Model(DenseMoE(lone_state(device)))
    optimizer, curve = adamw(model), []
    for step in range(steps):
        (loss := model(*batch_of(step, "cpu"))).backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norm for _, norm in curve) > MAX_NORM, "clipping must matter"
    return np.array(curve)


def assert_follows(me, curve, start=0, rtol=1e-3):
    np.testing.assert_allclose(curve, one_process_curve(me.device, 50)[start : start + len(curve)], rtol=rtol)
