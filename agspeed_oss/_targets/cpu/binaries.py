"""Compiles C++ for this processor. Whatever we call in it has one signature, which `kernel.h` describes."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agspeed_oss._compiler.ir.formulas import Formula, NumberTable, Operation
from agspeed_oss._compiler.ir.sizes import Polynomial
from agspeed_oss._compiler.ir.values import Complaint
from agspeed_oss._compiler.routine import BoundRoutine, Routine, Sizes
from agspeed_oss._support import toolchain
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._torch.compat.cpu_library import parallel_for_address

FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w")
HEADERS = tuple(Path(__file__).with_name(name) for name in ("vector.h", "math.h", "threads.h", "kernel.h"))


class Structure(ctypes.Structure):
    """Any of its integers may be given as a formula, which leaves a blank for the executor to fill."""

    def __init__(self, *values: Any) -> None:
        self.blanks: dict[int, Formula] = {}  # by offset
        fields = dict(field for base in type(self).__mro__[::-1] for field in vars(base).get("_fields_", ()))
        for name, value in zip([*fields][: len(values)], values, strict=True):
            setattr(self, name, self._blanked(value, fields[name], getattr(type(self), name).offset))

    def _blanked(self, value: Any, kind: Any, offset: int) -> Any:
        if isinstance(value, Polynomial | Operation) and kind is ctypes.c_int64:
            self.blanks[offset] = value
            return 0
        if isinstance(value, tuple):  # for an array
            step = ctypes.sizeof(kind._type_)
            return tuple(self._blanked(item, kind._type_, offset + n * step) for n, item in enumerate(value))
        if isinstance(value, Structure):
            self.blanks |= {offset + within: formula for within, formula in value.blanks.items()}
        return value


class Pass(NamedTuple):
    """One call of a compiled function. `prepare` completes its settings, once for each set of sizes."""

    function: Any
    prepare: Any
    settings: Structure
    tensors: Sequence[int | None]  # positions among the instruction's operands and results, or null pointers

    def encoded(self, numbers: NumberTable) -> tuple[Any, ...]:
        functions = (ctypes.cast(each, ctypes.c_void_p).value for each in (self.function, self.prepare))
        words = tuple(memoryview(bytes(self.settings)).cast("q"))
        blanks = tuple((offset // 8, numbers.position(f)) for offset, f in self.settings.blanks.items())
        return *functions, words, blanks, tuple(-1 if place is None else place for place in self.tensors)


def in_passes(passes: Sequence[Pass], complaints: Sequence[Complaint] = ()) -> Routine:
    """`complaints` has what each check raises."""

    def bind(sizes: Sizes) -> BoundRoutine:
        numbers = NumberTable(sizes.values)
        encoded = tuple(each.encoded(numbers) for each in passes)
        raised = tuple(
            (each.error is IndexError, each.about("{}", "{size}"), numbers.position(each.size))
            for each in complaints
        )
        thunk = torch.classes.agspeed_executor.Thunk.in_passes((encoded, raised, numbers.encoded()))
        bound = thunk.at([*sizes.values.values()])

        def run(tensors: Sequence[torch.Tensor], _kept_alive: object = passes) -> None:
            bound.run(tensors)

        return BoundRoutine(run, thunk=thunk, serves_any_sizes=True)

    return bind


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
