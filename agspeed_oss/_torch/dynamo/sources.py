"""Reads Dynamo's sources, such as `L['function'].__self__.eps`, and sorts the kinds of guard on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

BY_IDENTITY = ("ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "FUNCTION_MATCH", "BUILTIN_MATCH", "CLOSURE_MATCH")
BY_VALUE = ("EQUALS_MATCH", "CONSTANT_MATCH", "CONSTANT_SUBCLASS_MATCH", "BOOL_MATCH", "NONE_MATCH")
# Their values never change, hold no other object, and are told apart by their `repr`.
LITERALS = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
LITERALS |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}


def fields_of(source: Any) -> tuple[Any, ...]:
    """Returns the arguments that make an equal source."""
    return tuple(getattr(source, field.name) for field in dataclasses.fields(source) if field.init)


def read(source: Any, value_of: Callable[[Any], Any], local_scope: Any, global_scope: Any) -> Any:
    """Returns the source's value in a frame. `value_of` gives that of its base."""
    if isinstance(source, torch._guards.ChainedSource):
        return _reader(source._name_template.format("base"))(value_of(source.base), local_scope, global_scope)
    return _reader(source.name)(None, local_scope, global_scope)


@cache
def _reader(expression: str) -> Callable[..., Any]:
    return eval(f"lambda base, L, G: {expression}", dict(torch._dynamo.guards._get_closure_vars()))
