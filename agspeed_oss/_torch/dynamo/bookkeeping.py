"""Keeps Dynamo from inlining metrics, and from changing an optimizer that it meets, or its parameters."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from agspeed_oss._torch.patches import Patch


def _skipping(stock: Callable[..., Any], packages: tuple[str, ...]) -> Callable[..., Any]:
    """Inlined, a metric's counters would be guarded along with the whole model."""
    from torch._dynamo import trace_rules

    def check_file(filename: str | None, *args: Any, **kwargs: Any) -> Any:
        folders = PurePath(filename or "").parts
        installed = [folders[n + 1] for n, folder in enumerate(folders[:-1]) if folder.endswith("-packages")]
        if installed and installed[-1] in packages:
            return trace_rules.SkipResult(True, "it keeps books")
        return stock(filename, *args, **kwargs)

    return check_file


def _never_an_attribute(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Dynamo marks an optimizer's parameters as "guarded", which makes them attributes of a graph."""
    return lambda tensor: stock(tensor) and "unguarded"


NEVER_INLINED = Patch(
    "bookkeeping",
    loss="a metric or progress bar that is updated inside the model makes it recompile",
    wraps={"torch._dynamo.trace_rules:check_file(filename)": _skipping},
    needs=("torch._dynamo.trace_rules:SkipResult(skipped, reason)",),
)
OPTIMIZERS_UNCHANGED = Patch(
    "optimizers",
    loss="a function that reads an optimizer's `param_groups` may switch on `capturable` there, and its "
    "unusual backward passes may raise",
    wraps={
        "torch._dynamo.variables.optimizer:OptimizerVariable._set_capturable": lambda _: lambda *_: None,
        "torch._dynamo.variables.builder:get_static_address_type": _never_an_attribute,
    },
)
