"""The private parts of PyTorch that Ferry relies on. A new version that moves one fails here, by name."""

import ast
import operator
import re
from pathlib import Path

import pytest
import torch

import ferry
from support import internals

PACKAGES = Path(ferry.__file__).parents[1]
SOURCES = [path for package in ("ferry", "deep_ep") for path in sorted((PACKAGES / package).rglob("*.py"))]
INTERNALS = re.compile(r"torch\._(C|dynamo|higher_order_ops|inductor|library)\b")


def private_names():
    chains = (
        ast.unparse(node)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
    )
    return sorted({chain for chain in chains if re.fullmatch(r"torch\._[A-Za-z][\w.]*", chain)})


def test_only_the_runtime_and_the_operators_library_reach_into_pytorch():
    users = {path.relative_to(PACKAGES).as_posix() for path in SOURCES if INTERNALS.search(path.read_text())}
    assert {each for each in users if not each.startswith("ferry/_runtime/")} == {"ferry/_operators/library.py"}


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="most of the names come with CUDA")
def test_every_private_name_exists():
    names = private_names()
    assert "torch._C._cuda_getCurrentRawStream" in names
    for name in names:
        operator.attrgetter(name.removeprefix("torch."))(torch)


@pytest.mark.slow
def test_inductors_tables_are_where_the_operators_edit_them():
    from torch._higher_order_ops import effects
    from torch._inductor import cudagraph_trees, lowering, utils

    assert "aten._local_scalar_dense" in utils.FORBIDDEN_CUDAGRAPH_OPS
    assert effects.with_effects in lowering.lowerings
    assert callable(lowering.fallback_handler)
    assert callable(cudagraph_trees.get_manager)


def test_the_c_functions_are_found():
    """Without them every call would still be right, and would cost the host twice as much."""
    tensor = torch.ones(2, 3)
    view = internals.read_through_c_functions(tensor)
    assert view is not None, "see the symbols in bindings/torch_c_api.cc"
    assert (view[0], view[3]) == (tensor.data_ptr(), (2, 3))
