"""Puts entries on a model so that its copies do not get them, and they do not keep it alive.

An instance attribute is not told whose attribute it is, so an entry must know its model. Both jobs fall to
the model's `__dict__`, which every way of copying reads, and which goes when the model does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .entry import Entry, Owner
from .session import Session

TRAINING_METHODS = ("forward", "training_step")


def attach(model: nn.Module, session: Session, methods: Iterable[str] = TRAINING_METHODS) -> None:
    if not isinstance(attributes := vars(model), _Attributes):
        object.__setattr__(model, "__dict__", attributes := _Attributes(attributes, Owner(model)))
    session.modules.add(model)
    for name in methods:
        if callable(plain := getattr(model, name, None)) and not isinstance(plain, nn.Module | Entry):
            is_the_classes = name not in attributes and getattr(plain, "__self__", None) is model
            setattr(model, name, Entry(name if is_the_classes else plain, session, attributes.owner))


def detach(model: nn.Module, session: Session) -> None:
    for name, entry in [*dict.items(vars(model))]:
        if isinstance(entry, Entry) and entry.session is session and entry.method in (name, None):
            delattr(model, name)
            if getattr(model, name, None) != entry.plain:  # the instance had one of its own
                setattr(model, name, entry.plain)


class _Attributes(dict[str, Any]):
    """Looking up a method finds its entry. Listing, and so copying, leaves it out."""

    def __init__(self, attributes: dict[str, Any], owner: Owner) -> None:
        super().__init__(attributes)
        self.owner = owner

    def copy(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().items()
            if not (isinstance(value, Entry) and value.method == name)
        }

    def __iter__(self) -> Iterator[str]:  # with this overridden, `dict.update` asks for `keys`
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def clear(self) -> None:  # whoever saves, clears and refills us has not saved the entries
        for name in self.copy():
            del self[name]

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())

    def __del__(self) -> None:
        self.owner.bequeath(self)
