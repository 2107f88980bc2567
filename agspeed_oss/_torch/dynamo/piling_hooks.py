"""Keeps one graph for a module that keeps getting the same forward hook. Dynamo guards on how many it has.

Transformers adds a hook to the embedding whenever checkpointing is switched on, and a trainer that evaluates
a reference model does that in every step.

If a hook's first repeat does nothing, the next starts from the same state, and so does nothing either. Their
number is then not guarded. Where other repeats pile up, the graph breaks.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from unittest import mock

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from agspeed_oss._torch.patches import Patch, torch_version

from .node_watch import break_graph

Hook = Callable[..., Any]

_EFFECTS = ("store_attr", "mutation", "register_hook")  # the methods through which Dynamo notes one

_first_counts = WeakIdKeyDictionary()  # by module


def break_at_piling_hooks(_tx: Any, fn: Any, _args: Any, _kwargs: Any) -> None:
    """A call handler. It sees to the repeats that will not be examined, as where other hooks lie between."""
    module = vars(fn.realize()).get("value")
    if isinstance(module, nn.Module) and (hooks := [*vars(module).get("_forward_hooks", {}).values()]):
        _first_counts.setdefault(module, len(hooks))
        if _has_runs(module) and not IDEMPOTENT.obstacle:
            hooks = [hook for hook, _ in _Runs(module)()]
        if len({getattr(hook, "__code__", id(hook)) for hook in hooks}) < len(hooks):
            _break_if_grown(module)


def _break_if_grown(module: Any) -> None:
    count = len(module._forward_hooks)
    if count > _first_counts.setdefault(module, count):
        break_graph("The same forward hook is added to a module again and again")


class _Runs:
    """Guards call this. It lists a module's hooks, each with how often it comes in a row."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.idempotent: set[int] = set()  # the positions of the runs that count as one hook

    def __call__(self) -> list[tuple[Hook, int]]:
        hooks = getattr(self.module(), "_forward_hooks", {})
        runs = ([*run] for _, run in itertools.groupby([*hooks.values()], _identity))
        return [(run[0], 1 if n in self.idempotent else len(run)) for n, run in enumerate(runs)]


def _has_runs(module: nn.Module) -> bool:
    """Dynamo also guards on how many hooks take keyword arguments, so those are left to it."""
    return any(count > 1 for _, count in _Runs(module)()) and not module._forward_hooks_with_kwargs


def _identity(hook: Any) -> object:
    """Two cells differ even if their contents do not, since either may be assigned."""
    if type(hook) is MethodType:
        return id(hook.__self__), id(hook.__func__)
    if type(hook) is not FunctionType:
        return id(hook)
    parts = hook.__code__, hook.__globals__, *(hook.__closure__ or ()), *(hook.__defaults__ or ())
    return [*map(id, parts)], {name: id(value) for name, value in (hook.__kwdefaults__ or {}).items()}


@dataclass
class _Call:
    """Dynamo is tracing this call of a module whose hooks repeat."""

    module: Any
    caller: Any
    runs: _Runs
    hooks: Any = None


_calls: list[_Call] = []


def _noting_calls(stock: Callable[..., Any]) -> Callable[..., Any]:
    def call_module(module: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if not (module.source and _has_runs(module.value)):
            return stock(module, tx, *args, **kwargs)
        _calls.append(_Call(module, tx, _Runs(module.value)))
        try:
            return stock(module, tx, *args, **kwargs)
        finally:
            _calls.pop()

    return call_module


def _guarding_runs(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Only the call's own reads are answered so. The user's code might count the hooks."""
    module_call = nn.Module._call_impl.__code__

    def get_attribute(module: Any, tx: Any, name: str, *more: Any, **named: Any) -> Any:
        if name == "_forward_hooks" and _calls and (call := _calls[-1]).module is module:
            is_own = tx is call.caller or tx.f_code in (module_call, *module_call.co_consts)
            if is_own and not tx.output.side_effects.has_pending_mutation_of_attr(module, name):
                if call.hooks is None:
                    call.hooks = _traced_hooks(call, tx)
                return call.hooks
        return stock(module, tx, name, *more, **named)

    return get_attribute


def _traced_hooks(call: _Call, tx: Any) -> Any:
    """Dynamo reads the guarded values when the trace has ended. By then we know which runs are idempotent."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import CallFunctionNoArgsSource, GetItemSource, GlobalSource
    from torch._dynamo.variables import ConstantVariable, ConstDictVariable, LambdaVariable, VariableTracker

    runs = CallFunctionNoArgsSource(GlobalSource(tx.output.install_global("__hooks", call.runs)))
    install_guard(call.module.source.make_guard(GuardBuilder.ID_MATCH))
    install_guard(runs.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    hooks = []
    for position, (value, count) in enumerate(call.runs()):
        run = GetItemSource(runs, position)
        install_guard(GetItemSource(run, 1).make_guard(GuardBuilder.EQUALS_MATCH))
        hook = VariableTracker.build(tx, value, GetItemSource(run, 0))
        first_repeat = LambdaVariable(partial(_trace_first_repeat, tx.output, call.runs, position, hook))
        hooks += [first_repeat if n == 1 else hook for n in range(count)]
    keys = map(ConstantVariable.create, call.module.value._forward_hooks)
    return ConstDictVariable(dict(zip(keys, hooks, strict=True)))


def _trace_first_repeat(output: Any, runs: _Runs, position: int, hook: Any, *args: Any) -> Any:
    """It does nothing if it adds no node and no message, changes no object, and leaves the result alone."""

    def recorded() -> tuple[int, int]:
        return len(output.graph.nodes), len(output.root_tx.debug_locals)

    before, effects = recorded(), output.side_effects
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(effects, name, wraps=getattr(effects, name)))
            for name in _EFFECTS
        ]
        result = hook.call_function(output.current_tx, [*args], {}).realize()
    is_none = result.is_python_constant() and result.as_python_constant() is None
    if (
        (is_none or result is args[-1].realize())
        and recorded() == before
        and not any(s.called for s in spies)
    ):
        runs.idempotent.add(position)
    else:
        _break_if_grown(runs.module())
    return result


_MODULE = "torch._dynamo.variables:UnspecializedNNModuleVariable"
_GETATTR = "tp_getattro_impl" if torch_version() >= (2, 14) else "var_getattr"
IDEMPOTENT = Patch(
    "idempotent hooks",
    loss="the graph breaks at a module that keeps getting the same forward hook, as in TRL's trainers",
    wraps={
        f"{_MODULE}.{_GETATTR}(self, tx, name)": _guarding_runs,
        f"{_MODULE}.call_function(self, tx)": _noting_calls,
    },
    needs=(
        "torch._dynamo.guards:install_guard",
        *(
            f"torch._dynamo.guards:GuardBuilder.{kind}"
            for kind in ("ID_MATCH", "EQUALS_MATCH", "SEQUENCE_LENGTH")
        ),
        "torch._dynamo.output_graph:OutputGraph.install_global(self, prefix, value)",
        *(f"torch._dynamo.side_effects:SideEffects.{name}" for name in _EFFECTS),
        "torch._dynamo.side_effects:SideEffects.has_pending_mutation_of_attr(self, item, name)",
        "torch._dynamo.source:CallFunctionNoArgsSource(base)",
        "torch._dynamo.source:GetItemSource(base, index)",
        "torch._dynamo.variables:ConstDictVariable(items)",
        "torch._dynamo.variables:LambdaVariable(fn)",
        "torch._dynamo.variables:VariableTracker.build(tx, value, source)",
    ),
)
