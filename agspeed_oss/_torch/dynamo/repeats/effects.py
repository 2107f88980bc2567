"""Follows the frame's side effects, which Dynamo holds back, and which a block could read or add to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Snapshot:
    stores: dict[tuple[int, str], Any]  # what each attribute now holds: a variable's id, or a constant's text
    owners: set[int]  # the ids of the variables that have those attributes
    reachable: dict[int, Any]  # the variables that they lead to, by id
    changes: int
    tensors_changed: int


def is_constant(variable: Any) -> bool:
    """`isinstance` would read a lazy variable, and so guard it."""
    kind, kinds = type(variable), torch._dynamo.variables
    return issubclass(kind, kinds.ConstantVariable) and not issubclass(kind, kinds.UserDefinedObjectVariable)


def is_new(variable: Any) -> bool:
    """Whether the frame has made the object."""
    return type(variable.mutation_type).__name__.endswith("New")


class Effects:
    def __init__(self, output: Any) -> None:
        self._are_unknown = False  # a container from outside the frame has been changed
        self._tensors_changed = 0
        self._output = output
        self._owners: dict[int, Any] = {}
        self._changes: list[Any] = []  # of objects that the frame has made

    def note(self, item: Any, is_an_attribute: bool) -> None:
        is_a_tensor = isinstance(item, torch._dynamo.variables.TensorVariable)
        if is_an_attribute and (is_a_tensor or not is_new(item)):
            self._owners[id(item)] = item
        elif is_a_tensor:  # as by `requires_grad_`
            self._tensors_changed += 1
        elif is_new(item):
            self._changes.append(item)
        else:
            self._are_unknown = True

    def has_attributes(self, tensor: Any) -> bool:
        return id(tensor) in self._owners

    def snapshot(self) -> Snapshot:
        reachable: dict[int, Any] = {}
        values = [value for *_, value in self._stores()]
        torch._dynamo.variables.VariableTracker.visit(
            lambda each: reachable.update({id(each): each}), values, side_effects=self._output.side_effects
        )
        return Snapshot(
            self._spelled_stores(), {*self._owners}, reachable, len(self._changes), self._tensors_changed
        )

    def are_as_in(self, snapshot: Snapshot) -> bool:
        """A block may assign an attribute and put it back, as a context manager does."""
        is_changed = any(id(item) in snapshot.reachable for item in self._changes[snapshot.changes :])
        is_changed |= self._tensors_changed != snapshot.tensors_changed
        return not (self._are_unknown or is_changed) and self._spelled_stores() == snapshot.stores

    def _stores(self) -> list[tuple[int, str, Any]]:
        table = self._output.side_effects.store_attr_mutations
        owners = self._owners.items()
        return [(key, name, value) for key, owner in owners for name, value in table.get(owner, {}).items()]

    def _spelled_stores(self) -> dict[tuple[int, str], Any]:
        return {
            (key, name): repr(value.value) if is_constant(value) else id(value.unwrap())
            for key, name, value in self._stores()
        }
