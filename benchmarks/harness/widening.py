"""Gives PyTorch a fair bf16 on a processor that has no bf16 instructions.

There its bf16 GEMMs and convolutions are scalar loops, so a step takes up to 30 times its fp32 time.
A speed-up over that would say nothing. So they are computed in fp32 and rounded, as bf16 hardware does.
"""

import functools
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_GEMMS = (
    *(overload for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm) for overload in (op.default, op.out)),
    aten.convolution.default,
    aten.convolution_backward.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)


def is_needed() -> bool:
    return torch.backends.mkldnn.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache  # which also keeps the library alive
def widen_gemms() -> torch.library.Library:
    """Replaces ATen's kernels for the rest of this process, if the processor needs it."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for op in _GEMMS if is_needed() else ():
            stock = torch.library.get_kernel(op, "CPU")
            library.impl(op, functools.partial(_widened, op, stock), "CPU", with_keyset=True)
    return library


def _widened(op: Any, stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype is not torch.bfloat16:
        return stock.call_boxed(keys, *args, **kwargs)
    out = kwargs.pop("out", None)
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
    results = op.overloadpacket(*args, **kwargs)
    if out is not None:
        return out.resize_(results.shape).copy_(results)
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return results[0].bfloat16(), results[1]  # the logarithms of the sums are always fp32
    return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, results)
