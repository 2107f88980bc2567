"""Finds the partitioner's minimum cut in about linear time. It is the very cut that NetworkX finds."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

from agspeed_oss._torch.patches import Patch

Spare = dict[Hashable, dict[Hashable, float]]  # what each edge can still carry, reversed ones included
Cut = tuple[float, tuple[set[Hashable], set[Hashable]]]


def minimum_cut(graph: Any, source: Hashable, sink: Hashable) -> Cut | None:
    """Returns the cut with the fewest nodes on the sink's side, or None if every cut is infinite.

    In a joint graph, most paths from the source to the sink are a few edges long. So each search begins at
    a neighbour of the source, and ends nearby. One that fails is not repeated for any node that it has met.
    """
    spare: Spare = {
        tail: {head: edge.get("capacity", math.inf) for head, edge in edges.items()}
        for tail, edges in graph.adjacency()
    }
    total, cut_off = 0.0, {source}
    for start in [*spare[source]]:
        while spare[source][start] and (path := _path(spare, start, sink, cut_off)):
            edges = [*pairwise([source, *path])]
            if (flow := min(spare[tail][head] for tail, head in edges)) == math.inf:
                return None
            total += flow
            for tail, head in edges:
                spare[tail][head] -= flow
                spare[head][tail] = spare[head].get(tail, 0) + flow
    behind = _leading_to(sink, spare)
    return total, (spare.keys() - behind, behind)


def _path(spare: Spare, start: Hashable, sink: Hashable, cut_off: set[Hashable]) -> list[Hashable]:
    """Returns a shortest path. If there is none, no later flow can open one, and `cut_off` notes that."""
    before: dict[Hashable, Hashable] = {} if start in cut_off else {start: start}
    waiting = deque(before)
    while waiting and sink not in before:
        for head, left in spare[tail := waiting.popleft()].items():
            if left and head not in before and head not in cut_off:
                before[head] = tail
                waiting.append(head)
    if sink not in before:
        cut_off.update(before)
        return []
    path = [sink]
    while path[-1] != start:
        path.append(before[path[-1]])
    return path[::-1]


def _leading_to(sink: Hashable, spare: Spare) -> set[Hashable]:
    tails = defaultdict[Hashable, list[Hashable]](list)
    for tail, edges in spare.items():
        for head, left in edges.items():
            if left:
                tails[head].append(tail)
    found, waiting = {sink}, [sink]
    while waiting:
        new = [tail for tail in tails[waiting.pop()] if tail not in found]
        found.update(new)
        waiting += new
    return found


def _ours_first(stock: Callable[..., Cut]) -> Callable[..., Cut]:
    """NetworkX still answers any other question, and raises the errors that torch expects."""

    def cut(graph: Any, *ends: Hashable, **options: Any) -> Cut:
        is_torchs = ends == ("source", "sink") and not options and all(end in graph for end in ends)
        return (is_torchs and graph.is_directed() and minimum_cut(graph, *ends)) or stock(
            graph, *ends, **options
        )

    return cut


MIN_CUT = Patch(
    "minimum cut",
    loss="a deep model takes longer to partition",
    wraps={"networkx:minimum_cut": _ours_first},
)
