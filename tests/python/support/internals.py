"""All that the tests know of the private names of `ferry` and `deep_ep`. Add to it only if there is no public way.

`deep_ep._C` is not among them, because DeepEP's callers import it. PyTorch is imported only where it is needed.
"""

import contextlib
import importlib
import types
from unittest import mock

import ferry
from ferry import _native
from ferry._runtime.agreement import as_group  # noqa: F401

# The build and the machine, which only `ferry doctor` shows to users.

NATIVE_FILE = _native.__file__
cpu_instruction_set = _native.cpu_instruction_set
cuda_info = _native.cuda_info
ucx_info = _native.ucx_info


# Stand-ins for hardware and for versions of PyTorch that are not at hand.


def pretend_one_gpu():
    _native.cuda_info = lambda: types.SimpleNamespace(gpus=[types.SimpleNamespace(uuid="GPU-0")])


def pretend_a_link_model():
    info = types.SimpleNamespace(architectures="", problem="no driver", gpus=[], link_model_nanoseconds=2500)
    _native.cuda_info = lambda: info


def card_asked_for(create):
    """The card on which `create` would open an `Exchange`."""
    with mock.patch.object(_native, "Exchange", side_effect=InterruptedError) as native:
        with contextlib.suppress(InterruptedError):
            create()
        return native.call_args.args[1].cuda_index


def pretend_on_a_gpu(ep):
    """The arena of a CPU exchange then backs a pool of PyTorch's."""
    ep._runtime.cuda_index = ep._runtime.arena._cuda_index = 0


@contextlib.contextmanager
def buffers_as_on_a_gpu():
    """The same for `deep_ep`'s buffers."""
    from ferry._runtime.arena import Arena

    open_pool = Arena.open_pool

    def as_on_a_gpu(self, owner):
        with mock.patch.object(self, "_cuda_index", 0):
            return open_pool(self, owner)

    with mock.patch("torch.cuda.is_available", bool), mock.patch.object(Arena, "open_pool", as_on_a_gpu):
        yield


def open_with_cpu_arena(buffer, num_bytes):
    buffer._runtime._open("cpu", num_bytes)


def counters_as_on_a_gpu(ep):
    """They are then PyTorch's tensors."""
    import torch

    view = ep._runtime.arena.view_counters
    return mock.patch.object(ep._runtime.arena, "view_counters", lambda block: torch.as_tensor(view(block)))


def without_operators():
    return mock.patch("ferry.exchange._operators", side_effect=ImportError)


def with_c_functions(uses_them):
    """Whether new buffers, and exchanges that have made no call yet, use PyTorch's C functions."""
    return mock.patch("ferry._runtime.arrays.tensor_reader", lambda torch: _native.TensorReader(torch, uses_them))


def without_triton():
    """Its kernels take seconds to compile."""
    return mock.patch("ferry.torch._swiglu.has_triton", return_value=False)


# Thresholds, lowered so that small tensors cross them.


def arena_outputs_from(num_bytes):
    return mock.patch("deep_ep._arena.ArenaOutputs.least_bytes", num_bytes)


def transfers_in_pieces():
    """Small ones, and few ranks at a time, as large experts and large groups have."""
    return mock.patch.multiple("ferry._transfer", _STAGED_BYTES=2048, _MOST_TOPK=2)


# Which way a call takes, where all ways give the same result.


def forbidding_addresses_from_python():
    return mock.patch("ferry._runtime.arrays.address_of", side_effect=AssertionError("Python read the tensor"))


def record_streams(ep):
    """A list that gains the stream of each later call that runs as an operator."""
    runtime, streams = ep._runtime, []

    def watched(call):
        return lambda *arguments: streams.append(arguments[-1].stream) or call(*arguments)

    runtime.dispatch, runtime.combine = watched(runtime.dispatch), watched(runtime.combine)
    return streams


@contextlib.contextmanager
def recording_combines(ep):
    """A list that gains, for each combine, whether its rows lie in the arena."""
    in_arena, combine = [], ep._runtime.combine

    def watched(rows, *arguments):
        in_arena.append(ep.in_arena(rows))
        return combine(rows, *arguments)

    with mock.patch.object(ep._runtime, "combine", watched):
        yield in_arena


# Parts that the public objects keep to themselves.


def tables_of(route):
    return route._tables


def operator_handles(ep, route):
    """What stands for each of them in the arguments of `torch.ops.ferry`."""
    return ep._runtime.key, route._handle


def pool_of(ep):
    """What `deep_ep` takes its outputs from."""
    return ep._runtime.arena.open_pool(ep._runtime)


def check_exchange_of(hook):
    """Returns what checks the hook's exchange, which a called hook forgets."""
    if hook._receive is None:
        return lambda: None
    runtime = hook._receive.func.__self__
    return lambda: runtime.native.check(runtime.stream())


def exchange_of(buffer, low_latency=False):
    return (buffer._low_latency if low_latency else buffer._runtime).exchange


def exchanges_of(buffer):
    return [each.exchange for each in (buffer._low_latency, buffer._runtime) if each is not None]


def check_as_deep_ep(exchange):
    """Raises what the buffer's next call would."""
    from deep_ep._errors import translated

    try:
        exchange.check()
    except ferry.Error as error:
        raise translated(error) from None


# Pieces that are tested alone.


def read_through_c_functions(tensor):
    import torch

    return _native.TensorReader(torch, True).read(tensor)


def communication_stream():
    from ferry._runtime.async_calls import CommunicationStream

    return CommunicationStream(0)


def buffer_scope(stream):
    from deep_ep._scope import BufferScope

    return BufferScope(types.SimpleNamespace(is_settled=True, cuda_index=0, communication_stream=stream))


def _of_ferry_torch(module, name):
    return lambda *arguments: getattr(importlib.import_module(f"ferry.torch.{module}"), name)(*arguments)


grouped_linear = _of_ferry_torch("_grouped", "grouped_linear")
unfused_swiglu = _of_ferry_torch("_swiglu", "unfused_swiglu")
weighted_swiglu = _of_ferry_torch("_swiglu", "weighted_swiglu")
