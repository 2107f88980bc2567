"""Hash-consing: equal constructor arguments give the same object.

Equality and hashing are then by identity and cost nothing, common subexpressions merge as they are
built (CSE), and any pure function of the IR can be memoised.
"""

import copyreg
import dataclasses
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class Interned(type):
    """The metaclass of immutable IR nodes. Their constructors take positional arguments only."""

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        copyreg.pickle(cls, _by_its_constructor)  # so that a node from the cache is interned too

    def __call__(cls, *fields: Hashable) -> Any:
        key = (cls, *fields)
        instance = _instances.get(key)
        if instance is None:
            instance = _instances[key] = super().__call__(*fields)
        return instance


def _by_its_constructor(node: Any) -> Any:
    return type(node), tuple(getattr(node, field.name) for field in dataclasses.fields(node))
