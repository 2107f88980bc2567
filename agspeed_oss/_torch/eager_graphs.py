"""A Dynamo graph that is run, not traced. As they stand, two of its higher-order ops then differ from eager.

A checkpoint recomputes with new random numbers, and a custom function's backward records no history.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, cast

import torch
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .graphs import frames_of, graphs_in, module_of, needed_for, nodes_in

Code = Sequence[CodeType]

_ONCE = once_differentiable(lambda _: None).__code__
_DECORATOR = torch.no_grad()(lambda: None).__code__
_MINDS_GRAD_MODE = {
    "no_grad",
    "enable_grad",
    "set_grad_enabled",
    "is_grad_enabled",
    "inference_mode",
    "apply",
}


def as_in_eager(
    module: GraphModule, *, recomputes: bool = True, targets: Mapping[Node, Any] | None = None
) -> Callable[..., Any]:
    """Unless it `recomputes`, a checkpointed block saves its activations like any other.

    The nodes in `targets` call those in place of their own.
    """
    if len(graphs_in(module)) == 1 and not targets:
        return module.forward
    code = vars(module).setdefault("traced_code", torch._guards.TracingContext.get_traced_code() or ())
    corrected = functools.cache(lambda: _corrected(module, recomputes, targets or {}, code))  # seldom run
    return lambda *inputs: corrected()(*inputs)


def may_be_differentiated_within(module: GraphModule) -> bool:
    """Whether it broke at `torch.autograd.grad`, which may ask for one of its outputs by another."""
    if "torch.autograd.grad" not in getattr(getattr(module, "compile_subgraph_reason", None), "reason", ""):
        return False
    outputs = module.graph.output_node().all_input_nodes
    outputs = [node for node in outputs if getattr(node.meta.get("example_value"), "requires_grad", False)]
    earlier = needed_for((source for node in outputs for source in node.all_input_nodes), module.graph)
    return any(node in earlier and node.op != "placeholder" for node in outputs)


def _corrected(module: GraphModule, recomputes: bool, targets: Mapping[Node, Any], code: Code) -> GraphModule:
    duplicate = module_of(module, copy.deepcopy(module.graph))
    for name, child in duplicate.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, _corrected(child, recomputes, targets, code))
    for original, node in zip(module.graph.nodes, duplicate.graph.nodes, strict=True):
        if original in targets:
            node.target = targets[original]
        elif node.op == "call_function" and node.target.__name__ == "tag_activation_checkpoint":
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
    """Dynamo traced it with grad mode off. Only its source shows whether it would do the same with it on."""
    for switch in backward.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        backward.graph.erase_node(switch)
    callers = len(frames_of(call))
    lines = {frame for node in nodes_in(backward) for frame in frames_of(node)[callers:]}
    involved = [
        each for each in code if any((each.co_filename, line) in lines for *_, line in each.co_lines())
    ]
    if _ONCE in involved:
        return _through(_once, forward, backward)
    if any(_MINDS_GRAD_MODE.intersection(each.co_names) or each is _DECORATOR for each in involved):
        return _through(_without_history, forward, backward)
    return backward


def _through(wrapper: Callable[..., Any], forward: GraphModule, backward: GraphModule) -> GraphModule:
    graph, (_, saved) = torch.fx.Graph(), cast(Any, forward.graph.output_node().args[0])
    inputs = [graph.placeholder(node.name) for node in backward.graph.find_nodes(op="placeholder")]
    graph.output(graph.call_function(wrapper, (graph.get_attr("body"), len(inputs) - len(saved), *inputs)))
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
