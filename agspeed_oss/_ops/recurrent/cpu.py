"""A recurrence's autotuning candidates on a CPU: `recurrence.cpp`, threaded in two ways, and ATen's ops."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from agspeed_oss._compiler.ir.formulas import apply
from agspeed_oss._compiler.ir.program import Call, View, leaves
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.ir.values import Complaint
from agspeed_oss._compiler.lower.layout import dense_strides, has_strides
from agspeed_oss._compiler.lower.library_calls import call as call_library
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._compiler.routine import Candidates, Routine, in_python, register_candidates
from agspeed_oss._ops.gemm.matrix import HEADERS
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import Structure, in_passes, integers
from agspeed_oss._targets.cpu.routines import Binary, Source

from .loops import CELLS, MALFORMED
from .op import recurrence, recurrence_backward

WORTH_A_HAND_OFF = 1 << 19  # multiply-adds for each thread


class Recurrence(Structure):
    _fields_ = (
        *integers("cell", "reverse", "projects", "rows", "steps", "batch", "units", "width", "features"),
        *integers("shares_steps", "least_work", "workers", "task_sequences"),
    )


SOURCE = Source("recurrence", (*HEADERS, Path(__file__).with_name("recurrence.cpp")), (Recurrence,))


@lowers(recurrence, recurrence_backward)
def _with_dense_operands(site: Site, *args: Any) -> Any:
    given = [site.restride(arg, dense_strides(arg.sizes)) if isinstance(arg, View) else arg for arg in args]
    return call_library(site, given, {})


def _main_operands(call: Call) -> Any:
    """The state or its gradient, the recurrent weight, and a whole layer's matrix of features."""
    return [call.args[position] for position in ((1, 3, 5) if call.target is recurrence else (3, 5, 6))]


@register_candidates(recurrence, recurrence_backward, on="cpu")
def _recurrence_candidates(call: Call, cache: Cache) -> Candidates:
    """Ours is the default at any size, since the other pays for Python in every step."""
    if not all(has_strides(operand, dense_strides(operand.sizes)) for operand in call.operands):
        return {}
    state, weight, of_whole = _main_operands(call)
    found = routines.compiled({"ours": SOURCE}, call, cache, describe)
    has_large_steps = hint(state.sizes[0]) * routines.elements(weight) >= WORTH_A_HAND_OFF
    if has_large_steps and not of_whole and torch.get_num_threads() > 1:
        sharing = partial(describe, shares_steps=True)
        found |= routines.compiled({"ours, sharing each step": SOURCE}, call, cache, sharing)
    return found | {"aten": in_python(call, call.target)}


def describe(binary: Binary, call: Call, shares_steps: bool = False) -> Routine:
    """Threads with sequences of their own never meet. Those that share steps keep less of the weight."""
    *tensors, cell, reverse = call.args
    projection, batch_sizes = tensors[-2:]
    rows, (state, weight, of_whole) = tensors[0].sizes[0], _main_operands(call)
    (batch, width), units = state.sizes, apply("floordiv", weight.sizes[0], CELLS[cell].gates)
    steps = batch_sizes.sizes[0] if batch_sizes else apply("floordiv", rows, batch)
    problem = Recurrence(
        *([*CELLS].index(cell), reverse, projection is not None, rows, steps, batch, units, width),
        of_whole.sizes[1] if of_whole else 0,
        *(shares_steps, WORTH_A_HAND_OFF, torch.get_num_threads()),
    )
    name = "recurrence" if call.target is recurrence else "recurrence_backward"
    results = [*call.writes, None][:5] if call.target is recurrence else leaves(call.results)
    passes = [binary.pass_of(name, problem, *routines.positions(call, *tensors, *results))]
    if batch_sizes:
        passes.insert(0, binary.pass_of("check_batch_sizes", problem, *routines.positions(call, batch_sizes)))
    return in_passes(passes, [Complaint(RuntimeError, MALFORMED)])
