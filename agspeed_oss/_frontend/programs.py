"""Compiles a graph's forward and backward, each when it first runs, and runs them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.lower import Layouts, require_functional
from agspeed_oss._compiler.pipeline import Compiled
from agspeed_oss._compiler.target import TARGETS, Target, target_of
from agspeed_oss._passes.order import when_backward_runs
from agspeed_oss._passes.saved_inputs import SavedInputs
from agspeed_oss._runtime import Executable
from agspeed_oss._runtime.autotune.first_run import FirstRunCheck
from agspeed_oss._runtime.cuda_graphs import manager
from agspeed_oss._runtime.executor import anomaly
from agspeed_oss._runtime.executor.autograd_node import Rerun, Wiring, autograd_node, qualify
from agspeed_oss._support.record import GraphRecord, ProgramRecord
from agspeed_oss._torch.aot.bare_node import BareNode
from agspeed_oss._torch.aot.tracing import TracedInputs
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.dynamo.utils import old_objects_frozen, summary
from agspeed_oss._trace.partial_backward import marks_in, segment_of, without_gradients
from agspeed_oss._trace.results import Results
from agspeed_oss._trace.stored_programs import StoredPrograms

from . import step_timer
from .session import COMPILING, Session

Function = Callable[[list[Any]], Sequence[Any]]

LARGE_RESULT_BYTES = 1 << 20  # the user's loss on such a result spends much of its time on page faults
_NOT_PLAIN = "it has a tensor subclass, a side effect, or an input that is reshaped in place"


class Part(NamedTuple):
    """It names a piece of backward: one result's segment, or the whole but for some positions."""

    absent: tuple[int, ...] = ()  # among its inputs
    unwanted: tuple[int, ...] = ()  # among its outputs
    segment: int | None = None


class Programs:
    def __init__(self, session: Session, record: GraphRecord, is_linear: bool) -> None:
        """`is_linear` says that backward is known to be linear in the gradients that it is given."""
        self.is_linear = is_linear
        self._session = session
        self._record = record
        self.stored_trace: str | None = None
        self._saved: Layouts = {}
        self._backwards: dict[Part, Executable] = {}
        self._read_by_segments: dict[int, list[int]] = {}
        self._checks: dict[Executable, FirstRunCheck] = {}
        self._use_kernels = True
        self._lowered: dict[Part | None, Compiled] = {}  # but not yet linked; None is forward
        self.is_lowered = self._has_forward = False
        self.cuda_graphs = manager.CudaGraphManager(session.autotuner, record)
        self.backward_module: GraphModule | None = None
        self.gradient_positions: list[int] = []
        self.results, self.saved_inputs = Results(), SavedInputs()
        self._detached: list[int] = []  # among forward's outputs
        self._lenders: set[Target] = set()  # of their pool, between forward and backward

    def set_forward(self, module: GraphModule, visible_outputs: int | None, inputs: TracedInputs) -> Function:
        self.forward_module, self.visible_outputs, self.inputs = module, visible_outputs, inputs
        return self._run_forward

    def set_backward(self, module: GraphModule) -> Function:
        self.backward_module, self._record.has_backward = module, True
        placeholders = module.graph.find_nodes(op="placeholder")
        self.gradient_positions = [
            position for position, node in enumerate(placeholders) if _torch.is_gradient(node)
        ]
        examples = enumerate(node.meta.get("val") for node in placeholders)
        self._symbolic_inputs = [
            position
            for position, example in examples
            if isinstance(example, Tensor)
            and any(map(_torch.is_symbolic, (*example.shape, *example.stride())))
        ]
        return self.run_backward

    def precompile(self) -> None:
        """Lowers forward and the likeliest backward, and starts their compilers."""
        self.is_lowered = True
        self._ahead(f"lowering {self._record.name}", self._session.linker.precompile)

    def _ahead(self, stage: str, prepare: Callable[[Compiled], Any]) -> None:
        """Lowers forward and the likeliest backward before they are needed, and hands each to `prepare`."""
        # Compiling meets the same error again, and tells of it.
        with self._session.stage(stage), contextlib.suppress(Exception):
            self._lowered[None] = forward = self._lowered.get(None) or self._lower_forward()
            prepare(forward)
            if self.backward_module is not None:
                part = self._likely_part()
                self._lowered[part] = self._lowered.get(part) or self._lower(part, saved=forward.layouts)
                prepare(self._lowered[part])

    def _likely_part(self) -> Part:
        """As in the benchmark against eager, a scalar result is taken for the loss."""
        assert self.backward_module is not None
        placeholders = self.backward_module.graph.find_nodes(op="placeholder")
        others = tuple(n for n in self.gradient_positions if placeholders[n].meta["val"].dim())
        return Part(others if len(others) < len(self.gradient_positions) else ())

    def _lower_forward(self) -> Compiled:
        volatile = self.saved_inputs.volatile_in(self.forward_module.graph)
        return self._lower(None, visible_outputs=self.visible_outputs, volatile=volatile)

    def compile_forward(self) -> None:
        if self._has_forward:
            return
        if self.backward_module is not None:
            require_functional(self.backward_module)  # while eager is still an option
            self._lenders = {target_of(node.meta["val"].device) for node in self._large_results()}
            # Once forward has run, backward's contests would come on top of all the saved activations.
            if self._use_kernels and self._may_fuse_gemms():
                manager.release_all()
                self._ahead(f"autotuning the GEMMs of {self._record.name}", self._session.linker.choose_gemms)
        graph, by_eager = self.forward_module.graph, self.saved_inputs
        self._forward, self._saved = self._compile(None, self._lower_forward)
        self._has_forward = True
        # Where eager saves a view, its backward does not follow `x.data = other`.
        outputs = [*enumerate(leaves(graph.output_node().args))][self.visible_outputs :]
        viewed = by_eager.memory - by_eager.objects if self.backward_module else ()
        self._detached = [
            n for n, node in outputs if isinstance(node, Node) and _torch.memory_owner(node).name in viewed
        ]

    def _may_fuse_gemms(self) -> bool:
        examples = (node.meta.get("val") for node in self.forward_module.graph.find_nodes(op="placeholder"))
        kinds = {example.device.type for example in examples if isinstance(example, Tensor)}
        return any(target.fuses_gemms for kind, target in TARGETS.items() if kind in kinds)

    def has_segment(self, result: int) -> bool:
        return result in self._segments

    def run_segment(self, result: int, inputs: list[Any]) -> Sequence[Any]:
        """Takes the saved values and that result's gradient, and returns those of its parents and inputs."""
        return self._backward(Part(segment=result), inputs)

    def read_by_segment(self, result: int) -> list[int]:
        """Returns the positions of the saved tensors that the result's segment needs."""
        if result not in self._read_by_segments:
            *saved, _ = self._backward_module_for(Part(segment=result)).graph.find_nodes(op="placeholder")
            tensors = ((n, node) for n, node in enumerate(saved) if isinstance(node.meta["val"], Tensor))
            self._read_by_segments[result] = [n for n, node in tensors if node.users]
        return self._read_by_segments[result]

    def without_data(self, saved: Sequence[Any]) -> list[Any]:
        """Strips the saved tensors for a piece of backward that needs no more than their sizes."""
        values = [None if isinstance(value, Tensor) else value for value in saved]
        for position in self._symbolic_inputs:
            if position < len(saved):
                values[position] = torch.empty_strided(
                    saved[position].shape, saved[position].stride(), device="meta"
                )
        return values

    @property
    def can_run_in_parts(self) -> bool:
        return self.is_linear and self.inputs.are_plain and not self.inputs.has_effects

    @cached_property
    def _segments(self) -> Collection[int]:
        assert self.backward_module is not None
        return marks_in(self.backward_module.graph).keys() if self.can_run_in_parts else ()

    def _large_results(self) -> list[Node]:
        results = [*leaves(self.forward_module.graph.output_node().args)][: self.visible_outputs]
        nodes = (result for result in results if isinstance(result, Node))
        return [node for node in nodes if _torch.example_bytes(node) >= LARGE_RESULT_BYTES]

    @property
    def are_settled(self) -> bool:
        backward = self._backwards.get(Part())
        return self._forward.is_settled and backward is not None and backward.is_settled

    def as_bare_node(self) -> BareNode | None:
        """Torch's node gives a custom op the streams and the context variables that it may rely on."""
        assert self.backward_module is not None
        is_opaque = any(map(_torch.has_opaque_ops, (self.forward_module, self.backward_module)))
        if is_opaque or not BareNode.can_replace(self.inputs, len(self.gradient_positions)):
            return None
        return BareNode(self.inputs, self._run_forward, self.run_backward)

    def as_native_node(self, copied: Sequence[int], rerun: Rerun) -> Callable[..., Any] | None:
        """Joins the two autotuned programs as one node in C++, if the graph is small and simple."""
        differentiable, backward = self.inputs.differentiable_outputs or [], self._backwards[Part()]
        assert self.backward_module is not None
        outputs = [
            getattr(node, "name", None) for node in leaves(self.forward_module.graph.output_node().args)
        ]
        *names, _ = (node.name for node in self.backward_module.graph.find_nodes(op="placeholder"))
        if not (
            sum(differentiable) == 1
            and self.gradient_positions == [len(names)]
            and set(names) <= set(outputs[len(differentiable) :])
            and not self.cuda_graphs.are_possible  # the node would go round them
            and qualify(self._forward, backward)
        ):
            return None
        saved = [outputs.index(name, len(differentiable)) for name in names]
        wiring = Wiring(differentiable, saved, self._detached, copied)
        return autograd_node(self._forward, backward, wiring, rerun)

    @property
    def has_dynamic_shapes(self) -> bool:
        return bool(self._forward.program.symbols)

    @property
    def sizes_seen(self) -> int:
        return self._forward.sizes_seen

    @property
    def example_layouts(self) -> list[Any]:
        """These are the inputs' layouts when the graph was traced, which may have been in another run."""
        examples = (node.meta.get("val") for node in self.forward_module.graph.find_nodes(op="placeholder"))
        return [
            ([*map(_torch.example_size_of, (*example.shape, *example.stride()))], example.dtype)
            for example in examples
            if isinstance(example, Tensor)
        ]

    def _compile(self, part: Part | None, lower: Callable[[], Compiled]) -> tuple[Executable, Layouts]:
        record = ProgramRecord(direction := "forward" if part is None else "backward")
        manager.release_all()  # this may take another graph's place, and autotuning needs the memory
        with self._session.stage(f"building the {direction} kernels of {self._record.name}"):
            compiled = self._lowered.pop(part, None) or lower()
            executable = self._link(compiled, record)
        self._record.programs.append(record)
        self._register_cuda_graph(executable, record, part)
        return executable, compiled.layouts

    def _register_cuda_graph(self, executable: Executable, record: ProgramRecord, part: Part | None) -> None:
        if part is None:
            written = {n for n, is_written in enumerate(self.inputs.mutated) if is_written}
            obstacle = self._obstacle_to_replays(executable) or _reads_beside_inputs(self.forward_module)
            self.cuda_graphs.register_forward(
                executable, record.contents, written, self.visible_outputs, obstacle
            )
        elif part.segment is None and self.backward_module:
            outputs = [*enumerate(leaves(self.forward_module.graph.output_node().args))][
                self.visible_outputs :
            ]
            saved = {node.name: n for n, node in reversed(outputs) if isinstance(node, Node)}
            sources = [
                saved.get(node.name) for node in self.backward_module.graph.find_nodes(op="placeholder")
            ]
            is_wired = [n for n, source in enumerate(sources) if source is None] == self.gradient_positions
            obstacle = _reads_beside_inputs(self.backward_module) if is_wired else _NOT_PLAIN
            self.cuda_graphs.register_backward(executable, record.contents, sources, obstacle)

    def _obstacle_to_replays(self, forward: Executable) -> str | None:
        if self.backward_module is None:
            return "it has no backward, and a graph for evaluation would keep its memory all the while"
        if not self._use_kernels:
            return "one of its kernels failed its first-launch check"
        is_plain = self.inputs.are_plain and len(self.inputs.mutated) == len(forward.program.inputs)
        return None if is_plain else _NOT_PLAIN

    @cached_property
    def _compiler(self) -> StoredPrograms:
        cache, limit = self._session.cache, self._session.options.fusion_limit
        return StoredPrograms(self.stored_trace, self.forward_module, cache, limit)

    def _lower(self, part: Part | None, **how: Any) -> Compiled:
        def module() -> GraphModule:
            return self.forward_module if part is None else self._backward_module_for(part)

        how = {"use_kernels": self._use_kernels, **how}
        return self._compiler.compile((part, self.is_linear), module, **how)

    def _link(self, compiled: Compiled, record: ProgramRecord) -> Executable:
        executable = self._session.linker.link(compiled, record)
        if (check := FirstRunCheck(executable.program, self._distrust)).unchecked:
            self._checks[executable] = check
        return executable

    def _run(self, executable: Executable, inputs: list[Any]) -> Sequence[Any]:
        check, observer = self._checks.get(executable), self._session.observer
        observer = check.inside(observer) if check and check.unchecked else observer
        is_forward = executable is self._forward
        run = self.cuda_graphs.run_forward if is_forward else self.cuda_graphs.run_backward
        if timer := step_timer.timer_for(self._session.record):
            direction = "forward" if is_forward else "backward"
            return timer.time(self._record, direction, partial(run, executable, inputs, observer))
        return run(executable, inputs, observer)

    def _distrust(self, reason: str) -> None:
        """Goes on with library calls alone. Unlike eager, they save the tensors that a checkpoint expects."""
        if self._use_kernels:
            self._use_kernels = self._has_forward = False
            self._lowered.clear()
            self._backwards.clear()
            self._record.programs.clear()
            self.compile_forward()
            self._session.fall_back(self._record.name, reason)

    def _run_forward(self, inputs: list[Any]) -> Sequence[Any]:
        outputs = list(self._run(self._forward, inputs))
        for position in self._detached:
            outputs[position] = outputs[position].detach()
        for target in self._lenders:
            target.lend_pool(True)
        return outputs

    def run_backward(self, inputs: list[Any], unwanted: tuple[int, ...] = ()) -> Sequence[Any]:
        for target in self._lenders:
            target.lend_pool(False)
        absent = tuple(
            p for p in self.gradient_positions if inputs[p] is None or _torch.is_zero_tensor(inputs[p])
        )
        part = Part(absent, unwanted)
        if not anomaly.is_wanted():
            return self._backward(part, inputs)
        gradients = self._backward(part, list(inputs))
        # A collective cannot be repeated by one rank alone. Autograd then reports the graph as a whole.
        if anomaly.holds_nan(gradients) and not self._communicates(part):
            with COMPILING:
                unfused = self._link(self._lower_backward(part, use_kernels=False), ProgramRecord("backward"))
            raise RuntimeError(anomaly.explain(unfused, self.cuda_graphs.as_plain(inputs)))
        return gradients

    def _backward(self, part: Part, inputs: list[Any]) -> Sequence[Any]:
        if part in self._backwards:
            return self._run(self._backwards[part], inputs)
        with COMPILING, old_objects_frozen(), interruptible():
            if part not in self._backwards:  # another thread may have got there first
                self._backwards[part] = self._compile_backward(part)
            with self._session.stage(f"autotuning the backward pass of {self._record.name}"):
                return self._run(self._backwards[part], inputs)

    def _communicates(self, part: Part) -> bool:
        return any("c10d" in str(node.target) for node in self._backward_module_for(part).graph.nodes)

    def _backward_module_for(self, part: Part) -> GraphModule:
        assert self.backward_module is not None
        if part.segment is not None:
            return when_backward_runs(segment_of(self.backward_module, self.results.results[part.segment]))
        return when_backward_runs(
            without_gradients(self.backward_module, part.absent, self.is_linear, part.unwanted)
        )

    def _lower_backward(self, part: Part, **how: Any) -> Compiled:
        return self._lower(part, saved=self._saved, **how)

    def _compile_backward(self, part: Part) -> Executable:
        try:
            return self._compile(part, partial(self._lower_backward, part))[0]
        except Exception as error:
            # Forward has run, so it is too late to go back to eager's autograd.
            self._session.fall_back(f"the backward of {self._record.name}", summary(error), error)
            return self._compile(part, partial(self._lower_backward, part, use_kernels=False))[0]


def _reads_beside_inputs(module: GraphModule) -> str | None:
    strided = (node for node in module.graph.nodes if "as_strided" in str(node.target))
    sources = (source for node in strided for source in node.all_input_nodes[:1])
    if any(_torch.memory_owner(source).op == "placeholder" for source in sources):
        return "as_strided may read beside an input, where a copy of that has nothing"
    return None
