"""What a CUDA graph holds, as the driver tells it. PyTorch's profiler would disturb the other jobs on the card."""

import contextlib
import ctypes
import dataclasses
import re
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

from support import internals

_KERNEL_NODE, _PROGRAMMATIC_EDGE = 0, 1


class _KernelParameters(ctypes.Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p * 2),
        ("kernel", c_void_p),
        ("context", c_void_p),
    ]


@dataclasses.dataclass
class Node:
    name: str = "a copy or a fill"
    blocks: int = 0
    shared_bytes: int = 0
    starts_early: bool = False  # by programmatic dependent launch


def _call(name, *arguments):
    result = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert result == 0, f"{name} gave {result}"


def _node(handle):
    kind, parameters, name = c_int(), _KernelParameters(), c_char_p()
    _call("cuGraphNodeGetType", c_void_p(handle), byref(kind))
    if kind.value != _KERNEL_NODE:
        return Node()
    _call("cuGraphKernelNodeGetParams_v2", c_void_p(handle), byref(parameters))
    _call("cuFuncGetName", byref(name), c_void_p(parameters.function))
    return Node(name.value.decode(), parameters.grid[0], parameters.shared_bytes)


def _nodes_of(graph):
    count = c_size_t()
    _call("cuGraphGetNodes", graph, None, byref(count))
    handles = (c_void_p * count.value)()
    _call("cuGraphGetNodes", graph, handles, byref(count))
    nodes = {handle: _node(handle) for handle in handles}
    _call("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
    sources, targets = (c_void_p * count.value)(), (c_void_p * count.value)()
    details = (ctypes.c_uint8 * 8 * count.value)()
    if count.value > 0:
        _call("cuGraphGetEdges_v2", graph, sources, targets, details, byref(count))
    for target, (_, _, kind, *_) in zip(targets, details, strict=True):
        nodes[target].starts_early |= kind == _PROGRAMMATIC_EDGE
    return list(nodes.values())


@contextlib.contextmanager
def captured_and_replayed():
    """Yields a list, which afterwards holds the nodes of the block's graph. That has then been run once."""
    import torch

    nodes, graph = [], torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        yield nodes
    nodes += _nodes_of(c_void_p(graph.raw_cuda_graph()))
    graph.replay()
    torch.cuda.synchronize()


def runs_code_for_sm90():
    """Or for a later card. A GPU also runs what was compiled for an older one."""
    info = internals.cuda_info()
    built = [int(number) // 10 for number in re.findall(r"sm_(\d+)", info.architectures)]
    return max(major for major in built if major <= info.gpus[0].major) >= 9
