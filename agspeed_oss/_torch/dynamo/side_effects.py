"""Keeps Dynamo from losing what traced code does to Python objects, and from refusing what is harmless."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from agspeed_oss._torch.patches import Patch

from . import checkpoints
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


_EFFECTS = "torch._dynamo.side_effects:SideEffects"
_CHECKPOINT = "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable"
ASSIGNMENTS = Patch(
    "assignments",
    loss="an assignment to an optimizer, or to any object after a hook or a custom function, may be lost, "
    "and a checkpointed block with any side effect runs eagerly",
    wraps={
        f"{_EFFECTS}.store_attr(self, item, name)": lambda stock: _breaking_at_optimizers(
            checkpoints.allowing_assignments(stock)
        ),
        "torch._dynamo.output_graph:OutputGraph.__setattr__": _restoring_in_place,
        f"{_CHECKPOINT}._call_function(self, tx, args, kwargs)": checkpoints.checking_blocks,
        "torch._dynamo.variables:ListVariable.call_method(self, tx, name)": checkpoints.allowing_appends,
        "torch._dynamo.codegen:PyCodegen.call_reconstruct(self, value)": checkpoints.refusing_escapes,
    },
    needs=(
        BREAK_GRAPH,
        f"{_EFFECTS}.has_pending_mutation_of_attr(self, item, name)",
        f"{_EFFECTS}.load_attr(self, item, name, deleted_ok)",
        "torch._dynamo.exc:RestartAnalysis",
        "torch._dynamo.variables.base:ValueMutationNew",
        "torch._dynamo.variables.base:is_side_effect_safe(m)",
    ),
)
