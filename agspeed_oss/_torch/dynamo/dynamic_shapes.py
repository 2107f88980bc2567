"""Dynamo takes a size to be static until it has seen it change. That costs a compilation, unless we know."""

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
    def note(self, place: str, pattern: DynamicShape) -> None: ...


def _foreseen(stock: Callable[..., Any], foresight: ShapeHints) -> Callable[..., Any]:
    from torch._dynamo.pgo import auto_dynamic

    def process_automatic_dynamic(tx: Any, name: str, entry: Any, *more: Any, **named: Any) -> Any:
        is_scalar = type(entry.scalar) is int
        shape = (entry.scalar,) if is_scalar else entry.size
        if not isinstance(shape, tuple) or any(type(size) is not int for size in shape):
            return stock(tx, name, entry, *more, **named)
        code = tx.f_code  # our own callers are numbered
        place = (
            f"{code.co_filename}:{code.co_firstlineno} {re.sub(r'^forward_[0-9]+$', '', code.co_name)} {name}"
        )
        sizes = tuple(auto_dynamic if size is None else size for size in foresight.expect(place, shape))
        entry = replace(entry, scalar=sizes[0]) if is_scalar else replace(entry, size=sizes)
        merged = stock(tx, name, entry, *more, **named)
        found = (merged.scalar,) if is_scalar else merged.size
        if isinstance(found, tuple) and auto_dynamic in found:
            foresight.note(place, tuple(None if size is auto_dynamic else size for size in found))
        return merged

    return process_automatic_dynamic


HINTED = Patch(
    "sizes that vary",
    loss="each run compiles for its first sizes, and again when they change",
    wraps={"torch._dynamo.variables.builder:process_automatic_dynamic(tx, name, entry)": _foreseen},
    needs=("torch._dynamo.pgo:auto_dynamic", "torch._dynamo.pgo:FrameStateSizeEntry(scalar, size, stride)"),
)
