"""Lets a graph hand its frame back to Python, which then runs the user's own code from the frame's start.

Dynamo's code for a frame calls the graph first, and replays Python's side effects afterwards. It has dropped
the frame's exception handlers. So only the user's code can meet an error in the way that eager does.

A graph hands its frame back by returning `NotImplemented`, and may do so only if it has changed nothing.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from agspeed_oss._torch.patches import Patch

from .rollback import rolled_back_on_error

_COLLECTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_JUMP_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info[:2] == (3, 11) else "POP_JUMP_IF_FALSE"


class EagerFrames:
    """Runs the frames that one model's graphs hand back."""

    def __init__(self, is_atomic: Callable[[Graph], bool]) -> None:
        """`is_atomic` tells the graphs that write nothing until nothing can fail."""
        self.is_atomic = is_atomic
        self.context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def runner(self, code: CodeType, scope: dict[str, Any]) -> Callable[..., Any]:
        """Returns a function of the frame's parameters, and then of the cells of its closure."""
        parameters = len(_parameters(code))
        # It is a copy, since Dynamo keeps a frame's graphs for as long as the original lives.
        code = code.replace(
            co_argcount=parameters,
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=code.co_flags & ~_COLLECTS,
        )

        def run(*values: Any) -> Any:
            with self.context():
                return FunctionType(code, scope, closure=values[parameters:])(*values[:parameters])

        return torch.compiler.disable(run)


def changes_something(effects: Any) -> bool:
    """Whether the frame changes a Python object that was there before it."""
    return any(each.source and effects.is_modified(each) for each in effects.id_to_variable.values())


def may_hand_back(output: Any) -> bool:
    return getattr(output, "hands_back_to", None) is not None


def install_runner(output: Any) -> str:
    """Returns the name of a new global that runs the frame in Python."""
    frame = output.root_tx
    return output.install_global("__eager_frame", output.hands_back_to.runner(frame.f_code, frame.f_globals))


def _parameters(code: CodeType) -> tuple[str, ...]:
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _COLLECTS).bit_count()
    return code.co_varnames[:count]


def _rolling_back(stock: Callable[..., Any], frames: EagerFrames) -> Callable[..., Any]:
    def compile_graph(output: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if frames.is_atomic(module.graph):
            output.hands_back_to = frames
            return stock(output, module, *args, **kwargs)
        # A stored capture has answered this already.
        has_side_effects = vars(output).setdefault("has_side_effects", changes_something(output.side_effects))
        guard = rolled_back_on_error(module, has_side_effects)
        output.hands_back_to = frames if guard else None
        graph = stock(output, module, *args, **kwargs)
        return guard(graph) if guard else graph

    return compile_graph


def _handing_back(stock: Callable[..., None], _frames: EagerFrames) -> Callable[..., None]:
    """After the graph's call comes `if results is NotImplemented: return run(*parameters, *cells)`."""
    from torch._dynamo.bytecode_transformation import create_call_function, create_dup_top, create_instruction

    def call_graph(codegen: Any, *args: Any, **kwargs: Any) -> None:
        stock(codegen, *args, **kwargs)
        if not may_hand_back(output := codegen.tx.output):
            return
        code, runner, go_on = output.root_tx.f_code, install_runner(output), create_instruction("NOP")
        values = [
            codegen.create_load_deref(name) if name in code.co_cellvars else codegen.create_load(name)
            for name in _parameters(code)
        ]
        values += map(codegen.create_load_closure, code.co_freevars)
        codegen.extend_output(
            [
                create_dup_top(),
                codegen.create_load_const_unchecked(NotImplemented),
                create_instruction("IS_OP", arg=0),
                create_instruction(_JUMP_IF_FALSE, target=go_on),
                create_instruction("POP_TOP"),
                *codegen.load_function_name(runner, True),
                *values,
                *create_call_function(len(values), False),
                create_instruction("RETURN_VALUE"),
                go_on,
            ]
        )

    return call_graph


_CODEGEN = "torch._dynamo.codegen:PyCodegen"
_BYTECODE = "torch._dynamo.bytecode_transformation"
HANDED_BACK = Patch(
    "eager frames",
    loss="an error inside a graph passes by the handlers and the side effects of the code that it came from",
    wraps={
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler(self, gm)": _rolling_back,
        f"{_CODEGEN}.make_call_generated_code(self, fn_name)": _handing_back,
    },
    needs=(
        "torch._dynamo.output_graph:OutputGraph.install_global(self, prefix, value)",
        *(f"{_CODEGEN}.create_load{kind}" for kind in ("", "_deref", "_closure", "_const_unchecked")),
        f"{_CODEGEN}.load_function_name(self, fn_name, push_null)",
        f"{_BYTECODE}:create_call_function(nargs, push_null)",
        f"{_BYTECODE}:create_dup_top",
        f"{_BYTECODE}:create_instruction",
    ),
)
