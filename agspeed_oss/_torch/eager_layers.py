"""Layers of torch.nn that run outside every graph. Dynamo passes over their frames without a word."""

from __future__ import annotations

from collections.abc import Iterable
from traceback import FrameSummary
from typing import Any

from torch import nn


def layer_run_by(frame: Any) -> nn.Module | None:
    if frame.f_code.co_name != "forward" or not frame.f_globals.get("__name__", "").startswith(
        "torch.nn.modules."
    ):
        return None
    layer = frame.f_locals.get("self")
    return None if isinstance(layer, nn.Sequential | nn.Identity) else layer


def broke_the_graph(layer: nn.Module, frame: Any, breaks: Iterable[FrameSummary]) -> bool:
    """If not, the layer could have been compiled, and Dynamo has given up on the code around it."""
    lines = {(frame.f_code.co_filename, line) for *_, line in frame.f_code.co_lines()}
    has_hooks = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks
    is_sharded = getattr(layer, "_is_fsdp_managed_module", False)  # then its neighbours have hooks
    return bool(has_hooks or is_sharded) or any((place.filename, place.lineno) in lines for place in breaks)
