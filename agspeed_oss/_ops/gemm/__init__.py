"""Matrix products. Ours for CPUs is `gemm.cpp`, on the `tiles.h` and `matrix.h` that others share."""

from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.library_calls import call, leave_to_the_library
from agspeed_oss._compiler.lower.site import Site, lowers

aten = torch.ops.aten

leave_to_the_library(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot)


@lowers(aten.mm.default, aten.bmm.default)
def matrix_product(site: Site, *operands: View) -> Any:
    return call(site, [_as_matrix(site, operand) for operand in operands], {})


def _as_matrix(site: Site, view: View) -> View:
    """BLAS takes either orientation, but one of the two strides must be 1."""
    return view if 1 in view.strides[-2:] else site.as_in_eager(view)
