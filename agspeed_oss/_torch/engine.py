"""Autograd's engine."""

from __future__ import annotations

import contextlib
import functools

import torch


@functools.cache
def keep_forkable() -> None:
    """Call this before the first fake tensor is made.

    The engine counts devices in its first run, starts a thread for each, and if there was any refuses to work
    in a forked child. On a machine without a GPU, a fake tensor mode invents eight.
    """
    if not torch.accelerator.is_available():
        with contextlib.suppress(RuntimeError), torch.inference_mode(False):  # it may be too late already
            torch.ones((), device="cpu", requires_grad=True).backward()
