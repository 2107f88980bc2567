"""States a GEMM in the kernel IR, so that its neighbours can become its prologue and its epilogue.

Only 16-bit GEMMs are stated. In fp32 the library reads the user's TF32 setting at every call, which a
compiled kernel could not follow.
"""

from __future__ import annotations

import torch

from agspeed_oss._compiler.fuse.gemms import states_gemm
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import Axis, affine
from agspeed_oss._compiler.ir.kernel import Store, canonical
from agspeed_oss._compiler.ir.program import Buffer, Call, Launch, View
from agspeed_oss._compiler.ir.values import Dot, Load, Parameter, Value

aten = torch.ops.aten


@states_gemm(aten.mm.default, aten.addmm.default)
def _as_a_kernel(call: Call) -> Launch | None:
    result, views = call.results, call.operands
    is_plain = isinstance(result, Buffer) and len(views) == len(call.args) and not call.kwargs
    if not is_plain or {view.dtype for view in (*views, result)} not in ({DType.BF16}, {DType.F16}):
        return None
    *biases, left, right = views
    if any(size in (0, 1) for size in (*left.sizes, *right.sizes)):
        return None
    row, column, depth = (Axis(n, size) for n, size in enumerate((*result.sizes, left.sizes[1])))
    buffers = [*dict.fromkeys(view.buffer for view in views), result]

    def element(view: View, *axes: Axis) -> Load:
        dims = zip(axes[len(axes) - len(view.sizes) :], view.sizes, view.strides, strict=True)
        index = affine(((axis.index, stride) for axis, size, stride in dims if size != 1), view.offset)
        return Load(view.dtype, index, Parameter(buffers.index(view.buffer), view.dtype))

    value: Value = Dot(
        DType.F32, element(left, row, depth), element(right, depth, column), frozenset([depth])
    )
    for bias in biases:  # as in the library, the sum is rounded once, with the bias in it
        value = value + element(bias, row, column).to(DType.F32)
    place = element(result.whole, row, column)
    kernel, numbers = canonical([Store(place.parameter, place.index, value.to(result.dtype))])
    return Launch(kernel, tuple(buffers[number] for number in numbers), frozenset([call.origin]))
