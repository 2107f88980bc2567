"""Lowers and fuses a workload's step as for a GPU, on fake tensors. It needs no GPU and computes nothing.

Autograd cannot run on fake CUDA tensors without a driver. So a whole step is traced on fake CPU tensors,
with the two ops that differ most made to behave as on a GPU, and its graphs are then relabelled. A forward
pass alone can be traced on fake CUDA tensors, and then holds a GPU's own ops.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _extension
from agspeed_oss._compiler.ir.program import Program, leaves
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.pipeline import Compiled, compile_fused, compile_graph
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops import registry
from agspeed_oss._ops.dropout import gpu as gpu_dropout
from agspeed_oss._parallel.analysis.meta_copy import named_tensors
from agspeed_oss._passes.order import (
    after_partition,
    before_autograd,
    before_partition,
    decompositions,
    when_backward_runs,
)
from agspeed_oss._passes.saved_inputs import SavedInputs
from agspeed_oss._support.cache import Cache
from agspeed_oss._torch.aot.interception import keep_absent_gradients_absent
from agspeed_oss._torch.aot.tracing import Boxed, TracedInputs, trace_with_autograd
from agspeed_oss._trace.partial_backward import without_gradients
from benchmarks.harness.workload_file import Loss, Workload

GPU = torch.device("cuda", 0)
GRID = gpu_dropout.Grid(threads=132 * 2048, unroll=4)  # as many as an H100 holds


@dataclass
class FakeStep:
    model: nn.Module
    loss: Loss
    mode: FakeTensorMode
    device: str
    bf16: bool
    programs: list[Program] = field(default_factory=list)  # in the order in which they ran
    fused: list[Program] = field(default_factory=list)  # the same, if every fused GEMM won its autotuning

    @staticmethod
    def of(workload: Workload, scale: int, precision: str, device: str = "cpu") -> "FakeStep":
        model, batch = workload(scale, device)
        with (mode := FakeTensorMode(allow_non_fake_inputs=True)):
            _make_fake(model.train(), device)
            return FakeStep(model, batch(), mode, device, precision == "bf16")

    def run_eagerly(self, observer: AbstractContextManager[Any]) -> None:
        with self.mode, observer:
            self._run(self.model)

    def run_compiled(self, observer: AbstractContextManager[Any] | None = None) -> list[Program]:
        """Only the ops outside the graphs are dispatched. The graphs become `programs`."""
        self.programs.clear()
        self.fused.clear()
        compiled = self._compiled
        with self.mode, observer or nullcontext():
            self._run(compiled)
        return self.programs

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        _extension.load(Cache.open(None))
        torch.compiler.reset()
        return torch.compile(lambda *args, **kwargs: self.model(*args, **kwargs), backend=self._backend)

    def _run(self, model: Callable[..., Any]) -> None:
        self.model.zero_grad()
        with _as_on_a_gpu(self.device), _autocast(self.device, self.bf16):
            loss = self.loss(model)
        if loss.requires_grad:
            loss.backward()

    def _collect(self, compiled: Compiled) -> None:
        self.programs.append(compiled.program)
        if source := compiled.source:
            compiled = compile_fused(source.taking(source.offers), Cache.open(None))
        self.fused.append(compiled.program)

    def _backend(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graph = _Graph(self._collect)
        with _replacing_as_on_a_gpu():
            before_autograd(module)
        # A CPU's dropout draws its mask in a library call, and a GPU's is lowered whole.
        rules = {
            op: rule for op, rule in decompositions().items() if op != torch.ops.aten.native_dropout.default
        }
        traced = trace_with_autograd(
            module,
            inputs,
            decompositions=rules,
            before_partition=graph.before_partition,
            after_partition=after_partition,
            forward=graph.forward,
            backward=graph.backward,
        )
        keep_absent_gradients_absent(graph.inputs)
        return traced


class _Graph:
    """Mimics a compiled graph: forward and backward hand over their programs, and return empty results."""

    def __init__(self, collect: Callable[[Compiled], None]) -> None:
        self._collect = collect
        self._symbols = SymbolTable()
        self._forward: Compiled | None = None
        self._backward: Compiled | None = None

    def before_partition(self, joint: Graph, visible: int | None, written: list[Node]) -> float:
        self._volatile = SavedInputs.of(joint, written).volatile_in(joint)
        before_partition(joint, visible, is_true_derivative=lambda: True)
        return 1.0

    def forward(self, module: GraphModule, visible: int | None, inputs: TracedInputs) -> Boxed:
        self.inputs = inputs

        def run(arguments: list[Any]) -> Sequence[Any]:
            if self._forward is None:
                self._forward = self._lower(module, visible_outputs=visible, volatile=self._volatile)
            self._collect(self._forward)
            return _empty_results(module)

        return run

    def backward(self, module: GraphModule) -> Boxed:
        def run(arguments: list[Any]) -> Sequence[Any]:
            if self._backward is None:
                assert self._forward
                absent = [position for position, argument in enumerate(arguments) if argument is None]
                with mock.patch.object(TARGETS["cpu"], "is_host", False):
                    self._specialised = when_backward_runs(without_gradients(module, absent, is_linear=True))
                self._backward = self._lower(self._specialised, saved=self._forward.layouts)
            self._collect(self._backward)
            return _empty_results(self._specialised)

        return run

    def _lower(self, module: GraphModule, **how: Any) -> Compiled:
        examples = {id(t): t for n in module.graph.nodes for t in leaves(n.meta.get("val"))}.values()
        devices = [(tensor, tensor.fake_device) for tensor in examples if isinstance(tensor, FakeTensor)]
        if all(device.type == "cpu" for _, device in devices):
            for tensor, _ in devices:
                tensor.fake_device = GPU
        with mock.patch.object(gpu_dropout, "grid_of", lambda *_: GRID):
            compiled = compile_graph(module, self._symbols, Cache.open(None), **how)
        for tensor, device in devices:
            tensor.fake_device = device
        return compiled


def _empty_results(module: GraphModule) -> list[Tensor | None]:
    (results,) = module.graph.output_node().args
    return [node and _empty_like(node.meta["val"]) for node in results]


def _empty_like(x: Tensor, device: str | None = None) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device or x.device)


def _make_fake(model: nn.Module, device: str) -> None:
    fakes = {buffer: _empty_like(buffer, device) for buffer in model.buffers()}
    for parameter in model.parameters():
        is_trained = parameter.requires_grad and device == "cpu"
        fakes[parameter] = nn.Parameter(_empty_like(parameter, device), is_trained)
    for name, real in named_tensors(model).items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, fakes.get(real, real))


@contextmanager
def _autocast(device: str, enabled: bool) -> Iterator[None]:
    """`torch.autocast("cuda")` turns itself off where there is no GPU."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, torch.bfloat16)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
        torch.clear_autocast_cache()


@contextmanager
def _as_on_a_gpu(device: str) -> Iterator[None]:
    """Makes dropout one op, and attention one op even with dropout, as they are on a GPU."""
    if device != "cpu":
        yield
        return

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    def attention(
        q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, **rest: Any
    ) -> Any:
        return torch._C._nn.scaled_dot_product_attention(q, k, v, attn_mask, 0.0, **rest)

    with (
        mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attention),
        mock.patch.object(TARGETS["cpu"], "is_host", False),
    ):
        yield


def _replacing_as_on_a_gpu() -> AbstractContextManager[Any]:
    shared = {
        op: each
        for op, each in registry.REPLACEMENTS.items()
        if each.suits not in (registry.is_on_a_cpu, registry.is_narrow_on_a_cpu)
    }
    return mock.patch.object(registry, "REPLACEMENTS", shared)
