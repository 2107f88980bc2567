"""Matrix multiplications (GEMMs). Each is lowered to a library call, whose implementation is autotuned.

On a CPU, an outer product becomes a kernel instead, and so does a batch of matrices by vectors.

Where a GEMM is autotuned: `_gemm_candidates` in `cpu.py` lists its candidates (BLAS, oneDNN and ours). On
the first run, `AutotuneSite` in `_runtime/autotune/site.py` times them on live inputs, and the winner is
cached. On a GPU, ATen's GEMM competes with a generated one that takes in its neighbours.

kernel.py        states a GEMM in the kernel IR, for that fusion
problem.py       describes a GEMM to gemm.cpp
sparse_gemm.cpp  leaves out an operand's rows of zeros
gemm.cpp         cuts a GEMM into tasks
gemm.h           has the interface of the micro-kernel that computes a task, and the epilogue
fma_kernel.h     is that for vector units, and amx_kernel.h with amx_packing.h is that for AMX

Convolutions, attention and RNNs share these:

matrix.h         reads the operands, a convolution's implicit patch matrix included
tiles.h          packs them, and has the shape of each processor's tile of sums
multiply.h       multiplies what is packed, tile by tile
vector_tile.h    computes a tile, as amx_tile.h does with the instructions of amx.h
cuts.h           has what all cost models share
zeros.h          finds lines of zeros
"""

from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.layout import memory_order
from agspeed_oss._compiler.lower.library_calls import call, leave_to_the_library
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._compiler.target import target_of

aten = torch.ops.aten

leave_to_the_library(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot)


@lowers(aten.mm.default, aten.bmm.default)
def matmul(site: Site, left: View, right: View) -> Any:
    if order := _loops_as_a_kernel(left, right):
        nest = site.nest_over((*site.traced.sizes, left.sizes[-1]), order)
        *batch, row, column, depth = range(len(order))
        products = nest.load(left, [*batch, row, depth]) * nest.load(right, [*batch, depth, column])
        return site.store(nest, nest.sum(products, [depth]), dims=nest.others([depth]))
    return call(site, [_as_matrix(site, left), _as_matrix(site, right)], {})


def _loops_as_a_kernel(left: View, right: View) -> list[int] | None:
    """With a vector for an operand, a GEMM has nothing to reuse, while a kernel fuses with its neighbours.

    BLAS is still the faster for one matrix by a vector.
    """
    if not (target_of(left.buffer.device).is_host and left.dtype.is_float):
        return None
    *batch, row, column, depth = dims = [*range(len(left.sizes) + 1)]
    if left.sizes[-1] == 1:
        return dims
    if not batch or left.sizes[0] == 1 or 1 not in (left.sizes[1], right.sizes[2]):
        return None
    if right.sizes[2] == 1:
        matrix, along, unit = left, [*batch, row, depth], column
    else:
        matrix, along, unit = right, [*batch, depth, column], row
    order = [unit, *(along[dim] for dim in memory_order(matrix.sizes, matrix.strides))]
    would_gather = order[-1] == depth and (left.strides[2], right.strides[1]) != (1, 1)
    return None if would_gather else order


def _as_matrix(site: Site, view: View) -> View:
    """BLAS takes either orientation, but one of the two strides must be 1."""
    return view if 1 in view.strides[-2:] else site.as_in_eager(view)
