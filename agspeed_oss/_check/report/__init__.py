"""Tells the user what was done to a model: `facts` gathers it, and `text` and `page` show it."""

from collections.abc import Callable
from typing import Any

from agspeed_oss._frontend.optimize import record_of

from .snapshot import Report


def report(model: Callable[..., Any]) -> Report:
    """Says what has been done so far to a model or function that was given to `optimize`."""
    return Report(record_of(model))
