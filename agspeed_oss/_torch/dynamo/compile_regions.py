"""Traces a `nested_compile_region` like any other call. We find repeats ourselves, and fuse across them."""

from __future__ import annotations

from typing import Any

from .translator import function_of


def inline_region(tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """A call handler. Dynamo sees the decorator as `invoke_subgraph(function, *args, **kwargs)`."""
    from torch._higher_order_ops.invoke_subgraph import invoke_subgraph

    return args[0].call_function(tx, args[1:], kwargs) if function_of(fn) is invoke_subgraph else None
