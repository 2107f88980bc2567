"""Compiles a model of fake tensors as `optimize` would, into programs that allocate but compute nothing.

Fusion and recomputation change what a step holds: a language model's can be a third less than eager's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from agspeed_oss import _extension, _torch
from agspeed_oss._compiler.ir.program import Buffer, Variable, View, mapped
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.pipeline import Compiled, compile_graph
from agspeed_oss._frontend.frames import capture
from agspeed_oss._frontend.graph import MOST_NODES
from agspeed_oss._frontend.session import Session
from agspeed_oss._passes.dynamic_floats import pass_floats_as_tensors
from agspeed_oss._passes.order import when_backward_runs
from agspeed_oss._passes.saved_inputs import SavedInputs
from agspeed_oss._support.options import Options
from agspeed_oss._support.record import Record
from agspeed_oss._torch.aot.interception import keep_absent_gradients_absent
from agspeed_oss._torch.aot.tracing import Boxed, TracedInputs
from agspeed_oss._torch.compat.distributed import without_modes
from agspeed_oss._trace.partial_backward import without_gradients
from agspeed_oss._trace.results import Results
from agspeed_oss._trace.tracing import trace


def optimize_dry_run(model: nn.Module, options: Options) -> None:
    session = Session(options, Record(f"the memory estimate of {type(model).__name__}"))
    _extension.load(session.cache)

    def backend(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        pass_floats_as_tensors(module)
        programs = _Programs(session)
        traced, _ = trace(module, inputs, programs, session.cache, options.memory_budget)
        keep_absent_gradients_absent(programs.inputs)
        return traced

    model.forward = partial(capture(backend, session, MOST_NODES, session.steps, shelf=None), model.forward)


class _Programs:
    backward_module: GraphModule | None = None
    results: Results
    saved_inputs: SavedInputs
    stored_trace: str | None

    def __init__(self, session: Session) -> None:
        self._symbols, self._cache = SymbolTable(), session.cache

    def _compile(self, module: GraphModule, **how: Any) -> Compiled:
        with without_modes():  # lowering evaluates constants
            return compile_graph(module, self._symbols, self._cache, **how)

    def set_forward(self, module: GraphModule, visible_outputs: int | None, inputs: TracedInputs) -> Boxed:
        self.forward_module, self.visible_outputs, self.inputs = module, visible_outputs, inputs
        volatile = self.saved_inputs.volatile_in(module.graph)
        self._forward = self._compile(module, visible_outputs=visible_outputs, volatile=volatile)
        return partial(_allocate, self._forward)

    def set_backward(self, module: GraphModule) -> Boxed:
        self.backward_module = module
        placeholders = module.graph.find_nodes(op="placeholder")
        gradients = [n for n, node in enumerate(placeholders) if _torch.is_gradient(node)]

        def run(inputs: list[Any]) -> Sequence[Any]:
            absent = tuple(n for n in gradients if inputs[n] is None or _torch.is_zero_tensor(inputs[n]))
            backward = when_backward_runs(without_gradients(module, absent, is_linear=True))
            return _allocate(self._compile(backward, saved=self._forward.layouts), inputs)

        return run


def _allocate(compiled: Compiled, inputs: list[Any]) -> Sequence[Any]:
    program = compiled.program
    values: dict[Variable, Any] = dict(zip(program.inputs, inputs, strict=True)) | program.constants
    inputs.clear()
    for inst in program.instructions:
        for variable in inst.writes:
            if isinstance(variable, Buffer):
                values[variable] = _empty(variable.whole)
        for variable in compiled.memory.dying[inst]:
            values.pop(variable, None)

    def output(value: Any) -> Any:
        if isinstance(value, View):
            return values[value.buffer].as_strided([*map(hint, value.sizes)], [*map(hint, value.strides)])
        return values[value] if isinstance(value, Variable) else value

    return mapped(output, program.outputs)


def _empty(view: View) -> torch.Tensor:
    sizes, strides = [*map(hint, view.sizes)], [*map(hint, view.strides)]
    return torch.empty_strided(sizes, strides, dtype=TORCH_DTYPES[view.dtype], device=view.buffer.device)
