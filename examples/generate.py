"""Generates text with a transformers MoE model whose experts are spread over the ranks.

    ferry run -n 2 examples/generate.py "The capital of France is" "A ferry is"
    torchrun --nproc-per-node 2 examples/generate.py --model allenai/OLMoE-1B-7B-0924

The prompts are dealt to the ranks. A rank that finishes early, or gets none, serves its experts until all are done.
"""

import argparse
import os

import torch
from transformers import AutoTokenizer

import ferry
from ferry.torch.sharding import load_sharded

PROMPTS = ["The capital of France is", "def fibonacci(n):", "A ferry is a boat that"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-base", help="a hub name or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    group = ferry.Group.from_env()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", group.rank)) % torch.cuda.device_count())

    model = load_sharded(arguments.model, group, dtype=arguments.dtype).to(arguments.device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    # One `generate` on each rank needs no block. Here their number differs from rank to rank.
    with model.sharding.uneven():
        for prompt in arguments.prompts[group.rank :: group.size]:
            ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
            tokens = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=arguments.max_new_tokens, do_sample=False
            )
            text = tokenizer.decode(tokens[0], skip_special_tokens=True)
            print(f"rank {group.rank}: {text!r}\n", end="", flush=True)  # one write, so that lines do not mix
    model.sharding.close()


if __name__ == "__main__":
    main()
