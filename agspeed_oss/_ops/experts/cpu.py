"""A grouped GEMM's autotuning candidates on a CPU: `grouped.cpp`, and a loop over the groups in ATen."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from agspeed_oss._compiler.ir.program import Call, View
from agspeed_oss._compiler.ir.values import Complaint
from agspeed_oss._compiler.lower.layout import dense_strides
from agspeed_oss._compiler.lower.library_calls import call as call_library
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._compiler.routine import Candidates, Routine, in_python, register_candidates
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._ops.gemm.matrix import Matrix
from agspeed_oss._ops.gemm.problem import Gemm
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import Structure, in_passes, integers
from agspeed_oss._targets.cpu.routines import Binary, Source

from .op import DISORDERED, grouped_gemm, grouped_outer_gemm


class Grouped(Structure):
    _fields_ = (("task", Gemm), *integers("groups", "grouped_rows", "rows", "columns", "workers"))


_FILES = *gemm.FILES, Path(__file__).with_name("grouped.cpp")
SOURCE = Source("grouped", _FILES, (*gemm.SOURCE.structures, Grouped), gemm.SOURCE.flags)


@lowers(grouped_gemm, grouped_outer_gemm)
def _with_operands_in_lines(site: Site, *operands: View) -> View:
    """Grouped rows are contiguous. The groups' matrices may lie either way."""

    def in_lines(view: View) -> View:
        is_fit = 1 in view.strides[-2 if len(view.sizes) == 3 else -1 :]
        return view if is_fit else site.restride(view, dense_strides(view.sizes))

    return call_library(site, [*map(in_lines, operands)], {})


@register_candidates(grouped_gemm, grouped_outer_gemm, on="cpu")
def _grouped_candidates(call: Call, cache: Cache) -> Candidates:
    """Ours is the default at any size, since the other pays for Python in every group."""
    left, right, ends = call.operands
    if left.strides[-1] != 1 or 1 not in right.strides[-2 if len(right.sizes) == 3 else -1 :]:
        return {}
    found = routines.compiled({"ours": SOURCE}, call, cache, _describe) if ends.strides == (1,) else {}
    if routines.must_widen(left.dtype):
        return found | {"aten in fp32": routines.widened(call, call.target)}
    return found | {"aten": in_python(call, call.target)}


def _describe(binary: Binary, call: Call) -> Routine:
    left, right, ends = call.operands
    rows, columns = call.results.sizes[-2:]
    if call.target is grouped_gemm:
        name, depth, across = "grouped_gemm", left.sizes[1], (False, right.strides[2] == 1)
    else:
        name, depth, across = "grouped_outer_gemm", left.sizes[0], (True, True)
    out = Matrix.of([rows], [columns], columns)
    operands = _lines_of(left, along=-1), _lines_of(right, along=-1 if across[1] else -2), out
    task = Gemm.of(operands, across, (1, rows, columns, depth))
    problem = Grouped(task, ends.sizes[0], left.sizes[0], rows, columns, task.workers)
    passes = [
        binary.pass_of("check_ends", problem, *routines.positions(call, call.operands[2])),
        binary.pass_of(name, problem, *routines.positions(call, *call.operands, call.results)),
    ]
    return in_passes(passes, [Complaint(RuntimeError, DISORDERED)])


def _lines_of(view: Any, along: int) -> Matrix:
    lines, group_stride = -3 - along, view.strides[0] if len(view.sizes) == 3 else 0
    return Matrix.of([view.sizes[lines]], [view.strides[lines]], view.sizes[along], 0, group_stride)
