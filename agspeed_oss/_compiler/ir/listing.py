"""Prints a program as text, for the debug log and the docs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .program import Buffer, Instruction, Launch, Program, Variable, View


def listing(
    program: Program,
    titles: Mapping[Instruction, str],
    place_of: Callable[[Buffer], str | None],
    kernels: bool = True,
) -> str:
    """`titles` names the kernels, and `kernels` adds what each one computes."""
    names: dict[Variable, str] = {}

    def spelled(value: Any) -> str:
        match value:
            case View() if value != value.buffer.whole:
                return f"{spelled(value.buffer)}{layout(value)}" + f" + {value.offset}" * (value.offset != 0)
            case View():
                return spelled(value.buffer)
            case Variable():
                return names.setdefault(value, f"b{len(names)}")
            case list() | tuple():
                return f"[{', '.join(map(spelled, value))}]"
        return repr(value) if isinstance(value, str) else str(value)

    def declared(variable: Variable) -> str:
        if not isinstance(variable, Buffer):
            return spelled(variable)
        old = program.overwrites.get(variable)
        place = spelled(old) if old else place_of(variable)
        return f"{spelled(variable)}: {variable.dtype}{layout(variable)}" + (f" in {place}" if place else "")

    lines = [f"input {declared(variable)}" for variable in program.inputs]
    lines += [f"constant {declared(variable)}" for variable in program.constants]
    lines += [f"{symbol.name} = {definition}" for symbol, definition in program.symbols.items()]
    for inst in program.instructions:
        if isinstance(inst, Launch):
            title, arguments = titles[inst], [*map(spelled, inst.reads)]
        else:
            named = (f"{name}={spelled(value)}" for name, value in inst.kwargs.items())
            title, arguments = inst.origin.op, [*map(spelled, inst.args), *named]
        lines.append(f"{', '.join(map(declared, inst.writes)) or '_'} = {title}({', '.join(arguments)})")
        if kernels and isinstance(inst, Launch):
            lines += [f"    {line}" for line in str(inst.kernel).splitlines()]
    return "\n".join([*lines, f"return {', '.join(map(spelled, program.outputs))}"])


def layout(tensor: Buffer | View) -> str:
    """Spells a tensor's sizes, and then its strides."""
    return f"[{' '.join(map(str, tensor.sizes))}; {' '.join(map(str, tensor.strides))}]"
