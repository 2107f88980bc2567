"""Stores a capture's guards, with a fingerprint of all that tracing took from the live objects.

A guard is a source, such as `L['function'].__self__.eps`, and a kind of check. It holds no value: Dynamo
takes that from the frame when it builds the check. So a stored guard serves in any frame that has the same
fingerprint, and Dynamo builds it there as it would after tracing.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from traceback import FrameSummary, StackSummary
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch._guards import Guard, Source

from agspeed_oss._torch.compat.pickling import NotStorable
from agspeed_oss._torch.dynamo.sources import BY_IDENTITY, BY_VALUE, fields_of, read

from .fingerprints import Fingerprint

Values = dict[int, Any]  # by the id of their source
_Line = tuple[str, int, str]  # a file, a line and a function

_ABSENT = object()


def _keys(mapping: Any) -> tuple[Any, ...]:
    kind = next((base for base in (OrderedDict, dict) if isinstance(mapping, base)), type(mapping))
    return (*kind.__iter__(mapping),)


def _value(value: Any, **_: Any) -> Any:
    """A loop over a set follows its order, which may differ between processes."""
    return (*value,) if type(value) in (set, frozenset) else value


def _length(value: Any) -> int:
    return dict.__len__(value) if isinstance(value, dict) else len(value)


def _has_key(container: Any, key: Any, **_: Any) -> bool:
    return dict.__contains__(container, key) if isinstance(container, dict) else key in container


def _has_attribute(value: Any, attr: str | None = None) -> bool:
    """In torch 2.11, the guard's source is the attribute itself."""
    return value is not _ABSENT and (attr is None or hasattr(value, attr))


def _tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its layout is compared once it is an input of the graph."""
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return keys, tensor.is_leaf, tensor._is_view(), tensor.untyped_storage()


# What each kind of guard depends on, beside its value's class. A capture with another kind is not stored.
_FACTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(BY_IDENTITY + BY_VALUE, _value),
    **dict.fromkeys(("TYPE_MATCH", "NOT_NONE_MATCH", "WEAKREF_ALIVE"), lambda _: None),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), _length),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"), _has_key),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), _keys),
    "HASATTR": _has_attribute,
    "NOT_PRESENT_IN_GENERIC_DICT": lambda value, attr: attr in value.__dict__,
    "DUPLICATE_INPUT": lambda value, source_b: value is source_b,
    "TENSOR_MATCH": _tensor,
}
# These have no source. The key of a capture covers what they check.
_AMBIENT = ["SHAPE_ENV", "GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE"]
_AMBIENT += ["TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "DUAL_LEVEL", "FX_ANNOTATION"]
_CONSTANTS = (
    NoneType,
    int,
    float,
    str,
    bytes,
    torch.dtype,
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
_ASK_THE_DISK = (importlib.util.find_spec, importlib.metadata.version)  # Dynamo folds their answers


class Sources:
    """Keeps one object for all equal sources, each after those that it is made from."""

    def __init__(self, rename_global: Callable[[str], str]) -> None:
        self.all: list[Source] = []
        self._kept: dict[Source, Source] = {}
        self._rename = rename_global
        self.originals = self._kept.keys()

    def keep(self, source: Any) -> Any:
        if not isinstance(source, Source):
            return source
        if (kept := self._kept.get(source)) is None:
            kind: Any = type(source)
            fields = [*map(self.keep, fields_of(source))]
            if kind is torch._dynamo.source.GlobalSource:
                fields = [self._rename(*fields)]
            self.all.append(kept := kind(*fields))
            self._kept[source] = kept
        return kept


@dataclass
class StoredGuards:
    sources: list[Source]
    guards: list[tuple[Source, str, tuple[tuple[str, Any], ...], _Line | None]]  # with a kind and its options
    ordered: list[Source]  # the dicts whose order is guarded
    constants: list[Source]  # that tracing has read, with a guard or without
    words: frozenset[str]

    @staticmethod
    def of(output: Any, variables: list[Any], sources: Sources) -> StoredGuards:
        """`variables` are all that Dynamo has made while it traced."""
        builder = torch._dynamo.guards.GuardBuilder
        kinds = {getattr(builder, kind): kind for kind in (*_FACTS, *_AMBIENT) if hasattr(builder, kind)}
        guards: dict[Any, _Line | None] = {}
        lines: dict[Any, Any] = {}
        for guard in output.guards:
            has_operands = isinstance(guard.create_fn, partial) and guard.create_fn.args
            if (kind := kinds.get(guard.inner_create_fn())) is None or has_operands:
                raise NotStorable(f"it has a guard of the kind {guard.create_fn_name()}")
            given = {} if kind == "TENSOR_MATCH" else getattr(guard.create_fn, "keywords", {})
            options = tuple((name, sources.keep(value)) for name, value in given.items())
            if (key := (sources.keep(guard.originating_source), kind, options)) not in guards:
                guards[key] = lines.setdefault(line := _users_line(guard), line)

        words = {name for code in set(output.tracing_context.traced_code) for name in code.co_names}
        constants: dict[Source, None] = {}
        for fields in map(vars, variables):
            source, value = fields.get("source"), fields.get("fn", fields.get("value", _ABSENT))
            is_folded = fields.get("is_constant") is True or any(value is each for each in _ASK_THE_DISK)
            if is_folded or type(source) is torch._dynamo.source.ConstantSource:
                raise NotStorable("it calls a function while it is traced")
            if type(value) is str and value.isidentifier():
                words.add(value)
            if source and issubclass(type(value), _CONSTANTS):
                constants[sources.keep(source)] = None
        ordered = [*map(sources.keep, output.guard_on_key_order)]
        rows: list[Any] = [(*key, line) for key, line in guards.items()]
        return StoredGuards(sources.all, rows, ordered, [*constants], frozenset(words))

    def values_in(self, local_scope: dict[str, Any], global_scope: dict[str, Any]) -> Values:
        values: Values = {}
        for source in self.sources:
            try:
                value = read(source, lambda base: values[id(base)], local_scope, global_scope)
            except Exception:
                value = _ABSENT
            values[id(source)] = value
        return values

    def by_source(self, values: Values) -> dict[Source, Any]:
        return {source: values[id(source)] for source in self.sources if values[id(source)] is not _ABSENT}

    def fingerprint(self, values: Values) -> Fingerprint:
        fingerprint = Fingerprint(self.words)
        for value in values.values():
            fingerprint.add_identity(value)
        for source, kind, options, _ in self.guards:
            if kind in _FACTS:
                if (value := values[id(source)]) is _ABSENT and kind != "HASATTR":
                    raise NotStorable(f"{source.name} cannot be read")
                given = {name: values[id(x)] if isinstance(x, Source) else x for name, x in options}
                fingerprint.add(_FACTS[kind](value, **given))
        for source in self.ordered:
            fingerprint.add(_keys(values[id(source)]))
        for source in self.constants:
            fingerprint.add(values[id(source)])
        # Neither class shows that one was registered with the other.
        kinds = dict.fromkeys(x if issubclass(type(x), type) else type(x) for x in values.values())
        for base in (kind for kind in kinds if type(kind) is ABCMeta):
            fingerprint.add(tuple(issubclass(kind, base) for kind in kinds))
        return fingerprint

    def check_coverage(
        self, values: Values, fingerprint: Fingerprint, output: Any, variables: list[Any]
    ) -> None:
        """Raises if tracing may have used something that the finished fingerprint leaves out."""
        guarded = {id(variable.value) for variable in variables if _guards_each_attribute(variable)}
        for source, kind, *_ in self.guards:
            value = values[id(source)]
            is_compared = kind in BY_VALUE or (kind in BY_IDENTITY and id(value) not in guarded)
            members = value if type(value) in (tuple, list, set, frozenset) else [value]
            if is_compared and not fingerprint.opaque.isdisjoint(map(id, members)):
                raise NotStorable(f"{source.name} is known only by its identity")
        for fields in map(vars, variables):
            if not fields.get("source") and id(value := fields.get("value")) in fingerprint.opaque:
                raise NotStorable(f"it reads a {type(value).__name__} without guards")
        known = {*map(id, _with_inner_code(fingerprint.codes))}
        for code in output.tracing_context.traced_code[1:]:  # the first is our caller
            if id(code) not in known and not code.co_filename.startswith(torch.__path__[0]):
                raise NotStorable(f"no guard leads to {code.co_name} in {code.co_filename}")

    def addresses(self, values: Values) -> set[int]:
        """Returns what `id` may have given to the traced code."""
        return {id(values[id(source)]) for source, kind, *_ in self.guards if kind == "ID_MATCH"}

    def install(self, output: Any) -> None:
        """The graph's inputs have their guards already."""
        builder = torch._dynamo.guards.GuardBuilder
        present = {(guard.originating_source, guard.inner_create_fn()): guard for guard in output.guards}
        stack = cache(lambda line: StackSummary.from_list([FrameSummary(*line)] if line else []))
        for source, kind, options, line in self.guards:
            check = getattr(builder, kind)
            if not options and (source, check) in present:
                present[source, check].user_stack = stack(line)
            elif kind == "TENSOR_MATCH":
                raise NotStorable(f"{source.name} is no input")
            else:
                guard = Guard(
                    source, partial(check, **dict(options)) if options else check, user_stack=stack(line)
                )
                output.guards.add(guard, collect_debug_stack=False)
        output.guard_on_key_order.update(self.ordered)


def _guards_each_attribute(variable: Any) -> bool:
    """Of other objects that it knows by identity, such as a process group, Dynamo reads what it likes."""
    if not issubclass(type(variable), torch._dynamo.variables.UserDefinedObjectVariable):
        return False
    kind: Any = type(vars(variable).get("value"))
    is_plain = kind.__new__ is object.__new__ and not kind.__module__.startswith("torch.")
    return is_plain or issubclass(kind, torch.nn.Module)


def _users_line(guard: Guard) -> _Line | None:
    """Returns the line that Dynamo names when the guard fails."""
    boring = torch._dynamo.guards.uninteresting_files()
    places = (place for place in reversed(guard.user_stack or ()) if place.filename not in boring)
    return next(((place.filename, place.lineno or 0, place.name) for place in places), None)


def _with_inner_code(codes: Iterable[Any]) -> Iterator[CodeType]:
    for code in codes:
        if type(code) is CodeType:
            yield code
            yield from _with_inner_code(code.co_consts)
