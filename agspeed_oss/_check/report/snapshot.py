"""Defines the object that `report(model)` returns."""

from __future__ import annotations

import html
import os
from pathlib import Path
from typing import Any

from agspeed_oss._frontend.headline import gain, outcome
from agspeed_oss._support.record import Record

from . import page, text
from .facts import facts


class Report:
    """It is a snapshot. Print it as a table, `save` it as a page, or call `to_dict()` for everything."""

    def __init__(self, record: Record) -> None:
        self._model = record.name
        self._outcome = (
            f"{outcome(record)}; {gain(record)}" if record.tuning_done else "tuning is not done yet"
        )
        self._facts = facts(record)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain lists, dicts, strings and numbers, ready for JSON."""
        return self._facts

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no other file."""
        Path(path).write_text(self._page(), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return text.table(f"{self._model}: {self._outcome}", self._facts)

    def _repr_html_(self) -> str:
        """Puts the page in a frame, so that its styles and the notebook's stay apart."""
        style, content = "width:100%;height:640px;border:0", html.escape(self._page())
        return f'<iframe sandbox title="agspeed report" style="{style}" srcdoc="{content}"></iframe>'

    def _page(self) -> str:
        return page.render(self._model, self._outcome, self._facts)
