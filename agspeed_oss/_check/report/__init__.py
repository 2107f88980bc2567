"""Tells the user what was done to a model: `facts` gathers it, and `text` and `page` show it."""

from collections.abc import Callable
from typing import Any

from agspeed_oss._frontend.everything import record_of_all
from agspeed_oss._frontend.optimize import record_of

from .snapshot import Report


def report(model: Callable[..., Any] | None = None) -> Report:
    """Says what has been done so far to an optimized model, or else to all that `optimize_all` found."""
    return Report(record_of_all() if model is None else record_of(model))
