"""A graph's forward and backward, each compiled when it first runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch
from .._fuse import fuse
from .._lower import Layouts, SymbolTable, lower, require_functional
from .._passes.absent_gradients import is_gradient, without_gradients
from .._record import GraphRecord, ProgramRecord
from .._runtime import Executable
from . import anomaly
from .first_run import check_first_run
from .session import COMPILING, Session

Function = Callable[[list[Any]], Sequence[Any]]


class Programs:
    """Both run with autocast off, since the casts that it made are already in the graphs."""

    def __init__(self, session: Session, record: GraphRecord) -> None:
        self._session = session
        self._record = record
        self._symbols = SymbolTable()
        self._saved: Layouts = {}
        self._backwards: dict[tuple[int, ...], Executable] = {}  # by which gradients are absent
        self._use_kernels = True
        self.backward_module: GraphModule | None = None
        self.gradient_positions: list[int] = []

    def set_forward(
        self, module: GraphModule, visible_outputs: int | None, inputs: _torch.TracedInputs
    ) -> Function:
        self.forward_module, self.visible_outputs, self.inputs = module, visible_outputs, inputs
        return self._run_forward

    def set_backward(self, module: GraphModule) -> Function:
        self.backward_module, self._record.has_backward = module, True
        placeholders = module.graph.find_nodes(op="placeholder")
        self.gradient_positions = [
            position for position, node in enumerate(placeholders) if is_gradient(node)
        ]
        return self._run_backward

    def compile_forward(self) -> None:
        if self.backward_module is not None:
            require_functional(self.backward_module)  # while eager is still an option
        self._forward, self._saved = self._compile(
            "forward", self.forward_module, visible_outputs=self.visible_outputs
        )

    def _compile(self, direction: str, module: GraphModule, **how: Any) -> tuple[Executable, Layouts]:
        record = ProgramRecord(direction)
        with self._session.stage(f"building the {direction} kernels of {self._record.name}"):
            built = self._build(record, module, **how)
        self._record.programs.append(record)
        return built

    def _build(self, record: ProgramRecord, module: GraphModule, **how: Any) -> tuple[Executable, Layouts]:
        with _torch.autocast_disabled():  # lowering evaluates constants
            program, layouts = lower(module, self._symbols, **{"use_kernels": self._use_kernels, **how})
        program = fuse(program, self._session.options.fusion_limit)
        return self._session.linker.link(program, record, partial(check_first_run, self._distrust)), layouts

    def _distrust(self, reason: str) -> None:
        """Go on with library calls alone. Unlike eager, they draw the masks that a checkpoint expects."""
        if self._use_kernels:
            self._use_kernels = False
            self._backwards.clear()
            self._record.programs.clear()
            self.compile_forward()
            self._session.fall_back(self._record.name, reason)

    def _run_forward(self, inputs: list[Any]) -> Sequence[Any]:
        with _torch.autocast_disabled():
            return self._forward(inputs, self._session.observer)

    def _run_backward(self, inputs: list[Any]) -> Sequence[Any]:
        absent = tuple(
            p for p in self.gradient_positions if inputs[p] is None or _torch.is_zero_tensor(inputs[p])
        )
        with _torch.autocast_disabled(), torch.no_grad():
            if not anomaly.is_wanted():
                return self._backward(absent, inputs)
            gradients = self._backward(absent, list(inputs))
            # A collective cannot be repeated by one rank alone. Autograd then reports the graph as a whole.
            if anomaly.holds_nan(gradients) and not self._communicates(absent):
                with COMPILING:
                    unfused, _ = self._build(
                        ProgramRecord("backward"),
                        self._backward_without(absent),
                        saved=self._saved,
                        use_kernels=False,
                    )
                raise RuntimeError(anomaly.explain(unfused, inputs))
            return gradients

    def _backward(self, absent: tuple[int, ...], inputs: list[Any]) -> Sequence[Any]:
        if absent in self._backwards:
            return self._backwards[absent](inputs, self._session.observer)
        with COMPILING, _torch.old_objects_frozen(), _torch.imports_uninterrupted():
            if absent not in self._backwards:  # another thread may have got there first
                self._backwards[absent] = self._compile_backward(absent)
            with self._session.stage(f"tuning the backward pass of {self._record.name}"):
                return self._backwards[absent](inputs, self._session.observer)

    def _communicates(self, absent: tuple[int, ...]) -> bool:
        return any("c10d" in str(node.target) for node in self._backward_without(absent).graph.nodes)

    def _backward_without(self, absent: tuple[int, ...]) -> GraphModule:
        assert self.backward_module is not None
        return without_gradients(self.backward_module, absent) if absent else self.backward_module

    def _compile_backward(self, absent: tuple[int, ...]) -> Executable:
        module = self._backward_without(absent)
        try:
            return self._compile("backward", module, saved=self._saved)[0]
        except Exception as error:
            # Forward has run, so it is too late to go back to eager's autograd.
            self._session.fall_back(f"the backward of {self._record.name}", _torch.summary(error), error)
            return self._compile("backward", module, saved=self._saved, use_kernels=False)[0]
