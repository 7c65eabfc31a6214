"""Process groups that `torch.distributed` has no record of, as an engine makes when it scales elastically."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
import ferry.torch
from support import internals
from support.cases import prove_usable
from support.ranks import Rank

pytestmark = pytest.mark.one_node("it tests how a group is taken")


def gloo_backend(me, store):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        return dist.ProcessGroupGloo(store, me.rank, me.size, datetime.timedelta(seconds=60))


def handmade(me, store):
    group, kind = dist.ProcessGroup(store, me.rank, me.size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, gloo_backend(me, store))
    return group


def every_user(me, path, make, has_world):
    group = make(me, dist.FileStore(str(path), me.size))
    if has_world:
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        members = ferry.Group.from_torch(group)
        assert (members.rank, members.size, internals.as_group(group, "shard_experts").rank) == (me.rank, 2, me.rank)
        assert members.all_gather(b"\0 \xff" * me.rank) == [b"", b"\0 \xff"]
        assert members.all_gather(b"") == [b"", b""]
        with Rank(members, me.backend).exchange() as ep:
            prove_usable(me, ep)

        assert deep_ep.get_physical_domain_size(group) == deep_ep.get_logical_domain_size(group, False) == (1, 2)
        assert (deep_ep.Buffer(group).rank, deep_ep.HybridEPBuffer(group, 16, 2, 1).rank) == (me.rank, me.rank)
        buffer = deep_ep.EPBuffer(group, deep_ep.EPBuffer.get_buffer_size_hint(group, 2, 16), 2)
        x = torch.full((1, 16), 1 + me.rank, dtype=torch.bfloat16, device=me.device)
        rows, *_ = buffer.dispatch(x, torch.tensor([[0, 1]], device=me.device), num_experts=2)
        assert rows[:, 0].tolist() == [1, 2]
        me.barrier()
    finally:
        if has_world:
            dist.destroy_process_group()


@pytest.mark.parametrize(("make", "has_world"), [(handmade, True), (handmade, False), (gloo_backend, False)])
def test_every_api_takes_a_group_outside_the_registry(torch_ranks, tmp_path, make, has_world):
    torch_ranks.run(2, every_user, tmp_path / "store", make, has_world)


def data_parallel(me, path):
    group = handmade(me, dist.FileStore(str(path), me.size))
    with me.exchange() as ep:
        torch.manual_seed(0)
        layer = ferry.torch.MoE(ep, intermediate=8)
        x = torch.randn(2, 4, 16)[me.rank]
        (own,) = torch.autograd.grad(layer(x).sum(), layer.router.weight)
        model = ferry.torch.data_parallel(layer, process_group=group)
        model(x).sum().backward()
        torch.testing.assert_close(layer.router.weight.grad, sum(map(torch.tensor, me.share(own.tolist()))) / 2)
        me.barrier()


@pytest.mark.cpu
def test_data_parallel_takes_such_a_group_with_no_world(pools, tmp_path):
    pools["torch"].run(2, data_parallel, tmp_path / "store")
