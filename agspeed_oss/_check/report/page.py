"""Renders the report as one HTML page. The template escapes every value."""

from __future__ import annotations

import linecache
from collections import defaultdict
from pathlib import Path
from typing import Any

from . import text

BARS = 14


def render(model: str, outcome: str, facts: dict[str, Any]) -> str:
    import jinja2  # only a page needs it

    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters.update(ms=text.milliseconds, code=_code_at)
    return templates.from_string(Path(__file__).with_name("page.html").read_text()).render(
        facts,
        model=model,
        outcome=outcome,
        bars=_bars(facts),
        left_to_aten=text.left_to_aten(facts),
        findings=text.findings(facts),
        kernels=text.by_weight(facts["kernels"]),
    )


def _bars(facts: dict[str, Any]) -> list[tuple[str, str, float]]:
    """Returns the longest items by name, kind and seconds, and then the rest of each kind."""
    seconds = defaultdict[tuple[str, str], float](float)
    for kind, key, items in ("kernel", "name", facts["kernels"]), ("library", "op", facts["library_calls"]):
        for item in items:
            seconds[item[key], kind] += item["seconds"] or 0
    ranked = sorted(((*item, time) for item, time in seconds.items() if time), key=lambda bar: -bar[2])
    rest = [
        (f"other {label}", kind, sum(bar[2] for bar in ranked[BARS:] if bar[1] == kind))
        for label, kind in (("kernels", "kernel"), ("library calls", "library"))
    ]
    return ranked[:BARS] + [bar for bar in rest if bar[2]]


def _code_at(place: str) -> str:
    file, _, line = place.rpartition(":")
    return linecache.getline(file, int(line)).strip()
