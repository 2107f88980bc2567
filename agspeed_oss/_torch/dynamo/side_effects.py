"""Keeps Dynamo from losing assignments that traced code makes to Python objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from agspeed_oss._torch.patches import Patch

from .node_watch import BREAK_GRAPH, break_graph


def _breaking_at_optimizers(stock: Callable[..., None]) -> Callable[..., None]:
    """Dynamo notes an assignment to an optimizer's attribute, and then never makes it."""

    def store_attr(effects: Any, item: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(vars(item).get("value"), Optimizer) and item.value not in effects:
            break_graph("An attribute of an optimizer is assigned")
        stock(effects, item, *args, **kwargs)

    return store_attr


def _restoring_in_place(stock: Callable[..., None]) -> Callable[..., None]:
    """After it has traced a hook or a custom backward, Dynamo swaps its side effects for an earlier copy.

    In 2.14, an object that was assigned to before that still writes to the old table, which nobody reads.
    """

    def set_attribute(output: Any, name: str, value: Any) -> None:
        if name == "side_effects" and name in vars(output):
            vars(output.side_effects).update(vars(value))
        else:
            stock(output, name, value)

    return set_attribute


ASSIGNMENTS = Patch(
    "assignments",
    loss="an assignment to an optimizer, or to any object after a hook or a custom function, may be lost",
    wraps={
        "torch._dynamo.side_effects:SideEffects.store_attr(self, item)": _breaking_at_optimizers,
        "torch._dynamo.output_graph:OutputGraph.__setattr__": _restoring_in_place,
    },
    needs=(BREAK_GRAPH,),
)
