"""Spares Dynamo work that no guard needs, of which a deep model has thousands. It changes no guard."""

from __future__ import annotations

from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

from agspeed_oss._torch.patches import Patch


def _once_for_each_line(stock: Callable[..., str]) -> Callable[..., str]:
    texts: dict[tuple[Any, ...], str] = {}

    def format_frame(frame: FrameSummary, **options: Any) -> str:
        if (key := (frame.filename, frame.lineno, frame.name, *options.items())) not in texts:
            texts[key] = stock(frame, **options)
        return texts[key]

    return format_frame


SPARED = Patch(
    "guard building",
    loss="a model starts a little later",
    wraps={
        "torch._dynamo.guards:format_frame(frame)": _once_for_each_line,
        # It flushes the processor's caches to time the guards, for a log.
        "torch._dynamo.guards:profile_guard_manager": lambda _: lambda *_: 0.0,
    },
)
