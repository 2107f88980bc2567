"""Ops whose example values Dynamo would find slowly or not at all. We find them in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from agspeed_oss._torch.compat.state import is_plain_example
from agspeed_oss._torch.patches import Patch

from .node_watch import break_graph

_STAND_INS: dict[Any, tuple[Callable[..., Any], str | None]] = {}


def register_fake_impl(target: Any, stand_in: Callable[..., Any], or_break: str | None = None) -> None:
    """`stand_in(node, *args, **kwargs)` gives the results of a call, or None if it does not cover it.

    That call is left to Dynamo, unless there is a reason to break the graph. A method is given by its name.
    """
    _STAND_INS[target] = stand_in, or_break


def _with_stand_ins(stock: Callable[..., Any]) -> Callable[..., Any]:
    def run_node(tracer: Any, node: Node, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        if node.op in ("call_function", "call_method") and node.target in _STAND_INS:
            stand_in, reason = _STAND_INS[node.target]
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if all(map(is_plain_example, tensors)) and (found := stand_in(node, *args, **kwargs)) is not None:
                return found
            if reason:
                break_graph(reason)
        return stock(tracer, node, args, kwargs, *more, **named)

    return run_node


ASKED_FIRST = Patch(
    "stand-ins",
    loss="recurrent layers and a grouped product in fp32 run eagerly",
    wraps={"torch._dynamo.utils:run_node(tracer, node, args, kwargs)": _with_stand_ins},
)
