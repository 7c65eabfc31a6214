"""Fine-tunes a transformers MoE with FSDP2 and LoRA, and resumes where it stopped, on any number of ranks.

    torchrun --nproc-per-node 4 examples/finetune.py --text book.txt --steps 10 --ep 2
    torchrun --nproc-per-node 3 examples/finetune.py --text book.txt --steps 20

It needs `pip install 'ferry-ep[transformers]' peft`. The adapter in `finetuned/adapter` loads without Ferry.
"""

import argparse
import os
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer

import ferry.torch

BATCH = 24  # sequences in a step, on all ranks together
ONLY_ADAPTERS = StateDictOptions(ignore_frozen_params=True, strict=False)


def make_model(name: str, device: str, ep: int) -> peft.PeftModel:
    mesh = init_device_mesh(device, (dist.get_world_size() // ep, ep), mesh_dim_names=("dp", "ep"))
    base = ferry.torch.load_sharded(name, mesh, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    torch.manual_seed(0)  # every rank starts with the same adapter
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(base, config)
    for experts in base.sharding.experts:
        fully_shard(experts, mesh=mesh["dp"])  # over the ranks that hold the same experts
    world = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*base.model.layers, model):
        fully_shard(module, mesh=world)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, required=True, help="a file to learn from")
    parser.add_argument("--steps", type=int, default=10, help="stop after this step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--ep", type=int, help="ranks that share one copy of the experts; all by default")
    parser.add_argument("--out", type=Path, default=Path("finetuned"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks or ranks % (options.ep or ranks):
        parser.error(f"the number of ranks must divide {BATCH}, and be a multiple of --ep")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8")).input_ids)
    if len(tokens) < options.length:
        parser.error(f"--text has only {len(tokens)} tokens; lower --length")
    sequences = tokens.unfold(0, options.length, 1)

    model = make_model(options.model, options.device, options.ep or ranks)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer, options=ONLY_ADAPTERS)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if (options.out / "checkpoint").exists():
        dcp.load(saved := state(0), checkpoint_id=options.out / "checkpoint")
        weights, moments, done = saved["model"], saved["optimizer"], saved["step"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=ONLY_ADAPTERS)

    for step in range(done + 1, options.steps + 1):
        chosen = torch.randint(len(sequences), (BATCH,), generator=torch.Generator().manual_seed(step))
        ids = sequences[chosen.chunk(ranks)[rank]].to(options.device)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        ferry.torch.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step}: loss {total.item() / ranks:.4f}", flush=True)

    dcp.save(state(max(done, options.steps)), checkpoint_id=options.out / "checkpoint")
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    adapter = get_model_state_dict(model, options=whole)
    if rank == 0:
        model.save_pretrained(options.out / "adapter", state_dict=adapter)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
