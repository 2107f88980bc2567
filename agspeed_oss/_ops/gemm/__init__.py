"""Matrix multiplications (GEMMs). Each is lowered to a library call, whose implementation is autotuned.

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
vector_tile.h    computes such a tile, as amx_tile.h does with the instructions of amx.h
cuts.h           has what all cost models share
zeros.h          finds lines of zeros
"""

from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.library_calls import call, leave_to_the_library
from agspeed_oss._compiler.lower.site import Site, lowers

aten = torch.ops.aten

leave_to_the_library(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot)


@lowers(aten.mm.default, aten.bmm.default)
def matmul(site: Site, *operands: View) -> Any:
    return call(site, [_as_matrix(site, operand) for operand in operands], {})


def _as_matrix(site: Site, view: View) -> View:
    """BLAS takes either orientation, but one of the two strides must be 1."""
    return view if 1 in view.strides[-2:] else site.as_in_eager(view)
