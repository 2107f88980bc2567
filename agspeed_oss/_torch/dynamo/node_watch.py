"""Looks at each node as Dynamo makes it, while there is still time to break the graph or to stop."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.patches import Patch

from .dynamic_floats import must_specialize
from .graph_size import GraphSize
from .setting_up import break_is_in_a_set_up, frame_sets_up

BREAK_GRAPH = "torch._dynamo.exc:unimplemented(gb_type, context, explanation, hints)"
_IN_PLACE = re.compile("i(add|sub|mul|truediv)|(add|sub|mul|div|addcmul|addcdiv|lerp|clamp|copy)_")


class NodeWatch:
    def __init__(self, most_nodes: int, breaks_at_floats: bool) -> None:
        self.refusal: str | None = None  # Dynamo wraps what we raise
        self.sets_up = False  # whether the frame fills an attribute of a module that it found empty
        self._most_nodes = most_nodes
        self._breaks_at_floats = breaks_at_floats
        self._sizes = defaultdict[Any, GraphSize](lambda: GraphSize(most_nodes))  # by attempt at the frame

    def see(self, node: Node) -> None:
        self._count()
        if node.target is Tensor.set_ or str(node.target) == "aten.shallow_copy_data_":
            _assign_data(node)
        if self._breaks_at_floats and must_specialize(node):
            break_graph("A float that keeps changing goes to an op that takes no tensor in its place")

    def note_set_up(self, test: Callable[[], bool]) -> None:
        """The test reads much of Dynamo's state. Where that has changed, the loss is a second compilation."""
        with contextlib.suppress(AttributeError, NotImplementedError):
            self.sets_up = self.sets_up or test()

    @property
    def size(self) -> GraphSize:
        return self._sizes[torch._guards.CompileContext.current_trace_id()]

    def _count(self) -> None:
        if self.size.add_node():
            self.refusal = f"it has too many operations, and the limit is {self._most_nodes}"
            raise CompileError(self.refusal)


def _assign_data(node: Node) -> None:
    """Traced, `w.data = other` would change the views that were taken of `w` before. So Python does it."""
    tensor, data = node.args[:2]
    if not (isinstance(data, Node) and _is_data_of(tensor, data)):
        break_graph("A tensor's `.data` is replaced")
    if node.target is not Tensor.set_:  # `w.data -= update` assigns what `w` has already
        node.target, node.args = torch.detach, (data,)


def _is_data_of(tensor: Any, node: Node) -> bool:
    """Whether it is `tensor.data`, perhaps after arithmetic in place."""
    name = getattr(node.target, "__name__", str(node.target))
    if name == "_get_data_attr":
        return node.args[0] is tensor
    source = node.args[0] if node.args else None
    return bool(_IN_PLACE.fullmatch(name)) and isinstance(source, Node) and _is_data_of(tensor, source)


def break_graph(reason: str) -> NoReturn:
    torch._dynamo.exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def _shown_to(stock: Callable[..., Node], watch: NodeWatch) -> Callable[..., Node]:
    def create_node(*args: Any, **kwargs: Any) -> Node:
        watch.see(node := stock(*args, **kwargs))
        return node

    return create_node


def _noting_breaks(stock: Callable[..., None], watch: NodeWatch) -> Callable[..., None]:
    def init(*args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        watch.note_set_up(break_is_in_a_set_up)

    return init


def _noting_side_effects(stock: Callable[..., Any], watch: NodeWatch) -> Callable[..., Any]:
    def end_graph(output: Any, *args: Any, **kwargs: Any) -> Any:
        watch.note_set_up(lambda: frame_sets_up(output))
        return stock(output, *args, **kwargs)

    return end_graph


def _noting_comparisons(stock: dict[str, Any], watch: NodeWatch) -> dict[str, Any]:
    def compare(handler: Callable[..., Any], tx: Any, operands: list[Any], *more: Any) -> Any:
        result = handler(tx, operands, *more)
        watch.size.note_comparison(tx, operands, result)
        return result

    return stock | {name: partial(compare, stock[name]) for name in ("<", "<=", ">", ">=", "!=")}


WATCH = Patch(
    "node watch",
    loss="a huge graph is refused late, a changing float or a lazy attribute may recompile, "
    "and `w.data = other` may be wrong",
    wraps={
        "torch._dynamo.output_graph:SubgraphTracer.create_node": _shown_to,
        "torch._dynamo.exc:Unsupported.__init__": _noting_breaks,
        "torch._dynamo.output_graph:OutputGraph.compile_subgraph": _noting_side_effects,
    },
    needs=(
        BREAK_GRAPH,
        "torch._guards:CompileContext.current_trace_id",
        "torch._dynamo.symbolic_convert:tls",
    ),
)
COUNTDOWNS = Patch(
    "while loops",
    loss="a `while` loop that makes a huge graph is refused late",
    wraps={"torch._dynamo.symbolic_convert:compare_op_handlers": _noting_comparisons},
    builds_on=(WATCH,),
)
