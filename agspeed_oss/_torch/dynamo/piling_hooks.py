"""Breaks the graph at a module whose hooks pile up, since Dynamo guards on how many it has.

Transformers adds the same hook to the embedding whenever checkpointing is switched on, and a trainer that
evaluates a reference model does that in every step.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .node_watch import break_graph

_first_counts = WeakIdKeyDictionary()  # by module


def break_at_piling_hooks(_tx: Any, fn: Any, _args: Any, _kwargs: Any) -> None:
    """A call handler. Hooks pile up if some repeat, and there are more than in an earlier trace."""
    module = vars(fn.realize()).get("value")
    if isinstance(module, nn.Module) and (hooks := vars(module).get("_forward_hooks")):
        has_grown = len(hooks) > _first_counts.setdefault(module, len(hooks))
        if has_grown and len({getattr(hook, "__code__", id(hook)) for hook in hooks.values()}) < len(hooks):
            break_graph("The same forward hook is added to a module again and again")
