"""What Megatron-Core expects of NCCL, of a GPU and of other packages. Its files are not changed."""

import contextlib
import functools

import torch
import torch.distributed as dist


def for_old_releases():
    """Megatron-Core 0.16 reads a name that PyTorch 2.16 lacks, and one that only Transformer Engine defines."""
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function

    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)


def for_gloo():
    """Gloo cannot coalesce all-reduces of CUDA tensors, so the gradient buckets are reduced one at a time."""
    from megatron.core.distributed import param_and_grad_buffer

    param_and_grad_buffer._coalescing_manager = lambda *_, **__: contextlib.nullcontext()


class _FinishedStream:
    """Serves as an event too. On a CPU all work has ended when its call returns."""

    def __init__(self, *_, **__):
        pass

    def _nothing(self, *_):
        return self

    wait_stream = wait_event = record_event = record = synchronize = _nothing


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _with_lists(all_to_all):
    """Megatron turns its counts into split sizes only when it moves them off a GPU."""

    def exchange(*tensors, output_split_sizes, input_split_sizes, **options):
        return all_to_all(*tensors, output_split_sizes.tolist(), input_split_sizes.tolist(), **options)

    return exchange


def _named_as_cuda(convert):
    """The optimiser checks the names of its tensors' types."""

    def type_of(tensor, *arguments, **options):
        result = convert(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return type_of


def for_cpus():
    """Megatron names CUDA's device, streams and generator wherever it needs one."""
    dist.all_to_all_single = _with_lists(dist.all_to_all_single)
    for name in ("empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.type = _named_as_cuda(torch.Tensor.type)
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.current_stream = _FinishedStream
    torch.cuda.stream = lambda _: contextlib.nullcontext()

    from megatron.core.tensor_parallel import random

    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
