"""The MoE families of the installed transformers, and a tiny random model of each."""

import copy
import functools
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

_PACKAGE = Path(importlib.util.find_spec("transformers").origin).parent
HAS_EP_INTERFACE = (_PACKAGE / "distributed" / "expert_parallel.py").exists()

# The first pattern that matches the whole name of a config's field gives its size.
_SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": 128,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 2,
    r"n_group|num_expert_group|n_groups|o_groups": 2,
    r"topk_group|indexer_kv_heads|first_k_dense_replace|num_dense_(layers|blocks)": 1,
    r"(num|n)_(hidden_|decoder_|sparse_..coder_)?layers|..coder_layers": 4,
    r"hidden_size|d_model|ple_embed_dim": 32,
    r"moe_intermediate_size|expert_ffn_hidden_size": 16,
    r".*intermediate_size|.*_hidden_size|hidden_size_.*|share_expert_dim|d_ff|.*_ffn_dim": 24,
    r".*(key_value|kv|_key)_heads": 2,
    r".*_heads": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*head_dim|d_kv|kv_channels|mamba_d_head": 16,
    r".*rank|.*_d_state|ssm_state_size|(mamba_)?chunk_size": 16,
    r"max_position_embeddings|max_seq_len|model_max_length": 1024,
}
# Latent attention has a key head for every query head, and derives its head sizes from their parts.
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_NOISE = r".*(dropout|jitter|pdrop|layerdrop).*"

# Fields that some configs leave at None although their model needs them.
_REQUIRED = r"num_experts(_per_tok)?|n_routed_experts|top_k_experts|moe_intermediate_size|indexer_.*(heads|dim)"

_SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_EXCEPTIONS = {
    "beam": _SPARSE,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": _SPARSE,
    "diffusion_gemma": {"global_head_dim": 16},
    "doge": {"is_moe": True, "num_experts": 16},  # Its product keys need a square.
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "ernie4_5_vl_moe": {"moe_intermediate_size": [16, 8], **_mrope(1, 1, 2)},
    "gemma4": {"enable_moe_block": True, "global_head_dim": 16},
    "glm4v_moe": {"partial_rotary_factor": 1.0, **_mrope(2, 1, 1)},
    "glm5_next": _SPARSE,
    "hunyuan_v1_moe": {"head_dim": 16},
    "hy_v4_vl": _mrope(2, 1, 1),
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "qwen4_exp": {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "step3p7": {"sliding_window": 128, **_SPARSE},
    "zaya": {"num_experts_per_tok": 1},
}


@functools.cache
def _scan():
    """Maps each family to its folder, its text model's type and whether it has the interface."""
    # Read as text, because importing even the auto mappings imports torch.
    found = {}
    for path in _PACKAGE.glob("models/*/modeling_*.py"):
        source = path.read_bytes()
        interface = b"\n@use_experts_implementation" in source
        if not interface and not (b"_experts" in source and re.search(rb"\nclass \w+(Experts|MoE)\(", source)):
            continue
        name = path.stem.removeprefix("modeling_")
        configs = path.with_name(f"configuration_{name}.py").read_text("utf-8")
        types = {
            kind: cls for cls, kind in re.findall(r'^class (\w+).*?^    model_type = "(.+?)"', configs, re.M | re.S)
        }
        texts = [kind for kind, cls in types.items() if cls.endswith("TextConfig")]
        text = next(kind for kind in (f"{name}_text", *texts, name, *types) if kind in types)
        found[name if name in types else text] = (name, text, interface)
    return found


def moe_families() -> list[str]:
    """One model type for each modeling module that routes tokens to experts."""
    return sorted(_scan())


def with_interface() -> list[str]:
    """The families whose experts are decorated with `use_experts_implementation`."""
    return [family for family in moe_families() if _scan()[family][2]]


def without_interface() -> list[str]:
    """The families with experts of their own kind."""
    return [family for family in moe_families() if not _scan()[family][2]]


def _shrunk(config_class):
    """Arguments rather than edits, so that the config derives its per-layer lists from the small sizes."""
    default = config_class()
    small = {}
    for name, parameter in inspect.signature(config_class.__init__).parameters.items():
        value = vars(default).get(name, parameter.default)
        if name in config_class.sub_configs and value is not None:
            small[name] = _shrunk(type(value))
        elif type(value) in (int, float) and re.fullmatch(_NOISE, name):
            small[name] = 0.0
        elif name.endswith("_token_id") and value is not None:
            # Outside the ids that the tests use: the padding token's embedding gets no gradient.
            small[name] = 0
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(_REQUIRED, name)):
            small |= next(({name: size} for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), {})
    if "kv_lora_rank" in small:
        small |= {name: size for name, size in _LATENT.items() if name in small}
    return small


def _model_class(folder, config_class):
    """Looked up in the module, because the auto mappings leave out the text half of many multimodal families."""
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    fitting = [
        cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and getattr(cls, "config_class", None) is config_class and "PreTrained" not in name
    ]
    for ending in ("ForCausalLM", "ForConditionalGeneration", "ForTokenClassification", "TextModel", "Model"):
        for cls in fitting:
            if cls.__name__.endswith(ending):
                return cls
    raise LookupError(f"{module.__name__} has no model for {config_class.__name__}")


def tiny(family, seed=0):
    """A random float32 model in eval mode with eager experts. Leaves torch's global generator as it was."""
    import torch
    import transformers

    folder, text, _ = _scan()[family]
    config_class = transformers.CONFIG_MAPPING[text]
    config = config_class(**_shrunk(config_class) | copy.deepcopy(_EXCEPTIONS.get(family, {})))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = _model_class(folder, config_class)._from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
        # The stock weights are too small, or zero, for a wrong expert to show in the output.
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.15)
            elif "expert" in name:
                weight.add_(torch.randn_like(weight), alpha=0.1)
        # Or attention makes all tokens alike, and they pick the same few experts.
        model.get_input_embeddings().weight.normal_(0, 0.5)
        for name, table in model.named_buffers():
            # Hash routing's table from token to experts starts as zeros.
            if name.endswith("tid2eid"):
                table.copy_(torch.rand(len(table), 8).argsort()[:, : table.shape[1]])
    return model.eval()


def output_of(model, ids):
    """The logits, or the last hidden state of a model with no head, for `[batch, length]` ids in 1..63."""
    extra = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {}
    output = model(input_ids=ids, use_cache=False, **extra)
    return output["logits" if "logits" in output else "last_hidden_state"]
