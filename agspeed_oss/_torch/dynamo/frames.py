"""Runs a call under Dynamo with our patches, and lets the caller say which of its frames are traced."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss._torch.patches import Patch, Settings, refuse

from . import (
    argument_checks,
    assertions,
    bookkeeping,
    chunked_loops,
    compile_regions,
    dynamic_floats,
    dynamic_shapes,
    fake_impls,
    global_scopes,
    implied_guards,
    memoization,
    missing_guards,
    needless_breaks,
    needless_work,
    out_arguments,
    passed_along,
    piling_hooks,
    python_rng,
    side_effects,
    tensor_hooks,
    translator,
)
from .node_watch import COUNTDOWNS, WATCH, NodeWatch
from .repeats.calls import CAPTURED_ONCE
from .utils import exit_quietly

_FRAME_HOOK = Patch(
    "frame hook",
    loss="every model runs eagerly",
    needs=(
        "torch._dynamo.types:ConvertFrameReturn(frame_exec_strategy, apply_to_code, guarded_code)",
        "torch._dynamo.types:FrameExecStrategy",
        *(f"torch._dynamo.types:FrameAction.{action}" for action in ("DEFAULT", "SKIP", "RUN_ONLY")),
        "torch._dynamo.trace_rules:check",
        "torch._dynamo.utils:graph_break_reasons",
    ),
)
_CONFIG = "torch._dynamo.config"
_SETTINGS = Settings(
    "settings of Dynamo",
    {
        f"{_CONFIG}:skip_nnmodule_hook_guards": "every model runs eagerly",
        f"{_CONFIG}:skip_tensor_guards_with_matching_dict_tags": "every model runs eagerly",
        f"{_CONFIG}:fail_on_recompile_limit_hit": "only torch's log tells of the recompile limit",
        f"{_CONFIG}:record_runtime_overhead": "each call takes a few microseconds longer",
    },
)
# Without these, Dynamo may miss a new hook or an unfrozen parameter.
_ALL_GUARDS = {"skip_nnmodule_hook_guards": False, "skip_tensor_guards_with_matching_dict_tags": False}
_VITAL = (_FRAME_HOOK, missing_guards.MODULE_CALLS, global_scopes.OWN_GLOBALS, python_rng.LEFT_TO_PYTHON)
_WHILE_TRACING = (
    *_VITAL,
    tensor_hooks.REGISTERED_IN_PYTHON,
    missing_guards.ENVIRONMENT,
    missing_guards.CLASS_CONSTANTS,
    implied_guards.LEFT_OUT,
    side_effects.ASSIGNMENTS,
    needless_breaks.LOGGING,
    needless_breaks.UNOBSERVED_LEAVES,
    passed_along.UNGUARDED,
    piling_hooks.IDEMPOTENT,
    bookkeeping.OPTIMIZERS_UNCHANGED,
    dynamic_floats.DYNAMIC_FLOATS,
    fake_impls.EXAMPLE_VALUES,
    memoization.ARITHMETIC,
    needless_work.TEXTS,
    needless_work.NODES,
    needless_work.IMPORTS,
    CAPTURED_ONCE,
)
_CALL_HANDLERS = (
    argument_checks.assert_in_the_graph,
    python_rng.break_at_generators,
    assertions.compare_as_a_tensor,
    out_arguments.copy_to_strided_out,
    chunked_loops.guard_on_trip_count,
    compile_regions.inline_region,
    piling_hooks.break_at_piling_hooks,
)

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_caller_numbers = itertools.count()


def hooked(
    caller: Callable[..., Any],
    backend: Backend,
    admit: Callable[[Any, Callable[[], Any]], Any],
    on_recompile: Callable[[str], None],
) -> Callable[..., Any]:
    """Puts the caller under Dynamo's frame hook, or raises a `CompileError` if a vital patch does not fit.

    For each frame that no graph fits, `admit(frame, trace)` returns either `trace()` or `give_up(...)`.
    """
    for obstacle in *(patch.obstacle for patch in _VITAL), *map(_SETTINGS.gone.get, _ALL_GUARDS):
        refuse(obstacle)
    exit_quietly()
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    with argument_checks.left_on(), needless_work.IMPORTS.applied():
        context: Any = torch._dynamo.optimize(
            backend,
            guard_fail_fn=lambda failure: on_recompile(_plain_cause(failure.reason)),
            **({"isolate_recompiles": True} if can_isolate else {}),
        )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set
        return caller
    stock = context.callback
    context.callback = functools.wraps(stock)(lambda frame, *args: admit(frame, lambda: stock(frame, *args)))
    return context(caller)


@contextlib.contextmanager
def patched(
    watch: NodeWatch, hints: dynamic_shapes.ShapeHints, not_inlined: tuple[str, ...]
) -> Iterator[None]:
    """Applies our patches while Dynamo traces one frame."""
    with contextlib.ExitStack() as stack:
        for context in (
            _SETTINGS.set(fail_on_recompile_limit_hit=True, record_runtime_overhead=False, **_ALL_GUARDS),
            *(patch.applied() for patch in _WHILE_TRACING),
            translator.CALLS.applied(*_CALL_HANDLERS),
            bookkeeping.NEVER_INLINED.applied(not_inlined),
            dynamic_shapes.HINTED.applied(hints),
            WATCH.applied(watch),
            COUNTDOWNS.applied(watch),
        ):
            stack.enter_context(context)
        (log := logging.getLogger("torch._dynamo.variables.tensor")).addFilter(_is_no_advice)
        stack.callback(log.removeFilter, _is_no_advice)
        yield


def _is_no_advice(record: logging.LogRecord) -> bool:
    """Dynamo's advice on `item()` is meant for users of torch.compile."""
    return "capture_scalar_outputs" not in str(record.msg)


def is_skipped_by_dynamo(code: CodeType) -> bool:
    return torch._dynamo.trace_rules.check(code)


def is_the_recompile_limit(error: Exception) -> bool:
    return isinstance(error, getattr(torch._dynamo.exc, "FailOnRecompileLimitHit", ()))


def graph_breaks() -> list[Any]:
    """Returns Dynamo's growing list of graph breaks, each with its `reason` and `user_stack`."""
    return torch._dynamo.utils.graph_break_reasons


def give_up(action: str, *, for_good: bool, callees: str | None = None) -> Any:
    """Leaves a frame untraced. `action` and `callees` name members of Dynamo's `FrameAction`."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    strategy = FrameExecStrategy(getattr(FrameAction, action), getattr(FrameAction, callees or action))
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=for_good)


def new_caller() -> Callable[..., Any]:
    """Returns a `call(function, *args, **kwargs)` with a code object and globals of its own.

    Dynamo keeps graphs, recompile counts and seen sizes by code object, and skips torch.nn's. It stores what
    a graph refers to in the frame's globals.
    """

    def entry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"forward_{next(_caller_numbers)}")
    return FunctionType(code, {"__name__": __name__, "__builtins__": vars(builtins)})


def ends_the_frame(module: GraphModule) -> bool:
    return not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]


def _plain_cause(failed_guard: str) -> str:
    """Words a failed guard without Dynamo's numbering, or our caller at the root of every name."""
    first = next(iter(failed_guard.strip().splitlines()), "")
    first = re.sub(r"^[\d/]+: ", "", first).replace("function.__self__", "self")
    return re.sub(r"\s+", " ", first)
