"""Pickles plain data, and names for modules, classes and functions. It refuses everything else."""

from __future__ import annotations

import enum
import io
import logging
import pickle
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from agspeed_oss._torch.compat.pickling import OPS, Name, NotStorable, find, name_of
from agspeed_oss._torch.dynamo.sources import fields_of

_NAMED = (type, FunctionType, BuiltinFunctionType, MethodDescriptorType)
_VALUES = (slice, range, complex, type(...), type(NotImplemented), enum.Enum, logging.Logger)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
# Their objects make up a capture, and their versions stand for their code.
_OUR_MATERIAL = (
    *(__package__, "agspeed_oss._torch.compat", "torch._guards", "torch._dynamo.source"),
    *("torch.fx.immutable_collections", "torch.return_types", "torch.utils._sympy", "sympy", "mpmath"),
)


def dumps(value: object) -> tuple[bytes, list[Name]]:
    """Also returns the names in the pickle. Another process may have bound them to something else."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(value)
    return stream.getvalue(), pickler.names


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.names: list[Name] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch._guards.Source):  # torch 2.11 pickles some with too many arguments
            return type(value), fields_of(value)
        if isinstance(value, (*_NAMED, ModuleType, *OPS)):
            if isinstance(value, _NAMED) and str(getattr(value, "__module__", "")).startswith(_OUR_MATERIAL):
                return NotImplemented
            if value in (type(...), type(NotImplemented), type(None)):
                return NotImplemented
            if (name := name_of(value)) is None:
                raise NotStorable(f"{value} has no name")
            self.names.append(name)
            return find, name
        if isinstance(value, _VALUES + _TORCH_VALUES) or type(value).__module__.startswith(_OUR_MATERIAL):
            return NotImplemented
        raise NotStorable(f"it holds a {type(value).__name__}")
