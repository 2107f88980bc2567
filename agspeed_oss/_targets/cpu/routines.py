"""Builds the op families' hand-written C++, says when it is worth autotuning, and widens 16-bit types.

Every routine sums in fp32 and rounds once, as ATen's do.
"""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Buffer, Call, View, leaves
from agspeed_oss._compiler.ir.sizes import hint, product
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.routine import (
    BoundRoutine,
    Candidates,
    Pending,
    Routine,
    Sizes,
    by_torch,
    in_python,
)
from agspeed_oss._support import workers
from agspeed_oss._support.cache import Cache
from agspeed_oss._torch.compat.cpu_library import cpu_computes_natively
from agspeed_oss._torch.dynamo.utils import summary

from . import binaries
from .memory import converted

log = logging.getLogger(__name__)

WORTH_AUTOTUNING_FROM = 4096  # elements in the largest operand
WORTH_OURS_FROM = 4096  # multiply-adds; small GEMMs gain most, since ours spare ATen's many layers
WORTH_COMPILING_FROM = 1 << 20  # multiply-adds; below this, the gain would never repay the compiler

_ELEMENTS = {DType.F32: "Number<f32>", DType.BF16: "BFloat16", DType.F16: "Float16"}


@dataclass(frozen=True)
class Source:
    """Hand-written C++, which is compiled for one element type when it is first a candidate."""

    name: str
    files: tuple[Path, ...]  # its headers, then itself
    structures: tuple[type[ctypes.Structure], ...]
    flags: tuple[str, ...] = ()

    def compile(self, dtype: DType, cache: Cache) -> Binary:
        texts = (path.read_text() for path in (Path(__file__).with_name("routine.h"), *self.files))
        code = "\n".join([f"namespace ag {{ using Element = {_ELEMENTS[dtype]}; }}", *texts])
        flags = ["-fno-strict-aliasing", *self.flags]
        return Binary(self.name, binaries.load(code, self.structures, cache, flags))


@dataclass(frozen=True)
class Binary:
    name: str
    loaded: ctypes.CDLL

    def pass_of(self, function: str, problem: binaries.Structure, *tensors: int | None) -> binaries.Pass:
        entry, prepare = (getattr(self.loaded, f"{function}_{part}") for part in ("entry", "prepare"))
        return binaries.Pass(entry, prepare, problem, tensors)


_builds: WeakKeyDictionary[Cache, dict[tuple[Source, DType], Future[Binary]]] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_builds.clear)  # the threads that would finish them are gone


def _build(source: Source, dtype: DType, cache: Cache) -> Future[Binary]:
    builds = _builds.setdefault(cache, {})
    if (source, dtype) not in builds:
        builds[source, dtype] = workers.start(source.compile, dtype, cache)
    return builds[source, dtype]


def start_early(source: Source, dtype: DType, cache: Cache) -> None:
    if can_compile_for(dtype):
        _build(source, dtype, cache)


def compiled(
    sources: Mapping[str, Source], call: Call, cache: Cache, describe: Callable[[Binary, Call], Routine]
) -> Candidates:
    return {name: _pending(source, call, cache, describe) for name, source in sources.items()}


def _pending(
    source: Source, call: Call, cache: Cache, describe: Callable[[Binary, Call], Routine]
) -> Pending:
    """Compiles the source in the background. If that fails, only this routine is lost."""
    key = source, call.operands[0].dtype
    build, builds = _build(*key, cache), _builds[cache]

    def routine(sizes: Sizes) -> BoundRoutine:
        return describe(build.result(), call)(sizes)  # only now, since it asks for the number of threads

    def wait() -> Routine | None:
        if not (error := build.exception()):
            return routine
        is_news = builds.pop(key, None) is not None  # Ctrl-C reaches the compiler too, so try again later
        if not isinstance(error, Exception):
            raise error
        if is_news:
            log.warning("our %s routine is left out: %s", source.name, summary(error))
        return None

    return Pending(wait)


def elements(view: View) -> int:
    return hint(product(view.sizes))


def is_worth_autotuning(call: Call) -> bool:
    is_large = max(map(elements, call.operands)) >= WORTH_AUTOTUNING_FROM
    return is_large and can_compile_for(call.operands[0].dtype)


def can_compile_for(dtype: DType) -> bool:
    return dtype in _ELEMENTS


def is_worth_ours(dtype: DType, multiply_adds: int) -> bool:
    """The threshold is low, since it is for a routine that nearly every model compiles anyway."""
    return can_compile_for(dtype) and multiply_adds >= WORTH_OURS_FROM


def is_worth_compiling(multiply_adds: int) -> bool:
    return multiply_adds >= WORTH_COMPILING_FROM


def positions(call: Call, *tensors: View | Buffer | None) -> Sequence[int | None]:
    """Returns where a pass finds these among the call's operands and results."""
    known = {id(tensor): position for position, tensor in enumerate([*call.operands, *call.writes])}
    return [None if tensor is None else known[id(tensor)] for tensor in tensors]


def must_widen(dtype: DType) -> bool:
    """Without 16-bit hardware, torch's 16-bit routines are many times slower than its fp32 ones."""
    return dtype is not DType.F32 and not cpu_computes_natively(TORCH_DTYPES[dtype])


def torchs_own(call: Call) -> Candidates:
    if must_widen(call.operands[0].dtype):
        return {"aten in fp32": widened(call, call.target)}
    return {"aten": by_torch(call)}


def widened(call: Call, function: Callable[..., Any]) -> Callable[[Sizes], BoundRoutine]:
    dtype = call.operands[0].dtype
    narrow = [isinstance(result, Buffer) and result.dtype is dtype for result in leaves(call.results)]
    return in_python(call, partial(in_fp32, function, TORCH_DTYPES[dtype], narrow))


def in_fp32(
    function: Callable[..., Any], dtype: torch.dtype, narrow: list[bool], *args: Any, **kwargs: Any
) -> Any:
    """`narrow` says which results go back to `dtype`."""

    def widen(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype is dtype
        return converted(value, torch.float32) if is_narrow else value

    results = function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
    if isinstance(results, Tensor):
        return converted(results, dtype)
    return [
        converted(result, dtype) if wanted and result is not None else result
        for result, wanted in zip(results, narrow, strict=True)
    ]
