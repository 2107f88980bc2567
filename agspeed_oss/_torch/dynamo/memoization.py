"""Memoizes arithmetic on symbolic sizes, which fake tensors repeat many times. It changes no graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agspeed_oss._torch.patches import Patch

_NODE = "torch.fx.experimental.sym_node:SymNode"


def _memoized(stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Each fake tensor works out its extent and its contiguity anew, from the same few sizes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    results: dict[tuple[Any, ...], dict[str, Any]] = {}

    def operation(self: Any, other: Any) -> Any:
        kind = type(self)
        is_plain = type(other) is kind and type(self._hint) is int and type(other._hint) is int
        if not is_plain or get_proxy_mode():  # which records the operation
            return stock(self, other)
        key = self.shape_env, self.expr, self._hint, other.expr, other._hint
        if (known := results.get(key)) is None:
            known = results[key] = dict(vars(stock(self, other)))
        result = object.__new__(kind)  # tracing tells nodes apart by identity
        result.__dict__ = known.copy()
        return result

    return operation


ARITHMETIC = Patch(
    "arithmetic on sizes",
    loss="tracing takes longer with dynamic shapes",
    wraps={
        f"{_NODE}.{name}(self, other)": _memoized
        for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
    },
    needs=("torch.fx.experimental.proxy_tensor:get_proxy_mode", f"{_NODE}.expr"),
)
