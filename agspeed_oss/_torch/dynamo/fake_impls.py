"""Gives Dynamo fake implementations of the ops whose example values it would find slowly or not at all."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.compat.state import is_plain_example
from agspeed_oss._torch.patches import Patch

from .node_watch import BREAK_GRAPH, break_graph

_FAKE_IMPLS: dict[Any, tuple[Callable[..., Any], str | None]] = {}


def register_fake_impl(target: Any, impl: Callable[..., Any], or_break: str | None = None) -> None:
    """`impl(node, *args, **kwargs)` gives the results of a call, or None if it does not cover it.

    That call is left to Dynamo, unless there is a reason to break the graph. A method is given by its name.
    """
    _FAKE_IMPLS[target] = impl, or_break


def _with_fake_impls(stock: Callable[..., Any]) -> Callable[..., Any]:
    def run_node(tracer: Any, node: Node, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        if node.op in ("call_function", "call_method") and node.target in _FAKE_IMPLS:
            impl, reason = _FAKE_IMPLS[node.target]
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if all(map(is_plain_example, tensors)) and (found := impl(node, *args, **kwargs)) is not None:
                return found
            if reason:
                break_graph(reason)
        with _breaking_at_shared_writes(node) if _is_numpy(node) else contextlib.nullcontext():
            return stock(tracer, node, args, kwargs, *more, **named)

    return run_node


def _is_numpy(node: Node) -> bool:
    return type(node.target).__name__.startswith("numpy_")


@contextlib.contextmanager
def _breaking_at_shared_writes(call: Node) -> Iterator[None]:
    """Dynamo runs NumPy on torch's ops, whose write would bump the version of a tensor in that memory."""
    before = [(x, x._version) for x in _tensors_of(call.all_input_nodes) if not x.is_inference()]
    yield
    if written := {x.untyped_storage() for x, version in before if x._version != version}:
        others = _tensors_of(node for node in call.graph.nodes if not _is_numpy(node))
        if any(tensor.untyped_storage() in written for tensor in others):
            break_graph("NumPy writes to memory that a tensor may share")


def _tensors_of(nodes: Iterable[Node]) -> Iterator[torch.Tensor]:
    return filter(is_plain_example, (node.meta.get("example_value") for node in nodes))  # type: ignore[arg-type]


def _knowing_packed_batches(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A layer reads the number of packed sequences from a tensor. It becomes a guarded size."""
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GetItemSource
    from torch._dynamo.variables import VariableTracker

    def wrap_fx_proxy_cls(target_cls: Any, tx: Any, proxy: Any, *more: Any, **named: Any) -> Any:
        node = proxy.node
        is_in_a_layer = getattr(tx, "f_globals", None) is vars(torch.nn.modules.rnn)
        if is_in_a_layer and node.target is operator.getitem and node.args[1] == 0:
            sizes = tx.symbolic_locals.get("batch_sizes")
            if sizes is not None and sizes.source and example_of(node.args[0]) is _example(sizes):
                node.graph.erase_node(node)
                first = GetItemSource(CallFunctionNoArgsSource(AttrSource(sizes.source, "tolist")), 0)
                count = eval(first.name, {"L": tx.output.local_scope, "G": tx.output.global_scope})
                return VariableTracker.build(tx, count, first).realize()
        return stock(target_cls, tx, proxy, *more, **named)

    return wrap_fx_proxy_cls


def _example(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"] if variable.is_tensor() else variable


EXAMPLE_VALUES = Patch(
    "example values",
    loss="recurrent layers and a grouped GEMM in fp32 run eagerly, and a write through NumPy may raise",
    wraps={
        "torch._dynamo.utils:run_node(tracer, node, args, kwargs)": _with_fake_impls,
        "torch._dynamo.variables.builder:wrap_fx_proxy_cls(target_cls, tx, proxy)": _knowing_packed_batches,
    },
    settings={"torch._dynamo.config:allow_rnn": True},
    needs=(
        BREAK_GRAPH,
        "torch._dynamo.source:AttrSource(base, member)",
        "torch._dynamo.source:CallFunctionNoArgsSource(base)",
        "torch._dynamo.source:GetItemSource(base, index)",
        "torch._dynamo.variables:VariableTracker.build(tx, value, source)",
    ),
)
