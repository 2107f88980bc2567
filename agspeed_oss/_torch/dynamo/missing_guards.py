"""Guards the state that eager reads in each call, and that Dynamo would read only while it traces."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

from agspeed_oss._torch.patches import Patch

_VARIABLES = "torch._dynamo.variables"
_GLOBAL_HOOKS = ("forward", "forward_pre", "backward", "backward_pre")


def _guard(source: Any, kind: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    install_guard(source.make_guard(getattr(GuardBuilder, kind)))


def _guarding_what_a_call_runs(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Calling a module runs the hooks for all modules, and methods that a script may replace in the class."""
    from torch._dynamo.source import AttrSource, TypeSource

    guarded: set[tuple[Any, type]] = set()

    def call_module(module: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if (key := (tx.output.root_tracer, kind := type(module.value))) not in guarded:
            for name in _GLOBAL_HOOKS:
                hooks = AttrSource(tx.import_source(torch.nn.Module.__module__), f"_global_{name}_hooks")
                _guard(hooks, "SEQUENCE_LENGTH")
            # A lazy module changes its class in this call.
            if module.source and not isinstance(module.value, torch.nn.modules.lazy.LazyModuleMixin):
                guarded.add(key)
                for name in "forward", "__call__":
                    if isinstance(getattr(kind, name, None), FunctionType):
                        _guard(AttrSource(TypeSource(module.source), name), "CLOSURE_MATCH")
        return stock(module, tx, *args, **kwargs)

    return call_module


def _guarding_absent_keys(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The traced code may catch the `KeyError`, as `os.environ.get` does."""

    def look_up(mapping: Any, tx: Any, key: Any) -> Any:
        try:
            return stock(mapping, tx, key)
        except torch._dynamo.exc.ObservedKeyError:
            mapping.call_method(tx, "__contains__", [key], {})  # which guards the answer
            raise

    return look_up


def _guarding_tensor_methods(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A script may choose its activation as `torch.Tensor.relu`."""

    def wrap(builder: Any, value: Any) -> Any:
        if (
            type(value) in (MethodDescriptorType, WrapperDescriptorType)
            and value.__objclass__ is torch._C.TensorBase
        ):
            _guard(builder.source, "ID_MATCH")
        return stock(builder, value)

    return wrap


def _guarding_class_constants(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A script may keep its settings in a class, and assign `Config.scale` as it goes."""
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import ConstantVariable, VariableTracker

    def get_attribute(kind: Any, tx: Any, name: str) -> Any:
        value = inspect.getattr_static(kind.value, name, object())
        if kind.source and not name.startswith("__") and ConstantVariable.is_literal(value):
            return VariableTracker.build(tx, value, AttrSource(kind.source, name))
        return stock(kind, tx, name)

    return get_attribute


def _with_process_group(guarded: dict[Any, None]) -> dict[Any, None]:
    """These functions take no argument, and Dynamo's guard calls them again."""
    return guarded | ({torch.distributed.is_initialized: None} if torch.distributed.is_available() else {})


MODULE_CALLS = Patch(
    "guards of module calls",
    loss="every model runs eagerly, since Dynamo may miss a global hook or a replaced `forward`",
    wraps={f"{_VARIABLES}:UnspecializedNNModuleVariable.call_function(self, tx)": _guarding_what_a_call_runs},
    needs=(
        "torch._dynamo.guards:install_guard",
        "torch._dynamo.guards:GuardBuilder.CLOSURE_MATCH",
        "torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH",
        "torch._dynamo.source:AttrSource(base, member)",
        "torch._dynamo.source:TypeSource(base)",
        *(f"torch.nn.modules.module:_global_{name}_hooks" for name in _GLOBAL_HOOKS),
    ),
)
ENVIRONMENT = Patch(
    "guards of the environment",
    loss="a model misses a change to the environment, a key, a method or the process group",
    wraps={
        f"{_VARIABLES}:ConstDictVariable.getitem_const_raise_exception_if_absent(self, tx, arg)": (
            _guarding_absent_keys
        ),
        # Dynamo guards no global of the standard library, and `os.getenv` reads one.
        "torch._dynamo.symbolic_convert:is_stdlib": lambda stock: (
            lambda module: module is not os and stock(module)
        ),
        f"{_VARIABLES}.builder:VariableBuilder._wrap(self, value)": _guarding_tensor_methods,
        f"{_VARIABLES}.torch:constant_fold_functions_need_guards": _with_process_group,
    },
    needs=("torch._dynamo.exc:ObservedKeyError",),
)
CLASS_CONSTANTS = Patch(
    "guards of class constants",
    loss="a model misses a change to a number or a string that it reads from a class",
    wraps={f"{_VARIABLES}:UserDefinedClassVariable.var_getattr(self, tx, name)": _guarding_class_constants},
    needs=(
        "torch._dynamo.source:AttrSource(base, member)",
        f"{_VARIABLES}:ConstantVariable.is_literal",
        f"{_VARIABLES}:VariableTracker.build(tx, value, source)",
    ),
    before=(2, 14),
)
