"""Keeps a module eager inside checkpoints for as long as one that ran it eagerly may still recompute.

A recomputation must save the tensors that its forward saved, and a module may get its entry between the two.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from agspeed_oss import _torch
from agspeed_oss._torch.compat import engine

# A checkpoint has a hook of its own, which lives for as long as any tensor that it saved.
_seen_in_searches = WeakSet[Callable[..., Any]]()


def note_eager_layer() -> None:
    _note_hook_in(_seen_in_searches)


class EagerCheckpoints:
    """Each entry has one. Once the last of its checkpoints has died, the entry is free for good."""

    def __init__(self) -> None:
        self._hooks = _seen_in_searches.copy()
        self._has_run_forward = self.are_over = False

    def hold_back_this_call(self) -> bool:
        self._has_run_forward |= not engine.backward_is_running()
        self.are_over = self._has_run_forward and not self._hooks
        if self.are_over or not _torch.saved_tensor_hooks_are_active():
            return False
        _note_hook_in(self._hooks)
        return True


def _note_hook_in(hooks: WeakSet[Callable[..., Any]]) -> None:
    with contextlib.suppress(TypeError):  # there is none, or it is a builtin and so recomputes nothing
        hooks.add(_torch.unpack_hook())
