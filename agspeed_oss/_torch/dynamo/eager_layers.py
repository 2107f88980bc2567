"""Lets Dynamo trace a layer of torch.nn that is called outside every graph, which it would silently skip.

Dynamo gives up a frame with a break in a loop, such as one over experts, and each that calls it in a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from traceback import FrameSummary
from types import CodeType
from typing import Any

from torch import nn

from agspeed_oss._torch.patches import Patch

_LAYERS = "torch.nn.modules."
MOST_GRAPHS = 32  # for one class, whose layers may all differ in their sizes


def _tracing_too(stock: Callable[..., bool], code: CodeType) -> Callable[..., bool]:
    return lambda skipped, *more, **named: skipped is not code and stock(skipped, *more, **named)


COMPILED_ALONE = Patch(
    "lone layers",
    loss="layers of torch.nn run eagerly around a graph break in a loop",
    wraps={"torch._dynamo.trace_rules:check(obj)": _tracing_too},
    settings={"torch._dynamo.config:recompile_limit": MOST_GRAPHS},
)


def layer_run_by(frame: Any) -> nn.Module | None:
    if frame.f_code.co_name != "forward" or not frame.f_globals.get("__name__", "").startswith(_LAYERS):
        return None
    layer = frame.f_locals.get("self")
    return None if isinstance(layer, nn.Identity) else layer


def broke_the_graph(layer: nn.Module, frame: Any, breaks: Iterable[FrameSummary]) -> bool:
    """Whether the graph breaks at this layer. If not, Dynamo has given up on the code around it."""
    lines = {(frame.f_code.co_filename, line) for *_, line in frame.f_code.co_lines()}
    has_hooks = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks
    is_sharded = getattr(layer, "_is_fsdp_managed_module", False)  # then its neighbours have hooks
    return bool(has_hooks or is_sharded) or any((place.filename, place.lineno) in lines for place in breaks)
