"""All that the tests know of the private names of `ferry` and `deep_ep`. Add to it only if there is no public way.

`deep_ep._C` is not among them, because DeepEP's callers import it. PyTorch is imported only where it is needed.
"""

import contextlib
import importlib
import types
from unittest import mock

import ferry
from ferry import _native

# The build and the machine, which only `ferry doctor` shows to users.

NATIVE_FILE = _native.__file__
cpu_instruction_set = _native.cpu_instruction_set
cuda_info = _native.cuda_info
ucx_info = _native.ucx_info


# Stand-ins for hardware and for versions of PyTorch that are not at hand.


def pretend_one_gpu():
    _native.cuda_info = lambda: types.SimpleNamespace(gpus=[types.SimpleNamespace(uuid="GPU-0")])


def card_asked_for(create):
    """The card on which `create` would open an `Exchange`."""
    with mock.patch.object(_native, "Exchange", side_effect=InterruptedError) as native:
        with contextlib.suppress(InterruptedError):
            create()
        return native.call_args.args[1].cuda_index


def pretend_on_a_gpu(ep):
    """The arena of a CPU exchange then backs a pool of PyTorch's."""
    ep._cuda_index = ep._arena._cuda_index = 0


@contextlib.contextmanager
def buffers_as_on_a_gpu():
    """The same for `deep_ep`'s buffers."""
    open_pool = ferry.Exchange._open_pool

    def as_on_a_gpu(self):
        with mock.patch.object(self._arena, "_cuda_index", 0):
            return open_pool(self)

    with mock.patch("deep_ep._link.has_gpu", bool), mock.patch.object(ferry.Exchange, "_open_pool", as_on_a_gpu):
        yield


def open_with_cpu_arena(buffer, num_bytes):
    buffer._link._open("cpu", num_bytes)


def counters_as_on_a_gpu(ep):
    """They are then PyTorch's tensors."""
    import torch

    lend = ep._arena.lend_counters
    return mock.patch.object(ep._arena, "lend_counters", lambda block: torch.as_tensor(lend(block)))


def without_operators():
    return mock.patch("ferry.exchange._with_operators", side_effect=ImportError)


def with_c_functions(uses_them):
    """Whether `deep_ep` reads tensors through PyTorch's C interface."""
    return mock.patch("deep_ep._tensors.USES_C_FUNCTIONS", uses_them)


@contextlib.contextmanager
def without_triton():
    """Its kernels take seconds to compile."""
    with (
        mock.patch("ferry.torch._swiglu.has_triton", return_value=False),
        mock.patch("ferry.torch._presums.has_triton", return_value=False),
    ):
        yield


# Thresholds, lowered so that small tensors cross them.


def arena_outputs_from(num_bytes):
    return mock.patch("deep_ep._arena.ArenaOutputs.least_bytes", num_bytes)


def transfers_in_pieces():
    """Small ones, and few ranks at a time, as large experts and large groups have."""
    return mock.patch.multiple("ferry._transfer", _STAGED_BYTES=2048, _MOST_TOPK=2)


# Which way a call takes, where all ways give the same result.


def forbidding_converted_calls(ep):
    return mock.patch.object(ep, "_run", side_effect=AssertionError("Python converted the call"))


def forbidding_addresses_from_python():
    return mock.patch("ferry._arrays.address_of", side_effect=AssertionError("Python read the tensor"))


def record_streams(ep):
    """A list that gains the stream of each later call."""
    launch, streams = ep._launch, []
    ep._launch = lambda call, place, *kept: streams.append(place.stream) or launch(call, place, *kept)
    return streams


@contextlib.contextmanager
def recording_combines(ep):
    """A list that gains, for each combine that runs as an operator, whether its rows lie in the arena."""
    in_arena, run = [], ep._run_as_operator

    def watched(call):
        if call.name == "combine":
            in_arena.append(ep.in_arena(call.first))
        return run(call)

    with mock.patch.object(ep, "_run_as_operator", watched):
        yield in_arena


# Parts that the public objects keep to themselves.


def tables_of(route):
    return route._tables


def operator_handles(ep, route):
    """What stands for each of them in the arguments of `torch.ops.ferry`."""
    return ep._key, route._handle


def pool_of(ep):
    """What `deep_ep` takes its outputs from."""
    return ep._open_pool()


def exchange_of_hook(hook):
    return hook._exchange


def exchange_of(buffer, low_latency=False):
    return (buffer._slots if low_latency else buffer._link).exchange


def exchanges_of(buffer):
    return [link.exchange for link in (buffer._slots, buffer._link) if link is not None]


def check_as_deep_ep(exchange):
    """Raises what the buffer's next call would."""
    from deep_ep._errors import translated

    try:
        exchange.check()
    except ferry.Error as error:
        raise translated(error) from None


# Pieces of `ferry.torch` that are tested alone.


def _of_ferry_torch(module, name):
    return lambda *arguments: getattr(importlib.import_module(f"ferry.torch.{module}"), name)(*arguments)


as_group = _of_ferry_torch("_agreement", "as_group")
grouped_linear = _of_ferry_torch("_grouped", "grouped_linear")
unfused_swiglu = _of_ferry_torch("_swiglu", "unfused_swiglu")
weighted_swiglu = _of_ferry_torch("_swiglu", "weighted_swiglu")
