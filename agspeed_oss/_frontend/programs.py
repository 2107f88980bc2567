"""A graph's forward and backward, each compiled when it first runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.lower import Layouts, SymbolTable, require_functional
from agspeed_oss._compiler.pipeline import compile_graph
from agspeed_oss._compiler.target import Target, target_of
from agspeed_oss._runtime import Executable, anomaly, draws, replays
from agspeed_oss._runtime.autograd_node import AutogradNode, Wiring, qualify
from agspeed_oss._runtime.first_run import FirstRunCheck
from agspeed_oss._support.record import GraphRecord, ProgramRecord
from agspeed_oss._trace.absent_gradients import is_gradient
from agspeed_oss._trace.passes import when_backward_runs

from .session import COMPILING, Session

Function = Callable[[list[Any]], Sequence[Any]]

LARGE_RESULT_BYTES = 1 << 20  # the user's loss on such a result spends much of its time on page faults


class Programs:
    def __init__(self, session: Session, record: GraphRecord) -> None:
        self._session = session
        self._record = record
        self._symbols = SymbolTable()
        self._saved: Layouts = {}
        self._backwards: dict[tuple[int, ...], Executable] = {}  # by which gradients are absent
        self._checks: dict[Executable, FirstRunCheck] = {}
        self._use_kernels = True
        self.replays = replays.Replays(session.tuner)
        self.backward_module: GraphModule | None = None
        self.gradient_positions: list[int] = []
        self.backward_has_run = False
        self.drawn: list[Node] = []  # the nodes of forward whose values `take_draws` gives
        self._this_thread = threading.local()
        self._lenders: set[Target] = set()  # of their pool, between forward and backward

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
            self._lenders = {target_of(node.meta["val"].device) for node in self._large_results()}
        module = draws.returning_draws(self.forward_module) if self.drawn else self.forward_module
        self._forward, self._saved = self._compile("forward", module, visible_outputs=self.visible_outputs)

    def _large_results(self) -> list[Node]:
        results = [*leaves(self.forward_module.graph.output_node().args)][: self.visible_outputs]
        nodes = (result for result in results if isinstance(result, Node))
        return [node for node in nodes if _torch.example_bytes(node) >= LARGE_RESULT_BYTES]

    def take_draws(self) -> Sequence[Any]:
        """Those of the forward that this thread has just run."""
        return vars(self._this_thread).pop("draws", ())

    @property
    def are_settled(self) -> bool:
        return self._forward.is_settled and any(backward.is_settled for backward in self._backwards.values())

    @property
    def sizes_seen(self) -> int:
        return self._forward.sizes_seen

    @property
    def example_layouts(self) -> list[Any]:
        """Of the inputs, when the graph was traced. That may have been in another run, at other sizes."""
        examples = (node.meta.get("val") for node in self.forward_module.graph.find_nodes(op="placeholder"))
        return [
            ([*map(_torch.example_size_of, (*example.shape, *example.stride()))], example.dtype)
            for example in examples
            if isinstance(example, Tensor)
        ]

    def as_one_node(self, long_way: Callable[..., Any], inputs: int) -> AutogradNode | None:
        """None unless the graph is small and simple, and has had only one kind of backward."""
        differentiable = self.inputs.differentiable_outputs
        if differentiable is None or len(self._backwards) != 1 or len(self.inputs.mutated) != inputs:
            return None
        if self.replays.are_possible:  # the node would go round them
            return None
        assert self.backward_module is not None
        ((absent, backward),) = self._backwards.items()
        outputs = [
            getattr(node, "name", None) for node in leaves(self.forward_module.graph.output_node().args)
        ]
        names = [
            node.name
            for node in self.backward_module.graph.find_nodes(op="placeholder")
            if not is_gradient(node)
        ]
        if not (
            self.gradient_positions == list(range(len(names), len(names) + sum(differentiable)))
            and set(names) <= set(outputs[len(differentiable) :])
            and qualify(self._forward, backward)
        ):
            return None
        present = (position not in absent for position in self.gradient_positions)
        expected = [each and next(present) for each in differentiable]
        saved = [outputs.index(name, len(differentiable)) for name in names]
        return AutogradNode(self._forward, backward, Wiring(differentiable, saved, expected), long_way)

    def _compile(self, direction: str, module: GraphModule, **how: Any) -> tuple[Executable, Layouts]:
        record = ProgramRecord(direction)
        replays.release_all()  # this may take another graph's place, and tuning needs the memory
        with self._session.stage(f"building the {direction} kernels of {self._record.name}"):
            built = self._build(record, module, **how)
        self._record.programs.append(record)
        self._offer_for_replay(built[0], record, module)
        return built

    def _offer_for_replay(self, executable: Executable, record: ProgramRecord, module: GraphModule) -> None:
        """Only training is replayed: a graph for evaluation would keep its memory all the while."""
        # `as_strided` may read beside an input, where a copy of that has nothing.
        reads_storage = any("as_strided" in str(node.target) for node in module.graph.nodes)
        if self.backward_module is None or reads_storage or not (self._use_kernels and self.inputs.are_plain):
            return
        name = f"the {record.direction} of {self._record.name}"
        key = record.contents
        if record.direction == "backward":
            self.replays.offer_backward(executable, name, key)
        elif len(self.inputs.mutated) == len(executable.program.inputs):
            written = {n for n, is_written in enumerate(self.inputs.mutated) if is_written}
            self.replays.offer_forward(executable, name, key, self.visible_outputs, written)

    def _build(self, record: ProgramRecord, module: GraphModule, **how: Any) -> tuple[Executable, Layouts]:
        session, how = self._session, {"use_kernels": self._use_kernels, **how}
        compiled = compile_graph(module, self._symbols, session.cache, session.options.fusion_limit, **how)
        executable = session.linker.link(compiled, record)
        if (check := FirstRunCheck(compiled.program, self._distrust)).unchecked:
            self._checks[executable] = check
        return executable, compiled.layouts

    def _run(self, executable: Executable, inputs: list[Any]) -> Sequence[Any]:
        check, observer = self._checks.get(executable), self._session.observer
        observer = check.inside(observer) if check and check.unchecked else observer
        return self.replays.run(executable, inputs, observer)

    def _distrust(self, reason: str) -> None:
        """Go on with library calls alone. Unlike eager, they draw the masks that a checkpoint expects."""
        if self._use_kernels:
            self._use_kernels = False
            self._backwards.clear()
            self.replays.give_up()
            self._record.programs.clear()
            self.compile_forward()
            self._session.fall_back(self._record.name, reason)

    def _run_forward(self, inputs: list[Any]) -> Sequence[Any]:
        outputs = self._run(self._forward, inputs)
        if count := len(self.drawn):
            outputs, self._this_thread.draws = outputs[:-count], outputs[-count:]
        for target in self._lenders:
            target.lend_pool(True)
        return outputs

    def _run_backward(self, inputs: list[Any]) -> Sequence[Any]:
        self.backward_has_run = True
        for target in self._lenders:
            target.lend_pool(False)
        absent = tuple(
            p for p in self.gradient_positions if inputs[p] is None or _torch.is_zero_tensor(inputs[p])
        )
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
            raise RuntimeError(anomaly.explain(unfused, self.replays.as_plain(inputs)))
        return gradients

    def _backward(self, absent: tuple[int, ...], inputs: list[Any]) -> Sequence[Any]:
        if absent in self._backwards:
            return self._run(self._backwards[absent], inputs)
        with COMPILING, _torch.old_objects_frozen(), _torch.imports_uninterrupted():
            if absent not in self._backwards:  # another thread may have got there first
                self._backwards[absent] = self._compile_backward(absent)
            with self._session.stage(f"tuning the backward pass of {self._record.name}"):
                return self._run(self._backwards[absent], inputs)

    def _communicates(self, absent: tuple[int, ...]) -> bool:
        return any("c10d" in str(node.target) for node in self._backward_without(absent).graph.nodes)

    def _backward_without(self, absent: tuple[int, ...]) -> GraphModule:
        assert self.backward_module is not None
        return when_backward_runs(self.backward_module, absent)

    def _compile_backward(self, absent: tuple[int, ...]) -> Executable:
        module = self._backward_without(absent)
        try:
            return self._compile("backward", module, saved=self._saved)[0]
        except Exception as error:
            # Forward has run, so it is too late to go back to eager's autograd.
            self._session.fall_back(f"the backward of {self._record.name}", _torch.summary(error), error)
            return self._compile("backward", module, saved=self._saved, use_kernels=False)[0]
