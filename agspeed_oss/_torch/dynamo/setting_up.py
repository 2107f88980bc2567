"""Tells a frame that sets a module up in its first call, so that its graph would never be used again.

Such a frame finds that an attribute is missing, None or False, and fills it. A wrong answer costs only time.
"""

from __future__ import annotations

import dis
import inspect
from typing import Any

from torch import nn

from .utils import traced_frames

_MISSING = object()


def frame_sets_up(output: Any) -> bool:
    """Whether the frame that is being traced fills an empty attribute of a module, and is guarded on it."""
    effects = output.side_effects
    changed = [each for each in effects.id_to_variable.values() if each.source and effects.is_modified(each)]
    return any(_fills_an_attribute(each, output) or _fills_a_dict(each) for each in changed)


def break_is_in_a_set_up() -> bool:
    """Whether a function that leads to this graph break has found an attribute empty, and may fill it.

    The frames around it would stay broken for good, since Dynamo keeps no guard of a call that it gave up.
    """
    for tx in traced_frames():
        variables = [each.realize() for each in tx.symbolic_locals.values() if each.is_realized()]
        modules = [each for each in variables if _is_an_existing_module(each)]
        assigned = [each.argval for each in dis.get_instructions(tx.f_code) if each.opname == "STORE_ATTR"]
        asked_for = [each for each in tx.f_code.co_consts if isinstance(each, str) and each.isidentifier()]
        for module in modules:
            names = [name for name in assigned if _is_empty(_attribute(module.value, name))]
            names += [name for name in asked_for if _attribute(module.value, name, _MISSING) is _MISSING]
            if any(_is_guarded(module.source, name, tx.output) for name in names):
                return True
    return False


def _attribute(module: nn.Module, name: str, default: Any = None) -> Any:
    """It runs none of the user's code."""
    tables = (vars(module).get(kind, {}) for kind in ("_parameters", "_buffers", "_modules"))
    return inspect.getattr_static(
        module, name, next((table[name] for table in tables if name in table), default)
    )


def _fills_an_attribute(variable: Any, output: Any) -> bool:
    return _is_an_existing_module(variable) and any(
        _is_empty(_attribute(variable.value, name))
        and _fills(value)
        and _is_guarded(variable.source, name, output)
        for name, value in output.side_effects.store_attr_mutations.get(variable, {}).items()
    )


def _fills_a_dict(variable: Any) -> bool:
    """A module keeps its layers, its buffers and perhaps a cache in dicts, whose keys Dynamo guards."""
    if not (
        hasattr(variable, "original_items") and variable.source.guard_source.is_unspecialized_nn_module()
    ):
        return False
    pairs = zip(variable.original_items.values(), variable.items.values(), strict=False)
    return len(variable.items) > len(variable.original_items) or any(
        not _fills(before) and _fills(after) for before, after in pairs
    )


def _is_an_existing_module(variable: Any) -> bool:
    return bool(variable.source) and isinstance(vars(variable).get("value"), nn.Module)


def _is_empty(value: Any) -> bool:
    return value is None or value is False


def _fills(variable: Any) -> bool:
    from torch._dynamo.variables import ConstantVariable, DeletedVariable

    if not variable.is_realized():
        return not _is_empty(variable.peek_value())
    if type(variable := variable.realize()) is DeletedVariable:
        return False
    return not (isinstance(variable, ConstantVariable) and _is_empty(variable.value))


def _is_guarded(owner: Any, name: str, output: Any) -> bool:
    def is_about_it(guard: Any) -> bool:
        asks_for_it = getattr(guard.create_fn, "keywords", {}).get("attr") == name
        return guard.name == f"{owner.name}.{name}" or (asks_for_it and guard.name == owner.name)

    return any(map(is_about_it, output.guards))
