"""Puts entries on a model so that its copies do not get them, and they do not keep it alive.

An instance attribute is not told whose attribute it is, so an entry must know its model. Both jobs fall to
the model's `__dict__`, which every way of copying reads, and which goes when the model does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from .entry import Entry, Owner
from .session import Session

TRAINING_METHODS = ("forward", "training_step")


def attach(model: nn.Module, session: Session) -> None:
    owner = Owner(model)
    object.__setattr__(model, "__dict__", _Attributes(vars(model), owner))
    for name in TRAINING_METHODS:
        if callable(plain := getattr(model, name, None)) and not isinstance(plain, nn.Module):
            is_the_classes = name not in vars(model) and getattr(plain, "__self__", None) is model
            setattr(model, name, Entry(name if is_the_classes else plain, session, owner))


def detach(model: nn.Module) -> None:
    for name in TRAINING_METHODS:
        if isinstance(entry := vars(model).get(name), Entry):
            delattr(model, name)
            if getattr(model, name, None) != entry.plain:  # the instance had one of its own
                setattr(model, name, entry.plain)


class _Attributes(dict[str, Any]):
    """Looking up a method finds its entry. Listing, and so copying, leaves it out."""

    def __init__(self, attributes: dict[str, Any], owner: Owner) -> None:
        super().__init__(attributes)
        self._owner = owner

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
        self._owner.bequeath(self)
