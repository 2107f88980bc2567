"""Measures one row: a workload in one precision, under every arm."""

import math
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy

from benchmarks.harness.arm import Arm
from benchmarks.harness.errors import ArmError, BenchmarkError
from benchmarks.harness.gradients import LARGEST_ERROR
from benchmarks.harness.results import Measurement, Row
from benchmarks.harness.settings import WARM_AFTER, Settings
from benchmarks.harness.trainer import Trainer


def measure(name: str, precision: str, settings: Settings) -> Iterator[Row]:
    """Yields the row each time that it grows. Arms that are still to come count as failed."""
    groups = [(arm,) for arm in settings.arms] if settings.one_by_one else [settings.arms]
    row = Row(name, precision, 0, {}, dict.fromkeys(settings.arms, "the run ended before it did"))
    with tempfile.TemporaryDirectory() as folder:
        for group in groups:
            yield (row := _extended(row, group, settings, Path(folder)))


def _extended(row: Row, group: tuple[str, ...], settings: Settings, folder: Path) -> Row:
    """Returns the row with these arms added, which are measured side by side."""
    name, precision, floor_ms, measured = row.workload, row.precision, row.floor_ms, dict(row.arms)
    failed = {arm: reason for arm, reason in row.failed.items() if arm not in group}

    def working() -> list[str]:
        return [arm for arm in group if arm not in failed]

    @contextmanager
    def dropping_on_failure(arm: str) -> Iterator[None]:
        try:
            yield
        except ArmError as error:
            if arm == "eager":
                raise BenchmarkError(f"workload {name} fails in eager {precision}: {error}") from None
            failed[arm] = str(error)

    with ExitStack() as processes:
        arms, warm_up, tuned = {}, {}, {}
        for arm in working():
            cache = folder / (WARM_AFTER[arm] if WARM_AFTER.get(arm) in [*measured, *arms] else arm)
            arms[arm] = processes.enter_context(closing(Arm(arm, name, precision, settings, cache)))
            with dropping_on_failure(arm):
                warm_up[arm] = arms[arm].call(Trainer.warm_up, settings.warmup)
                tuned[arm] = arms[arm].call(Trainer.tuned)

        # The arms take turns step by step, so that machine noise falls on all alike.
        times: dict[str, list[float]] = {arm: [] for arm in arms}
        for index in range(settings.warmup, settings.warmup + settings.steps):
            for arm in working():
                with dropping_on_failure(arm):
                    times[arm].append(arms[arm].call(Trainer.step, index))

        reference = folder / "reference.pt"
        for arm in working():
            with dropping_on_failure(arm):
                peak_mb = arms[arm].call(Trainer.peak_mb)  # before the check adds to it
                arms[arm].call(Trainer.require_replays)
                if arm == "eager":
                    arms[arm].call(Trainer.save_reference, reference)
                error = arms[arm].call(Trainer.gradient_error, reference)
                arms[arm].call(Trainer.require_kernels)
                median = statistics.median(times[arm])
                q1, q3 = numpy.quantile(times[arm], [0.25, 0.75]).tolist()
                measured[arm] = Measurement(
                    ms=median * 1e3,
                    q1_ms=q1 * 1e3,
                    q3_ms=q3 * 1e3,
                    worst_ms=max(times[arm]) * 1e3,
                    start_s=warm_up[arm] - settings.warmup * median,
                    peak_mb=peak_mb,
                    error=error if math.isfinite(error) else None,
                    tuned=tuned[arm],
                    valid=tuned[arm] and error <= LARGEST_ERROR,
                )
        if "eager" in group:
            with dropping_on_failure("eager"):
                floor_ms = arms["eager"].call(Trainer.floor_seconds) * 1e3
    return Row(name, precision, floor_ms, measured, failed)
