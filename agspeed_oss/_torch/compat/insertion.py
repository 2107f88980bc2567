"""Adding a node to a traced graph."""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from .state import autocast_disabled

_INHERITED = ("partitioner_tag", "stack_trace")


def insert(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """The new node gets its example value, and belongs to the same pass and source line as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    examples, named_examples = map_arg((args, kwargs), lambda source: source.meta["val"])
    with before.meta["val"].fake_mode, autocast_disabled():
        node.meta["val"] = op(*examples, **named_examples)
    node.meta.update({key: before.meta[key] for key in _INHERITED if key in before.meta})
    return node
