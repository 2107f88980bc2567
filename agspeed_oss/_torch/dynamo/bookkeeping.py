"""Code that keeps books around a model. Its values change in every step, so Dynamo must stay out of it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from agspeed_oss._torch.patches import Patch

_METRICS = ("torchmetrics", "tqdm", "wandb", "tensorboard")
_OTHER_BOOKKEEPERS = ("logging", "torch.optim", "torch.utils.tensorboard")
_FRAMEWORKS = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")
_CALLERS = "agspeed_oss._torch.dynamo.frames"


def is_bookkeeper(frame: Any) -> bool:
    return _belongs_to((*_METRICS, *_OTHER_BOOKKEEPERS), frame)


def is_framework(frame: Any) -> bool:
    """Unlike a bookkeeper, it may call back into the model. So may we, when a function calls `backward`."""
    return _belongs_to((*_FRAMEWORKS, "agspeed_oss"), frame) and not _belongs_to((_CALLERS,), frame)


def _skipping_metrics(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Inlined, a metric's counters would be guarded along with the whole model."""
    from torch._dynamo import trace_rules

    def check_file(filename: str | None, *args: Any, **kwargs: Any) -> Any:
        folders = PurePath(filename or "").parts
        installed = [folders[n + 1] for n, folder in enumerate(folders[:-1]) if folder.endswith("-packages")]
        if installed and installed[-1] in _METRICS:
            return trace_rules.SkipResult(True, "it keeps books")
        return stock(filename, *args, **kwargs)

    return check_file


NEVER_INLINED = Patch(
    "bookkeeping",
    loss="a metric or progress bar that is updated inside the model makes it recompile",
    wraps={"torch._dynamo.trace_rules:check_file(filename)": _skipping_metrics},
    needs=("torch._dynamo.trace_rules:SkipResult(skipped, reason)",),
)
OPTIMIZERS_UNCHANGED = Patch(
    "optimizers",
    loss="a function that reads an optimizer's `param_groups` may switch on `capturable` there",
    wraps={"torch._dynamo.variables.optimizer:OptimizerVariable._set_capturable": lambda _: lambda *_: None},
)


def _belongs_to(packages: tuple[str, ...], frame: Any) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)
