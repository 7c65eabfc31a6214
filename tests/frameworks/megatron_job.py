"""Trains Megatron's GPTModel once for each dispatcher and dtype: megatron_job.py DEVICE RESULTS DISPATCHER..."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import megatron_stand_ins
from traffic import count_traffic, summed_over_ranks

STEPS, MICROBATCHES, LAYERS = 6, 2, 2
BATCH, LENGTH, VOCABULARY = 2, 32, 128
EXPERTS, TOPK, EXPERT_RANKS = 8, 2, 2
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def make_model(dispatcher, dtype, device):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    flex = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": dispatcher}
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_ffn_hidden_size=64,
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=0.01,
        expert_model_parallel_size=EXPERT_RANKS,
        finalize_model_grads_func=finalize_model_grads,
        **({"moe_token_dispatcher_type": "alltoall"} if dispatcher == "alltoall" else flex),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(num_experts=EXPERTS), VOCABULARY, LENGTH)

    # One seed gave all ranks the same experts, which would hide a row sent to the wrong rank. They were also too
    # small to matter to the loss.
    generator = torch.Generator().manual_seed(1 + parallel_state.get_expert_model_parallel_rank())
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    model = Float16Module(config, model.to(device)) if config.bf16 else model.to(device)
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)


def batches(device):
    """Runs of consecutive tokens, which a model soon learns to continue."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    while True:
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
        yield ((starts + torch.arange(LENGTH + 1)) % VOCABULARY).to(device)


def forward_step(data, model):
    text = next(data)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(LENGTH, device=text.device).expand_as(tokens)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=text.device).triu(1)

    def reduce(losses):
        loss = losses.float().mean()
        return loss, {"loss": loss.item()}

    return model(tokens, positions, future, labels=labels), reduce


def train(dispatcher, dtype, device):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    model = make_model(dispatcher, dtype, device)
    settings = OptimizerConfig(lr=1e-3, clip_grad=1.0, bf16=dtype == torch.bfloat16, params_dtype=dtype)
    optimizer = get_megatron_optimizer(settings, [model])
    data, losses, norms = batches(device), [], []
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        _, norm, _ = optimizer.step()
        loss = torch.tensor([report["loss"] for report in reports]).mean()
        dist.all_reduce(loss)
        losses.append(loss.item() / dist.get_world_size())
        norms.append(float(norm))
    routed = dist.get_world_size() * STEPS * MICROBATCHES * LAYERS * BATCH * LENGTH * TOPK
    return {"losses": losses, "norms": norms, "routed": routed}


def main(device, path, *dispatchers):
    megatron_stand_ins.for_old_releases()
    if device == "cpu":
        megatron_stand_ins.for_cpus()
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    megatron_stand_ins.for_gloo()
    from megatron.core import parallel_state

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=EXPERT_RANKS)
    traffic, results = count_traffic(), {}
    for dispatcher in dispatchers:
        for name, dtype in DTYPES.items():
            print(f"rank {dist.get_rank()}: {dispatcher} in {name}", flush=True)
            traffic.clear()
            results[f"{dispatcher} {name}"] = train(dispatcher, dtype, device) | {"traffic": summed_over_ranks(traffic)}
    if dist.get_rank() == 0:
        Path(path).write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
