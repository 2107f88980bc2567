"""Traces `op(..., out=view)` through a temporary. Dynamo breaks the graph unless `out` is contiguous.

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

from .translator import function_of


def copy_to_strided_out(tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """A call handler. Where `out` overlaps an operand, the result depends on the op, so Dynamo decides."""
    if "out" not in kwargs or not kwargs["out"].is_tensor() or not _is_a_deterministic_op(function_of(fn)):
        return None
    out, others = kwargs["out"], {name: value for name, value in kwargs.items() if name != "out"}
    (example,), operands = _examples_in(out), _examples_in(*args, *others.values())
    if not all(map(is_plain_example, (example, *operands))) or example.requires_grad:
        return None
    overlaps = any(each.untyped_storage() is example.untyped_storage() for each in operands)
    if overlaps or torch._prims_common.is_contiguous_or_false(example):
        return None
    dense = out.call_method(tx, "new_empty", [out.call_method(tx, "size", [], {})], {})
    fn.call_function(tx, args, others | {"out": dense})
    return out.call_method(tx, "copy_", [dense], {})


def _is_a_deterministic_op(function: Any) -> bool:
    """An RNG op fills `out` in the order of its memory."""
    op = getattr(torch.ops.aten, function.__name__, None) if inspect.isbuiltin(function) else None
    return isinstance(op, torch._ops.OpOverloadPacket) and not any(
        torch.Tag.nondeterministic_seeded in getattr(op, name).tags for name in op.overloads()
    )


def _examples_in(*variables: Any) -> list[Tensor]:
    proxies = tree_leaves(torch._dynamo.utils.proxy_args_kwargs(variables, {}))
    examples = (example_of(each.node) for each in proxies if isinstance(each, torch.fx.Proxy))
    return [each for each in examples if isinstance(each, Tensor)]
