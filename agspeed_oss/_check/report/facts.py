"""Turns a record into plain data. These keys are public: see docs/usage.md."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from agspeed_oss._support.record import Choice, GraphRecord, ProgramRecord, Record, TimedStep
from agspeed_oss._support.routes import Route

_OUTSIDE = "it comes before the first graph or after the last, as a loss outside the model does", None


def facts(record: Record) -> dict[str, Any]:
    programs = record.programs_in_use
    library_calls = sum((program.library_calls for program in programs), Counter[str]())
    fallbacks = {op: reason for program in programs for op, reason in program.fallbacks.items()}
    fallbacks |= {g.name: g.error or g.eager_because.value for g in record.graphs if g.eager_because}
    fallbacks |= {
        f"second derivatives of {g.name}": _reruns(g) for g in record.graphs if g.count(Route.RERUN)
    }
    fallbacks |= dict.fromkeys(sorted(record.eager_layers), "the graph breaks at it, so it runs eagerly")
    seconds, in_aten = _seconds_by_name(programs), _seconds_by_name(programs, in_aten=True)
    total = sum(seconds.values())
    subjects: list[Record | GraphRecord] = [record, *record.graphs]
    step, nothing = record.typical_step, 0.0 if record.tuning_done and not programs else None
    return {
        "compiled_share": step.compiled_share if step else nothing,
        "eager_time": _eager_time(step) if step else [],
        "graphs": [_graph(graph) for graph in record.graphs],
        "kernels": [kernel for program in programs for kernel in _kernels(program)],
        "library_calls": [
            {
                "op": op,
                "calls": calls,
                "seconds": seconds.get(op),
                "aten_share": in_aten.get(op, 0.0) / total if seconds.get(op) else None,
            }
            for op, calls in library_calls.most_common()
        ],
        "fallbacks": [{"op": op, "reason": reason} for op, reason in (fallbacks | record.fallbacks).items()],
        "routes": [
            {"of": subject.name, "route": route.value, "reason": reason.value, "calls": calls}
            for subject in subjects
            for (route, reason), calls in subject.decisions.items()
        ],
        "graph_breaks": [
            {"reason": reason, "location": place} for reason, place in record.graph_breaks.values()
        ],
        "tuning": {"done": record.tuning_done, "choices": [_choice(choice) for choice in record.choices]},
    }


def _eager_time(step: TimedStep) -> list[dict[str, Any]]:
    """Ranks the stretches between compiled graphs, each by the graph break at which it begins."""
    shares = defaultdict[tuple[str, str | None], float](float)
    for lap in step.laps:
        if not lap.is_compiled:
            shares[(lap.graph and lap.graph.breaks_at) or _OUTSIDE] += lap.seconds() / (step.seconds or 1)
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return [{"location": place, "reason": why, "share": share} for (why, place), share in ranked]


def _reruns(graph: GraphRecord) -> str:
    return (
        "backward ran with create_graph=True, or after a write to a result, "
        f"so of {graph.calls} calls, {graph.count(Route.RERUN)} ran again in eager "
        f"and {graph.count(Route.FX_GRAPH)} went straight to eager"
    )


def _seconds_by_name(programs: list[ProgramRecord], in_aten: bool = False) -> dict[str, float]:
    totals = defaultdict[str, float](float)
    for program in programs:
        for name, seconds in program.aten_laps if in_aten else program.laps:
            totals[name] += seconds()
    return dict(totals)


def _kernels(program: ProgramRecord) -> list[dict[str, Any]]:
    seconds = _seconds_by_name([program])
    return [
        {
            **vars(kernel),
            "ops": list(kernel.ops),
            "lines": list(kernel.lines),
            "direction": program.direction,
            "seconds": seconds.get(kernel.name),
        }
        for kernel in program.kernels
    ]


def _graph(graph: GraphRecord) -> dict[str, Any]:
    timed = graph.benchmark.seconds if graph.benchmark else {}
    passes = {} if graph.eager_because else graph.plain_because
    plain_because = passes.get("forward") or passes.get("backward")
    return {
        "name": graph.name,
        "compiled": graph.eager_because is None and (graph.building_in_call is None or bool(graph.programs)),
        "gradient_rules": list(graph.gradient_rules),
        "replayed": not plain_because if passes else None,
        "replays": graph.replays,
        "not_replayed_because": plain_because,
        "location": graph.location,
        "recompiled_because": graph.recompiled_because,
        "eager_seconds": timed.get("eager"),
        "seconds": timed.get("compiled") or sum(_seconds_by_name(graph.programs).values()) or None,
    }


def _choice(choice: Choice) -> dict[str, Any]:
    times = list(choice.seconds.values())
    return {"name": choice.name, "candidates": list(choice.seconds), "times": times, "winner": choice.winner}
