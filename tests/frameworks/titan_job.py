"""One rank of torchtitan's own trainer, on its DeepSeek-V3 debug recipe with fewer layers."""

import titan_stand_ins  # noqa: F401

# isort: split
import gc
import json
import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import torch_remat
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchtitan import train
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import TokenDispatcherTransform, apply_transforms
from torchtitan.distributed import activation_remat
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher, LocalTokenDispatcher
from torchtitan.observability.metrics import BaseLogger
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

import ferry
from ferry.torch.titan import FerryTokenDispatcher
from traffic import count_traffic

STEPS, TOKENS, LAYERS = 6, 128, 3
REMAT = {
    "default": activation_remat.DefaultActivationRematConfig(),
    "full": activation_remat.FullActivationRematConfig(),
    "none": None,
}

OPTIONS = ("capacity_factor", "pad_multiple")

case = {"ep": 2, "tp": 1, "remat": "default", "compiled": False, "typechecking": False, "backend": None}
results = {"losses": [], "norms": [], "rows": 0}


class Recorder(BaseLogger):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseLogger.Config):
        pass

    def __init__(self, config, **_):
        pass

    def log(self, metrics, step):
        results["losses"].append(float(metrics["loss_metrics/global_avg_loss"]))
        results["norms"].append(float(metrics["grad_norm"]))


def record_first_gradients(optimizer, *_):
    """The norm of each parameter's shard. The routers' are too small to show in the whole model's."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    results.setdefault("first_gradients", [each.grad.to_local().norm().item() for each in parameters])


def count_rows(module, inputs):
    """Those that the experts' first projection is given, spare ones included."""
    if isinstance(module, GroupedLinear) and module.num_linears == 2 and not torch_remat.is_recomputing():
        results["rows"] += len(inputs[0])


def write_assets():
    """The recipe reads a tokenizer and texts from these paths, and its package has neither."""
    words = [f"w{number}" for number in range(200)]
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    starts = random.Random(0).choices(range(len(words) - 20), k=400)
    files = {
        "tokenizer/tokenizer.json": tokenizer.to_str(),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "c4_test/data.json": "\n".join(json.dumps({"text": " ".join(words[at : at + 20])}) for at in starts),
    }
    for name, text in files.items():
        path = Path("tests/assets", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def recipe():
    parallelism = ParallelismConfig(expert_parallel_degree=case["ep"], tensor_parallel_degree=case["tp"])
    config = deepseek_v3_debugmodel(seq_len=32, parallelism=parallelism)
    del config.model.layers[LAYERS:]
    if not case["compiled"]:
        config.model.local_compile.regions = []
    config.training.steps = STEPS
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    config.activation_remat = REMAT[case["remat"]]
    config.metrics.loggers = [Recorder.Config()]
    config.debug.seed = 0
    config.debug.spmd_typechecking = case["typechecking"]
    config.comm.backend = case["backend"] or config.comm.backend
    choices = sum(each.top_k for _, each, _, _ in config.model.traverse(LocalTokenDispatcher.Config))
    results["routed"] = STEPS * TOKENS * choices // case["tp"]
    options = {name: case[name] for name in OPTIONS if name in case}
    transforms = {
        "all-to-all": [],
        "native": [TokenDispatcherTransform(dispatcher=FerryTokenDispatcher, kwargs=options)],
        "deepep": [TokenDispatcherTransform(dispatcher=DeepEPTokenDispatcher, num_max_tokens_per_rank=TOKENS)],
    }
    return apply_transforms(config, transforms[case["dispatcher"]])


def run(rank, size, port, folder, settings):
    """Leaves this rank's results in `folder`."""
    case.update(settings)
    home = Path(folder, str(rank))
    home.mkdir()
    os.chdir(home)
    write_assets()
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "NGPU": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in place.items()})
    traffic = count_traffic()
    register_optimizer_step_pre_hook(record_first_gradients)
    torch.nn.modules.module.register_module_forward_pre_hook(count_rows)
    torch.use_deterministic_algorithms(True)  # new tensors hold NaN, so reading a spare row shows
    sys.argv[1:] = ["--module", __name__, "--config", recipe.__name__]
    train.main()
    exchanges = sum(type(each) is ferry.Exchange for each in gc.get_objects())
    Path("results.json").write_text(json.dumps(results | {"traffic": traffic, "exchanges": exchanges}))
