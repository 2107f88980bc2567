"""Gives a thread an RNG of its own, for runs that the user did not ask for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from agspeed_oss._torch.dynamo.generators import state_kept_in_a_copy


class _Thread(threading.local):
    generator: torch.Generator | None = None


_this_thread = _Thread()


@contextlib.contextmanager
def forked_rng() -> Iterator[None]:
    """The process's generator is never touched, so other threads may draw from it meanwhile.

    If the extension could not be built, it is saved and restored.
    """
    if not hasattr(torch.ops.agspeed, "draw_from"):
        with torch.random.fork_rng([]):
            yield
        return
    earlier = _this_thread.generator
    with state_kept_in_a_copy() as generator:
        try:
            _draw_from(generator)
            yield
        finally:
            _draw_from(earlier)


def _draw_from(generator: torch.Generator | None) -> None:
    _this_thread.generator = generator
    torch.ops.agspeed.draw_from(generator)
