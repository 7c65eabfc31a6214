"""Trains a small Mixture-of-Experts language model, with its experts spread over the ranks.

    torchrun --standalone --nproc-per-node 4 examples/train_moe.py

It learns the bytes of a text, by default the Zen of Python. The losses are the same for any number of ranks, but for
rounding.
"""

import argparse
import codecs
import contextlib
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ferry
import ferry.torch

BYTES, HIDDEN, HEADS, EXPERTS, TOPK, LAYERS = 256, 64, 4, 8, 2, 2
CONTEXT, BATCH = 32, 16  # the batch is that of all ranks together


class Block(nn.Module):
    def __init__(self, ep: ferry.Exchange) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.attention_in, self.attention_out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.moe = ferry.torch.MoE(ep, intermediate=HIDDEN)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        out, routing = self.moe(self.moe_norm(x), return_routing=True)
        # Balancing each sequence by itself keeps the loss the same however the batch is divided.
        sequences = zip(*(each.split(CONTEXT) for each in routing), strict=True)
        return x + out, torch.stack([ferry.torch.Routing(*each).balance_loss() for each in sequences]).mean()


class LanguageModel(nn.Module):
    def __init__(self, ep: ferry.Exchange) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(BYTES, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        self.blocks = nn.ModuleList(Block(ep) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte of [sequences, CONTEXT + 1] from those before it."""
        x, imbalance = self.bytes(text[:, :-1]) + self.positions.weight, 0
        for block in self.blocks:
            x, balance_loss = block(x)
            imbalance += balance_loss
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten()) + 0.01 * imbalance


def zen_of_python() -> bytes:
    with contextlib.redirect_stdout(None):
        import this
    return codecs.decode(this.s, "rot13").encode()


def train(text: bytes, steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)
    batches = torch.Generator().manual_seed(0)
    with ferry.Exchange(ferry.Group.from_torch(), EXPERTS, HIDDEN, TOPK, max_tokens=0, device=device) as ep:
        torch.manual_seed(0)
        model = ferry.torch.data_parallel(LanguageModel(ep).to(device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for step in range(1, steps + 1):
            batch = windows[torch.randint(len(windows), (BATCH,), generator=batches)]
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(batch.chunk(ranks)[rank].to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (1, steps) or step % 20 == 0:
                dist.all_reduce(total := loss.detach())
                if rank == 0:
                    print(f"step {step:4}  loss {total.item() / ranks:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--text", type=argparse.FileType("rb"), help="a file to learn")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    text = options.text.read() if options.text else zen_of_python()
    if len(text) <= CONTEXT:
        parser.error(f"--text has {len(text)} bytes; it needs more than {CONTEXT}")
    if "LOCAL_RANK" not in os.environ or BATCH % int(os.environ["WORLD_SIZE"]):
        parser.error(f"start it with torchrun, on a number of ranks that divides {BATCH}")

    device, backend = torch.device("cpu"), "gloo"
    if options.device == "cuda":
        cards = torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards))
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= cards:  # NCCL takes one rank a card
            backend = "nccl"
    dist.init_process_group(backend)
    train(text, options.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
