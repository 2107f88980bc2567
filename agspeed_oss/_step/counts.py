"""Does the arithmetic on an optimizer's step counts for all parameters at once, as on one vector.

A `fused` or `capturable` optimizer keeps a count for each parameter on the device, and raises its betas to
that power in fp64. As scalars, those would be fused into the updates, and every thread would repeat them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import torch
from torch.fx import Node, map_arg

from agspeed_oss import _torch

from .staging import hand_out

aten = torch.ops.aten

_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def stack_counts(counts: Sequence[Node], shared: Collection[Node]) -> None:
    """`counts` are inputs of one type. The scalars in `shared` may join in their arithmetic."""
    graph = counts[0].graph
    nodes = [node for node in graph.nodes if not _torch.overwrites_an_input(node)]
    stacked = _torch.insert(
        min(user for each in counts for user in each.users), aten.stack.default, [*counts]
    )
    places = {count: (stacked, position) for position, count in enumerate(counts)}  # in a vector
    vectors: dict[Hashable, Node] = {}
    for node in nodes:
        sources = [source for source in node.all_input_nodes if source in places]
        others = {*node.all_input_nodes}.difference(sources)
        if len({places[source][1] for source in sources}) != 1:
            continue
        if node.target is aten.view.default and not node.meta["val"].dim():
            places[node] = places[sources[0]]
        elif _is_elementwise(node) and others.issubset(shared):
            args = map_arg(node.args, lambda source: places[source][0] if source in places else source)
            if (key := (node.target, repr(args), repr(node.kwargs))) not in vectors:
                vectors[key] = _torch.insert(node, node.target, *args, **node.kwargs)
            places[node] = vectors[key], places[sources[0]][1]

    # What is written back to a count stays a scalar.
    def is_an_update(user: Node) -> bool:
        return user not in places and not _torch.overwrites_an_input(user)

    wanted = defaultdict[Node, dict[Node, int]](dict)
    for node, (vector, position) in places.items():
        if vector is not stacked and any(map(is_an_update, node.users)):
            wanted[vector][node] = position
    for vector, positions in wanted.items():
        hand_out(vector, positions, is_an_update)
    graph.eliminate_dead_code()


def _is_elementwise(node: Node) -> bool:
    """Among several types, a vector would be promoted otherwise than a scalar is."""
    dtypes = {source.meta["val"].dtype for source in node.all_input_nodes}
    is_pointwise = node.target in _CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and len(dtypes) == 1 and not any(isinstance(x, Node) for x in node.kwargs.values())
