"""Renders the report as lines of text."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

from agspeed_oss._support.routes import Route

KERNELS_SHOWN = 12
OPS_SHOWN = 8
LEAST_SHARE_SHOWN = 0.05


def table(headline: str, facts: dict[str, Any]) -> str:
    lines = [headline]
    for graph in facts["graphs"]:
        if graph["eager_seconds"]:
            before, after = milliseconds(graph["eager_seconds"]), milliseconds(graph["seconds"])
            lines.append(f"{graph['name']}: {before} ms in eager, {after} ms compiled")
        if graph["replayed"]:
            lines.append(f"{graph['name']}: replayed as CUDA graphs, {graph['replays']} launches so far")
    rows = [
        (
            k["name"],
            k["direction"],
            k["backend"],
            k["launches"],
            milliseconds(k["seconds"]),
            _first(k["lines"]),
        )
        for k in by_weight(facts["kernels"])
    ]
    if rows:
        lines += _aligned([("kernel", "pass", "backend", "launches", "ms", "from"), *rows[:KERNELS_SHOWN]])
    if len(rows) > KERNELS_SHOWN:
        lines.append(f"  ... and {len(rows) - KERNELS_SHOWN} more")
    calls = ", ".join(f"{call['op']} x{call['calls']}" for call in facts["library_calls"])
    lines.append(f"library calls: {calls or 'none'}")
    if left := left_to_aten(facts):
        lines.append(f"left to ATen: {sum(share for _, share in left):.1%} of the compiled graphs' time")
        lines += _aligned([(op, f"{share:5.1%}") for op, share in left[:OPS_SHOWN]])
    if len(left) > OPS_SHOWN:
        lines.append(f"  ... and {len(left) - OPS_SHOWN} more")
    lines += [": ".join(finding) for finding in findings(facts)]
    choices = facts["tuning"]["choices"]
    changed = sum(choice["winner"] != choice["candidates"][0] for choice in choices)
    return "\n".join([*lines, f"tuning: {len(choices)} choices, {changed} of them against the default"])


def findings(facts: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Lists what the user could change, each with its kind, its place and its cause."""
    return [
        *(
            (f"{found['share']:.0%} of the time is eager", found["location"] or "outside", found["reason"])
            for found in facts["eager_time"]
            if found["share"] >= LEAST_SHARE_SHOWN
        ),
        *(("fallback", found["op"], found["reason"]) for found in facts["fallbacks"]),
        *(
            ("eager", f"{found['calls']} of the calls of {found['of']}", found["reason"])
            for found in facts["routes"]
            if found["route"] == Route.EAGER
        ),
        *(
            ("no CUDA graph", graph["name"], graph["not_replayed_because"])
            for graph in facts["graphs"]
            if graph["not_replayed_because"]
        ),
        *(("graph break", str(found["location"]), found["reason"]) for found in facts["graph_breaks"]),
        *(
            ("recompile", str(graph["location"]), graph["recompiled_because"])
            for graph in facts["graphs"]
            if graph["recompiled_because"]
        ),
    ]


def left_to_aten(facts: dict[str, Any]) -> list[tuple[str, float]]:
    """Lists each op with its share of the time, the largest first."""
    shares = [(call["op"], call["aten_share"]) for call in facts["library_calls"] if call["aten_share"]]
    return sorted(shares, key=lambda each: -each[1])


def by_weight(kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(kernels, key=lambda k: (k["seconds"] or 0, k["launches"] * len(k["ops"])), reverse=True)


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f}"


def _first(places: list[str]) -> str:
    return PurePath(places[0]).name + f" +{len(places) - 1}" * (len(places) > 1) if places else ""


def _aligned(rows: list[tuple[Any, ...]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  " + "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
