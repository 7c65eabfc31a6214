"""The Python examples of docs/frameworks.md."""

import sys
from pathlib import Path

from support.commands import run
from support.doc_examples import example_with, examples_in

PAGE = "docs/frameworks.md"

TITAN = """
import titan_stand_ins
exec(example)
print({type(each).__qualname__ for _, each, _, _ in on_ferry().model.traverse(FerryTokenDispatcher.Config)})
"""

MEGATRON = """
import megatron_stand_ins
megatron_stand_ins.for_old_releases()
from megatron.core.transformer import TransformerConfig
exec(example, {}, settings := {})
config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=2, **settings)
print(config.moe_token_dispatcher_type, config.moe_flex_dispatcher_backend)
"""


def last_line_of(program, words):
    code = f"example = {example_with(PAGE, words)!r}\n{program}"
    job = run(sys.executable, "-c", code, PYTHONPATH=Path(__file__).parent, CUDA_VISIBLE_DEVICES="")
    return job.stdout.splitlines()[-1]


def test_the_recipe_gives_torchtitan_ferrys_dispatcher():
    assert last_line_of(TITAN, "on_ferry") == "{'FerryTokenDispatcher.Config'}"


def test_megatron_takes_the_settings():
    assert last_line_of(MEGATRON, "moe_token_dispatcher_type") == "flex deepep"


def test_the_page_has_no_other_example():
    assert len(examples_in(PAGE)) == 2
