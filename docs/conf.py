"""Builds the manual as a site: `make docs`.

The source folder is the repository's root. So README.md, CHANGELOG.md and CONTRIBUTING.md are pages of the site, and
the same relative links work there and on a git host.
"""

import re
from pathlib import Path

from typer.testing import CliRunner

import ferry.cli

project = "Ferry"
release = ferry.__version__

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "docs/**"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 6  # the same anchors as a git host makes

default_role = "code"  # docstrings put code in single backticks
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_mock_imports = ["spmd_types", "torch_remat", "torchtitan"]
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # an array's type is `Any`; the docstrings give its shape and dtype
napoleon_custom_sections = ["Casts", "Ready signals", "The source layout"]
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Ferry {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False


def add_sidebar(app, page, source):
    """Makes the sidebar from the links in the index's tables, since a git host would show a toctree as code."""
    if page != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        pages = re.findall(r"^\| \[(.+?)\]\((\S+\.md)\)", section, re.MULTILINE)
        entries = "".join(f"{title.replace('`', '')} <{path}>\n" for title, path in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{entries}```\n"


def add_commands(app, page, source):
    if page != "docs/reference/commands":
        return
    for command in ferry.cli.app.registered_commands:
        name = command.callback.__name__
        result = CliRunner().invoke(ferry.cli.app, [name, "--help"], prog_name="ferry", catch_exceptions=False)
        source[0] += f"\n## ferry {name}\n\n```text\n{result.output}```\n"


def keep_colons(app, kind, name, value, options, lines):
    """Napoleon takes what precedes an attribute's first colon for its type, so this gives it an empty one."""
    if kind in ("attribute", "property") and lines:
        lines[0] = f": {lines[0]}"


def link_names(app, kind, name, value, options, lines):
    """Makes a link of each name in backticks that the reference describes. Other names stay plain code."""
    lines[:] = [re.sub(r"(?<![^\s(])`([A-Za-z][\w.]*)`(?!`)", r":py:obj:`\1`", line) for line in lines]


def add_entry_page(app, error):
    if error is None and app.builder.name == "html":
        Path(app.outdir, "index.html").write_text(f'<meta http-equiv="refresh" content="0; url={root_doc}.html">\n')


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("source-read", add_commands)
    app.connect("autodoc-process-docstring", keep_colons, priority=0)
    app.connect("autodoc-process-docstring", link_names)
    app.connect("build-finished", add_entry_page)
