"""A grouped GEMM's autotuning candidates on a GPU: a loop over the groups in ATen, and a Triton kernel.

The loop waits for the groups' sizes, so a program that has it cannot be replayed as a CUDA graph.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from agspeed_oss._compiler.ir.program import Call
from agspeed_oss._compiler.routine import Candidates, filling, in_python, register_candidates
from agspeed_oss._support.cache import Cache

from .op import grouped_gemm, grouped_outer_gemm


@register_candidates(grouped_gemm, grouped_outer_gemm, on="cuda")
def _grouped_candidates(call: Call, _cache: Cache) -> Candidates:
    return {"aten": in_python(call, call.target), "ours": filling(call, partial(_in_triton, call.target))}


def _in_triton(op: Any, *operands: Any, out: Any) -> None:
    from agspeed_oss._targets.gpu import grouped  # it imports Triton

    (grouped.gemm if op is grouped_gemm else grouped.outer_gemm)(*operands, out=out)
