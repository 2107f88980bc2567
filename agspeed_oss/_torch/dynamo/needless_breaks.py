"""Traces through logger calls and `requires_grad_()` where that is exact. Dynamo would break the graph.

Hugging Face models do both in every step.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.patches import Patch, torch_version

from .translator import is_capturing_a_step

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# In the name of a node's target.
_SEES_GRADIENTS = ("hook", "autograd", "backward", "retain_grad", "function grad ")

Sources = dict[Node, list[Node]]


def logger_call(place: tuple[str, str, int], logger: logging.Logger, method: str, args: list[Any]) -> Any:
    """The call's record names this file, function and line."""
    call: Any = lambda: getattr(logger, method)(*args)  # noqa: E731
    call.__code__ = call.__code__.replace(co_filename=place[0], co_name=place[1], co_firstlineno=place[2])
    call.message = place, logger, method, args  # for a stored capture
    torch._dynamo.eval_frame.skip_code(call.__code__)
    return call


def _deferring_messages(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A constant message is logged when the graph has run."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import DebuggingVariable

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        is_message = name.partition("_")[0] in _LOG_LEVELS  # `warning_once` too
        is_constant = not kwargs and all(isinstance(arg, ConstantVariable) for arg in args)
        if not (is_message and is_constant and logger.source):
            return stock(logger, tx, name, args, kwargs, *more, **named)
        install_guard(logger.source.make_guard(GuardBuilder.ID_MATCH))
        place = tx.f_code.co_filename, tx.f_code.co_name, tx.lineno
        call = logger_call(place, logger.value, name, [arg.as_python_constant() for arg in args])
        source = GlobalSource(tx.output.install_global("__logger_call", call))
        tx.output.root_tx.debug_locals.append((DebuggingVariable(call, source=source), []))
        return ConstantVariable.create(None)

    return call_method


def _dropping_unobserved_leaves(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`x.requires_grad_()` on an intermediate changes nothing, if nobody can ever ask for its gradient."""

    def check(output: Any, rv: list[Any], *more: Any, **named: Any) -> None:
        if is_capturing_a_step():  # whose results are reviewed anyway
            return
        sources = _sources_in(output.graph, output.nn_modules)
        calls = [node for node in sources if (node.op, node.target) == ("call_method", "requires_grad_")]
        returned = [result.as_proxy().node for result in rv if result.is_tensor()]
        if calls and _are_unobserved(calls, sources, returned):
            return _erase(calls)
        if any(call.graph is not output.graph for call in calls):  # Dynamo's check looks into no checkpoint
            output.root_tx.speculation_log.graph_break_on_requires_grad_ = True
            raise torch._dynamo.exc.RestartAnalysis(restart_reason="a checkpoint makes a leaf")
        return stock(output, rv, *more, **named)

    return check


def _erase(calls: list[Node]) -> None:
    for call in calls:
        for node in (call.prev, call.next, call):  # its neighbours lift and restore a functorch check
            if node is call or node.target is torch._C._functorch.set_inplace_requires_grad_allowed:
                call.graph.erase_node(node)
        if call.graph.owning_module is not None:
            call.graph.owning_module.recompile()


def _assigning_by_the_method(stock: Callable[..., Any]) -> Callable[..., Any]:
    """On an intermediate without a gradient, `x.requires_grad = True` is `x.requires_grad_()`."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    def call_setattr(builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 3 and _is_constant(args[1], "requires_grad"):
            tensor, tracer = args[0].realize(), tx.output.current_tracer
            while _is_a_checkpoint(tracer.source_target):
                tracer = tracer.parent
            if (
                type(tensor) is TensorVariable
                and tracer.parent is None
                and _is_constant(args[2], True)
                and _may_become_a_leaf(tensor.as_proxy().node, tracer.graph)
            ):
                tensor.call_method(tx, "requires_grad_", [], {})
                return ConstantVariable.create(None)
        return stock(builtin, tx, args, kwargs)

    return call_setattr


def _is_constant(variable: Any, value: object) -> bool:
    if not isinstance(variable, torch._dynamo.variables.ConstantVariable):
        return False
    return type(variable.value) is type(value) and variable.value == value


LOGGING = Patch(
    "logging",
    loss="the graph breaks at each call of a logger",
    wraps={
        "torch._dynamo.variables.misc:LoggingLoggerVariable.call_method(self, tx, name, args, kwargs)": (
            _deferring_messages
        )
    },
    needs=(
        "torch._dynamo.variables.misc:DebuggingVariable(value)",
        "torch._dynamo.variables:ConstantVariable.create(value)",
        "torch._dynamo.eval_frame:skip_code",
        "torch._dynamo.guards:install_guard",
        "torch._dynamo.output_graph:OutputGraph.install_global(self, prefix, value)",
        "torch._dynamo.source:GlobalSource(global_name)",
    ),
)
_SETATTR = "torch._dynamo.variables.builtin:SetAttrBuiltinVariable.call_function(self, tx, args, kwargs)"
UNOBSERVED_LEAVES = Patch(
    "requires_grad_",
    loss="the graph breaks at `requires_grad_()`, in a step or in Hugging Face's gradient checkpointing",
    wraps={
        "torch._dynamo.output_graph:OutputGraph._check_requires_grad_intermediate_outputs(self, rv)": (
            _dropping_unobserved_leaves
        ),
        **({_SETATTR: _assigning_by_the_method} if torch_version() >= (2, 14) else {}),
    },
    needs=(
        "torch._C._functorch:set_inplace_requires_grad_allowed",
        "torch._dynamo.exc:RestartAnalysis",
        "torch._dynamo.symbolic_convert:SpeculationLog.graph_break_on_requires_grad_",
    ),
    since=(2, 12),  # before, Dynamo never traced that call
)


def _may_become_a_leaf(node: Node, root: Graph) -> bool:
    is_an_input = any(_is_same_tensor(node, other) for other in root.find_nodes(op="placeholder"))
    return example_of(node).is_floating_point() and not _requires_grad(node) and not is_an_input


def _is_same_tensor(first: Node, second: Node) -> bool:
    """An op such as `contiguous` may return the very tensor that it was given."""
    return example_of(first) is example_of(second)


def _is_a_checkpoint(target: Any) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def _sources_in(graph: Graph, blocks: dict[str, GraphModule]) -> Sources:
    """Returns what each node reads, in order, as if the checkpointed blocks were inlined."""
    sources: Sources = {}
    results: dict[Node, Any] = {}
    for node in graph.nodes:
        if _is_a_checkpoint(node.target):
            block = blocks[node.args[0].target].graph
            sources |= _sources_in(block, blocks)
            inputs = zip(block.find_nodes(op="placeholder"), node.args[1:], strict=True)
            sources |= {inner: [outer] for inner, outer in inputs}
            results[node] = block.output_node().args[0]
        is_a_result = node.target is operator.getitem and node.args[0] in results
        sources[node] = [results[node.args[0]][node.args[1]]] if is_a_result else node.all_input_nodes
    return sources


def _are_unobserved(calls: list[Node], sources: Sources, returned: list[Node]) -> bool:
    marked = [call.all_input_nodes[0] for call in calls]
    if any(call.users for call in calls) or not all(map(_requires_grad, marked)):
        return False
    leaves = [node for node in sources if any(_is_same_tensor(node, other) for other in marked)]
    inputs = [node for node in sources if node.op == "placeholder" and not sources[node]]
    if any(node.op == "placeholder" for node in marked) or any(leaf in inputs for leaf in leaves):
        return False
    affected = _downstream(leaves, sources)
    differentiable_anyway = _downstream(filter(_requires_grad, inputs), sources) - set(leaves)
    return not any(word in str(node.target) for node in affected for word in _SEES_GRADIENTS) and all(
        node in differentiable_anyway for node in returned if node in affected
    )


def _downstream(starts: Iterable[Node], sources: Sources) -> set[Node]:
    """Returns the nodes from which gradients flow back to the starts."""
    reached = set(starts)
    for node, read in sources.items():
        if _requires_grad(node, default=True) and not reached.isdisjoint(read):
            reached.add(node)
    return reached


def _requires_grad(node: Node, default: bool = False) -> bool:
    return example.requires_grad if isinstance(example := example_of(node), torch.Tensor) else default
