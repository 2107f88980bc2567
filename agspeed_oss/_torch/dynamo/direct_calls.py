"""Calls what Dynamo made of a frame, without Dynamo.

Entering and leaving Dynamo's frame hook costs more than a small model's forward. A frame that became one
whole graph needs only its guards checked, and its new bytecode run.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from agspeed_oss._torch.patches import Patch

_CACHE_ENTRIES = Patch(
    "direct calls",
    loss="each call takes some 0.1 ms longer",
    needs=(
        "torch._dynamo.eval_frame:_debug_get_cache_entry_list(code)",
        "torch._dynamo.eval_frame:_stance",
        "torch._dynamo.guards:DeletedGuardManagerWrapper",
        "torch._C._dynamo.eval_frame:get_eval_frame_callback",
        "torch._C._dynamo.guards:RootGuardManager.check",
    ),
)


class DirectCalls:
    def __init__(self, captured: Callable[..., Any]) -> None:
        """`captured` is what `capture` returned. This holds the graphs that it has by now."""
        from torch._dynamo import eval_frame, guards

        self._runs: list[tuple[Any, Callable[..., Any], Callable[..., Any]]] = []
        if _CACHE_ENTRIES.obstacle:
            return
        caller = inspect.unwrap(captured)
        self._dynamo, self._hook = eval_frame, torch._C._dynamo.eval_frame.get_eval_frame_callback
        self._entries = partial(eval_frame._debug_get_cache_entry_list, caller.__code__)
        for entry in self._entries():
            if isinstance(manager := entry.guard_manager, guards.DeletedGuardManagerWrapper):
                continue
            names = entry.code.co_names
            graphs = [name for name in names if name.startswith("__compiled_fn")]
            if len(graphs) == 1 and not any(name.startswith("__resume") for name in names):
                (graph,) = graphs  # it is wrapped to keep the hook out, and there will be none
                scope = caller.__globals__ | {graph: inspect.unwrap(caller.__globals__[graph])}
                self._runs.append((manager, manager.root.check, FunctionType(entry.code, scope)))

    def find(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns what to call as `(function, *args, **kwargs)`, or None if no guards pass."""
        if self._runs and self._hook() is None and self._dynamo._stance.stance == "default":
            frame = {"function": function, "args": args, "kwargs": kwargs}
            for manager, check, run in self._runs:
                if self._still_holds(manager) and check(frame):
                    return run
        return None

    def _still_holds(self, manager: Any) -> bool:
        """Dynamo withdraws guards that know a dead object by its address. In 2.14, a field is quicker."""
        return getattr(manager, "cache_entry", None) is not None or any(
            entry.guard_manager is manager for entry in self._entries()
        )
