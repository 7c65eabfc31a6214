"""Every Python example in README.md and docs/ runs as it is written.

A page's examples run in order as one program. One that cannot, because it is a fragment, needs an entry in `FRAMES`.
"""

import re
import textwrap
from dataclasses import dataclass

import pytest

from support.commands import run_ferry
from support.doc_examples import PAGES, example_with, examples_in
from support.families import HAS_EP_INTERFACE

pytestmark = [pytest.mark.command, pytest.mark.cpu]

FOR_FRAMEWORKS = "docs/frameworks.md"  # needs torchtitan and Megatron-Core, so tests/frameworks runs its examples
SLOW_PAGES = {"docs/migrating.md", "docs/pytorch.md", "docs/training.md"}
EXIT_CODES = {"docs/failures.md": 1}  # of the rank that it kills


@dataclass(frozen=True)
class Frame:
    """A program that finds in its list `examples` the one example of `page` that has each of `words`."""

    page: str
    words: list[str]
    ranks: int
    program: str
    marks: tuple = ()


# A local folder with the model's name keeps transformers from downloading it.
TINY_MODEL = textwrap.dedent("""
    import tokenizers, torch, torch.distributed as dist, transformers
    import ferry.torch
    from support.families import tiny

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(128)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(name)
        tiny("granitemoe").save_pretrained(name)
    dist.barrier()
    ids = torch.randint(128, (1, 6))
""")

FRAMES = {
    "changing the placement": Frame(
        "docs/balancing.md",
        ["ep.place(new)"],
        2,
        """
        import torch, ferry

        group = ferry.Group.from_env()
        gate_up_proj, down_proj = torch.zeros(2, 256 // group.size + 1, 4)
        exec(examples[0])
        assert ep.placement == new
        """,
        (pytest.mark.slow,),
    ),
    "masking in several exchanges": Frame(
        "docs/failures.md",
        ["ep.mask(error.ranks)"],
        2,
        """
        import contextlib, ferry

        group = ferry.Group.from_env()
        exchanges = [ferry.Exchange(group, 2, 4, 1) for _ in range(2)]
        if group.rank == 0:  # the other one exits
            try:
                exchanges[0].barrier()
            except ferry.PeerLost as error:
                exec(examples[0])
            assert [ep.masked for ep in exchanges] == [[1], [1]]
        """,
    ),
    "replacing a rank": Frame(
        "docs/failures.md",
        ["from_ticket(ticket, rank=1)"],
        3,
        """
        import ferry

        replacement, others = examples[0].split("\\n\\n")
        ep = ferry.Exchange(ferry.Group.from_env(), num_experts=3, hidden=4, topk=3)
        ticket = ep.ticket
        ep.mask([1])
        if ep.group.rank == 1:
            exec(replacement)
        while ep.masked:
            exec(others)
        ep.barrier()
        """,
    ),
    "growing and shrinking": Frame(
        "docs/failures.md",
        ["max_ranks=4"],
        3,
        """
        import json, numpy as np, ferry

        first, new, others, spread, retire = examples[0].split("\\n\\n")
        world, loads = ferry.Group.from_env(), np.ones(12)
        group, rank, shared = ferry.Group(0, 1, lambda blob: [blob]), world.rank, None
        if rank == 0:
            exec(first)
            shared = ticket, placement.seats
        ticket, seats = json.loads(world.all_gather(json.dumps(shared).encode())[0])
        if rank > 0:
            placement = ferry.Placement(12, seats)
            exec(new)
        while ep.masked != [3]:
            exec(others)
        exec(spread)
        assert max(ep.placement.seats[2]) >= 0
        exec(retire)
        assert rank == 1 or ep.masked == [1, 3]
        """,
    ),
    "a sharded transformers model": Frame(
        "docs/transformers.md",
        ["AutoTokenizer", "uneven()", "DistributedDataParallel"],
        2,
        TINY_MODEL
        + textwrap.dedent("""
        exec(examples[0])

        model = ferry.torch.shard_experts(AutoModelForCausalLM.from_pretrained(name), group)
        batch = {"input_ids": ids, "labels": ids}
        my_batches = [batch] * (1 + group.rank)
        exec(examples[1])
        assert len(losses) == len(my_batches) and all(loss.isfinite() for loss in losses)

        exec(examples[2])
        assert all(parameter.grad is not None for parameter in model.parameters())
        dist.destroy_process_group()
        """),
        (pytest.mark.slow,),
    ),
    "transformers' own expert parallelism": Frame(
        "docs/transformers.md",
        ["DistributedConfig"],
        8,
        TINY_MODEL
        + textwrap.dedent("""
        exec(examples[0])
        assert model(input_ids=ids, labels=ids).loss.isfinite()
        dist.destroy_process_group()
        """),
        (pytest.mark.slow, pytest.mark.skipif(not HAS_EP_INTERFACE, reason="it needs a newer transformers")),
    ),
}


def unframed_examples(page):
    framed = [words for frame in FRAMES.values() if frame.page == page for words in frame.words]
    return [example for example in examples_in(page) if not any(words in example for words in framed)]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def run(program, options, code=0):
        (tmp_path / "example.py").write_text(program)
        variables = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1, "TMPDIR": tmp_path}
        return run_ferry("run", *options, "example.py", code=code, **variables)

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW_PAGES))
        for page in PAGES
        if page != FOR_FRAMEWORKS and unframed_examples(page)
    ],
)
def test_the_examples_of_a_page_run_to_their_end(launch, page):
    program = "\n".join(unframed_examples(page))
    stated = re.match(r"# \S+: ferry run (.*) \S+\n", program)
    options = stated[1].split() if stated else ["-n", "2"]
    job = launch(program + '\nprint("the end")\n', options, EXIT_CODES.get(page, 0))
    survivors = int(options[options.index("-n") + 1]) - (page in EXIT_CODES)
    assert job.stdout.count("the end") == survivors, job.stderr


@pytest.mark.parametrize("name", [pytest.param(name, marks=frame.marks) for name, frame in FRAMES.items()])
def test_a_fragment_runs_in_its_frame(launch, name):
    frame = FRAMES[name]
    examples = [example_with(frame.page, words) for words in frame.words]
    job = launch(f'examples = {examples!r}\n{textwrap.dedent(frame.program)}\nprint("the end")\n', ["-n", frame.ranks])
    assert job.stdout.count("the end") == frame.ranks
