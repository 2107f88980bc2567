"""Prints the results as a Markdown table, aligned to read in a terminal too."""

from benchmarks.harness.results import Results, Row, mean_speedup
from benchmarks.harness.summary import standing

_LABELS = ("workload", "precision", "arm")
_FIGURES = ("step ms", "quartiles", "worst", "speed-up", "start s", "peak MB", "error", "floor ms")

# Keyed by Measurement.tuned.
_WHY_VOID = {
    True: "its gradients differ from eager's (or the workload's data is not seeded)",
    False: "autotuning had not ended after the warm-up",
    None: "its gradients differ from eager's, or autotuning had not ended",
}


def render(results: Results) -> str:
    lines = [[*_LABELS, *_FIGURES], *(_cells(row, arm) for row in results.rows for arm in row.arms)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = "<" * len(_LABELS) + ">" * len(_FIGURES)
    columns = list(zip(sides, widths, strict=True))
    lines.insert(1, ["-" * width if side == "<" else "-" * (width - 1) + ":" for side, width in columns])
    layout = "| " + " | ".join(f"{{:{side}{width}}}" for side, width in columns) + " |"
    table = "\n".join(layout.format(*line) for line in lines)
    return "\n\n".join(filter(None, [results.caption, table, _means(results), _problems(results)]))


def _cells(row: Row, arm: str) -> list[str]:
    found, first = row.arms[arm], arm == next(iter(row.arms))
    return [
        row.workload if first else "",
        row.precision if first else "",
        arm,
        f"{found.ms:.1f}",
        "-" if found.q1_ms is None or found.q3_ms is None else f"{found.q1_ms:.1f}-{found.q3_ms:.1f}",
        f"{found.worst_ms:.1f}",
        f"{row.speedup(arm):.2f}x" if found.valid else "VOID",
        f"{max(found.start_s, 0):.1f}",
        f"{found.peak_mb:.0f}",
        "nan" if found.error is None else f"{found.error:.1f}",
        f"{row.floor_ms:.1f}" if first else "",
    ]


def _means(results: Results) -> str:
    lines = []
    for precision, rows in results.by_precision().items():
        means = {arm: mean_speedup(rows, arm) for arm in results.arms if arm != "eager"}
        if means:
            listed = ", ".join(f"{arm} {mean:.2f}x" if mean else f"{arm} void" for arm, mean in means.items())
            lines.append(f"{precision} geometric mean over eager: {listed}")
        if ours := standing(rows):
            lines.append(f"{precision} agspeed: {ours}")
    return "\n".join(lines)


def _problems(results: Results) -> str:
    lines = []
    for row in results.rows:
        where = f"{row.workload} {row.precision}"
        lines += [f"{where}: {arm} FAILED: {reason}" for arm, reason in row.failed.items()]
        lines += [f"{where}: {arm} VOID: {_WHY_VOID[m.tuned]}" for arm, m in row.arms.items() if not m.valid]
    return "\n".join(lines)
