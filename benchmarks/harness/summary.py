"""Compares agspeed_oss with eager and the best other arm, over the workloads of one precision."""

import math
import statistics

from benchmarks.harness.results import Row
from benchmarks.harness.settings import PEERS


def lead_over_peers(row: Row) -> float | None:
    """Plain eager sometimes beats them all, and is then the one to lead."""
    times = [row.arms[arm].ms for arm in PEERS if row.counts(arm)]
    return min(row.arms["eager"].ms, *times) / row.arms["agspeed"].ms if times else None


def payback_steps(row: Row) -> float:
    """Returns the number of steps from a cold cache after which we are ahead of eager's wall clock."""
    ours, eager = row.arms["agspeed"], row.arms["eager"]
    gain = (eager.ms - ours.ms) / 1e3
    return max((ours.start_s - max(eager.start_s, 0)) / gain, 1) if gain > 0 else math.inf


def standing(rows: list[Row]) -> str | None:
    if not all(row.counts("agspeed") for row in rows):
        return None
    parts, leads = [], [lead for row in rows if (lead := lead_over_peers(row))]
    if len(leads) == len(rows):
        parts.append(f"{statistics.geometric_mean(leads):.2f}x the best peer (least {min(leads):.2f}x)")
    steps = [payback_steps(row) for row in rows]
    if max(steps) == math.inf:
        return ", ".join([*parts, "does not always pay back"])
    return ", ".join([*parts, f"pays back in {statistics.geometric_mean(steps):.0f} steps"])
