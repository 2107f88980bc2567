"""Random numbers for runs that the user did not ask for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from agspeed_oss._torch.generators import state_kept_in_a_copy


class _Thread(threading.local):
    generator: torch.Generator | None = None


_this_thread = _Thread()


@contextlib.contextmanager
def private_draws(gpus: Sequence[torch.device]) -> Iterator[None]:
    """This thread draws the numbers that it would have drawn, and the process's generators end as they were.

    The CPU's is never touched, so other threads may draw from it meanwhile. A GPU's dropout takes no
    generator, so there it is saved and restored. So is the CPU's, if the extension could not be built.
    """
    if not hasattr(torch.ops.agspeed, "draw_from"):
        with torch.random.fork_rng(gpus):
            yield
        return
    earlier = _this_thread.generator
    with state_kept_in_a_copy() as generator, torch.random.fork_rng(gpus):
        try:
            _draw_from(generator)
            yield
        finally:
            _draw_from(earlier)


def _draw_from(generator: torch.Generator | None) -> None:
    _this_thread.generator = generator
    torch.ops.agspeed.draw_from(generator)
