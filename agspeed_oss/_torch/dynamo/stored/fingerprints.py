"""Describes live objects in words that are the same in every process.

Within one process, Dynamo knows a function or a class by its identity, and takes most of what is in it for a
constant. So a fingerprint goes into these: code, defaults, closures, bases and attributes, and the containers
that they hold. It stops at any other instance, which is *opaque*: Dynamo guards what it reads of one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import logging
import marshal
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from agspeed_oss._torch.compat.pickling import NotStorable, name_of
from agspeed_oss._torch.dynamo.sources import LITERALS

MOST_ITEMS = 200_000  # a closure may hold a whole data set

# Their `repr` says all that there is to them.
_PRINTED = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.finfo, torch.iinfo),
)
_FIELDS: dict[type, tuple[str, ...]] = {
    object: (),
    slice: ("start", "stop", "step"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    functools.partialmethod: ("__dict__",),
    functools.cached_property: ("func", "attrname"),
    type(functools.cache(len)): ("__dict__",),
    dataclasses.Field: ("name", "default", "default_factory", "init", "compare", "kw_only", "_field_type"),
    re.Pattern: ("pattern", "flags"),
}
_DICTS = (dict, OrderedDict, defaultdict, types.MappingProxyType)
# Python fills these in when it is first asked, and annotations would lead through a whole library.
_IGNORED = {"__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__", "__doc__"}
_IGNORED |= {"_torchdynamo_wrapper_id"}  # the function's own address
_IMMUTABLE_TYPE = 1 << 8


class Fingerprint:
    """Objects are numbered as they are met, so it also tells which of them are one and the same."""

    def __init__(self, words: Set[str] = frozenset()) -> None:
        """`words` are the names that somebody may have looked for in a module, and not found."""
        self.opaque: set[int] = set()  # by id
        self.codes: list[CodeType] = []
        self._words, self._lines, self._items = words, list[str](), 0
        self._met: dict[int, tuple[str, object]] = {}  # an id is unique only while its object lives
        self._opened: set[int] = set()
        self._unread = deque[Any]()
        self._scopes: dict[int, str] = {}

    def add(self, fact: object) -> None:
        self._lines.append(self._token(fact))

    def add_identity(self, value: object) -> None:
        """Adds the value's class, and which object it is. Code is added whole, and data is not."""
        kind = type(value)
        if kind in LITERALS or kind is tuple:
            self._lines.append(kind.__name__)
        elif issubclass(kind, type | ModuleType | FunctionType) or kind in _FIELDS:
            self.add(value)
        else:
            self._lines.append(self._number(value) + self._token(kind))

    def digest(self) -> str:
        while self._unread:
            value = self._unread.popleft()
            if (parts := self._parts(value)) is None:
                self.opaque.add(id(value))
                parts = type(value).__module__, type(value).__qualname__
            self._lines.append(self._joined(parts))
        return hashlib.sha256("\n".join(self._lines).encode(errors="backslashreplace")).hexdigest()

    def _number(self, value: object) -> str:
        if (met := self._met.get(id(value))) is None:
            met = self._met[id(value)] = f"#{len(self._met)}", value
        return met[0]

    def _token(self, value: Any) -> str:
        if (kind := type(value)) in LITERALS:
            return repr(value)
        if kind is tuple:
            return f"({self._joined(value)})"
        if kind is frozenset:
            return f"{{{self._joined(_sorted(value))}}}"
        if id(value) not in self._opened:
            self._opened.add(id(value))
            self._unread.append(value)
        return self._number(value)

    def _joined(self, values: Any) -> str:
        self._items += len(values)
        if self._items > MOST_ITEMS:
            raise NotStorable("its code holds too much data")
        return ",".join(map(self._token, values))

    def _parts(self, value: Any) -> tuple[Any, ...] | None:
        """Returns what the object consists of, or None if it is opaque. It runs none of the user's code."""
        if (kind := type(value)) is FunctionType:
            return self._function(value)
        if kind in _FIELDS:
            return kind.__name__, *(getattr(value, field) for field in _FIELDS[kind])
        if kind in _DICTS:
            return kind.__name__, getattr(value, "default_factory", None), *value.items()
        if kind is list or kind is set:
            return kind.__name__, *(_sorted(value) if kind is set else value)
        if issubclass(kind, _PRINTED) or kind.__module__ == "typing":
            return (repr(value),)
        if issubclass(kind, type):
            return self._class(value)
        if kind is CodeType:
            self.codes.append(value)
            return (_hash_of(value),)
        if kind is types.BuiltinFunctionType:
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return value.__module__, value.__qualname__, owner
        if issubclass(kind, ModuleType):  # `torch.ops` and its namespaces fill as they are used
            return (value.__name__,) if kind.__module__ == "torch._ops" else (self._scope(vars(value)),)
        if issubclass(kind, enum.Enum):
            return kind, vars(value)
        if issubclass(kind, logging.Logger):
            return kind, value.name
        if kind is weakref.ref:
            return kind, value()
        for base in tuple, str, int, float:
            if issubclass(kind, base):
                content = (*tuple.__iter__(value),) if base is tuple else base.__repr__(value)
                return kind, content, getattr(value, "__dict__", None)
        return None

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        self.codes.append(code := function.__code__)
        cells = map(_contents, function.__closure__ or ())
        state = function.__defaults__, function.__kwdefaults__, _attributes(function)
        return _hash_of(code), function.__name__, self._scope(function.__globals__), *state, *cells

    def _class(self, cls: Any) -> tuple[Any, ...]:
        if cls.__flags__ & _IMMUTABLE_TYPE:
            return cls.__module__, cls.__qualname__
        name = cls.__qualname__, name_of(cls), _version_of(cls.__module__)
        return *name, type(cls), cls.__mro__, _attributes(cls)

    def _scope(self, names: dict[str, Any]) -> str:
        """Dynamo does not guard that a name is absent, as an attribute or as a global over a builtin."""
        if id(names) not in self._scopes:
            module = str(names.get("__name__"))
            is_imported = getattr(sys.modules.get(module), "__dict__", None) is names
            present = sorted(names.keys() & self._words)
            text = f"{module} {is_imported} {_version_of(module)} {present}"
            self._scopes[id(names)] = hashlib.sha256(text.encode()).hexdigest()[:24]
        return self._scopes[id(names)] + self._number(names)


def _attributes(owner: object) -> tuple[Any, ...]:
    return tuple(item for item in vars(owner).items() if item[0] not in _IGNORED)


def _hash_of(code: CodeType) -> str:
    """Later formats of marshal depend on reference counts."""
    return hashlib.sha256(marshal.dumps(code, 2)).hexdigest()[:24]


def _contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _sorted(members: Iterable[Any]) -> list[Any]:
    return sorted(members, key=lambda x: repr(x) if type(x) in LITERALS else getattr(x, "__qualname__", ""))


def _version_of(module: object) -> str:
    package = sys.modules.get(str(module).partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))
