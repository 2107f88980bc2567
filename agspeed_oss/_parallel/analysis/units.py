"""Traces a unit: a module of the model together with its arguments, for which a split is proven."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss._parallel.blocks import joined
from agspeed_oss._torch.compat.distributed import flatten, lenient_fake_mode, unflatten

from . import rules
from .graph import Graph, Value, values_in
from .members import Path, member, named, replace_member, tensors_of, with_tensors
from .meta_copy import fake_like, rebuilt
from .profile import Profile
from .proof import WHOLE, Cut, Proof, Unproven, Whole

# A new `forward` is a bound method, since Dynamo would compile a callable object once for each block.
Assignment = tuple[nn.Module, str, Any]  # a module, one of its attributes, and the value that a split sets
Counts = Sequence[tuple[str, str, int]]


@dataclass
class Unit:
    name: str
    module: nn.Module  # in the meta copy
    profile: Profile
    hooked: Collection[str]  # the model's modules on which the user has hooks
    device: torch.device
    is_read_elsewhere: Callable[[str, Counts], bool]

    @property
    def arguments(self) -> Any:
        if (arguments := self.profile.entries.get(self.name)) is None:
            raise Unproven(self.profile.failure or f"{self.name} is not called, or with varying arguments")
        return arguments

    def trace(self, prepare: Callable[[nn.Module, Graph], None], arguments: Any = None) -> Graph:
        """Traces a fake copy of the module, which `prepare` may change first."""
        mode = lenient_fake_mode()
        graph, make = Graph(mode, rules.is_known), partial(fake_like, mode=mode, device=self.device)
        module, arguments = rebuilt(self.module, make), with_tensors(arguments or self.arguments, make)
        prepare(module, graph)
        for name, each in module.named_modules():
            if name and (subject := joined(self.name, name)) in self.hooked:
                each.register_forward_hook(partial(_note_seen, graph.note_seen, subject), with_kwargs=True)
        # Not through `__call__`, where transformers puts its checkpoint.
        graph.trace(module, arguments, lambda: module.forward(*arguments[0], **arguments[1]))
        return graph

    def learned_inputs(self, graph: Graph) -> list[Value]:
        """Returns the inputs that need a gradient. The first always counts, so a residual ends any pair."""
        tensors = enumerate(tensors_of(self.arguments).items())
        paths = [path for n, (path, x) in tensors if x.requires_grad or (not n and x.is_floating_point())]
        return [graph.before[("arguments", *path)] for path in paths]

    def require_private(self, modules: Sequence[str], counts: Counts) -> None:
        """The proof covers this unit's code, so no other may use what a pair changes."""
        for name in modules:
            if self.profile.is_used_outside(joined(self.name, name), self.name):
                raise Unproven(f"{joined(self.name, name)} is used outside {self.name} too")
        if counts and self.is_read_elsewhere(self.name, counts):
            raise Unproven(f"the model reads {counts[0][1]} outside {self.name} too")

    def parts_left_behind(self, proof: Proof) -> tuple[tuple[Path, int], ...]:
        """Finds the results and the attributes that are cut, which `Gathering` can make whole again."""
        graph, parts = proof.whole, []
        given = {value.storage for value in proof.given}
        for value in values_in([*graph.before.values()]):
            if value not in proof.given:
                proof.require(value, named(graph.path_of(value)), Whole)
        for node in graph.nodes:
            if any(value.is_outside or value.storage in given for value in node.written):
                raise Unproven(f"{node} writes to a tensor that others hold", node.scope)
        for path, value in proof.left_behind():
            if (cut := proof.require(value, named(path), Whole, Cut)) == WHOLE:
                continue
            if path in graph.output_positions:
                path = ("output", graph.output_positions[path])
            elif path[0] == "output" or path in graph.in_tuples or "_buffers" in path:
                proof.require(value, named(path), Whole)
            if cut.runs > 1 or not self.name:
                proof.require(value, named(path), Whole)
            parts.append((path, cut.dim))
        return tuple(parts)


def _note_seen(note: Callable[[str, Any], None], name: str, _module: nn.Module, *seen: Any) -> None:
    note(name, seen)


class Gathering:
    """Wraps a unit's forward, and gathers the parts that it returned or stored."""

    def __init__(
        self, unit: nn.Module, parts: Sequence[tuple[Path, int]], gather: Callable[[Tensor, int], Tensor]
    ) -> None:
        self._unit, self._forward, self._gather = unit, unit.forward, gather
        self._returned = {path[1]: dim for path, dim in parts if path[0] == "output"}
        self._stored = [(path, dim) for path, dim in parts if path[0] != "output"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        output = self._forward(*args, **kwargs)
        roots = {"module": self._unit, "arguments": (args, kwargs)}
        for path, dim in self._stored:
            replace_member(roots, path, self._gather(member(roots, path), dim))
        if not self._returned:
            return output
        leaves, structure = flatten(output)
        for position, dim in self._returned.items():
            leaves[position] = self._gather(leaves[position], dim)
        return unflatten(leaves, structure)


class Assignments:
    """Holds the attributes that one specialization sets, so that they can be taken back for another."""

    def __init__(self) -> None:
        self._made: list[tuple[nn.Module, str, Any, Any]] = []

    def add(self, assignments: Iterator[Assignment]) -> None:
        for module, name, value in assignments:
            self._made.append((module, name, vars(module).get(name, ...), value))
            vars(module)[name] = value

    def redo(self) -> None:
        for module, name, _, value in self._made:
            vars(module)[name] = value

    def undo(self) -> None:
        for module, name, earlier, _ in reversed(self._made):
            if earlier is ...:
                del vars(module)[name]
            else:
                vars(module)[name] = earlier
