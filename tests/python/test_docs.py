"""Every Python example in README.md and docs/ runs as it is written.

A page's examples run in order as one program, on two ranks. One that begins with a line such as
`# name.py: ferry run -n 4 name.py` starts a new program, and runs that way. A fragment needs an entry in `FRAMES`.
"""

import re
import signal
import textwrap
import time
from dataclasses import dataclass

import pytest

from support.commands import FERRY, ROOT, finish, run_ferry, start
from support.doc_examples import PAGES, example_with, examples_in
from support.families import HAS_EP_INTERFACE

pytestmark = [pytest.mark.command, pytest.mark.cpu]

FOR_FRAMEWORKS = "docs/frameworks.md"  # needs torchtitan and Megatron-Core, so tests/frameworks runs its examples
SLOW_PAGES = {"docs/migrating.md", "docs/pytorch.md", "docs/training.md"}
STUCK = "stuck.py"  # never ends, so it has a test of its own
HEADING = re.compile(r"# (\S+): ferry run (.*) \S+\n")

# For programs that kill a rank: the job's exit code, and how many processes reach the end.
ENDINGS = {"survive.py": (1, 2), "replace.py": (1, 3)}


@dataclass
class Program:
    page: str
    name: str
    options: list[str]
    text: str = ""

    @property
    def ranks(self):
        return int(self.options[self.options.index("-n") + 1])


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


def programs_in(page):
    programs = []
    for example in unframed_examples(page):
        if heading := HEADING.match(example):
            programs.append(Program(page, heading[1], heading[2].split()))
        elif not programs:
            programs.append(Program(page, "example.py", ["-n", "2"]))
        programs[-1].text += example + "\n"
    return programs


def output_shown_after(program):
    """The lines that begin with a rank, in a block of text that directly follows the program's first example."""
    page = (ROOT / program.page).read_text()
    following = page.partition(f"```python\n# {program.name}: ")[2].split("```")
    shown = following[2] if len(following) > 2 and following[2].startswith("text\n") else ""
    return re.findall(r"^rank \d+: .*", shown, re.MULTILINE)


def without_decimals(text):
    """They may differ between processors."""
    return re.sub(r"\d+\.\d+(e[-+]\d+)?", "#", text)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def run(program, options, code=0):
        (tmp_path / "example.py").write_text(program)
        variables = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1, "TMPDIR": tmp_path}
        return run_ferry("run", *options, "example.py", code=code, **variables)

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, id=f"{page}-{program.name}", marks=[pytest.mark.slow] * (page in SLOW_PAGES))
        for page in PAGES
        for program in programs_in(page)
        if page != FOR_FRAMEWORKS and program.name != STUCK
    ],
)
def test_a_program_runs_to_its_end_and_prints_what_the_page_shows(launch, program):
    code, processes = ENDINGS.get(program.name, (0, program.ranks))
    job = launch(program.text + 'print("the end")\n', program.options, code)
    assert job.stdout.count("the end") == processes, job.stderr
    for line in output_shown_after(program):
        assert without_decimals(line) in without_decimals(job.stdout)


def test_status_finds_the_stuck_rank_as_the_page_shows(tmp_path):
    (program,) = [each for each in programs_in("docs/failures.md") if each.name == STUCK]
    verdict = re.search(r"^Ranks 0 and 1: .*", (ROOT / program.page).read_text(), re.MULTILINE)[0]
    (tmp_path / STUCK).write_text("import os\nos.write(1, b'%d\\n' % os.getpid())\n" + program.text)
    job = start(*FERRY, "run", *program.options, tmp_path / STUCK, CUDA_VISIBLE_DEVICES="")
    try:
        pid, deadline = int(job.stdout.readline()), time.monotonic() + 60
        while verdict not in (shown := start(*FERRY, "status", "--pid", pid).communicate()[0]):
            assert time.monotonic() < deadline, shown
    finally:
        job.send_signal(signal.SIGTERM)
        finish(job, 128 + signal.SIGTERM)


@pytest.mark.parametrize("name", [pytest.param(name, marks=frame.marks) for name, frame in FRAMES.items()])
def test_a_fragment_runs_in_its_frame(launch, name):
    frame = FRAMES[name]
    examples = [example_with(frame.page, words) for words in frame.words]
    job = launch(f'examples = {examples!r}\n{textwrap.dedent(frame.program)}\nprint("the end")\n', ["-n", frame.ranks])
    assert job.stdout.count("the end") == frame.ranks
