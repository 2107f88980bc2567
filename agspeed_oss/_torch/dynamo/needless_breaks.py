"""Traces through logger calls and `requires_grad_()` where that is exact. Dynamo would break the graph.

Hugging Face models do both in every step.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.patches import Patch

from .translator import is_capturing_a_step

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# In the name of a node's target.
_SEES_GRADIENTS = ("hook", "autograd", "backward", "retain_grad", "function grad ")


def _logger_call(tx: Any, logger: logging.Logger, method: str, args: list[Any]) -> Callable[[], None]:
    """The call's record names the file, the function and the line that Dynamo is tracing."""
    call: Any = lambda: getattr(logger, method)(*args)  # noqa: E731
    call.__code__ = call.__code__.replace(
        co_filename=tx.f_code.co_filename, co_name=tx.f_code.co_name, co_firstlineno=tx.lineno
    )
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
        call = _logger_call(tx, logger.value, name, [arg.as_python_constant() for arg in args])
        source = GlobalSource(tx.output.install_global("__logger_call", call))
        tx.output.root_tx.debug_locals.append((DebuggingVariable(call, source=source), []))
        return ConstantVariable.create(None)

    return call_method


def _dropping_unobserved_leaves(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`x.requires_grad_()` on an intermediate changes nothing, if nobody can ever ask for its gradient."""

    def check(output: Any, rv: list[Any], *more: Any, **named: Any) -> None:
        if is_capturing_a_step():  # whose results are reviewed anyway
            return
        calls = output.graph.find_nodes(op="call_method", target="requires_grad_")
        returned = [result.as_proxy().node for result in rv if result.is_tensor()]
        if not calls or not _are_unobserved(calls, output.graph, returned):
            return stock(output, rv, *more, **named)
        for call in calls:
            for node in (call.prev, call.next, call):  # its neighbours lift and restore a functorch check
                if node is call or node.target is torch._C._functorch.set_inplace_requires_grad_allowed:
                    output.graph.erase_node(node)

    return check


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
UNOBSERVED_LEAVES = Patch(
    "requires_grad_",
    loss="the graph breaks at `requires_grad_()`, in a step or in Hugging Face's gradient checkpointing",
    wraps={
        "torch._dynamo.output_graph:OutputGraph._check_requires_grad_intermediate_outputs(self, rv)": (
            _dropping_unobserved_leaves
        )
    },
    needs=("torch._C._functorch:set_inplace_requires_grad_allowed",),
    since=(2, 12),  # before, Dynamo never traced that call
)


def _are_unobserved(calls: list[Node], graph: Graph, returned: list[Node]) -> bool:
    leaves = [call.all_input_nodes[0] for call in calls]
    if any(call.users for call in calls) or not all(map(_requires_grad, leaves)):
        return False
    affected = _downstream(leaves, graph)
    inputs = [node for node in graph.find_nodes(op="placeholder") if _requires_grad(node)]
    differentiable_anyway = _downstream(inputs, graph) - set(leaves)
    return not any(word in str(node.target) for node in affected for word in _SEES_GRADIENTS) and all(
        node in differentiable_anyway for node in returned if node in affected
    )


def _downstream(sources: Iterable[Node], graph: Graph) -> set[Node]:
    """Returns the nodes from which gradients flow back to the sources."""
    reached = set(sources)
    for node in graph.nodes:
        if _requires_grad(node, default=True) and any(source in reached for source in node.all_input_nodes):
            reached.add(node)
    return reached


def _requires_grad(node: Node, default: bool = False) -> bool:
    return example.requires_grad if isinstance(example := example_of(node), torch.Tensor) else default
