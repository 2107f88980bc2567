"""Runs a Dynamo graph eagerly, and corrects the two higher-order ops that would then differ from eager.

A checkpoint recomputes with new random numbers, and a custom function's backward records no history.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType
from typing import Any, cast

import torch
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Interpreter, Node
from torch.utils.checkpoint import checkpoint

from agspeed_oss._torch.compat.graphs import example_of, frames_of, graphs_in, module_of, nodes_in

from .switches import leaving_blocks, settings_restored, switches_in

Code = Sequence[CodeType]

_ONCE = once_differentiable(lambda _: None).__code__
_DECORATOR = torch.no_grad()(lambda: None).__code__
_GRAD_MODES = ("no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "inference_mode")


def as_in_eager(module: GraphModule) -> Callable[..., Any]:
    corrected = (
        _corrected_on_demand(module, recomputes=True) if len(graphs_in(module)) > 1 else lambda: module
    )
    forward = functools.cache(lambda: _forward_of(corrected()))
    return leaving_blocks(switches_in(module), lambda *inputs: forward()(*inputs))


def _forward_of(module: GraphModule) -> Callable[..., Any]:
    """A lazy module's would call the module, which prints the graph at an error and drops the traceback."""
    _ = module.code
    return module.forward


def node_by_node(module: GraphModule) -> Callable[..., list[Any]]:
    """Returns a `run(arguments, context, positions, visit)` that gives the graph's inputs, then its outputs.

    It runs the graph on `arguments()` within `context()`, and a checkpointed block saves its activations like
    any other. `visit(position, tensor)` is called for those positions, each as soon as it has its last value.
    """
    corrected = _corrected_on_demand(module, recomputes=False)
    is_written = [_was_written(node) for node in _ends_of(module.graph)]

    def run(
        arguments: Any, context: Any, positions: Collection[int], visit: Callable[..., None]
    ) -> list[Any]:
        def once(versions: dict[int, int], visit: Callable[..., None]) -> list[Any]:
            with context(), settings_restored():
                inputs = arguments()
                return [*inputs, *_Visiting(corrected(), versions, visit).run(*inputs)]

        versions = dict.fromkeys(positions, 0)
        if any(is_written[n] for n in positions):  # only a whole run shows which write is the last
            values = once({}, visit)
            versions = {position: values[position]._version for position in positions}
            del values
        return once(versions, visit)

    return run


class _Visiting(Interpreter):
    def __init__(self, module: GraphModule, versions: dict[int, int], visit: Callable[..., None]) -> None:
        super().__init__(module)
        ends, self._visit, self.extra_traceback = _ends_of(module.graph), visit, False
        self._awaited = {position: (ends[position], version) for position, version in versions.items()}

    def run_node(self, node: Node) -> Any:
        self.env[node] = value = super().run_node(node)
        for position, (source, version) in list(self._awaited.items()):
            if source in self.env and self.env[source]._version >= version:
                del self._awaited[position]
                self._visit(position, self.env[source])
        return value


def _was_written(node: Any) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and not example.is_inference() and example._version > 0


def _ends_of(graph: torch.fx.Graph) -> list[Any]:
    outputs = cast(Any, graph.output_node().args[0])
    return [*graph.find_nodes(op="placeholder"), *outputs]


def users_backwards(module: GraphModule) -> Iterator[tuple[GraphModule, int]]:
    """Yields the body of each custom function's backward and of each hook, and its number of gradients."""
    for part in graphs_in(module):
        for node in part.graph.nodes:
            name, args = getattr(node.target, "__name__", None), cast(Any, node.args)
            if name == "register_hook":
                yield getattr(part, args[1].target), 1
            elif name == "autograd_function_apply":
                forward, backward = (getattr(part, body.target) for body in args[:2])
                yield backward, _gradients_of(forward, backward)


def _gradients_of(forward: GraphModule, backward: GraphModule) -> int:
    """Counts the gradients that backward takes, ahead of what forward has saved."""
    _, saved = cast(Any, forward.graph.output_node().args[0])
    return len(backward.graph.find_nodes(op="placeholder")) - len(saved)


def _corrected_on_demand(module: GraphModule, recomputes: bool) -> Callable[[], GraphModule]:
    code = vars(module).setdefault("traced_code", torch._guards.TracingContext.get_traced_code() or ())
    return functools.cache(lambda: _corrected(module, recomputes, code))


def _corrected(module: GraphModule, recomputes: bool, code: Code) -> GraphModule:
    duplicate = module_of(module, copy.deepcopy(module.graph))
    for name, child in duplicate.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, _corrected(child, recomputes, code))
    for node in duplicate.graph.nodes:
        if node.op == "call_function" and node.target.__name__ == "tag_activation_checkpoint":
            node.target, node.kwargs = _checkpointed if recomputes else _inlined, {}
        elif node.op == "call_function" and node.target.__name__ == "autograd_function_apply":
            forward, backward = (body.target for body in node.args[:2])
            bodies = getattr(duplicate, forward), getattr(duplicate, backward)
            setattr(duplicate, backward, _with_history(node, *bodies, code))
    return duplicate


def _checkpointed(block: GraphModule, *inputs: Any) -> Any:
    return checkpoint(block, *inputs, use_reentrant=False)


def _inlined(block: GraphModule, *inputs: Any) -> Any:
    return block(*inputs)


def _with_history(call: Node, forward: GraphModule, backward: GraphModule, code: Code) -> GraphModule:
    """Dynamo traced backward with grad mode off. Only its source shows whether that mode matters to it."""
    for switch in backward.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        backward.graph.erase_node(switch)
    callers = len(frames_of(call))
    lines = {frame for node in nodes_in(backward) for frame in frames_of(node)[callers:]}
    involved = [c for c in code if any((c.co_filename, line) in lines for *_, line in c.co_lines())]
    if _ONCE in involved:
        return _through(_once, forward, backward)
    if any({*_GRAD_MODES, "apply"} & {*each.co_names} or each == _DECORATOR for each in involved):
        return _through(_without_history, forward, backward)
    return backward


def _through(wrapper: Callable[..., Any], forward: GraphModule, backward: GraphModule) -> GraphModule:
    graph, gradients = torch.fx.Graph(), _gradients_of(forward, backward)
    inputs = [graph.placeholder(node.name) for node in backward.graph.find_nodes(op="placeholder")]
    graph.output(graph.call_function(wrapper, (graph.get_attr("body"), gradients, *inputs)))
    return module_of({"body": backward}, graph)


def _once(backward: GraphModule, gradients: int, *inputs: Any) -> Any:
    saved = inputs[gradients:]
    return once_differentiable(lambda _, *given: backward(*given, *saved))(None, *inputs[:gradients])


def _without_history(backward: GraphModule, _gradients: int, *inputs: Any) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True reached a custom function whose backward depends on grad mode or applies "
            "another function, and it was captured with grad mode off. Wrap its `apply` in "
            "torch.compiler.disable"
        )
    return backward(*inputs)
