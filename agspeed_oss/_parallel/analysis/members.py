"""Finds the tensors and the plain values that an object holds, however deeply."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from .meta_copy import copied, own_tensors

T = TypeVar("T")
Path = tuple[Any, ...]  # of keys, indices and attributes

PLAIN = (bool, int, float, str, type(None))
_INDEXED: Any = (dict, list, tuple, Mapping)  # Dynamo cannot follow a union of types
_SHARED = (type, FunctionType, MethodType, ModuleType, logging.Logger)  # a deep copy does not copy these


def leaves_of(root: Any) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    seen: set[int] = set()
    waiting: list[tuple[Path, Any]] = [((), root)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, (Tensor, *PLAIN)):
            leaves[path] = value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += reversed([((*path, key), member) for key, member in _members(value)])
    return leaves


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return () if isinstance(value, _SHARED) else getattr(value, "__dict__", {}).items()


def tensors_of(root: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves_of(root).items() if isinstance(leaf, Tensor)}


def member(root: Any, path: Path) -> Any:
    for key in path:
        root = root[key] if isinstance(root, _INDEXED) else getattr(root, key)
    return root


def named(path: Path) -> str:
    return ".".join(str(key) for key in path if key not in ("_modules", "_parameters", "_buffers"))


def replace_member(root: Any, path: Path, value: Any) -> None:
    holder = member(root, path[:-1])
    if isinstance(holder, _INDEXED):
        holder[path[-1]] = value
    else:
        setattr(holder, path[-1], value)


def with_tensors(root: T, make: Callable[[Tensor], Tensor]) -> T:
    """Returns a deep copy with `make(x)` for each tensor, so that nothing can write to the original."""
    return copied(root, {id(x): make(x) for x in dict.fromkeys(tensors_of(root).values())})


def settings_of(model: nn.Module) -> dict[tuple[str, ...], Any]:
    """Returns the modules' plain and tensor attributes, and the plain ones of their configurations."""
    settings: dict[tuple[str, ...], Any] = {}
    seen: set[int] = set()
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, (Tensor, *PLAIN)):
                settings[name, key] = value
            elif hasattr(value, "__dict__") and id(value) not in seen and _is_a_config(value):
                seen.add(id(value))
                settings |= {(name, key, k): v for k, v in vars(value).items() if isinstance(v, PLAIN)}
    return settings


def _is_a_config(value: Any) -> bool:
    is_ours = type(value).__module__.startswith("agspeed_oss.")
    return not (is_ours or callable(value) or isinstance(value, _SHARED))


def apply_settings(model: nn.Module, settings: Mapping[tuple[str, ...], Any]) -> None:
    modules = dict(model.named_modules())
    for (name, *keys), value in settings.items():
        holder = modules.get(name)
        holder = getattr(holder, keys[0], None) if len(keys) > 1 else holder
        if not isinstance(value, Tensor):
            getattr(holder, "__dict__", {})[keys[-1]] = value
        elif holder is not None and keys[0] not in own_tensors(holder):  # a stage zeroes others' weights
            vars(holder)[keys[0]] = value.detach()
