"""Traces one specialization of a step graph into a graph of ATen ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import target_of
from agspeed_oss._passes import order
from agspeed_oss._support.stack import on_a_large_stack
from agspeed_oss._torch.compat.functional import functional_graph
from agspeed_oss._torch.dynamo import switches

from .counts import stack_counts
from .numbers import Numbers
from .specialization import Specialization
from .staging import Scalars, scalars_on_the_host, split_off_scalars

aten = torch.ops.aten


@dataclass
class Traced:
    """The graph takes the step's tensors, and then a vector of numbers. Its outputs' places follow theirs."""

    module: GraphModule
    device: torch.device
    results: list[int] = field(default_factory=list)  # places of the step graph's results that are tensors
    constants: dict[int, Any] = field(default_factory=dict)  # the others, by their position
    gradients: dict[int, int] = field(default_factory=dict)  # places: of a leaf, and of its new `.grad`
    written: list[int] = field(default_factory=list)
    verdict: int = -1  # whether all that was assumed held. If not, the graph wrote nothing new.
    scalars: Scalars | None = None
    generators: list[torch.device] = field(default_factory=list)  # the devices whose RNG it uses


@on_a_large_stack
def trace(specialization: Specialization) -> Traced:
    device = max(specialization.tensors, key=Tensor.numel).device
    traced, views = Traced(GraphModule({}, torch.fx.Graph()), device), list[int]()

    def run(*inputs: Tensor) -> list[Any]:
        *tensors, vector = inputs
        assumptions, settings = _Assumptions(), switches.read_settings()
        with switches.settings_restored():
            with assumptions, Numbers(assumptions.made.append) as numbers:
                scalars = specialization.numbers_from(vector, numbers.adopt)
                results, gradients = specialization.interpret(tensors, scalars, for_tracing=True)
            if switches.read_settings() != settings:
                raise NotImplementedError("it leaves grad mode, autocast or another setting changed")
        places = {id(None): -1} | {id(tensor): place for place, tensor in enumerate(tensors)}
        memory, outputs = {tensor.untyped_storage() for tensor in tensors}, list[Tensor]()

        def place_of(value: Any) -> int:
            if id(value) not in places:
                if value.untyped_storage() in memory:
                    views.append(len(outputs))
                places[id(value)] = len(tensors) + len(outputs)
                outputs.append(value)
            return places[id(value)]

        traced.results = [place_of(result) for result in results if isinstance(result, Tensor)]
        traced.constants = {n: result for n, result in enumerate(results) if not isinstance(result, Tensor)}
        for leaf, old, new in zip(specialization.leaves, specialization.gradients, gradients, strict=True):
            if place_of(new) != specialization.places[id(old)]:
                traced.gradients[specialization.places[id(leaf)]] = place_of(new)
        if assumptions.made:
            traced.verdict = place_of(reduce(torch.logical_and, assumptions.made).clone())
        return outputs

    def conclude(inputs: Sequence[Tensor], written: dict[int, Tensor], results: list[Any]) -> list[Any]:
        traced.written = [*written]
        kept = {tensor.untyped_storage() for place, tensor in enumerate(inputs) if place not in written}
        if any(results[place].untyped_storage() not in kept for place in views):
            raise NotImplementedError("it returns a view of a tensor that it writes to")
        for place, new in written.items():
            inputs[place].copy_(new)
        return results

    examples = [*specialization.tensors, _torch.host_vector(specialization.numbers)]
    traced.module = functional_graph(run, examples, order.decompositions(), conclude)
    graph = traced.module.graph
    _require_repeatable(traced.module)
    rng_ops = (n for n in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ()))
    drawn = (value for node in rng_ops for value in leaves(node.meta["val"]) if isinstance(value, Tensor))
    traced.generators = [*{tensor.device for tensor in drawn}]
    order.on_a_whole_step(graph)
    if not target_of(device).is_host:
        inputs = graph.find_nodes(op="placeholder")
        if counts := [inputs[place] for place in specialization.counts_on(device) if inputs[place].users]:
            stack_counts(counts, shared=scalars_on_the_host(graph))
        traced.scalars = split_off_scalars(traced.module, device)
    if traced.verdict >= 0:
        outputs: Any = graph.output_node().args[0]
        _write_only_if(outputs[traced.verdict - len(specialization.tensors)])
    return traced


def _require_repeatable(module: GraphModule) -> None:
    """A step gets dry runs on copies, and eager repeats it if it fails, so it must have no side effects."""
    if _torch.has_opaque_ops(module):
        raise NotImplementedError("it has a custom op or a collective, which may have side effects")
    inputs = {node.meta["val"].untyped_storage() for node in module.graph.find_nodes(op="placeholder")}
    windows = (node.all_input_nodes[0] for node in module.graph.nodes if "as_strided" in str(node.target))
    if any(node.meta["val"].untyped_storage() in inputs for node in windows):
        raise NotImplementedError("as_strided may read beside an input")


def _write_only_if(verdict: Node) -> None:
    for write in filter(_torch.overwrites_an_input, [*verdict.graph.nodes]):
        old, new = write.args[:2]
        device, holds = write.meta["val"].device, verdict
        if verdict.meta["val"].device != device:
            holds = _torch.insert(write, aten._to_copy.default, verdict, device=device)
        write.update_arg(1, _torch.insert(write, aten.where.self, holds, new, old))


class _Assumptions(TorchFunctionMode):
    """We trace the usual course, in which every check passes and no scaled gradient overflows."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "_assert_async":
            return self.made.append(args[0].reshape(()).bool())
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return self._unscale(*args)
        if name == "_amp_update_scale_":
            return _grow_scale(*args)
        if name.startswith("_foreach_") and hasattr(torch.ops.aten, name):
            return _one_at_a_time(name.removeprefix("_foreach_"), *args, **kwargs)
        return function(*args, **kwargs)

    def _unscale(self, gradients: list[Tensor], _found_inf: Tensor, inverse: Tensor) -> None:
        for gradient in gradients:
            self.made.append((gradient.abs() < torch.inf).all())
            gradient.mul_(inverse)


def _grow_scale(
    scale: Tensor, streak: Tensor, _found_inf: Tensor, growth: float, _: float, interval: int
) -> None:
    grown, is_due = (scale.double() * growth).float(), streak + 1 == interval
    scale.copy_(torch.where(is_due & (grown < torch.inf), grown, scale))
    streak.copy_(torch.where(is_due, 0, streak + 1))


def _one_at_a_time(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Traces a `foreach` op as one op for each tensor. Fusion then joins what is worth joining."""
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, _FOREACH_NAMES.get(name, name))
    factor = _FOREACH_FACTORS.get(name.rstrip("_"))
    results = []
    for n, tensor in enumerate(tensors):
        operands = [each[n] if isinstance(each, list | tuple) else each for each in args]
        options = kwargs | ({"value": operands.pop()} if factor and len(operands) == factor else {})
        results.append(function(tensor, *operands, **options))
    return None if name.endswith("_") else results


_FOREACH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}
_FOREACH_NAMES |= {f"{name}_": f"{method}_" for name, method in _FOREACH_NAMES.items()}
_FOREACH_FACTORS = {"addcmul": 3, "addcdiv": 3}  # with that many operands, the last is `value`
