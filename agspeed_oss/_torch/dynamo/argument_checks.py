"""Traces the argument checks of `torch.distributions`, which Dynamo would switch off for the process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from .translator import function_of

_COMPLAINT = "but found invalid values"
# Newer versions of torch ask through the helper, whose frame does not say what is being checked.
_CHECKS = ("_is_all_true", "_all_true_or_runtime_assert")


@contextlib.contextmanager
def left_on() -> Iterator[None]:
    wanted = Distribution._validate_args
    try:
        yield
    finally:
        Distribution.set_default_validate_args(wanted)


def is_a_failed_argument_check(error: RuntimeError) -> bool:
    """An assertion in a graph raises a `RuntimeError`, where the distribution raises a `ValueError`."""
    return str(error).endswith(_COMPLAINT)


def _lazy_property_of_a_class(fn: Any, args: Any) -> Any:
    """Dynamo would guard this result of `getattr` as if it were the descriptor that gave it, and fail."""
    is_getattr = fn.is_python_constant() and fn.as_python_constant() is getattr
    if not (is_getattr and isinstance(owner := function_of(args[0]), type)):
        return None
    found = getattr(owner, args[1].as_python_constant(), None)
    return found if isinstance(found, lazy_property) else None


def assert_in_the_graph(tx: Any, fn: Any, args: Any, _kwargs: Any) -> Any:
    """A call handler that turns `if not torch._is_all_true(valid): raise` into an assertion in the graph."""
    if tx.f_globals.get("__name__") != Distribution.__module__:
        return None
    from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker

    if function_of(fn) is constraints.is_dependent:
        return ConstantVariable.create(issubclass(args[0].python_type(), type(constraints.dependent)))
    if found := _lazy_property_of_a_class(fn, args):
        return UserDefinedObjectVariable(found)
    if getattr(function_of(fn), "__name__", None) not in _CHECKS:
        return None
    name, kind = tx.symbolic_locals.get("param"), tx.symbolic_locals["self"].python_type().__name__
    what = f"parameter {name.as_python_constant()}" if name else "value argument"
    message = f"Expected {what} of distribution {kind} to satisfy its constraint, {_COMPLAINT}"
    valid = VariableTracker.build(tx, torch.all).call_function(tx, args[:1], {})
    tx.output.create_proxy("call_function", torch._assert_async, (valid.as_proxy(), message), {})
    return ConstantVariable.create(True)
