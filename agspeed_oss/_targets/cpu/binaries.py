"""Compiles C++ for this processor. Whatever we call in it has one signature, which `kernel.h` describes."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agspeed_oss._compiler.routine import BoundRoutine
from agspeed_oss._support import toolchain
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._torch.compat.cpu_library import parallel_for_address

FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w")
HEADERS = tuple(Path(__file__).with_name(name) for name in ("vector.h", "math.h", "threads.h", "kernel.h"))


class Pass(NamedTuple):
    """One call of a compiled function."""

    function: Any
    settings: ctypes.Structure
    tensors: Sequence[
        int | None
    ]  # positions among the instruction's operands and results; None is a null pointer
    scratch_bytes: int = 0

    def encoded(self) -> tuple[Any, ...]:
        address = ctypes.cast(self.function, ctypes.c_void_p).value
        positions = tuple(-1 if position is None else position for position in self.tensors)
        return address, ctypes.addressof(self.settings), self.scratch_bytes, positions


def in_passes(passes: Sequence[Pass], complaints: Iterable[tuple[type[Exception], str]] = ()) -> BoundRoutine:
    """`complaints` has what each check raises, with "{}" for the index that is out of range."""
    encoded = tuple(each.encoded() for each in passes)
    raised = tuple((error is IndexError, text) for error, text in complaints)
    thunk = torch.classes.agspeed_executor.Thunk.in_passes(encoded, raised)

    def run(tensors: Sequence[torch.Tensor], _kept_alive: object = passes) -> None:
        thunk.run_passes(tensors)

    return BoundRoutine(run, thunk=thunk)


def integers(*names: str) -> list[tuple[str, Any]]:
    """Declares 64-bit integer fields of a structure."""
    return [(name, ctypes.c_int64) for name in names]


def load(
    code: str, structures: Iterable[type[ctypes.Structure]], cache: Cache, more_flags: Sequence[str] = ()
) -> ctypes.CDLL:
    """Compiles the code behind our headers, unless the cache has it.

    It fails to compile if one of the structures differs from its namesake in C++.
    """
    source = "\n".join([_prelude(), code, *map(_layout_assertions, structures)])
    flags = [*FLAGS, *more_flags, *toolchain.native_flags()]

    def compile_to(output: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernels.cpp")).write_text(source)
            toolchain.compile_library([path], output, flags)

    key = digest(source, flags, toolchain.identity(), toolchain.processor())
    return _opened(cache.artifact(key, ".so", compile_to))


def _opened(library: Path) -> ctypes.CDLL:
    binary = ctypes.CDLL(str(library))
    ctypes.c_void_p.in_dll(binary, "agspeed_parallel_for").value = parallel_for_address()
    return binary


@cache
def _prelude() -> str:
    return "\n".join(header.read_text() for header in HEADERS)


def _layout_assertions(structure: type[ctypes.Structure]) -> str:
    name = f"ag::{structure.__name__}"
    claims = [f"sizeof({name}) == {ctypes.sizeof(structure)}"]
    for field, kind, *_ in structure._fields_:
        claims.append(f"__builtin_offsetof({name}, {field}) == {getattr(structure, field).offset}")
        if kind in (ctypes.c_int64, ctypes.c_double):
            type_name = "i64" if kind is ctypes.c_int64 else "f64"
            claims.append(f"__is_same(decltype({name}::{field}), ag::{type_name})")
    return "\n".join(f'static_assert({claim}, "Python has another {name}");' for claim in claims)
