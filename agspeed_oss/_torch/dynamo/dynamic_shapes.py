"""Tells Dynamo which sizes are dynamic before it has seen them change, which saves a compilation."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from agspeed_oss._torch.patches import Patch

DynamicShape = tuple[int | None, ...]  # a shape, with None for each size that varies


class ShapeHints(Protocol):
    """A `place` names an input of a frame, alike in every process. An integer counts as a shape of one."""

    def expect(self, place: str, shape: tuple[int, ...]) -> DynamicShape: ...
    def note(self, place: str, shape: DynamicShape) -> None: ...


def _hinted(stock: Callable[..., Any], hints: ShapeHints) -> Callable[..., Any]:
    from torch._dynamo.pgo import auto_dynamic

    def process_automatic_dynamic(tx: Any, name: str, entry: Any, *more: Any, **named: Any) -> Any:
        is_scalar = type(entry.scalar) is int
        shape = (entry.scalar,) if is_scalar else entry.size
        if not isinstance(shape, tuple) or any(type(size) is not int for size in shape):
            return stock(tx, name, entry, *more, **named)
        code, function = tx.f_code, re.sub(r"^forward_[0-9]+$", "", tx.f_code.co_name)  # ours are numbered
        place = f"{code.co_filename}:{code.co_firstlineno} {function} {name}"
        sizes = tuple(auto_dynamic if size is None else size for size in hints.expect(place, shape))
        entry = replace(entry, scalar=sizes[0]) if is_scalar else replace(entry, size=sizes)
        merged = stock(tx, name, entry, *more, **named)
        found = (merged.scalar,) if is_scalar else merged.size
        if isinstance(found, tuple) and auto_dynamic in found:
            hints.note(place, tuple(None if size is auto_dynamic else size for size in found))
        return merged

    return process_automatic_dynamic


HINTED = Patch(
    "dynamic shapes",
    loss="each run compiles for its first sizes, and again when they change",
    wraps={"torch._dynamo.variables.builder:process_automatic_dynamic(tx, name, entry)": _hinted},
    needs=("torch._dynamo.pgo:auto_dynamic", "torch._dynamo.pgo:FrameStateSizeEntry(scalar, size, stride)"),
)
