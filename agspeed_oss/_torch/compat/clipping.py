"""Lets torch's `clip_grad_norm_` see the gradients of all of a pipeline's stages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from agspeed_oss._torch.patches import Patch

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_NORM = Patch(
    "gradient norms",
    loss="a pipeline is refused",
    wraps=dict.fromkeys(
        ["torch.nn.utils.clip_grad:_get_total_norm(tensors, norm_type)", "torch.nn.utils:get_total_norm"],
        lambda stock, wrap: wrap(stock),
    ),
)
_for_good = contextlib.ExitStack()


def wrap_total_norm(wrap: Wrap) -> None:
    """Replaces torch's `get_total_norm` with `wrap` of it, for the rest of the process."""
    _for_good.close()
    _for_good.enter_context(_NORM.applied(wrap, required=True))
