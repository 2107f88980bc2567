"""Writes a program as Python.

Only numbers and names of our own appear in the text. Everything else, whatever the user's model called
it, is passed in as an object.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch

from .._errors import CompileError
from .._ir.program import Buffer, Call, Launch, Program, Step, Variable, View, leaves, variables_in
from .._ir.sizes import Polynomial, Size, Symbol, hint, product, symbols_of
from .._lower.layout import TORCH_DTYPES
from .._memory import POOLED_FROM_BYTES, allocator, conform
from .._tune import Slot

Function = Callable[[list[Any]], list[Any]]

_READ_STRIDES = (
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten.as_strided_scatter.default,
)  # as views do


def to_function(program: Program, slots: Mapping[Step, Slot]) -> tuple[Function, str]:
    """A function that empties its list of inputs, so that each can be freed after its last use."""
    writer = _Writer(program, slots)
    source = writer.source()
    exec(compile(source, "<agspeed program>", "exec"), writer.namespace)
    return writer.namespace["run"], source


def intercepted(function: Function, program: Program, interceptor: Callable[..., Any]) -> Function:
    """The same code, with each step going through `interceptor(step, callee, *args, **kwargs)`."""
    namespace = dict(function.__globals__)
    for number, step in enumerate(program.steps):
        callee = namespace[f"step{number}"]
        namespace[f"step{number}"] = (
            types.SimpleNamespace(run=partial(interceptor, step, callee.run))
            if isinstance(callee, Slot)
            else partial(interceptor, step, callee)
        )
    return types.FunctionType(function.__code__, namespace)


class _Writer:
    def __init__(self, program: Program, slots: Mapping[Step, Slot]) -> None:
        self.program = program
        self.slots = slots
        self.namespace: dict[str, Any] = {"conform": conform, "math": math, "torch": torch}  # sizes use both
        self.lines: list[str] = []
        self._names: dict[Variable, str] = {}
        self._objects: dict[int, str] = {}
        self._symbols: set[Symbol] = set()
        self._unchecked: set[Variable] = set(
            program.inputs
        )  # others made these, so their strides are a guess

    def source(self) -> str:
        program = self.program
        last_use = {variable: step for step in program.steps for variable in (*step.writes, *step.reads)}
        returned = set(variables_in(program.outputs))
        self.lines += [f"{self._nested(program.inputs)} = inputs", "inputs.clear()"]
        self._delete([variable for variable in program.inputs if variable not in last_use.keys() | returned])
        for number, step in enumerate(program.steps):
            self.namespace[f"step{number}"] = self.slots.get(step) or cast(Call, step).target
            callee = f"step{number}" + ".run" * (step in self.slots)
            self._launch(step, callee) if isinstance(step, Launch) else self._call(step, callee)
            touched = dict.fromkeys((*step.reads, *step.writes))
            self._delete(
                [variable for variable in touched if last_use[variable] is step and variable not in returned]
            )
        seen: dict[View, str] = {}
        outputs = ", ".join(self._output(value, seen) for value in program.outputs)

        if missing := self._symbols - program.symbols.keys():
            raise CompileError(f"no input gives the size {min(missing).name}")
        sizes = [f"{symbol.name} = {definition}" for symbol, definition in program.symbols.items()]
        return "\n    ".join(["def run(inputs):", *sizes, *self.lines, f"return [{outputs}]"])

    def _delete(self, variables: list[Variable]) -> None:
        if variables:
            self.lines.append(f"del {', '.join(map(self._name, variables))}")

    def _launch(self, launch: Launch, callee: str) -> None:
        for buffer in launch.reads:
            self._check(buffer)
        for buffer in launch.writes:
            large = hint(product(buffer.sizes)) * buffer.dtype.bits // 8 >= POOLED_FROM_BYTES
            allocate = self._object(allocator(buffer.device, large), "allocate")
            self.lines.append(f"{self._name(buffer)} = {allocate}({self._layout(buffer)})")
        arguments = [*map(self._name, launch.buffers), *(self._size(s.size) for s in launch.kernel.symbols)]
        self.lines.append(f"{callee}({', '.join(arguments)})")

    def _call(self, call: Call, callee: str) -> None:
        if getattr(call.target, "is_view", False) or call.target in _READ_STRIDES:
            for view in leaves(call.args):
                if isinstance(view, View):
                    self._check(view.buffer)
        arguments = [*map(self._nested, call.args)]
        arguments += [
            f"**{{{self._object(key, 'key')}: {self._nested(value)}}}" for key, value in call.kwargs.items()
        ]
        self.lines.append(f"{self._targets(call.results)} = {callee}({', '.join(arguments)})")
        self._unchecked.update(call.writes)
        if any(leaf is None for leaf in leaves(call.results)):
            self.lines.append("del _")

    def _check(self, buffer: Buffer) -> None:
        """Before we first address a tensor ourselves, make sure of its layout."""
        if buffer in self._unchecked:
            self._unchecked.remove(buffer)
            name, dtype = self._name(buffer), self._object(TORCH_DTYPES[buffer.dtype], "dtype")
            sizes, strides = self._nested(buffer.sizes), self._nested(buffer.strides)
            differs = f"{name}.stride() != {strides} or {name}.shape != {sizes} or {name}.dtype != {dtype}"
            self.lines.append(f"if {differs}: {name} = conform({name}, {self._layout(buffer)})")

    def _layout(self, buffer: Buffer) -> str:
        dtype = self._object(TORCH_DTYPES[buffer.dtype], "dtype")
        return f"{self._nested(buffer.sizes)}, {self._nested(buffer.strides)}, {dtype}"

    def _output(self, value: Any, seen: dict[View, str]) -> str:
        if not isinstance(value, View):
            return self._nested(value)
        if self.program.returns_gradients:
            # Autograd keeps a gradient without copying it, unless it sees that the tensor has another owner.
            if value not in seen:
                seen[value] = f"gradient{len(seen)}"
                self.lines.append(f"{seen[value]} = {self._nested(value)}")
            return seen[value]
        # Autograd would forbid the user to write to an output that only we know to be a view. And it marks
        # outputs by identity, so `y` and `y.detach()` must be two objects.
        needs_own_tensor = value != value.buffer.whole or value in seen
        seen[value] = self._nested(value)
        return seen[value] + ".detach()" * needs_own_tensor

    def _view(self, view: View) -> str:
        name = self._name(view.buffer)
        if view == view.buffer.whole:
            return name
        self._check(view.buffer)
        offset = f", {name}.storage_offset() + {self._size(view.offset)}" if view.offset != 0 else ""
        return f"{name}.as_strided({self._nested(view.sizes)}, {self._nested(view.strides)}{offset})"

    def _targets(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            return f"[{', '.join(map(self._targets, results))}]"
        return "_" if results is None else self._name(results)

    def _nested(self, value: Any) -> str:
        match value:
            case View():
                return self._view(value)
            case Variable():
                return self._name(value)
            case Polynomial() | int():
                return self._size(value)
            case list():
                return f"[{', '.join(map(self._nested, value))}]"
            case tuple():
                return f"({''.join(f'{self._nested(item)}, ' for item in value)})"
            case dict():
                return f"{{{', '.join(f'{self._nested(k)}: {self._nested(v)}' for k, v in value.items())}}}"
            case None:
                return "None"
        return self._object(value, "constant")

    def _size(self, size: Size) -> str:
        self._symbols |= symbols_of([size])
        return str(size)

    def _name(self, variable: Variable) -> str:
        return self._names.setdefault(variable, f"b{len(self._names)}")

    def _object(self, value: Any, kind: str) -> str:
        name = self._objects.setdefault(id(value), f"{kind}{len(self._objects)}")
        self.namespace[name] = value
        return name
