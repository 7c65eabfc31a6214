"""Sharded transformers models against unsharded ones. Only the ranks import transformers, which takes seconds."""

import contextlib
import copy
import gc
import os
import sys
import weakref
from unittest import mock

import pytest

import ferry
from support import commands

pytestmark = [
    pytest.mark.one_node("a model makes only ordinary calls, and each pool would import transformers again"),
    pytest.mark.unsanitized("it is mostly Python"),
]

VOCABULARY = 64
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,  # by default the experts would add next to nothing
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": 7, "num_experts_per_tok": 3},
    "granitemoe": {"num_local_experts": 6, "tie_word_embeddings": True, "embedding_multiplier": 0.5},
    "deepseek_v3": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}


def tiny(kind="mixtral", seed=0, **changes):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | ARCHITECTURES.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


@contextlib.contextmanager
def sharded(me, model):
    """A copy of `model`, sharded where it is and then moved to the rank's device."""
    import ferry.torch

    model = ferry.torch.shard_experts(copy.deepcopy(model), me.group, timeout=60).to(me.device)
    with contextlib.closing(model.sharding):
        yield model


@contextlib.contextmanager
def both(me, kind="mixtral", **changes):
    whole = tiny(kind, **changes)
    with sharded(me, whole) as model:
        yield whole.to(me.device), model


def prompts(me, rank=None):
    """Of another shape on each rank."""
    import torch

    rank = me.rank if rank is None else rank
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, VOCABULARY, (2 + rank, 9 - 2 * rank), generator=generator).to(me.device)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def logits(model, ids):
    import torch

    with torch.no_grad():
        return model(ids).logits.float()


def assert_close(actual, expected):
    import torch

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_generates_alike(whole, model, ids, max_new_tokens=4, **options):
    tokens = model.generate(ids, max_new_tokens=max_new_tokens, **options)
    assert tokens.tolist() == whole.generate(ids, max_new_tokens=max_new_tokens, **options).tolist()
    return tokens


def same_logits_and_tokens(me, kind):
    import torch

    ids = prompts(me)
    with torch.no_grad(), both(me, kind) as (whole, model):
        expected = logits(whole, ids)
        assert_close(logits(model, ids), expected)
        assert_generates_alike(whole, model, ids, max_new_tokens=3 + 4 * me.rank)

        wrong = copy.deepcopy(whole)
        for experts in experts_of(wrong):
            experts.down_proj.copy_(experts.down_proj.roll(1, 0))
        effect = (logits(wrong, ids) - expected).abs().median()
        assert effect > 0.1

        with torch.autocast(model.device.type, torch.bfloat16):
            assert 0 < (logits(model, ids) - expected).abs().median() < effect / 5

        # The median, because rounding may send the odd token to another expert.
        difference = logits(model.bfloat16(), ids) - logits(whole.bfloat16(), ids)
        assert difference.abs().median() < effect / 10


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_sharded_model_gives_the_logits_and_greedy_tokens_of_the_whole_one(torch_ranks, kind):
    torch_ranks.run(2, same_logits_and_tokens, kind)


def decoding_steps(me):
    import torch
    import transformers

    with torch.no_grad(), sharded(me, tiny().bfloat16()) as model:
        caches = [transformers.StaticCache(model.config, max_cache_len=32) for _ in range(2)]
        token = prompts(me)[:, :1].clone()

        def step(cache):
            return model(token, past_key_values=cache).logits

        for cache in caches:
            model(prompts(me), past_key_values=cache)
            step(cache)

        x = torch.randn(1 + me.rank, 1, 32, dtype=torch.bfloat16, device=me.device)
        for is_late in (False, True):  # the first time may load kernels, which waits
            torch.cuda.synchronize()
            me.barrier()
            me.delay(2 * is_late)
            for layer in model.model.layers:
                layer.mlp(x)
            is_waiting = not torch.cuda.current_stream().query()
        assert is_waiting, "the host has waited for the GPU"

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = step(caches[0])
        for _ in range(3):
            graph.replay()
            torch.testing.assert_close(replayed, expected := step(caches[1]), rtol=0.05, atol=0.05)
            token.copy_(expected.argmax(-1))
        model.sharding.exchange.check()


def test_a_decoding_step_never_waits_for_the_gpu_and_can_be_captured(cuda_ranks):
    cuda_ranks.run(2, decoding_steps)


def holds_only_its_own(me):
    import ferry.torch

    model = tiny().to(me.device)
    before = [(weakref.ref(each.down_proj), each.down_proj.detach().clone()) for each in experts_of(model)]
    assert ferry.torch.shard_experts(model, me.group) is model
    own = [[0, 1, 2], [3, 4]][me.rank]
    with contextlib.closing(model.sharding):
        assert model.sharding.local_experts == model.sharding.exchange.local_experts == own
    gc.collect(1)
    for experts, (whole, values) in zip(experts_of(model), before, strict=True):
        assert whole() is None
        assert experts.down_proj.equal(values[own])
    held = sum(each.untyped_storage().nbytes() for each in ferry.torch.expert_parameters(model))
    assert held == 2 * len(own) * 3 * 32 * 16 * 4  # layers, experts, matrices and their bytes
    with pytest.raises(ferry.InvalidValue, match="sharding is closed"):
        model.generate(prompts(me), max_new_tokens=1)


def test_a_rank_frees_the_experts_of_the_others(torch_ranks):
    torch_ranks.run(2, holds_only_its_own)


def finishing_apart(me, num_experts):
    import torch

    ids = prompts(me)
    with both(me, num_local_experts=num_experts) as (whole, model):
        ending = whole.generate(ids[:1], max_new_tokens=2)[0, -1].item()
        tokens = assert_generates_alike(whole, model, ids[:1], 8, eos_token_id=[ending, None][me.rank])
        assert tokens.shape[1] - ids.shape[1] in [(1, 2), (8,)][me.rank]

        assert_generates_alike(whole, model, ids, **[{"num_beams": 2}, {"use_cache": False}][me.rank])

        load = model.sharding.exchange.expert_load
        load[:] = 0
        if me.rank == 0:
            assert model.generate(input_ids=ids[:0], return_dict_in_generate=True).sequences.shape == (0, 9)
        else:
            assert_generates_alike(whole, model, ids, 3)
        rows = sum(me.share(int(load.sum())))
        assert rows == 3 * (7 + 2) * 2 * 2  # rank 1's batch, tokens, top-k and layers: rank 0 sent nothing

        assert model.generate(ids[:0]).shape == (0, ids.shape[1])

        with model.sharding.uneven():
            for _ in range(2 * me.rank):
                assert_close(model(ids).logits, logits(whole, ids))
                assert_generates_alike(whole, model, ids)
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("num_experts", [5, 2])
def test_ranks_finish_generating_at_different_steps(torch_ranks, num_experts):
    torch_ranks.run(2, finishing_apart, num_experts)


@contextlib.contextmanager
def failing(module, at_call, error=ZeroDivisionError):
    calls = iter(range(1, 1000))

    def fail(*_):
        if next(calls) == at_call:
            raise error("on purpose")

    with module.register_forward_pre_hook(fail):
        yield


def one_rank_raises(me):
    import torch

    ids = prompts(me)
    with both(me) as (whole, model):
        layers = model.model.layers
        for place in (layers[0], layers[1], model.lm_head):  # before, between and after the layers' experts
            if me.rank == 0:
                with failing(place, at_call=2), pytest.raises(ZeroDivisionError):
                    model.generate(ids, max_new_tokens=4)
            else:
                assert_generates_alike(whole, model, ids)

        with model.sharding.uneven():
            if me.rank == 0:
                with pytest.raises(ValueError, match="no_such_option"):
                    model.generate(ids, no_such_option=1, max_new_tokens=1)
                with failing(layers[1], at_call=1), pytest.raises(ZeroDivisionError):
                    model(ids)
            assert_generates_alike(whole, model, ids)

        # Without rank 0's experts nobody has a result.
        with mock.patch("torch.mm", side_effect=ZeroDivisionError) if me.rank == 0 else contextlib.nullcontext():  # noqa: SIM117
            with pytest.raises([ZeroDivisionError, ferry.PeerRefused][me.rank]):
                model.generate(ids, max_new_tokens=4)
        assert_generates_alike(whole, model, ids)

        for place, part in (model.model.embed_tokens, model), (layers[1], model), (layers[1], model.model):
            with failing(place, at_call=1) if me.rank == 0 else contextlib.nullcontext():  # noqa: SIM117
                with (
                    pytest.raises(ferry.PeerRefused, match="ZeroDivision")
                    if me.rank
                    else pytest.raises(ZeroDivisionError)
                ):
                    part(ids)
        if me.rank == 0:  # after the last experts, where nobody waits
            with failing(model.lm_head, at_call=1), pytest.raises(ZeroDivisionError):
                model(ids)
        else:
            model(ids)
        assert_close(logits(model, ids), logits(whole, ids))

        if me.rank == 0:
            with failing(layers[1], at_call=1), pytest.raises(ZeroDivisionError), torch.no_grad():
                model.model.forward(ids)  # which runs no hook
        with pytest.raises(ferry.Mismatch):  # and not the results of another layer's experts
            logits(model, ids)
        assert_close(logits(model, ids), logits(whole, ids))

        with failing(layers[0], at_call=2, error=KeyboardInterrupt) if me.rank == 0 else contextlib.nullcontext():  # noqa: SIM117
            with pytest.raises([KeyboardInterrupt, ferry.PeerLost][me.rank]):
                model.generate(ids, max_new_tokens=4)


def test_an_error_on_one_rank_leaves_no_other_waiting(torch_ranks):
    torch_ranks.run(2, one_rank_raises)


def same_gradients(me, kind, checkpointing, changes):
    import torch

    with both(me, kind, **changes) as (whole, model):
        model.train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(prompts(me), labels=prompts(me)).loss.backward()
        for rank in range(me.size):
            whole.train()(prompts(me, rank), labels=prompts(me, rank)).loss.backward()

        gradients = {name: each.grad for name, each in model.named_parameters()}
        shared = me.share({name: gradient.cpu().numpy() for name, gradient in gradients.items()})
        for name, parameter in whole.named_parameters():
            assert parameter.grad.abs().max() > 0 or not name.endswith("down_proj")
            if ".experts." in name:
                assert_close(gradients[name], parameter.grad[model.sharding.local_experts])
            else:
                assert_close(torch.from_numpy(sum(each[name] for each in shared)), parameter.grad.cpu())


@pytest.mark.parametrize(
    ("kind", "checkpointing", "changes"),
    [
        *((kind, False, {}) for kind in ARCHITECTURES),
        ("mixtral", True, {}),
        ("olmoe", False, {"num_experts": 1, "num_experts_per_tok": 1}),  # rank 1 has no expert
    ],
    ids=[*ARCHITECTURES, "checkpointing", "more ranks than experts"],
)
def test_gradients_are_those_of_all_ranks_losses(torch_ranks, kind, checkpointing, changes):
    torch_ranks.run(2, same_gradients, kind, checkpointing, changes)


def under_ddp(me, folder, is_plain):
    import torch
    import torch.distributed as dist

    import ferry.torch

    whole = tiny().to(me.device)
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=me.rank, world_size=me.size)
    try:
        model = ferry.torch.shard_experts(copy.deepcopy(whole), dist.group.WORLD)
        with contextlib.closing(model.sharding):
            wrapped = (torch.nn.parallel.DistributedDataParallel if is_plain else ferry.torch.data_parallel)(model)
            wrapped(prompts(me), labels=prompts(me)).loss.backward()
    finally:
        dist.destroy_process_group()
    for rank in range(me.size):
        (whole(prompts(me, rank), labels=prompts(me, rank)).loss / me.size).backward()
    for name, parameter in whole.named_parameters():
        own = model.sharding.local_experts if ".experts." in name else ...
        assert_close(model.get_parameter(name).grad, parameter.grad[own])


@pytest.mark.parametrize("is_plain", [False, True], ids=["data_parallel", "DistributedDataParallel"])
def test_data_parallel_training_leaves_each_rank_its_experts(torch_ranks, tmp_path, is_plain):
    torch_ranks.run(2, under_ddp, tmp_path, is_plain)


def saving_and_loading(me, kind, folder, changes, options):
    import transformers

    from ferry.torch.sharding import load_sharded

    with both(me, kind, **changes) as (whole, model):
        model.generation_config.max_new_tokens = 3
        model.sharding.save_pretrained(folder, **options)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert saved.keys() == whole.state_dict().keys()
    assert all(saved[name].equal(tensor.cpu()) for name, tensor in whole.state_dict().items())

    loaded = load_sharded(folder, me.group, timeout=60).to(me.device)
    with contextlib.closing(loaded.sharding):
        assert type(loaded) is type(whole)
        assert {name: each.shape for name, each in loaded.named_parameters()} == {
            name: each.shape for name, each in model.named_parameters()
        }
        assert_close(logits(loaded, prompts(me)), logits(whole, prompts(me)))
        assert loaded.generate(prompts(me)).tolist() == whole.generate(prompts(me), max_new_tokens=3).tolist()


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        *((kind, {}, {}) for kind in ARCHITECTURES),
        ("qwen3_moe", {}, {"save_original_format": False, "max_shard_size": "50KB"}),
        ("olmoe", {"num_experts": 1, "num_experts_per_tok": 1}, {}),
    ],
    ids=[*ARCHITECTURES, "fused experts in several files", "more ranks than experts"],
)
def test_a_saved_model_has_every_expert_and_loads_in_parts(torch_ranks, tmp_path, kind, changes, options):
    torch_ranks.run(2, saving_and_loading, kind, tmp_path, changes, options)


def as_last_released(whole, ids):
    """A rank's state dict, with its experts stacked."""
    import torch

    state = {key: value[ids] if ".experts." in key else value for key, value in whole.state_dict().items()}
    return state | {f"model.layers.{layer}.mlp.experts.expert_ids": torch.tensor(ids) for layer in range(2)}


def saving_wrongly(me, folder):
    import torch

    with both(me, num_local_experts=4) as (whole, model):
        for part in (model, model.model):
            with pytest.raises(ferry.InvalidValue, match=r"model\.sharding\.save_pretrained"):
                part.save_pretrained(folder / "part")
        assert not (folder / "part").exists()
        with pytest.raises(ferry.InvalidValue, match="cannot be pickled"):
            copy.deepcopy(model)
        with pytest.raises([ferry.InvalidValue, ferry.PeerRefused][me.rank], match=["is a file", "rank 0"][me.rank]):
            model.sharding.save_pretrained(folder / "file")

        torch.save(model.state_dict(), folder / f"{me.rank}.pt")
        me.barrier()
        files = [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(2)]
        other = tiny(seed=1, num_local_experts=4).to(me.device)
        for states in (files, [as_last_released(whole, ids) for ids in ([0, 1], [2, 3])]):
            with pytest.raises(RuntimeError, match=rf"Missing key.*experts\.{2 * me.rank}\.down_proj"):
                model.load_state_dict(states[1 - me.rank])
            for state, expected in ((other.state_dict(), other), (states[me.rank], whole)):
                model.load_state_dict(state)
                assert_close(logits(model, prompts(me)), logits(expected, prompts(me)))


def test_a_part_of_a_model_never_passes_for_the_whole(torch_ranks, tmp_path):
    (tmp_path / "file").touch()
    torch_ranks.run(2, saving_wrongly, tmp_path)


def refusals(me):
    import torch

    import ferry.torch

    def spoilt(spoil):
        model = tiny()
        spoil(model, experts_of(model)[1])
        return model

    def to_fp8(_, experts):
        experts.down_proj.data = experts.down_proj.data.to(torch.float8_e4m3fn)

    def refuse(model, error, message, **options):
        """Rank 1 brings `model`, and rank 0 a good one."""
        if me.rank == 0:
            model, options = good, {}
            error = error if error is ferry.Mismatch else ferry.PeerRefused
        before = list(model.modules()), list(map(id, model.parameters())), set(vars(model))
        with pytest.raises(error, match=message) as caught:
            ferry.torch.shard_experts(model, me.group, **options)
        assert caught.value.ranks == [1]
        assert (list(model.modules()), list(map(id, model.parameters())), set(vars(model))) == before

    good = tiny()
    refuse(torch.nn.Linear(2, 2), ferry.InvalidType, "model is a Linear")
    refuse(tiny("llama"), ferry.InvalidValue, "'llama', has no layer with experts")
    refuse(tiny("deepseek_v3", first_k_dense_replace=3), ferry.InvalidValue, "no layer with experts")
    refuse(tiny(quantization_config={"quant_method": "fp8"}), ferry.InvalidValue, "quantised")
    refuse(spoilt(to_fp8), ferry.InvalidValue, "float8_e4m3fn")
    refuse(spoilt(lambda _, experts: experts.to("meta")), ferry.InvalidValue, "is on meta")
    replace = lambda model, _: model.set_submodule("model.layers.0.mlp.experts", torch.nn.ModuleList())  # noqa: E731
    refuse(spoilt(replace), ferry.InvalidValue, "is a ModuleList")
    refuse(ferry.torch.shard_experts(tiny(), me.group), ferry.InvalidValue, "sharded already")
    refuse(tiny(), ferry.InvalidValue, "timeout", timeout=-1)
    refuse(tiny("olmoe"), ferry.Mismatch, "type, which is mixtral on rank 0 but olmoe on rank 1")
    refuse(tiny(num_local_experts=4), ferry.Mismatch, "number of experts, which is 5 on rank 0 but 4")
    refuse(tiny().bfloat16(), ferry.Mismatch, "dtype")
    refuse(tiny(seed=1), ferry.Mismatch, "checksum")
    for version in ("4.57.1", "5.9.0", "6.0.0.dev0"):
        with mock.patch("transformers.__version__", version) if me.rank else contextlib.nullcontext():
            refuse(good, ferry.ResourceError, f"transformers {version} is not supported")
    with mock.patch.dict(sys.modules, {"transformers": None} if me.rank else {}):
        refuse(good, ferry.ResourceError, "pip install")
    with pytest.raises(ferry.InvalidType, match="group is a int"):
        ferry.torch.shard_experts(good, 2)


@pytest.mark.cpu
def test_a_refusal_reaches_every_rank_and_changes_no_model(pools):
    pools["torch"].run(2, refusals)


def loading_wrongly(me, folder):
    from safetensors.torch import load_file, save_file

    from ferry.torch.sharding import load_sharded

    if me.rank == 0:
        tiny().save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        (folder / "model.safetensors").rename(folder / "moved")
    me.barrier()
    with pytest.raises(ferry.InvalidValue, match="no safetensors weights"):
        load_sharded(folder, me.group)
    if me.rank == 0:
        lost = [f".experts.{expert}.w2" for expert in (3, 4)]
        kept = {name: tensor for name, tensor in tensors.items() if not any(each in name for each in lost)}
        save_file(kept, folder / "model.safetensors")
    me.barrier()
    with pytest.raises([ferry.PeerRefused, ferry.InvalidValue][me.rank], match=r"lacks .*experts\.down_proj"):
        load_sharded(folder, me.group)


@pytest.mark.cpu
def test_a_checkpoint_that_lacks_weights_is_refused(pools, tmp_path):
    pools["torch"].run(2, loading_wrongly, tmp_path)


def save_with_tokenizer(me, folder, texts):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(folder)
    model = tiny("olmoe")
    model.save_pretrained(folder)
    batches = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    return [tokenizer.decode(model.generate(ids, max_new_tokens=5)[0]) for ids in batches]


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.command
def test_the_example_generates_what_one_process_does(pools, tmp_path):
    texts = ["w1 w2 w3", "w4", "w5 w6"]
    [expected] = pools["torch"].run(1, save_with_tokenizer, tmp_path, texts)
    example = commands.ROOT / "examples" / "generate.py"
    options = ["--model", tmp_path, "--max-new-tokens", 5, "--device", "cpu"]
    done = commands.run(*commands.FERRY, "run", "-n", 2, example, *options, *texts)
    assert sorted(done.stdout.splitlines()) == sorted(f"rank {n % 2}: {text!r}" for n, text in enumerate(expected))


def real_checkpoint(me, name):
    import torch
    import transformers

    from ferry.torch.sharding import load_sharded

    text = ["The capital of France is", "def fibonacci(n):"][me.rank]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(me.device)
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    model = load_sharded(name, me.group, dtype=torch.float32).to(me.device)
    with contextlib.closing(model.sharding):
        expected = logits(whole.to(me.device), ids)
        difference = (logits(model, ids) - expected).abs().max().item()
        assert difference < 1e-4 * expected.abs().max()
        assert_generates_alike(whole, model, ids, 16 + 16 * me.rank, do_sample=False)
    return difference


if CHECKPOINT := os.environ.get("FERRY_TEST_CHECKPOINT"):  # gigabytes and minutes, so only on request

    def test_a_real_checkpoint_gives_the_same_logits_and_greedy_tokens(torch_ranks):
        print("largest differences of a logit:", torch_ranks.run(2, real_checkpoint, CHECKPOINT, seconds=580))
