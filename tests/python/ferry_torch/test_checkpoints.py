"""Saving and resuming a model and its optimiser with `torch.distributed.checkpoint`."""

import contextlib
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import ferry
import ferry.torch
from support.dense_moe import EXPERTS, HIDDEN, INTERMEDIATE, NAMES, DenseMoE, seeded_moe
from support.gradients import close
from support.meshes import (
    Model,
    adamw,
    assert_follows,
    exchange_on,
    lone_state,
    mesh_of,
    process_group,
    train,
    with_fsdp,
)

pytestmark = [
    pytest.mark.one_node("training makes only calls that are tested across nodes"),
    pytest.mark.unsanitized("it is mostly Python"),
]

SHUFFLED = ferry.Placement(EXPERTS, [[7, 0, -1, 2, 4, 1], [3, 5, 6]])
ONE_IS_EMPTY = ferry.Placement(EXPERTS, [[4, 3, 2, 1, 0], [], [5, 6, 7]])
REPLICAS = ferry.Placement(EXPERTS, [[7, 0, 2, 4, 1], [3, 0, 5, 6, 7]])
MIDDLE, END = 10, 20


@contextlib.contextmanager
def job(me, store, copies, placement=None, seed=0, wrapper="FSDP"):
    """With no mesh if `copies` is None."""
    with process_group(me, store):
        mesh = copies and mesh_of(me, dp=copies, ep=me.size // copies)
        with exchange_on(me, mesh, placement) as ep:
            model = Model(seeded_moe(ep, seed, mesh=mesh)).to(me.device)
            if mesh and wrapper == "FSDP":
                model = with_fsdp(me, model, mesh)
            else:  # otherwise it would sum in another order in its first step
                model = DistributedDataParallel(model, find_unused_parameters=True)
            yield model, adamw(model)


def state_of(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), states, strict=True))


def bits_of(model):
    local = [each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()]
    return b"".join(each.detach().cpu().numpy().tobytes() for each in local)


def saving(me, folder, copies, placement, wrapper, options):
    with job(me, folder / "store", copies, placement, wrapper=wrapper) as (model, optimizer):
        train(me, model, optimizer, range(MIDDLE))
        dcp.async_save(state_of(model, optimizer, **options), checkpoint_id=folder / "saved").result()
        return train(me, model, optimizer, range(MIDDLE, END)).tobytes(), bits_of(model)


def resuming(me, folder, name, copies, placement, wrapper, options):
    with job(me, folder / name, copies, placement, seed=5, wrapper=wrapper) as (model, optimizer):
        dcp.load(state := state_of(model, optimizer, **options), checkpoint_id=folder / "saved")
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **given, options=StateDictOptions(**options))
        assert_follows(me, curve := train(me, model, optimizer, range(MIDDLE, END)), MIDDLE)
        return curve.tobytes(), bits_of(model)


# The job that saves, and others that resume: the ranks, the copies of the experts and the placement.
RESUMES = {
    "mesh": ((4, 2, None), [(2, 1, None), (3, 1, None), (3, 3, None), (4, 2, REPLICAS), (3, 1, ONE_IS_EMPTY)]),
    "mesh with a placement": ((4, 2, SHUFFLED), [(2, 2, None), (2, 1, REPLICAS)]),
    "no mesh": ((4, None, None), [(2, None, SHUFFLED), (3, None, None), (3, None, ONE_IS_EMPTY), (1, None, None)]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "wrapper", "options"),
    [
        *((kind, "FSDP", {}) for kind in RESUMES),
        ("mesh with a placement", "DDP", {"flatten_optimizer_state_dict": True}),
    ],
)
def test_a_resume_is_exact_on_the_same_ranks_and_follows_on_others(torch_ranks, tmp_path, kind, wrapper, options):
    (ranks, *layout), others = RESUMES[kind]
    went_on = torch_ranks.run(ranks, saving, tmp_path, *layout, wrapper, options)
    assert torch_ranks.run(ranks, resuming, tmp_path, "same", *layout, wrapper, options) == went_on
    for at, (ranks, *layout) in enumerate(others):
        torch_ranks.run(ranks, resuming, tmp_path, f"other{at}", *layout, wrapper, options)


def own_files(me, store):
    with job(me, store, None) as (model, optimizer):
        train(me, model, optimizer, range(MIDDLE))
        by_expert, file = optimizer.state_dict(), io.BytesIO()
        by_seat = by_expert | {"state": dict(enumerate(optimizer.state[each] for each in model.parameters()))}
        torch.save((model.state_dict(), by_expert, by_seat), file)
        for form in (1, 2):  # the second is what the last release wrote
            saved = torch.load(io.BytesIO(file.getvalue()))
            model.load_state_dict(saved[0])
            (fresh := adamw(model)).load_state_dict(saved[form])
            assert_follows(me, train(me, model, fresh, range(MIDDLE, END)), MIDDLE)
        others = torch.load(io.BytesIO(me.share(file.getvalue())[1 - me.rank]))
        with pytest.raises(ferry.InvalidValue, match="state lacks expert"):
            optimizer.load_state_dict(others[1])


def test_each_rank_may_save_a_file_of_its_own(torch_ranks, tmp_path):
    torch_ranks.run(2, own_files, tmp_path / "store")


def released_format(me, folder):
    """Written by hand as the last release did: a key for each expert."""
    generator = torch.Generator().manual_seed(3)
    shapes = {"gate_up_proj": (2 * INTERMEDIATE, HIDDEN), "down_proj": (HIDDEN, INTERMEDIATE)}
    shapes = {f"experts.{expert}.{name}": shapes[name] for expert in range(EXPERTS) for name in NAMES}
    old = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    old["router.weight"] = torch.randn(EXPERTS, HIDDEN, generator=generator)
    x = torch.randn(7, HIDDEN, generator=generator)
    with process_group(me, folder / "store"), exchange_on(me, mesh := mesh_of(me, dp=2, ep=2), SHUFFLED) as ep:
        dcp.save(old, checkpoint_id=folder / "old")
        plain = seeded_moe(ep)
        dcp.load(state := plain.state_dict(), checkpoint_id=folder / "old")
        plain.load_state_dict(state)
        close(plain(x.to(me.device)), DenseMoE(old)(x))

        dcp_to_torch_save(folder / "old", folder / f"{me.rank}.pt")
        for state in (plain.state_dict(), torch.load(folder / f"{me.rank}.pt")):
            model = Model(seeded_moe(ep, mesh=mesh)).to(me.device)
            model.moe.load_state_dict(state)
            close(model.moe(x.to(me.device)), DenseMoE(old)(x))


def test_checkpoints_of_the_last_release_load_with_and_without_a_mesh(torch_ranks, tmp_path):
    torch_ranks.run(4, released_format, tmp_path)


def whole_state_dicts(me, folder):
    full, first = StateDictOptions(full_state_dict=True), lone_state(me.device)
    with job(me, folder / "placed", 2, SHUFFLED) as (model, _):
        whole = get_model_state_dict(model, options=full)
        assert whole["moe.experts.down_proj"].equal(DenseMoE(first).down_proj.to(me.device))
    for at, (placement, broadcasts) in enumerate([(None, True), (SHUFFLED, True), (REPLICAS, False)]):
        with job(me, folder / str(at), 2, placement, seed=5) as (model, optimizer):
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
            set_model_state_dict(model, {} if broadcasts and me.rank else dict(whole), options=options)
            assert_follows(me, train(me, model, optimizer, range(2)))
    with job(me, folder / "plain", None, seed=5) as (model, optimizer):
        set_model_state_dict(model, dict(whole), options=full)
        assert_follows(me, train(me, model, optimizer, range(2)))
        for get in (
            get_model_state_dict,
            lambda model, options: get_optimizer_state_dict(model, optimizer, options=options),
        ):
            with pytest.raises(ferry.InvalidValue, match="full_state_dict cannot gather"):
                get(model, options=full)
        model.module.moe.experts.requires_grad_(False)
        trained = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, ignore_frozen_params=True))
        assert [key for key in trained if key.startswith("moe.")] == ["moe.router.weight"]


def test_a_full_state_dict_has_every_expert_or_is_refused(torch_ranks, tmp_path):
    torch_ranks.run(4, whole_state_dicts, tmp_path)


def rebalancing(me, store):
    after = ferry.Placement(EXPERTS, [[3, 3, 6, 5, 1], [4, 7, 2, 0, -1]])
    with job(me, store, 2, REPLICAS) as (model, optimizer):
        train(me, model, optimizer, range(3))
        state = state_of(model, optimizer)
        model.moe.experts.unshard()  # as after a pass with no backward pass
        assert [len(each["exp_avg"]) for each in optimizer.state_dict()["state"].values()][3:5] == [EXPERTS] * 2
        model.moe.experts.reshard()
        model.moe.experts.exchange.place(after)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_follows(me, train(me, model, optimizer, range(3, 6)), 3)


def test_the_state_dicts_move_experts_on_a_mesh_to_a_new_placement(torch_ranks, tmp_path):
    torch_ranks.run(4, rebalancing, tmp_path / "store")
