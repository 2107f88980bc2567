"""Makes a traced function read its own globals.

Dynamo finds them by the name of their module, and remembers the first module of each name. But a script that
is run again has a new `__main__`, and code that is given to `exec` may have no module at all.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from agspeed_oss._torch.patches import Patch

_TRACER = "torch._dynamo.symbolic_convert"


class _Scope:
    """Shows globals as attributes, so that Dynamo can read, guard and write them as it does a module's."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _current_module(name: str) -> Any:
    return sys.modules.get(name) or importlib.import_module(name)


def _are_a_modules(names: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(str(names.get("__name__"))), "__dict__", None) is names


def _source_by_identity(tx: Any, scope: object) -> Any:
    from torch._dynamo.source import GlobalSource

    tx.output.update_co_names(name := tx.output.install_global_by_id("___scope", scope))
    return GlobalSource(name)


def _keeping_earlier_aliases(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Earlier graphs may know another module by Dynamo's alias for this name.

    Where Dynamo is given the module too, as it may be from torch 2.16 on, it sees to that itself.
    """

    def import_source(tx: Any, module_name: str, *more: Any, **named: Any) -> Any:
        module, alias = sys.modules.get(module_name), f"__import_{module_name.replace('.', '_dot_')}"
        if more or named or module is None or tx.output.global_scope.get(alias, module) is module:
            return stock(tx, module_name, *more, **named)
        return _source_by_identity(tx, module)

    return import_source


def _also_without_a_module(stock: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder

    scopes: dict[int, _Scope] = {}

    def find_global(tx: Any, name: str) -> Any:
        if _are_a_modules(tx.f_globals):
            return stock(tx, name)
        scope = scopes.setdefault(id(tx.f_globals), _Scope(tx.f_globals))
        source = _source_by_identity(tx, scope)
        return scope, VariableBuilder(tx, source)(scope), AttrSource(source, name)

    return find_global


def _guarding_globals_too(stock: Callable[..., None]) -> Callable[..., None]:
    """Dynamo knows a function by its code, which `exec` may run again with other globals."""

    def guard_function(builder: Any, guard: Any) -> None:
        stock(builder, guard)
        function = builder.get(guard)
        if isinstance(function, FunctionType) and not _are_a_modules(function.__globals__):
            builder._guard_on_attribute(guard, "__globals__", type(builder).ID_MATCH)

    return guard_function


OWN_GLOBALS = Patch(
    "globals",
    loss="every model runs eagerly, since a script that is run again could read its first run's globals",
    wraps={
        f"{_TRACER}:_import_module(name)": lambda _: _current_module,
        f"{_TRACER}:InstructionTranslatorBase.import_source(self, module_name)": _keeping_earlier_aliases,
        f"{_TRACER}:InliningInstructionTranslator.get_globals_source_and_value(self, name)": (
            _also_without_a_module
        ),
        "torch._dynamo.guards:GuardBuilder.CLOSURE_MATCH(self, guard)": _guarding_globals_too,
    },
    needs=(
        "torch._dynamo.guards:GuardBuilder._guard_on_attribute(self, guard)",
        "torch._dynamo.output_graph:OutputGraph.install_global_by_id(self, prefix, value)",
        "torch._dynamo.output_graph:OutputGraph.update_co_names",
    ),
)
