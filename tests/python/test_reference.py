"""The reference is generated from docstrings and help texts, so nothing public may lack one."""

import functools
import importlib
import inspect
import re

import pytest
import typer

import ferry
from ferry.cli import app
from support.commands import ROOT

pytestmark = pytest.mark.cpu

PACKAGES = ["ferry", "ferry.torch", "ferry.balance", "deep_ep"]
COMMANDS = typer.main.get_command(app).commands


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("ferry", "deep_ep")


def has_docstring(value):
    """A dataclass or a named tuple without one is given its signature."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")


def undocumented(name, value):
    """`name`, if it has no docstring, and each such public member, inherited ones too."""
    if not (
        inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property | functools.cached_property)
    ):
        return
    if not has_docstring(value):
        yield name
    if inspect.isclass(value):
        members = {key: each for base in reversed(value.__mro__) if is_ours(base) for key, each in vars(base).items()}
        for key, member in members.items():
            if not key.startswith("_"):
                yield from undocumented(f"{name}.{key}", getattr(member, "__func__", member))


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_a_docstring(package):
    module = importlib.import_module(package)
    assert module.__doc__
    assert [lack for name in module.__all__ for lack in undocumented(name, getattr(module, name))] == []


def test_a_missing_docstring_is_found():
    class Base:
        def inherited(self): ...

    class Example(Base):
        @property
        def size(self): ...

        @classmethod
        def make(cls): ...

        def described(self):
            """It has one."""

        def _private(self): ...

    Base.__module__ = Example.__module__ = "ferry.example"
    assert set(undocumented("Example", Example)) == {"Example", "Example.inherited", "Example.size", "Example.make"}


@pytest.mark.parametrize("options", [ferry.DispatchOptions, ferry.CombineOptions])
def test_every_keyword_is_described(options):
    assert [name for name in options.__annotations__ if not re.search(rf"^ +{name}: ", options.__doc__, re.M)] == []


def test_the_page_of_ferry_lists_every_public_name():
    """The other packages' pages take their names from `__all__`."""
    listed = re.findall(r"^\.\. auto\w+:: (\w+)", (ROOT / "docs/reference/ferry.md").read_text(), re.M)
    assert sorted(listed) == sorted(ferry.__all__)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_an_example_and_help_for_every_option(name):
    command = COMMANDS[name]
    assert re.search(rf"^ +.*ferry {name}\b", command.help or "", re.M), "its help has no indented example"
    assert [option.name for option in command.params if not option.help] == []


def test_the_docs_list_the_environment_variables_that_the_library_reads():
    sources = [
        path
        for folder in ("src", "bindings", "python")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cc", ".cu", ".cuh", ".h", ".py")
    ]
    read = {name for path in sources for name in re.findall(r'"(FERRY_(?!TEST_)[A-Z_]+)"', path.read_text())}
    assert read == set(re.findall(r"`(FERRY_[A-Z_]+)`", (ROOT / "docs/api.md").read_text()))
