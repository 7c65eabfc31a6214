"""The fenced Python blocks of README.md and docs/."""

import re

from support.commands import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def example_with(page, words):
    found = [example for example in examples_in(page) if words in example]
    assert len(found) == 1, f"{len(found)} examples in {page} have {words!r}"
    return found[0]
