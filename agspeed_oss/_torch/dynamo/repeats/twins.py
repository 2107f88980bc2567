"""Pairs the objects of two modules that are built alike."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import nn

from agspeed_oss._torch.compat.state import is_plain_tensor
from agspeed_oss._torch.dynamo.sources import LITERALS


class Twins:
    """Each object in one module is the other's too, or has a partner of its own there.

    Literals in attributes and dicts may differ, as a layer's number does. Guards tell which were read.
    """

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        self.own: dict[int, Any] = {}  # of the first, by id
        self._partners: dict[int, Any] = {}
        self.are_alike = self._match(first, second) and len(self.others) == len(self.own)

    @property
    def others(self) -> set[int]:
        """The ids of the second module's own objects."""
        return {id(self._partners[key]) for key in self.own}

    def _match(self, first: Any, second: Any) -> bool:
        if type(first) is not type(second):
            return False
        if type(first) in LITERALS:
            return are_equal(first, second)
        if type(first) is tuple:
            return len(first) == len(second) and all(map(self._match, first, second))
        if id(first) in self._partners:
            return self._partners[id(first)] is second
        self._partners[id(first)] = second
        if first is second:
            return True
        self.own[id(first)] = first
        if type(first) in (list, set):
            return self._match((*first,), (*second,))
        if type(first) in (dict, OrderedDict):
            return self._match_entries(first, second)
        if isinstance(first, nn.Module) or is_plain_tensor(first):
            return type(vars(first)) is dict and self._match_entries(vars(first), vars(second))
        return False

    def _match_entries(self, first: dict[Any, Any], second: dict[Any, Any]) -> bool:
        if type(first) is not type(second) or not self._match((*first,), (*second,)):
            return False
        pairs = zip(first.values(), second.values(), strict=True)
        return all((type(a) is type(b) and type(a) in LITERALS) or self._match(a, b) for a, b in pairs)


def are_equal(first: Any, second: Any) -> bool:
    """Literals go by their text, since 1 == 1.0 == True and 0.0 == -0.0."""
    return first is second or repr(first) == repr(second)
