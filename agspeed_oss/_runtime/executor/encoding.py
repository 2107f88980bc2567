"""Encodes a program as the nested tuples that `csrc/program.h` reads: numbers and constants, no code."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import Any, cast

import torch

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.formulas import NumberTable
from agspeed_oss._compiler.ir.program import (
    Buffer,
    Call,
    Derived,
    Given,
    Instruction,
    Launch,
    Program,
    Variable,
    View,
    leaves,
    variables_in,
)
from agspeed_oss._compiler.ir.sizes import Polynomial, Size, Symbol, hint, symbols_of
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.memory_plan import MemoryPlan
from agspeed_oss._compiler.target import target_of
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.compat.graphs import is_in_dispatcher

aten = torch.ops.aten

NONE = -1
_NO_VIEW = (NONE, True, (), (), 0)
# Anybody else's op may be defined anew while we hold it, so Python looks it up.
_LASTING_NAMESPACES = ("aten", "prims", "agspeed_graph")
_READ_STRIDES = (aten._unsafe_view.default, aten.as_strided_scatter.default)  # as views do


class _Kind(IntEnum):
    CONSTANT, DEFAULT, NUMBER, OPERAND, LIST, NUMBER_AS_TENSOR = range(6)


class _NeedsPython(Exception):
    pass


class Encoding:
    """`sites` gives the thunk's number for each instruction with an autotune site. Others call their op."""

    def __init__(self, program: Program, memory: MemoryPlan, sites: Mapping[Instruction, int]) -> None:
        self._program, self._memory = program, memory
        self._check_that_sizes_are_given(sites)
        # A binding is told the values of these symbols, in this order, and computes all other numbers.
        self.given = {s: how for s, how in program.symbols.items() if isinstance(how, Given)}
        self.derived_in_python: dict[Symbol, Derived] = {
            s: how for s, how in program.symbols.items() if not isinstance(how, Given) and how.formula is None
        }
        self._numbers = NumberTable([*self.given, *self.derived_in_python])
        for symbol, how in program.symbols.items():
            if not isinstance(how, Given) and (formula := how.formula) is not None:
                self._numbers.define(symbol, formula)
        offsets, self._arenas = memory.lay_out(lambda size: size)
        self._offsets = {block: self._numbers.position(offset) for block, offset in offsets.items()}
        self._ids: dict[Hashable, int] = {}
        self._buffers: list[Any] = []
        self._first_plain_thunk = len(set(sites.values()))
        self.plain_ops: dict[Any, int] = {}  # their thunks' numbers; None is for whatever needs Python
        self.needing_python: set[Instruction] = set()
        self._read = {*variables_in(program.outputs), *program.written_inputs}
        self._read.update(v for inst in program.instructions for v in inst.reads)

        inputs = tuple(self._if_read(v) for v in program.inputs if isinstance(v, Buffer))
        constants = tuple((n, t) for v, t in program.constants.items() if (n := self._if_read(v)) != NONE)
        instructions = tuple(self._instruction(inst, sites.get(inst)) for inst in program.instructions)
        outputs = self._outputs()
        overwritten = tuple(map(self._buffer, program.written_inputs))
        symbols = tuple(self._number(symbol.size) for symbol in program.symbols)
        numbers = self._numbers.encoded(), symbols
        self.tuples = (tuple(self._buffers), inputs, constants, instructions, outputs, overwritten, *numbers)

    def _check_that_sizes_are_given(self, sites: Mapping[Instruction, int]) -> None:
        """Only a tensor that passes whole between calls may have a size that no input gives."""
        program, relied_on = self._program, list[Any]()
        for inst in program.instructions:
            if isinstance(inst, Launch):
                relied_on += [symbol.size for symbol in inst.kernel.symbols]
            else:
                relied_on += leaves([inst.args, inst.kwargs])
            if inst in sites:
                buffers: list[Any] = [*inst.reads, *inst.writes]
                relied_on += (size for b in buffers for size in (*b.sizes, *b.strides))
        relied_on += program.outputs
        views = (view for view in relied_on if isinstance(view, View) and view != view.buffer.whole)
        relied_on += [size for view in views for size in (*view.sizes, *view.strides, view.offset)]
        if missing := symbols_of(s for s in relied_on if isinstance(s, Polynomial)) - program.symbols.keys():
            raise CompileError(f"no input gives the size {min(missing).name}")

    def _number(self, size: Size) -> int:
        is_given = isinstance(size, int) or symbols_of([size]) <= self._program.symbols.keys()
        return self._numbers.position(size if is_given else NONE)

    def _layout(self, tensor: Buffer | View) -> tuple[Any, Any]:
        return tuple(map(self._number, tensor.sizes)), tuple(map(self._number, tensor.strides))

    def _buffer(self, buffer: Any) -> int:
        if buffer not in self._ids:
            block = self._memory.places.get(buffer)
            place = (self._arena(block.device), self._offsets[block]) if block else (NONE, 0)
            if replaced := self._program.overwrites.get(buffer):
                place = self._buffer(replaced), self._number(0)
            dtype, is_pooled = TORCH_DTYPES[buffer.dtype], is_for_the_pool(buffer)
            self._add(buffer, dtype, buffer.device, *self._layout(buffer), is_pooled, *place)
        return self._ids[buffer]

    def _arena(self, device: torch.device) -> int:
        if device not in self._ids:
            is_pooled = target_of(device).pools(cast(int, self._memory.lay_out(hint)[1][device]))
            layout = (self._numbers.position(self._arenas[device]),), (self._number(1),)
            self._add(device, torch.uint8, device, *layout, is_pooled, NONE, 0)
        return self._ids[device]

    def _add(self, key: Hashable, *description: Any) -> None:
        self._ids[key] = len(self._buffers)
        self._buffers.append(description)

    def _if_read(self, variable: Variable | None) -> int:
        return self._buffer(variable) if isinstance(variable, Buffer) and variable in self._read else NONE

    def _view(self, view: View) -> tuple[Any, ...]:
        is_whole = view == view.buffer.whole
        return self._buffer(view.buffer), is_whole, *self._layout(view), self._number(view.offset)

    def _operand(self, view: View) -> tuple[Any, ...]:
        """Tracing drops a `contiguous` that an op may rely on. The executor conforms what is not whole."""
        buffer, is_whole, *rest = self._view(view)
        return buffer, is_whole and view.buffer not in self._program.incoming_gradients, *rest

    def _instruction(self, inst: Instruction, thunk: int | None) -> tuple[Any, ...]:
        """With a site, its results are what it writes. A plain call's are all that its op returns."""
        operands, arguments = tuple(map(self._operand, inst.operands)), self._arguments_if_any(inst)
        if thunk is not None:
            results, trusts_layouts = tuple(map(self._buffer, inst.writes)), True
        else:
            assert isinstance(inst, Call)
            op = None if inst in self.needing_python else inst.target
            thunk = self.plain_ops.setdefault(op, self._first_plain_thunk + len(self.plain_ops))
            results = tuple(map(self._if_read, inst.writes))
            trusts_layouts = inst.is_view or inst.target in _READ_STRIDES
        returns = [*leaves(inst.results)] if isinstance(inst, Call) else []
        picks = tuple(position for position, result in enumerate(returns) if result is not None)
        dying = tuple(self._buffer(v) for v in self._memory.dying[inst] if isinstance(v, Buffer))
        return thunk, operands, results, arguments, picks, trusts_layouts, dying

    def _arguments_if_any(self, inst: Instruction) -> tuple[Any, ...]:
        if isinstance(inst, Call):
            try:
                return self._arguments(inst)
            except _NeedsPython:
                self.needing_python.add(inst)
        return ()

    def _arguments(self, call: Call) -> tuple[Any, ...]:
        op = call.target
        if not (
            getattr(op, "namespace", None) in _LASTING_NAMESPACES
            and is_in_dispatcher(op)
            and all(isinstance(v, Buffer) for v in (*call.reads, *self._read.intersection(call.writes)))
        ):
            raise _NeedsPython
        positions = {id(view): position for position, view in enumerate(call.operands)}
        parameters = _torch.schema_of(op).arguments
        given = dict(zip((parameter.name for parameter in parameters), call.args, strict=False)) | call.kwargs

        def encoded(value: Any, kind: Any, length: int | None = None) -> tuple[int, Any, tuple[Any, ...]]:
            kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
            if isinstance(value, View):
                if not isinstance(kind, torch.TensorType):
                    raise _NeedsPython
                return int(_Kind.OPERAND), positions[id(value)], ()
            if value is not None and isinstance(kind, torch.ListType):
                items = value if isinstance(value, list | tuple) else [value] * (length or 1)
                return int(_Kind.LIST), None, tuple(encoded(item, kind.getElementType()) for item in items)
            if value is not None and isinstance(kind, torch.TensorType):
                return int(_Kind.NUMBER_AS_TENSOR), None, (encoded(value, torch.NumberType.get()),)
            if isinstance(value, Polynomial) and kind.kind() in ("IntType", "SymIntType", "NumberType"):
                return int(_Kind.NUMBER), self._number(value), ()
            return int(_Kind.CONSTANT), _constant(value, kind.kind()), ()

        return tuple(
            encoded(given[p.name], p.type, p.N) if p.name in given else (int(_Kind.DEFAULT), None, ())
            for p in parameters
        )

    def _outputs(self) -> tuple[Any, ...]:
        encoded, seen = [], dict[View, int]()
        for position, view in enumerate(self._program.outputs):
            if not isinstance(view, View):
                encoded.append((_NO_VIEW, NONE, False))
            elif self._program.returns_gradients:
                # Autograd keeps a gradient without copying it, unless it sees another owner.
                encoded.append((self._view(view), seen.get(view, NONE), False))
            else:
                # Autograd marks outputs by identity, so `y` and `y.detach()` must be two objects.
                encoded.append((self._view(view), NONE, view in seen))
            if isinstance(view, View):
                seen.setdefault(view, position)
        return tuple(encoded)


def flattened(nest: tuple[Any, ...]) -> tuple[list[int], tuple[Any, ...]]:
    """Returns a code for each item in postfix order, and the leaves that are no small integers.

    A code's last two bits say whether the rest is an integer, a tuple's length or such a leaf's position.
    """
    codes, others = list[int](), list[Any]()

    def add(items: tuple[Any, ...]) -> None:
        for item in items:
            if type(item) is int and -(2**60) < item < 2**60:
                codes.append(4 * item)
            elif isinstance(item, tuple):
                add(item)
            else:
                codes.append(4 * len(others) + 2)
                others.append(item)
        codes.append(4 * len(items) + 1)

    add(nest)
    return codes, tuple(others)


def _constant(value: Any, kind: str) -> Any:
    """Returns the value in the type that the op's schema asks for."""
    match value, kind:
        case None, _:
            return None
        case torch.dtype() | torch.layout() | torch.memory_format(), "IntType":
            return aten.add.int(value, 0)  # torch's own number for it
        case bool() | int(), "BoolType":
            return bool(value)
        case int() | float(), "FloatType":
            return float(value)
        case int(), "IntType" | "SymIntType":
            return int(value)
        case (bool() | float(), "NumberType") | (str(), "StringType") | (torch.device(), "DeviceObjType"):
            return value
        case int(), "NumberType" if -(2**63) <= value < 2**63:
            return value
    raise _NeedsPython


def is_for_the_pool(buffer: Buffer) -> bool:
    return target_of(buffer.device).pools(hint(buffer.whole.span) * buffer.dtype.bits // 8)
