"""`MoE` under PyTorch's own wrappers, optimisers and clipping, with and without a mesh."""

import copy
import functools

import pytest
import torch
from torch.distributed._composable import replicate
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import ferry
import ferry.torch
from support.dense_moe import EXPERTS, HIDDEN, DenseMoE, seeded_moe
from support.meshes import (
    Model,
    adamw,
    assert_follows,
    batch_of,
    exchange_on,
    lone_state,
    mesh_of,
    one_process_curve,
    process_group,
    shard,
    train,
    with_fsdp,
)

pytestmark = [
    pytest.mark.one_node("training makes only calls that are tested across nodes"),
    pytest.mark.unsanitized("it is mostly Python"),
]

REPLICAS = ferry.Placement(EXPERTS, [[7, 0, 2, 4, 1, 0], [3, -1, 5, 6, 7]])


def fsdp_by_columns(me, model, mesh):
    shard(model.moe.experts, mesh["dp"], shard_placement_fn=lambda _: Shard(1))
    return shard(model, mesh_of(me, world=me.size))


def hsdp(me, model, mesh):
    shard(model.moe.experts, mesh["replicate", "dp"])
    return shard(model, mesh_of(me, replicate=2, shard=2))


def ignoring_experts(me, model, _):
    return shard(model, mesh_of(me, world=me.size), ignored_params=set(ferry.torch.expert_parameters(model)))


def ddp(_me, model, _mesh):
    return DistributedDataParallel(model)


def composable_ddp(_me, model, _mesh):
    return replicate(model)


SQUARE = {"dp": 2, "ep": 2}
WAYS = {
    "FSDP": (SQUARE, with_fsdp, {"steps": 50}),
    "FSDP with one copy": ({"dp": 1, "ep": 4}, with_fsdp, {"fused": True}),
    "FSDP by columns": (SQUARE, fsdp_by_columns, {"foreach": True}),
    "FSDP accumulating": (SQUARE, with_fsdp, {"micro_batches": 2, "clip": torch.nn.utils.clip_grad_norm_}),
    "FSDP with replicas": (SQUARE, with_fsdp, {"placement": REPLICAS}),
    "FSDP with overlap": (SQUARE, with_fsdp, {"overlap": True}),
    "HSDP": ({"replicate": 2, "dp": 1, "ep": 2}, hsdp, {"fused": True}),
    "FSDP ignoring the experts": ({"ep": 4}, ignoring_experts, {"foreach": True}),
    "FSDP ignoring their copies": (SQUARE, ignoring_experts, {"fused": True}),
    "DDP": (SQUARE, ddp, {"steps": 50, "foreach": True, "clip": torch.nn.utils.clip_grad_norm_}),
    "DDP accumulating, with replicas": (SQUARE, ddp, {"micro_batches": 2, "placement": REPLICAS, "fused": True}),
    "DDP with no mesh": (None, ddp, {"foreach": True, "clip": torch.nn.utils.clip_grad_norm_}),
    "replicate with no mesh": (None, composable_ddp, {}),
}


def following(me, store, way):
    sizes, wrap, options = WAYS[way]

    def given(*names):
        return {name: options[name] for name in names if name in options}

    with process_group(me, store):
        mesh = sizes and mesh_of(me, **sizes)
        with exchange_on(me, mesh, options.get("placement")) as ep:
            model = wrap(me, Model(seeded_moe(ep, mesh=mesh, **given("overlap"))).to(me.device), mesh)
            optimizer = adamw(model, **given("foreach", "fused"))
            steps = range(options.get("steps", 6))
            assert_follows(me, train(me, model, optimizer, steps, **given("clip", "micro_batches")))


@pytest.mark.parametrize("way", WAYS)
def test_loss_and_gradient_norm_follow_one_process(torch_ranks, tmp_path, way):
    torch_ranks.run(4, following, tmp_path / "store", way)


def replicas_with_no_mesh(me, store):
    with process_group(me, store), exchange_on(me, None, REPLICAS) as ep:
        model = ferry.torch.data_parallel(Model(seeded_moe(ep)).to(me.device))

        def sum_replicas():
            ferry.torch.sum_replica_gradients(ep, [each.grad for each in ferry.torch.expert_parameters(model)])

        assert_follows(me, train(me, model, adamw(model), range(6), after_backward=sum_replicas))


def test_clipping_counts_a_replicated_expert_once(torch_ranks, tmp_path):
    torch_ranks.run(2, replicas_with_no_mesh, tmp_path / "store")


def other_norms(me):
    placement = ferry.Placement(EXPERTS, [range(EXPERTS), []])
    with exchange_on(me, None, placement) as ep:
        layer, dense = seeded_moe(ep), DenseMoE(lone_state(me.device))
        x = torch.randn(5, HIDDEN)
        layer(x.to(me.device)).sum().backward()
        (2 * dense(x).sum()).backward()
        for norm_type in (1, 3, float("inf")):
            norm = ferry.torch.clip_grad_norm_(layer.experts.parameters(), float("inf"), norm_type)
            expected = torch.nn.utils.get_total_norm([dense.gate_up_proj.grad, dense.down_proj.grad], norm_type)
            assert norm.item() == pytest.approx(expected.item(), rel=1e-4)
        with pytest.raises(ferry.InvalidValue, match="norm_type is 0"):
            ferry.torch.clip_grad_norm_(layer.parameters(), 1, 0)
        layer.experts.down_proj.grad.fill_(float("nan"))
        with pytest.raises(RuntimeError, match="norm is nan"):
            ferry.torch.clip_grad_norm_(layer.parameters(), 1, error_if_nonfinite=True)


def test_other_norms_are_those_of_all_ranks_with_no_process_group(torch_ranks):
    torch_ranks.run(2, other_norms)


def scaling_the_loss(me, store, sizes):
    with process_group(me, store), exchange_on(me, mesh := sizes and mesh_of(me, **sizes)) as ep:
        model = DistributedDataParallel(Model(seeded_moe(ep, mesh=mesh)).to(me.device))
        optimizer, scaler = adamw(model), torch.amp.GradScaler(torch.device(me.device).type, init_scale=1024)
        scaler.scale(model(*batch_of(0, me.device, me.rank, me.size))).backward()
        if me.rank == 1:
            gradient = model.module.moe.experts.down_proj.grad
            (gradient.to_local() if mesh else gradient)[0] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 512
        optimizer.zero_grad()

        scaler.scale(model(*batch_of(0, me.device, me.rank, me.size))).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        assert norm == pytest.approx(one_process_curve(me.device, 50)[0, 1], rel=1e-3)


@pytest.mark.parametrize("sizes", [None, {"ep": 2}], ids=["no mesh", "mesh"])
def test_all_ranks_skip_a_step_in_which_one_has_an_infinite_gradient(torch_ranks, tmp_path, sizes):
    torch_ranks.run(2, scaling_the_loss, tmp_path / "store", sizes)


def in_mixed_precision(me, store):
    with process_group(me, store), exchange_on(me, mesh := mesh_of(me, **SQUARE)) as ep:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        model = with_fsdp(me, Model(seeded_moe(ep, mesh=mesh)).to(me.device), mesh, mp_policy=policy)
        dtypes = []
        model.moe.experts.register_forward_hook(lambda _module, _inputs, results: dtypes.append(results.dtype))
        assert_follows(me, train(me, model, adamw(model), range(4)), rtol=0.05)
        assert set(dtypes) == {torch.bfloat16}
        assert model.moe.experts.down_proj.dtype == torch.float32


def test_fsdp_may_compute_in_bfloat16(torch_ranks, tmp_path):
    torch_ranks.run(4, in_mixed_precision, tmp_path / "store")


def from_the_meta_device(me, store):
    router = functools.partial(ferry.torch.Router, HIDDEN, EXPERTS, 2, balance_bias=True)
    with process_group(me, store), exchange_on(me, mesh := mesh_of(me, **SQUARE), REPLICAS) as ep:
        with torch.device("meta"):
            assert all(each.is_meta for each in ferry.torch.MoE(ep, 8).parameters())
            layer = ferry.torch.MoE(ep, 8, mesh=mesh, router=router(), shared_experts=2)
        assert all(each.is_meta for each in layer.parameters())
        shard(layer.experts, mesh["dp"])
        shard(layer, mesh_of(me, world=me.size)).to_empty(device=me.device)
        torch.manual_seed(0)
        for module in layer.children():
            module.reset_parameters()
        torch.manual_seed(0)
        direct = ferry.torch.MoE(ep, 8, router=router(device=me.device), shared_experts=2)
        x = torch.randn(9, HIDDEN, device=me.device)
        assert isinstance(layer.experts.down_proj, DTensor)
        assert layer(x).equal(direct(x))


def test_a_layer_made_on_the_meta_device_gets_the_same_first_values(torch_ranks, tmp_path):
    torch_ranks.run(4, from_the_meta_device, tmp_path / "store")


def compiled(me, store):
    with process_group(me, store), exchange_on(me, mesh := mesh_of(me, ep=2)) as ep:
        model = Model(seeded_moe(ep, mesh=mesh)).to(me.device)
        model.compile(fullgraph=True, backend="aot_eager")
        assert_follows(me, train(me, wrapped := DistributedDataParallel(model), adamw(wrapped), range(2)))


@pytest.mark.slow
def test_a_layer_on_a_mesh_compiles(torch_ranks, tmp_path):
    torch_ranks.run(2, compiled, tmp_path / "store")


def wrapping_wrongly(me, store):
    with process_group(me, store), exchange_on(me, mesh := mesh_of(me, **SQUARE)) as ep:
        world = mesh_of(me, world=me.size)

        def model(**options):
            return Model(seeded_moe(ep, **options)).to(me.device)

        def refuses(words, function, *arguments, **options):
            with pytest.raises(ferry.InvalidValue, match=words):
                function(*arguments, **options)

        refuses("no mesh, so FSDP would mix.*MoE.mesh=", fully_shard, model(), mesh=world)
        refuses("no mesh, so FSDP would mix", fully_shard, copy.deepcopy(model()).moe.experts, mesh=mesh["dp"])
        refuses("are sums.*MoE.mesh=", ignoring_experts(me, model(), None), *batch_of(0, me.device))
        refuses("spread over 2 ranks, and process_group has 4.*DeviceMesh", DistributedDataParallel, model())
        refuses("spread over 2 ranks", DistributedDataParallel, model(mesh=mesh["ep"]))
        plain = model()
        refuses("ZeroRedundancyOptimizer would mix", ZeroRedundancyOptimizer, plain.parameters(), torch.optim.AdamW)
        refuses("FullyShardedDataParallel would mix", FullyShardedDataParallel, plain, device_id=me.device)
        cube = mesh_of(me, replicate=2, dp=1, ep=2)
        refuses("over 1 of their 2 copies", fully_shard, model(mesh=cube).moe.experts, mesh=cube["dp"])
        refuses("over ranks that hold different ones.*fully_shard.experts", fully_shard, model(mesh=mesh), mesh=world)
        refuses("hold different ones; pass ignored_params", fully_shard, model(mesh=mesh["ep"]), mesh=mesh["ep"])
        half, some = shard(model(mesh=mesh), mesh["dp"]), ignoring_experts(me, model(mesh=mesh["ep"]), None)
        refuses("over 2 ranks, and the experts serve 4", half, *batch_of(0, me.device))
        refuses("over 4 ranks, and the experts serve 2", some, *batch_of(0, me.device))
        shard(router := model().moe.router, world)
        refuses("are sums", seeded_moe(ep, router=router), torch.ones(1, HIDDEN, device=me.device))
        only_experts = model(mesh=mesh).requires_grad_(False)
        only_experts.moe.experts.requires_grad_()
        refuses("only the experts train", DistributedDataParallel, only_experts)

        refuses('name that of the experts "ep"', model, mesh=mesh_of(me, a=2, b=2))
        refuses("of 4 in the mesh's dimension of experts, and . of 2 in the exchange", model, mesh=world)
        with pytest.raises(ferry.InvalidType, match="mesh is a tuple"):
            model(mesh=(2, 2))


def test_what_would_train_wrongly_raises_on_every_rank(torch_ranks, tmp_path):
    torch_ranks.run(4, wrapping_wrongly, tmp_path / "store")
