"""`torch.distributions` checks its arguments. Dynamo switches that off for the process; we trace it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from agspeed_oss._torch.patches import Patch

from .translator import CALL_FUNCTION, function_of

_COMPLAINT = "but found invalid values"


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


def _asserting(stock: Callable[..., None]) -> Callable[..., None]:
    """`if not torch._is_all_true(valid): raise` becomes an assertion in the graph."""
    from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker

    # Newer versions ask through a helper, whose frame does not say what is being checked.
    judge = getattr(torch.distributions.distribution, "_all_true_or_runtime_assert", torch._is_all_true)

    def call(tx: Any, fn: Any, args: Any, kwargs: Any) -> None:
        if tx.f_globals.get("__name__") != Distribution.__module__:
            return stock(tx, fn, args, kwargs)
        if function_of(fn) is constraints.is_dependent:
            return tx.push(ConstantVariable.create(issubclass(args[0].python_type(), constraints._Dependent)))
        if found := _lazy_property_of_a_class(fn, args):
            return tx.push(UserDefinedObjectVariable(found))
        if function_of(fn) is not judge:
            return stock(tx, fn, args, kwargs)
        name, kind = tx.symbolic_locals.get("param"), tx.symbolic_locals["self"].python_type().__name__
        what = f"parameter {name.as_python_constant()}" if name else "value argument"
        message = f"Expected {what} of distribution {kind} to satisfy its constraint, {_COMPLAINT}"
        valid = VariableTracker.build(tx, torch.all).call_function(tx, args[:1], {})
        tx.output.create_proxy("call_function", torch._assert_async, (valid.as_proxy(), message), {})
        return tx.push(ConstantVariable.create(True))

    return call


KEPT_AS_CHECKS = Patch(
    "argument checks",
    loss="the graph breaks at each argument check of `torch.distributions`",
    wraps={CALL_FUNCTION: _asserting},
    needs=("torch:_is_all_true", "torch.distributions.constraints:_Dependent"),
)
