"""Traces `op(..., out=view)` as `view.copy_(op(...))`. Dynamo breaks the graph unless `out` is contiguous.

Hand-written chunked losses write each chunk into a slice of one buffer.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.compat.state import is_plain_example

from .node_watch import break_graph
from .translator import function_of


def copy_to_strided_out(tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """A call handler. Where the two forms might differ, the graph breaks as before."""
    if "out" not in kwargs or not kwargs["out"].is_tensor() or not _is_a_deterministic_op(function_of(fn)):
        return None
    (out,) = _examples_in(kwargs["out"])
    if not is_plain_example(out) or torch._prims_common.is_contiguous_or_false(out):
        return None
    others = {name: value for name, value in kwargs.items() if name != "out"}
    operands = _examples_in(*args, *others.values())
    result = fn.call_function(tx, args, others)
    if not (result.is_tensor() and _fits(*_examples_in(result), out, operands)):
        break_graph("An op resizes, casts or overlaps a strided `out=` tensor")
    return kwargs["out"].call_method(tx, "copy_", [result], {})


def _is_a_deterministic_op(function: Any) -> bool:
    """An RNG op fills `out` in the order of its memory."""
    op = getattr(torch.ops.aten, function.__name__, None) if inspect.isbuiltin(function) else None
    return isinstance(op, torch._ops.OpOverloadPacket) and not any(
        torch.Tag.nondeterministic_seeded in getattr(op, name).tags for name in op.overloads()
    )


def _fits(result: Tensor, out: Tensor, operands: list[Tensor]) -> bool:
    """Eager refuses gradients and partial overlaps, and `out=` turns autocast off."""
    return (
        (result.shape, result.dtype, result.device) == (out.shape, out.dtype, out.device)
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in (out, *operands)))
        and all(each is out or each.untyped_storage() is not out.untyped_storage() for each in operands)
        and all(each.dtype == out.dtype for each in operands if each.is_floating_point())
    )


def _examples_in(*variables: Any) -> list[Tensor]:
    proxies = tree_leaves(torch._dynamo.utils.proxy_args_kwargs(variables, {}))
    examples = (example_of(each.node) for each in proxies if isinstance(each, torch.fx.Proxy))
    return [each for each in examples if isinstance(each, Tensor)]
