"""Keeps Dynamo from losing what traced code does to Python objects, and from refusing what is harmless."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.autograd.function import FunctionCtx
from torch.optim import Optimizer

from agspeed_oss._torch.patches import Patch

from . import checkpoints
from .node_watch import BREAK_GRAPH, break_graph


def _breaking_at_lost_assignments(stock: Callable[..., None]) -> Callable[..., None]:
    """Dynamo notes these assignments, and then never makes them."""

    def store_attr(effects: Any, item: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        owner = vars(item).get("value")
        if isinstance(owner, Optimizer) and owner not in effects:
            break_graph("An attribute of an optimizer is assigned")
        is_true = vars(value).get("value") is True
        if isinstance(owner, FunctionCtx) and name == "materialize_grads" and not is_true:
            break_graph("A custom function wants None for an absent gradient, which only backward knows")
        stock(effects, item, name, value, *args, **kwargs)

    return store_attr


def _breaking_at_marks(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Where a custom function's forward is a frame of its own, Dynamo would not tell the real context."""

    def call_method(context: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "mark_non_differentiable" and not context.inference:
            break_graph("A custom function marks a result as not differentiable")
        return stock(context, tx, name, *args, **kwargs)

    return call_method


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
_CONTEXT = "torch._dynamo.variables.misc:AutogradFunctionContextVariable"
_CHECKPOINT = "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable"
ASSIGNMENTS = Patch(
    "assignments",
    loss="an assignment to an optimizer or a custom function's context, or to any object after a hook, may "
    "be lost, and a checkpointed block with any side effect runs eagerly",
    wraps={
        f"{_EFFECTS}.store_attr(self, item, name, value)": lambda stock: _breaking_at_lost_assignments(
            checkpoints.allowing_assignments(stock)
        ),
        f"{_CONTEXT}.call_method(self, tx, name)": _breaking_at_marks,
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
