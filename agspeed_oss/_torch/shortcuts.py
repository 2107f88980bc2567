"""Calls what Dynamo made of a frame, without Dynamo.

Entering and leaving Dynamo's frame hook costs more than a small model's forward. A frame that became one
whole graph needs only its guards checked, and its new bytecode run.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from .patches import Patch

_CACHE_ENTRIES = Patch(
    "shortcuts",
    loss="each call takes some 0.1 ms longer",
    needs=(
        "torch._dynamo.eval_frame:_debug_get_cache_entry_list(code)",
        "torch._dynamo.eval_frame:_stance",
        "torch._C._dynamo.eval_frame:get_eval_frame_callback",
        "torch._C._dynamo.guards:RootGuardManager.check",
    ),
)


class Shortcuts:
    def __init__(self, captured: Callable[..., Any]) -> None:
        """`captured` is what `capture` returned. This holds the graphs that it has by now."""
        from torch._dynamo import eval_frame

        self._entries: list[tuple[Any, Callable[..., Any], Callable[..., Any]]] = []
        if _CACHE_ENTRIES.obstacle:
            return
        caller = inspect.unwrap(captured)
        self._dynamo, self._hook = eval_frame, torch._C._dynamo.eval_frame.get_eval_frame_callback
        for entry in eval_frame._debug_get_cache_entry_list(caller.__code__):
            names, guards = entry.code.co_names, entry.guard_manager
            graphs = [name for name in names if name.startswith("__compiled_fn")]
            is_whole = len(graphs) == 1 and not any(name.startswith("__resume") for name in names)
            if is_whole and getattr(guards, "cache_entry", None) is not None:
                (graph,) = graphs  # it is wrapped to keep the hook out, and there will be none
                scope = caller.__globals__ | {graph: inspect.unwrap(caller.__globals__[graph])}
                self._entries.append((guards, guards.root.check, FunctionType(entry.code, scope)))

    def find(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to call as `(function, *args, **kwargs)`, or None."""
        if self._entries and self._hook() is None and self._dynamo._stance.stance == "default":
            frame = {"function": function, "args": args, "kwargs": kwargs}
            for guards, check, run in self._entries:
                if guards.cache_entry is not None and check(frame):  # Dynamo drops an entry by clearing that
                    return run
        return None
