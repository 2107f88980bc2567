"""Starts to compile the routines that a captured graph will need, which takes seconds, before tracing."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from agspeed_oss import _torch
from agspeed_oss._compiler.lower.layout import DTYPES
from agspeed_oss._support.cache import Cache

WORTH_PRECOMPILING_FROM = 1 << 14  # elements in the result; smaller calls may not get our routines at all

Start = Callable[..., None]

_STARTS: dict[tuple[Any, str], list[Start]] = defaultdict(list)


def precompiles(*functions: Any, on: str) -> Callable[[Start], Start]:
    """Register `start(dtype, cache, *args)` for calls in a Dynamo graph. A tensor is given as its shape.

    It begins to compile the call's likely candidates. A wrong guess only wastes a core's time.
    """

    def register(start: Start) -> Start:
        for function in functions:
            _STARTS[function, on].append(start)
        return start

    return register


def precompile_routines(module: GraphModule, cache: Cache) -> None:
    for node in _torch.nodes_in(module):
        result: Any = node.meta.get("example_value")
        if not _torch.is_plain_example(result) or result.dtype not in DTYPES:
            continue
        for start in _STARTS.get((node.target, result.device.type), ()):
            if math.prod(_shape_of(node)) >= WORTH_PRECOMPILING_FROM:
                start(DTYPES[result.dtype], cache, *map_arg(node.args, _shape_of))


def _shape_of(node: Node) -> Any:
    example: Any = node.meta.get("example_value")
    return tuple(map(_torch.example_size_of, example.shape)) if _torch.is_plain_example(example) else None
