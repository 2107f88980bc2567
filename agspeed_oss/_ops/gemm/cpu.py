"""Lists the autotuning candidates for a GEMM (`mm`, `addmm`, `bmm`) on a CPU: BLAS, oneDNN and our own."""

from __future__ import annotations

import math
import operator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from agspeed_oss._compiler import routine
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Call, View
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES, dense_strides, has_strides
from agspeed_oss._compiler.routine import Candidates, Routine, Sizes, register_candidates
from agspeed_oss._compiler.target import target_of
from agspeed_oss._ops.precompile import precompiles
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import in_passes
from agspeed_oss._targets.cpu.memory import empty
from agspeed_oss._targets.cpu.routines import Binary, Source
from agspeed_oss._torch.compat import cpu_library

from .matrix import HEADERS, Matrix
from .problem import Gemm, lies_in_lines, plain_gemm

aten = torch.ops.aten


def _beside(*names: str) -> tuple[Path, ...]:
    return tuple(map(Path(__file__).with_name, names))


_FMA = *HEADERS, *_beside("gemm.h", "fma_kernel.h")
_AMX = *_FMA, *_beside("amx.h", "amx_packing.h", "amx_kernel.h")
_DENSE, _SPARSE = _beside("gemm.cpp", "sparse_gemm.cpp")
FILES = *_FMA, _DENSE  # for routines that build on it

SOURCE = Source("gemm", (*FILES, _SPARSE), (Matrix, Gemm), ("-DAG_MICRO_KERNEL=Fma",))
ON_AMX = Source("AMX gemm", (*_AMX, _DENSE, _SPARSE), (Matrix, Gemm), ("-DAG_MICRO_KERNEL=Amx",))


def sources_for(dtype: DType, multiply_adds: float = math.inf) -> dict[str, Source]:
    """Returns our GEMM with each micro-kernel that this processor can run, by its name as a candidate."""
    suits_amx = dtype in (DType.F32, DType.BF16) and multiply_adds >= routines.WORTH_COMPILING_FROM
    return {"ours": SOURCE} | ({"ours on AMX": ON_AMX} if suits_amx and cpu_library.can_use_amx() else {})


@precompiles(F.linear, torch.addmm, torch.matmul, operator.matmul, on="cpu")
def _start_gemm(dtype: DType, cache: Cache, *_: object) -> None:
    for source in sources_for(dtype).values():
        routines.start_early(source, dtype, cache)


@register_candidates(aten.mm.default, aten.bmm.default, aten.addmm.default, on="cpu")
def _gemm_candidates(call: Call, cache: Cache) -> Candidates:
    a, b, bias = _factors(call)
    multiply_adds = routines.elements(a) * hint(b.sizes[-1])
    is_worth_ours = routines.is_worth_ours(a.dtype, multiply_adds)
    if not (is_worth_ours or routines.is_worth_autotuning(call)):
        return {}
    if call.kwargs:
        return routines.torchs_own(call)
    # oneDNN's linear misreads a weight with gaps. Like ours, it takes only a vector as the bias.
    is_vector = bias is None or (bias.sizes == b.sizes[1:] and bias.strides == (1,))
    ops = {"blas": call.target}
    if is_vector and b.strides in ((b.sizes[1], 1), (1, b.sizes[0])) and torch.backends.mkldnn.is_available():
        ops["onednn"] = (
            torch.ops.agspeed.onednn_mm if bias is None else torch.ops.agspeed.onednn_addmm
        ).default
    found: Candidates
    if routines.must_widen(a.dtype):
        functions = ops | {"blas": lambda *args: blas(*args[-2:], *args[:-2])}
        found = {f"{name} in fp32": routines.widened(call, function) for name, function in functions.items()}
    else:
        ops["blas"] = call.target.overloadpacket.out  # type: ignore[attr-defined]
        found = {name: routine.by_torch(call, op) for name, op in ops.items()}
    is_dense = has_strides(call.results.whole, dense_strides(call.results.sizes))
    if is_worth_ours and is_vector and is_dense and lies_in_lines(a.strides) and lies_in_lines(b.strides):
        found |= routines.compiled(sources_for(a.dtype, multiply_adds), call, cache, _describe)
    return found


@register_candidates(aten.baddbmm.default, on="cpu")
def _only_torchs(call: Call, _cache: Cache) -> Candidates:
    return routines.torchs_own(call) if routines.is_worth_autotuning(call) else {}


def _factors(call: Call) -> tuple[View, View, View | None]:
    return call.args[-2], call.args[-1], call.args[0] if len(call.args) == 3 else None


def _describe(binary: Binary, call: Call) -> Routine:
    a, b, _ = _factors(call)
    problem = plain_gemm((a.sizes, a.strides), (b.sizes, b.strides))
    tensors = routines.positions(call, *_factors(call), call.results)
    function = "sparse_gemm" if len(a.sizes) == 2 and skips_zeros(TORCH_DTYPES[a.dtype]) else "gemm"
    return in_passes([binary.pass_of(function, problem, *tensors)])


def skips_zeros(dtype: torch.dtype) -> bool:
    """GEMMs of one shape share a choice, so one sparse operand must not make a far slower routine win."""
    return target_of(torch.device("cpu")).favours_our_routines(dtype)


# `a @ b + bias` on tensors, for routines that are written in Python


def blas(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    out = empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    return torch.matmul(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def multiply(binary: Binary, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    a, b = (x if lies_in_lines(x.stride()) else x.contiguous() for x in (a, b))
    problem = plain_gemm((a.shape, a.stride()), (b.shape, b.stride()))
    out = empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    one_pass = binary.pass_of("gemm", problem, 0, 1, None if bias is None else 3, 2)
    in_passes([one_pass])(Sizes({})).run([a, b, out] if bias is None else [a, b, out, bias.contiguous()])
    return out
