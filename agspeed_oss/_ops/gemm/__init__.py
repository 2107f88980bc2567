"""Matrix multiplications (GEMMs). Each is lowered to a library call, whose implementation is autotuned.

On a CPU, one with a single row, column or step in depth becomes a kernel instead.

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
    if _has_a_vector(left, right):
        return _as_a_kernel(site, left, right)
    return call(site, [_as_matrix(site, left), _as_matrix(site, right)], {})


def _has_a_vector(left: View, right: View) -> bool:
    """A GEMM then has nothing to reuse, while a kernel fuses with its neighbours."""
    is_on_the_host = target_of(left.buffer.device).is_host
    return is_on_the_host and left.dtype.is_float and 1 in (*left.sizes[-2:], right.sizes[-1])


def _as_a_kernel(site: Site, left: View, right: View) -> View:
    sizes = (*site.traced.sizes, left.sizes[-1])
    *batch, row, column, depth = range(len(sizes))
    of_left, of_right = [*batch, row, depth], [*batch, depth, column]
    order = [*range(len(sizes))]
    if sizes[depth] != 1:  # the loops then follow the matrix
        matrix, along, unit = (left, of_left, column) if sizes[column] == 1 else (right, of_right, row)
        order = [unit, *(along[dim] for dim in memory_order(matrix.sizes, matrix.strides))]
    nest = site.nest_over(sizes, order)
    products = nest.load(left, of_left) * nest.load(right, of_right)
    return site.store(nest, nest.sum(products, [depth]), dims=nest.others([depth]))


def _as_matrix(site: Site, view: View) -> View:
    """BLAS takes either orientation, but one of the two strides must be 1."""
    return view if 1 in view.strides[-2:] else site.as_in_eager(view)
