"""Holds the results of a run, and saves and loads them as JSON."""

import json
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from benchmarks.harness.errors import BenchmarkError


@dataclass(frozen=True)
class Measurement:
    """Holds the figures of one arm on one workload."""

    ms: float  # the median step
    worst_ms: float
    start_s: float  # what wrapping and warm-up took beyond the same number of median steps
    peak_mb: float
    error: float | None  # None when a gradient is not finite
    valid: bool
    tuned: bool | None = None
    q1_ms: float | None = None
    q3_ms: float | None = None


@dataclass(frozen=True)
class Row:
    workload: str
    precision: str
    floor_ms: float
    arms: dict[str, Measurement]
    failed: dict[str, str] = field(default_factory=dict)  # the arms that did not finish, and why

    def speedup(self, arm: str) -> float:
        return self.arms["eager"].ms / self.arms[arm].ms

    def counts(self, arm: str) -> bool:
        return arm in self.arms and self.arms[arm].valid


@dataclass
class Results:
    machine: dict[str, str]
    settings: dict[str, Any]
    rows: list[Row]

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(arm for row in self.rows for arm in [*row.arms, *row.failed]))

    @property
    def valid(self) -> bool:
        return all(row.counts(arm) for row in self.rows for arm in [*row.arms, *row.failed])

    @property
    def caption(self) -> str:
        if {"hardware", "torch"} <= self.machine.keys():
            return f"{self.machine['hardware']}, torch {self.machine['torch']}"
        return "Hardware not recorded"

    def by_precision(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.precision, []).append(row)
        return groups


def mean_speedup(rows: list[Row], arm: str) -> float | None:
    """Returns the geometric mean over eager, or None if a row is void: dropping it would flatter the arm."""
    if not all(row.counts(arm) for row in rows):
        return None
    return statistics.geometric_mean(row.speedup(arm) for row in rows)


def save(results: Results, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(results), indent=1) + "\n")
    except OSError as error:
        raise BenchmarkError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> Results:
    """Reads what `save` wrote, or a bare list of rows."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BenchmarkError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise BenchmarkError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict):
        data = {"rows": data}
    if not isinstance(data.get("rows"), list) or not data["rows"]:
        raise BenchmarkError(f"{path} holds no rows of results")
    rows = []
    for number, row in enumerate(data["rows"], 1):
        try:
            rows.append(_row(row))
        except KeyError as error:
            raise BenchmarkError(f"{path}: row {number} lacks {error}") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise BenchmarkError(f"{path}: row {number} is malformed: {error}") from None
    return Results(data.get("machine") or {}, data.get("settings") or {}, rows)


def _row(data: dict[str, Any]) -> Row:
    arms = {arm: _measurement(values) for arm, values in data["arms"].items()}
    if "eager" not in arms:
        raise KeyError("eager")
    failed = dict(data.get("failed", {}))
    return Row(str(data["workload"]), str(data["precision"]), float(data["floor_ms"]), arms, failed)


def _measurement(data: dict[str, Any]) -> Measurement:
    values = {}
    for member in fields(Measurement):
        value = data.get(member.name) if member.default is None else data[member.name]
        if not isinstance(value, int | member.type):  # type: ignore[operator]
            raise ValueError(f"{member.name} is {json.dumps(value)}")
        values[member.name] = value
    if not data["ms"] > 0:
        raise ValueError("ms must be positive")
    return Measurement(**values)
