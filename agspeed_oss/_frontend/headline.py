"""Sums up what was compiled and what it gains, for the log and the report."""

import math

from agspeed_oss._support.record import Record
from agspeed_oss._support.routes import Route


def outcome(record: Record) -> str:
    kernels = sum(len(program.kernels) for program in record.programs_in_use)
    eager = sum(graph.eager_because is not None for graph in record.graphs)
    text = f"{kernels} kernels in {len(record.graphs)} graph" + "s" * (len(record.graphs) != 1)
    text += f" ({eager} left to eager)" * bool(eager)
    if uncaptured := record.eager_layers | record.fallbacks.keys() - {graph.name for graph in record.graphs}:
        text += f"; not compiled: {', '.join(sorted(uncaptured))}"
    return text + "; second derivatives run in eager" * any(g.count(Route.RERUN) for g in record.graphs)


def gain(record: Record) -> str:
    """Estimates the gain in a real step, in which only the compiled graphs are any faster than in eager."""
    if not (step := record.typical_step):
        return "no step has been timed yet" if record.programs_in_use else "all of it runs eagerly"
    is_whole = any(lap.graph and lap.graph.is_a_step for lap in step.laps)
    text = f"{'the step takes' if is_whole else 'forward and backward take'} {step.seconds * 1e3:.4g} ms"
    text += f", {step.compiled_share:.0%} of it compiled"
    if (in_eager := step.seconds_in_eager) is None:
        return f"{text}; not every graph was timed against eager, so the gain is unknown"
    text += f", at about {in_eager / step.seconds:.2f}x eager's speed"
    if in_eager > step.seconds:
        steps = math.ceil(record.start_up_seconds / (in_eager - step.seconds))
        text += f"; the {record.start_up_seconds:.1f} s of start-up pay back in about {steps} steps"
    return text
