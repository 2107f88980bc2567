"""Prepares the joint graph for a memory budget, under which AOTAutograd's partitioner recomputes more.

Left to itself, it would recompute the whole residual stream, since additions are cheap. Backward would
then begin by running all of forward again, and the peak would stay where it was. So a few narrow places
are saved, and recomputation never reaches back past one of them.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from itertools import accumulate, pairwise

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._torch.compat.graphs import example_bytes, memory_owner

LEAST_BUDGET = 1e-3  # at zero, the partitioner would draw random numbers again
SAVED_SHARE = 0.5  # of what forward computes, a training step keeps about this much


def prepare_for_budget(
    joint: Graph, forward_outputs: int, written_inputs: list[Node], budget: float
) -> float:
    """Marks what must be saved, and returns the share that is left for the partitioner to spend."""
    for written in written_inputs:  # by the time of backward, they hold something else
        readers = [
            user for user in written.users if user.op != "output" and not _torch.overwrites_an_input(user)
        ]
        if readers and example_bytes(written):
            original = _torch.insert(min(readers), torch.ops.aten.clone.default, written)
            _must_save(original)
            for reader in readers:
                reader.replace_input_with(written, original)

    needed = _torch.needed_for(list(leaves(joint.output_node().args))[:forward_outputs], joint)
    forward = [node for node in joint.nodes if node in needed]
    for node in forward:
        if "c10d" in str(node.target) and "recompute" not in node.meta:  # another rank may choose otherwise
            _must_save(node)
    activations = [node for node in forward if memory_owner(node) is node and node.op == "call_function"]
    kept = _narrow_places(forward, activations)
    for node in kept:
        _must_save(node)
    usual = SAVED_SHARE * sum(map(example_bytes, activations))
    return max(budget - sum(map(example_bytes, kept)) / max(usual, 1), LEAST_BUDGET)


def _narrow_places(forward: list[Node], activations: list[Node]) -> set[Node]:
    """Returns the activations that are live at the cuts of forward that give the lowest peak."""
    position = {node: number for number, node in enumerate(forward)}
    last_read: dict[Node, int] = {}
    for node in forward:
        last_read |= dict.fromkeys(map(memory_owner, node.all_input_nodes), position[node])
    lives = {node: range(position[node], last_read[node]) for node in activations if node in last_read}
    changes, made = [0] * len(forward), [0] * len(forward)
    for node, life in lives.items():
        made[life.start] = example_bytes(node)
        changes[life.start] += example_bytes(node)
        changes[life.stop] -= example_bytes(node)
    alive, total = list(accumulate(changes)), sum(made)
    # While the results of one op are still being picked out of its tuple, the count is short.
    places = [
        n for n in range(len(forward) - 1) if forward[n + 1].target is not operator.getitem and alive[n]
    ]
    progress = list(accumulate(made))

    def cuts(limit: float) -> list[int]:
        """Picks the narrowest place in the second half of each stretch this long, or else the next place."""
        chosen, done = [], 0
        while total - done > limit:
            ahead = places[bisect_right(places, done + limit / 2, key=progress.__getitem__) :]
            within = ahead[: max(bisect_right(ahead, done + limit, key=progress.__getitem__), 1)]
            if not within:
                break
            chosen.append(min(reversed(within), key=alive.__getitem__))
            done = progress[chosen[-1]]
        return chosen

    def peak(chosen: list[int]) -> float:
        """Estimates the peak as all that is saved, plus the activations of the longest stretch."""
        ends = pairwise([0, *(progress[place] for place in chosen), total])
        return sum(alive[place] for place in chosen) + SAVED_SHARE * max(end - start for start, end in ends)

    chosen = min((cuts(total / 1.1**step) for step in range(55)), key=peak)  # up to some 200 stretches
    return {
        node for node, life in lives.items() if example_bytes(node) and any(place in life for place in chosen)
    }


def _must_save(node: Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
