"""What torchtitan expects of a GPU and of NCCL, for CPUs and gloo. Import this before the rest of torchtitan."""

import itertools
import types

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


def _nothing(*_):
    pass


def _attention(q, k, v, starts, *_, scale=None, **__):
    """Causal within each document. Tensors are [tokens, heads, width]."""
    documents = []
    for start, end in itertools.pairwise(starts.unique().tolist()):
        inputs = (each[start:end].transpose(0, 1).float() for each in (q, k, v))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            documents.append(torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale))
    return torch.cat(documents, 1).transpose(0, 1).to(v.dtype).contiguous()


def _mm(first, second, out_dtype=None, *, out=None):
    """In FP32, as on a GPU. Many CPUs also take a hundred times as long in bfloat16."""
    product = torch.addmm(torch.zeros((), dtype=torch.float32), first.float(), second.float())
    return product.to(out_dtype or first.dtype) if out is None else out.resize_(product.shape).copy_(product)


def _addmm_out(total, first, second, out_dtype, *, out, **options):
    return torch.addmm(total, first.to(out_dtype), second.to(out_dtype), out=out, **options)


def _all_to_all(outputs, inputs, group):
    """Gloo takes parts of different sizes only in one tensor."""
    sizes = [len(each) for each in outputs]
    whole = torch.cat(outputs)
    dist.all_to_all_single(whole, torch.cat(inputs), sizes, [len(each) for each in inputs], group)
    for output, part in zip(outputs, whole.split(sizes), strict=True):
        output.copy_(part)


def _summing(set_factor):
    """Gloo has no PREMUL_SUM, which FSDP2 uses for a factor unless it is told to sum."""

    def set_gradient_divide_factor(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    return set_gradient_divide_factor


utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), _nothing),
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda _: {},
)
dist.all_to_all = _all_to_all
FSDPModule.set_gradient_divide_factor = _summing(FSDPModule.set_gradient_divide_factor)

_kernels = torch.library.Library("aten", "IMPL")
for _name in ("mm", "mm.out", "mm.dtype"):
    _kernels.impl(_name, _mm, "CPU")
_kernels.impl("addmm.dtype_out", _addmm_out, "CPU")

from torchtitan.distributed.deepep import deepep  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402

attention._varlen_attn = _attention

# The bodies of its two DeepEP operators serve any device, but it registers them only for CUDA.
deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
