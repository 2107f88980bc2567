"""Sums up the gain in one line, for the log and the report."""

import math

from agspeed_oss._support.record import BENCHMARK_GIVES_UP_AT, Record
from agspeed_oss._support.routes import Route


def outcome(record: Record) -> str:
    kernels = sum(len(program.kernels) for program in record.programs_in_use)
    eager = sum(graph.eager_because is not None for graph in record.graphs)
    text = f"{kernels} kernels in {len(record.graphs)} graph" + "s" * (len(record.graphs) != 1)
    text += f" ({eager} left to eager)" * bool(eager)
    if uncaptured := record.eager_layers | record.fallbacks.keys() - {graph.name for graph in record.graphs}:
        text += f"; not compiled: {', '.join(sorted(uncaptured))}"
    text += "; second derivatives run in eager" * any(graph.count(Route.RERUN) for graph in record.graphs)
    if benchmarks := record.benchmarks:
        before, after = record.benchmarked_seconds
        # Eager is stopped once it is far behind.
        gain = (
            f"at least {BENCHMARK_GIVES_UP_AT}"
            if before >= BENCHMARK_GIVES_UP_AT * after
            else f"about {before / after:.2f}"
        )
        untimed = sum(not graph.is_for_evaluation for graph in record.graphs) - len(benchmarks)
        scope = (
            f"in the {len(benchmarks)} timed, "
            if untimed
            else "in the graphs, " * bool(uncaptured or record.graph_breaks)
        )
        what = "the step takes" if all(g.is_a_step for g in record.graphs) else "forward and backward take"
        text += f"; {scope}{what} {after * 1e3:.4g} ms, {gain}x eager's speed"
        if untimed:
            text += f"; {untimed} not timed, so the step's gain is unknown"
        elif before > after:
            steps = math.ceil(record.start_up_seconds / (before - after))
            text += f"; the {record.start_up_seconds:.1f} s of start-up pay back in about {steps} steps"
        return text
    timed = [(next(iter(c.seconds.values())) or 0, c.seconds[c.winner] or 0) for c in record.choices]
    saved = sum(max(default - best, 0) for default, best in timed)
    return (
        f"{text}; not timed against eager; {len(timed)} choices gain {saved * 1e3:.3g} ms on their defaults"
    )
