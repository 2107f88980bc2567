"""Leaves unguarded the tensors that a graph only passes to the call at which it breaks, such as targets.

Dynamo would guard on their sizes, and so trace the whole model again for each new number of boxes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from agspeed_oss._torch.patches import Patch

_DATA = (torch.Tensor, list, tuple, dict)


def _leaving_data_unread(stock: Callable[..., Any]) -> Callable[..., Any]:
    """What is on the stack is then loaded from where it came, as a local variable is."""
    from torch._dynamo.variables.lazy import LazyVariableTracker as Lazy

    realize_all = Lazy.realize_all

    def all_but_data(value: Any, *more: Any, **named: Any) -> Any:
        is_unread = type(value) is Lazy and not value.is_realized() and value.source is not None
        return value if is_unread and value.peek_type() in _DATA else realize_all(value, *more, **named)

    def values_to_restore(output: Any, tx: Any, *more: Any, **named: Any) -> Any:
        if tx.current_instruction.opname.startswith("RETURN"):
            return stock(output, tx, *more, **named)
        with mock.patch.object(Lazy, "realize_all", staticmethod(all_but_data)):
            return stock(output, tx, *more, **named)

    return values_to_restore


UNGUARDED = Patch(
    "passed along",
    loss="a model is compiled again when a tensor that it only passes to a graph break changes its size",
    wraps={
        "torch._dynamo.output_graph:OutputGraph._get_stack_values_to_restore(self, tx)": _leaving_data_unread
    },
    needs=tuple(
        f"torch._dynamo.variables.lazy:LazyVariableTracker.{name}"
        for name in ("realize_all(value)", "is_realized", "peek_type")
    ),
)
