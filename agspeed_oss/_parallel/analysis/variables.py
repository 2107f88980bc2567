"""Finds the plain values that a `forward` reads from outside its module: globals, closures and classes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from .members import PLAIN


def variables_read_by(modules: Iterable[nn.Module]) -> dict[tuple[Any, ...], Any]:
    """Follows calls to the modules' methods, and to functions of the same file."""
    found: dict[tuple[Any, ...], Any] = {}
    seen: set[tuple[Any, type]] = set()
    waiting = [(function, type(module)) for module in modules for function in _entries_of(module)]
    while waiting:
        function, owner = waiting.pop()
        if not _is_users(function := inspect.unwrap(function)) or (function, owner) in seen:
            continue
        seen.add((function, owner))
        names = _names_in(function.__code__)
        for name, value, is_of_class in _outer_values(function, owner, names):
            if isinstance(value, PLAIN):
                found[function.__code__, owner, name] = value
            elif isinstance(value, FunctionType):
                if is_of_class or value.__module__ == function.__module__:
                    waiting.append((value, owner))
            else:  # as in `args.causal`, or `config["causal"]`
                members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                plain = (key for key in names if isinstance(members.get(key, ...), PLAIN))
                found |= {(function.__code__, owner, name, key): members[key] for key in plain}
    return found


def _entries_of(module: nn.Module) -> list[Any]:
    return [type(module).forward, *(x for x in vars(module).values() if isinstance(x, FunctionType))]


def _is_users(function: Any) -> bool:
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return isinstance(function, FunctionType) and package not in ("torch", "agspeed_oss")


def _outer_values(function: FunctionType, owner: type, names: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    """Yields each variable's name, its value, and whether the class holds it."""
    for name in names:
        if name in function.__globals__:
            yield name, function.__globals__[name], False
        if hasattr(owner, name):
            yield f".{name}", getattr(owner, name), True
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents, False
        except ValueError:  # it has not been assigned yet
            continue


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Returns the globals, attributes and strings that the code names, nested code included."""
    nested = (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner))
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    return tuple(dict.fromkeys((*code.co_names, *strings, *nested)))
