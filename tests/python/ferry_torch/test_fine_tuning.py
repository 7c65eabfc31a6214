"""Sharded transformers models under FSDP2, DDP, PEFT, `Trainer` and transformers' own expert parallelism."""

import contextlib
import functools
import os
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import ferry
import ferry.torch
from support.commands import ROOT, run
from support.families import HAS_EP_INTERFACE, tiny
from support.meshes import mesh_of, process_group, shard

pytestmark = [
    pytest.mark.one_node("a model makes only ordinary calls, and each pool would import transformers again"),
    pytest.mark.unsanitized("it is mostly Python"),
]

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# In each of these runs, no token is within 1e-5 of a tie between experts, which rounding would decide.
ADAPTERS = {
    "full": ("qwen3_moe", None),
    "LoRA on attention": ("granitemoe", {"target_modules": ["q_proj", "k_proj", "v_proj"]}),
    "LoRA on all": ("qwen3_moe", {"target_modules": "all-linear"}),
    "LoRA on transposed experts": ("gpt_oss", ON_EXPERTS),
}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def adapted(model, targets):
    if targets is None:
        return model
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, init_lora_weights=False, **targets))


def batch(me, step, part=0, parts=1):
    ids = torch.randint(1, 64, (parts, 12 // parts, 8), generator=torch.Generator().manual_seed(step))[part]
    return {"input_ids": ids.to(me.device), "labels": ids.to(me.device)}


def curve_of(me, model, part=0, parts=1):
    """Losses and norms. Adam would hide a gradient of the wrong scale."""
    optimizer, curve = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5), []
    for step in range(3):
        (loss := model(**batch(me, step, part, parts)).loss).backward()
        curve.append((loss.item(), ferry.torch.clip_grad_norm_(model.parameters(), 0.1).item()))
        optimizer.step()
        optimizer.zero_grad()
    return np.mean(me.share(curve), axis=0)


@torch.no_grad()
def logits(me, model):
    return model(**batch(me, 99)).logits


def training(me, folder, kind, on_mesh):
    family, targets = ADAPTERS[kind]
    whole = adapted(tiny(family).to(me.device), targets)
    expected = curve_of(me, whole)
    with process_group(me, folder / "store"):
        mesh = mesh_of(me, dp=2, ep=2) if on_mesh else None
        base = ferry.torch.shard_experts(tiny(family).to(me.device), mesh or me.group, timeout=60)
        with contextlib.closing(base.sharding):
            model = adapted(base, targets)
            if on_mesh:
                for experts in base.sharding.experts:
                    shard(experts, mesh["dp"])
            wrapped = shard(model, mesh_of(me, world=4)) if on_mesh else DistributedDataParallel(model)
            np.testing.assert_allclose(curve_of(me, wrapped, me.rank, me.size), expected, rtol=1e-3)
            close(logits(me, model), logits(me, whole))
            if on_mesh:
                generating_under_fsdp(me, model, whole)
            if targets is None:
                base.sharding.save_pretrained(folder / "saved")
                saved = type(whole).from_pretrained(folder / "saved").to(me.device)
                close(logits(me, saved), logits(me, whole))
            elif not on_mesh:
                using_the_adapter(me, folder, family, model, whole)


def generating_under_fsdp(me, model, whole):
    options = {"input_ids": batch(me, 0)["input_ids"][: me.rank], "max_new_tokens": 1 + me.rank}
    assert model.generate(**options).tolist() == (whole.generate(**options).tolist() if me.rank else [])
    with pytest.raises(ferry.InvalidValue, match="under FSDP"):
        model.sharding.uneven()
    for module in (each for each in model.modules() if isinstance(each, FSDPModule)):
        module.reshard()


def using_the_adapter(me, folder, family, model, whole):
    import peft

    expected = logits(me, whole)
    model.save_pretrained(folder / str(me.rank))
    close(logits(me, peft.PeftModel.from_pretrained(tiny(family).to(me.device), folder / str(me.rank))), expected)
    with model.disable_adapter():
        assert (logits(me, model) - expected).abs().max() > 0.01
    with model.sharding.uneven():  # rank 1 only serves
        if me.rank == 0:
            close(logits(me, model), expected)
    if any("experts.lora_A" in name for name, _ in model.named_parameters()):
        with pytest.raises([ferry.PeerRefused, ferry.InvalidValue][me.rank], match="other adapters"):  # noqa: PT012, SIM117
            with model.sharding.uneven():
                if me.rank == 0:
                    with model.disable_adapter():
                        logits(me, model)
    close(logits(me, model.merge_and_unload()), expected)


@pytest.mark.parametrize("on_mesh", [False, True], ids=["DDP", "FSDP"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_training_follows_one_process(torch_ranks, tmp_path, kind, on_mesh):
    torch_ranks.run(4 if on_mesh else 2, training, tmp_path, kind, on_mesh)


def adapters_reach_the_experts(_):
    names = [name for name, _ in adapted(tiny("qwen3_moe"), ADAPTERS["LoRA on all"][1]).named_parameters()]
    assert any("experts.lora_A" in name for name in names)


@pytest.mark.cpu
def test_lora_on_all_linear_layers_includes_the_experts(pools):
    pools["torch"].run(1, adapters_reach_the_experts)


def checkpointing(me, folder, saves):
    with process_group(me, folder / f"store{saves}"):
        model = ferry.torch.shard_experts(tiny("mixtral", seed=0 if saves else 1).to(me.device), me.group, timeout=60)
        with contextlib.closing(model.sharding):
            state = model.state_dict() if saves else get_model_state_dict(model)
            (dcp.save if saves else dcp.load)(state, checkpoint_id=folder / "saved")
            model.load_state_dict(state)
            close(logits(me, model), logits(me, tiny("mixtral").to(me.device)))
            with pytest.raises(ferry.InvalidValue, match="no mesh, so FSDP would mix"):
                fully_shard(model, mesh=mesh_of(me, world=me.size))


def test_a_distributed_checkpoint_has_every_expert_and_fsdp_needs_a_mesh(torch_ranks, tmp_path):
    torch_ranks.run(2, checkpointing, tmp_path, True)
    torch_ranks.run(3, checkpointing, tmp_path, False)


@contextlib.contextmanager
def as_under_torchrun(me, store):
    import accelerate

    place = {"RANK": me.rank, "LOCAL_RANK": 0 if me.on_gpu else me.rank, "WORLD_SIZE": me.size}
    place |= {"LOCAL_WORLD_SIZE": me.size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    with process_group(me, store), mock.patch.dict(os.environ, {name: str(each) for name, each in place.items()}):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer_curve(me, model, folder, ids, steps=3, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=len(ids) // me.size,
        logging_steps=1,
        use_cpu=not me.on_gpu,
        ddp_backend="gloo" if me.size > 1 else None,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        **{"save_strategy": "no", "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.1} | options,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": each, "labels": each} for each in ids]
    )
    trainer.train()
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


def under_trainer(me, folder, kind, way):
    import transformers

    family, targets = ADAPTERS[kind]
    with as_under_torchrun(me, folder / f"store {way}"):
        if way == "one process":
            (model := tiny(family)).save_pretrained(folder / "model")
        elif way == "shard_experts":
            model = ferry.torch.load_sharded(folder / "model", me.group, timeout=60)
        else:
            config = transformers.DistributedConfig(fsdp_size=4, ep_size=2, ep_implementation="ferry")
            model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)
        return trainer_curve(me, adapted(model, targets), folder / "out", batch(me, 0)["input_ids"].cpu())


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["full", "LoRA on all"])
def test_trainer_follows_one_process(pools, tmp_path, kind):
    [expected] = pools["torch"].run(1, under_trainer, tmp_path, kind, "one process")
    for ranks, way in [(2, "shard_experts"), *[(4, "ep_implementation")] * HAS_EP_INTERFACE]:
        for curve in pools["torch"].run(ranks, under_trainer, tmp_path, kind, way):
            np.testing.assert_allclose(curve, expected, rtol=2e-3)


def saving_from_one_rank(me, folder):
    import accelerate
    import peft

    ids, lora = batch(me, 0)["input_ids"], ADAPTERS["LoRA on all"][1]
    with as_under_torchrun(me, folder / "store"):
        model = ferry.torch.shard_experts(tiny("qwen3_moe"), me.group, timeout=60)
        with pytest.raises(ferry.InvalidValue, match="Trainer would save only rank 0's experts"):
            trainer_curve(me, model, folder / "full", ids, save_strategy="steps")
        accelerator = accelerate.Accelerator(cpu=True)
        wrapped = accelerator.prepare(model)
        for save in (accelerator.save_state, functools.partial(accelerator.save_model, wrapped)):
            with pytest.raises(ferry.InvalidValue, match="would write only rank 0's experts"):
                save(folder / "state")

        model.add_adapter(peft.LoraConfig(**lora))
        trainer_curve(me, model, folder / "lora", ids, save_strategy="steps")
        me.barrier()
        assert (folder / "lora" / "checkpoint-3" / "adapter_model.safetensors").exists()

        # Eight experts on three ranks are padded, and putting them in order would be collective.
        uneven = adapted(ferry.torch.shard_experts(tiny("qwen3_moe"), mesh_of(me, ep=3), timeout=60), lora)
        if me.rank == 0:
            uneven.save_pretrained(folder / "uneven")
        me.barrier()
        saved = peft.PeftModel.from_pretrained(tiny("qwen3_moe"), folder / "uneven")
        close(logits(me, uneven), logits(me, saved))


@pytest.mark.cpu
def test_one_rank_saves_a_whole_adapter_and_is_refused_the_experts(pools, tmp_path):
    pools["torch"].run(3, saving_from_one_rank, tmp_path)


def with_transformers_parallelism(me, folder, family, sizes, implementation):
    import transformers
    from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

    ExpertsInterface.register("another", grouped_mm_experts_forward)
    whole = tiny(family)
    if me.rank == 0:
        whole.save_pretrained(folder / "model")
    me.barrier()
    with as_under_torchrun(me, folder / "store"):
        config = transformers.DistributedConfig(**sizes, ep_implementation="ferry")
        model = type(whole).from_pretrained(
            folder / "model", distributed_config=config, experts_implementation=implementation
        )
        share = sizes.get("tp_size", 1)
        curve = curve_of(me, model, me.rank // share, me.size // share)
        np.testing.assert_allclose(curve, curve_of(me, whole), rtol=1e-3)
        with mock.patch.object(ferry.Exchange, "combine", autospec=True, side_effect=ferry.Exchange.combine) as calls:
            close(logits(me, model), logits(me, whole))
        assert calls.call_count == sum(name.endswith(".experts") for name, _ in model.named_modules())


def adapting_with_tensor_parallelism(me, folder):
    import transformers

    targets = ON_EXPERTS | {"target_modules": []}
    if me.rank == 0:
        tiny("qwen3_moe").save_pretrained(folder / "model")
    me.barrier()
    whole = adapted(tiny("qwen3_moe"), targets)
    with as_under_torchrun(me, folder / "store"):
        config = transformers.DistributedConfig(tp_size=2, ep_size=2, ep_implementation="ferry")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)
        for each in (model := adapted(model, targets), whole):
            each(**batch(me, 0)).loss.backward()
        for name, parameter in whole.named_parameters():
            if parameter.requires_grad:  # averaged as Trainer does
                mean = np.mean(me.share(model.get_parameter(name).grad.numpy()), axis=0)
                close(torch.from_numpy(mean), parameter.grad)


if HAS_EP_INTERFACE:

    @pytest.mark.cpu
    def test_an_adapter_has_its_whole_gradient_under_tensor_parallelism(pools, tmp_path):
        pools["torch"].run(2, adapting_with_tensor_parallelism, tmp_path)

    @pytest.mark.slow
    @pytest.mark.cpu
    @pytest.mark.parametrize(
        ("family", "sizes", "implementation"),
        [
            ("gpt_oss", {"fsdp_size": 4, "ep_size": 4}, None),
            ("mixtral", {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}, None),
            ("mixtral", {"fsdp_size": 4, "ep_size": 2}, "another"),
        ],
    )
    def test_ferry_is_an_ep_implementation(pools, tmp_path, family, sizes, implementation):
        pools["torch"].run(4, with_transformers_parallelism, tmp_path, family, sizes, implementation)


def save_with_tokenizer(_, folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    tiny("qwen3_moe").save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.command
def test_the_example_resumes_on_another_number_of_ranks(pools, tmp_path):
    pools["torch"].run(1, save_with_tokenizer, tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(f"w{n % 7 + 1}" for n in range(2000)))

    def losses(ranks, steps, out):
        torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks
        example = ROOT / "examples" / "finetune.py"
        options = "--model", tmp_path / "model", "--text", tmp_path / "text", "--length", 16, "--device", "cpu"
        printed = run(*torchrun, example, *options, "--steps", steps, "--out", tmp_path / out).stdout
        return [float(each) for each in re.findall(r"loss (\S+)", printed)]

    expected = losses(1, 6, "at once")
    assert expected[-1] < expected[0]
    np.testing.assert_allclose(losses(2, 3, "in two") + losses(3, 6, "in two"), expected, rtol=1e-3)
    assert (tmp_path / "in two" / "adapter" / "adapter_model.safetensors").exists()


def real_checkpoint(me, folder, name):
    import peft
    import transformers

    text = (ROOT / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :128].view(4, 32)
    with as_under_torchrun(me, folder / f"store{me.size}"):
        if me.size == 1:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        else:
            model = ferry.torch.load_sharded(name, me.group, dtype=torch.float32)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, **ON_EXPERTS))
        return trainer_curve(me, model, folder / "out", ids, optim="adamw_torch", learning_rate=3e-4, max_grad_norm=1)


if CHECKPOINT := os.environ.get("FERRY_TEST_CHECKPOINT"):  # gigabytes and minutes, so only on request

    @pytest.mark.cpu
    def test_a_real_checkpoint_keeps_its_loss_under_trainer_with_lora(pools, tmp_path):
        [expected] = pools["torch"].run(1, real_checkpoint, tmp_path, CHECKPOINT, seconds=280)
        pools["torch"].close()
        curve, _ = pools["torch"].run(2, real_checkpoint, tmp_path, CHECKPOINT, seconds=280)
        print("losses and norms of one process, and of two ranks:", expected, curve)
        np.testing.assert_allclose(curve, expected, rtol=2e-3)
