"""Checks that each part of src/ and python/ uses only the layers below it.

It also finds Python imports that form a cycle, and constants of the kernels that hide one another.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. The folders of one layer may not include one another.
LAYERS = (
    ("ferry",),  # the public headers, whose types all layers share
    ("core",),
    ("bootstrap", "memory", "protocol"),
    ("device",),
    ("transport",),
    ("comm",),
    ("ops/moe",),
)
HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}

# The same for Python. A module belongs to the longest name that it starts with.
PYTHON_LAYERS = (
    ("ferry",),
    ("ferry._operators",),
    ("ferry.exchange",),
    ("ferry._transfer",),
    ("ferry.torch", "ferry.balance", "ferry.launch", "deep_ep"),
    ("ferry.bench", "ferry.demo", "deep_ep_cpp", "hybrid_ep_cpp"),
    ("ferry.cli",),
    ("ferry.__main__",),
)
PYTHON_HEIGHTS = {part: height for height, parts in enumerate(PYTHON_LAYERS) for part in parts}

# All that deep_ep may import of ferry, beside its public modules.
INTERNAL_INTERFACE = ("ferry._native", "ferry._runtime", "ferry._transfer")


def folder_of(path: str) -> str | None:
    return next((folder for folder in HEIGHTS if path.startswith(f"{folder}/")), None)


def cpp_complaints(source_root: Path) -> Iterator[str]:
    for source in sorted(path for path in source_root.rglob("*") if path.is_file()):
        name = source.relative_to(source_root).as_posix()
        if (own := folder_of(name)) is None:
            yield f"{name} is in no layer; add its folder to LAYERS"
            continue
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            other = folder_of(header)
            if other is None or (other != own and HEIGHTS[other] >= HEIGHTS[own]):
                yield f"{name} includes {header}, which is not in a layer below {own}"


def shadowed_constants(source_root: Path) -> Iterator[str]:
    """An inner namespace's constant hides an outer one from whatever is included later, and no compiler warns."""
    homes: dict[str, str] = {}
    for header in sorted(source_root.rglob("*.cuh")):
        name = header.relative_to(source_root).as_posix()
        for constant in re.findall(r"^(?:inline )?constexpr \S+ (k\w+) =", header.read_text(), re.MULTILINE):
            if homes.setdefault(constant, name) != name:
                yield f"{name} and {homes[constant]} both define {constant}; rename one"


def is_in(module: str, part: str) -> bool:
    return f"{module}.".startswith(f"{part}.")


def imports_by_module(root: Path) -> dict[str, set[str]]:
    """Those inside functions, and those only for annotations, count too."""
    sources = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(root.rglob("*.py"))
    }
    known = {*sources, "ferry._native"}
    graph: dict[str, set[str]] = {module: set() for module in sources}
    for module, path in sources.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {each.name for each in node.names} & known
            elif isinstance(node, ast.ImportFrom) and node.module in known:
                names = (f"{node.module}.{each.name}" for each in node.names)
                graph[module] |= {name if name in known else node.module for name in names}
    return graph


def python_complaints(root: Path) -> Iterator[str]:
    def part_of(module: str) -> str:
        return max((part for part in PYTHON_HEIGHTS if is_in(module, part)), key=len)

    graph = imports_by_module(root)
    for module, imported in graph.items():
        own = part_of(module)
        for name in sorted(imported):
            other = part_of(name)
            # ferry/__init__.py gathers the public names of several layers.
            if module != "ferry" and other != own and PYTHON_HEIGHTS[other] >= PYTHON_HEIGHTS[own]:
                yield f"{module} imports {name}, which is not in a layer below {own}"
            is_private = name.startswith("ferry._") and not any(is_in(name, each) for each in INTERNAL_INTERFACE)
            if own == "deep_ep" and is_private:
                yield f"{module} imports {name}, which is not in INTERNAL_INTERFACE"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        yield f"these import one another in a cycle: {' <- '.join(cycle.args[1])}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1])
    source = checkout / "src"
    sys.exit(
        "\n".join([*cpp_complaints(source), *shadowed_constants(source), *python_complaints(checkout / "python")]) or 0
    )
