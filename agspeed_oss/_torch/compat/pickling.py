"""Pickles torch's ops by their names, and finds a name again in another process."""

from __future__ import annotations

import importlib
import io
import operator
import pickle
import sys
from types import ModuleType
from typing import Any

import torch

Name = tuple[str, str]  # a module, and a path of attributes in it

OPS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)


class NotStorable(Exception):
    pass


def dumps(value: object) -> bytes:
    _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (find, name_of(value)) if issubclass(type(value), OPS) else NotImplemented


def find(module: str, path: str = "") -> Any:
    """It imports no new package, since the script that is running may have no use for that."""
    if module not in sys.modules and module.partition(".")[0] in sys.modules:
        importlib.import_module(module)
    return operator.attrgetter(path)(sys.modules[module]) if path else sys.modules[module]


def name_of(value: Any) -> Name | None:
    """Returns a name under which `find` gives this very object."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return "torch", f"ops.{value}"
    if isinstance(value, torch._ops.HigherOrderOperator):
        return "torch", f"ops.higher_order.{value.__name__}"
    if isinstance(value, ModuleType):
        return (value.__name__, "") if sys.modules.get(value.__name__) is value else None
    module = getattr(getattr(value, "__objclass__", value), "__module__", None)
    for path in value.__qualname__, value.__name__, f"_VF.{value.__name__}":
        found: Any = sys.modules.get(str(module))
        for attribute in path.split("."):
            found = getattr(found, attribute, None)
        if found is value:
            return str(module), path
    return None
