"""Records what was done to one model. The compiler writes this, and the report reads it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .routes import Decision, Reason, Route

BENCHMARK_GIVES_UP_AT = 4  # times our time
SETTLED_AFTER_CALLS = 8  # a graph whose backward has not run by now is not being trained
TIMED_STEPS_KEPT = 9


@dataclass(frozen=True)
class Choice:
    name: str
    seconds: dict[str, float | None]  # by candidate, the default first; None if it failed or was wrong
    winner: str


@dataclass
class KernelRecord:
    name: str
    backend: str
    ops: list[str]
    source: str
    launches: int
    lines: list[str]  # of the user's source


@dataclass
class ProgramRecord:
    """It describes forward or backward of one graph, or a whole step."""

    direction: str
    kernels: list[KernelRecord] = field(default_factory=list)
    library_calls: Counter[str] = field(default_factory=Counter)
    fallbacks: dict[str, str] = field(default_factory=dict)
    laps: list[tuple[str, Callable[[], float]]] = field(
        default_factory=list
    )  # each instruction's name and seconds
    aten_laps: list[tuple[str, Callable[[], float]]] = field(default_factory=list)  # those that ATen did

    @property
    def contents(self) -> object:
        """Another process knows the program by these."""
        return [(kernel.name, kernel.launches) for kernel in self.kernels], sorted(self.library_calls.items())


@dataclass(eq=False)
class GraphRecord:
    name: str
    location: str | None = None
    recompiled_because: str | None = None
    is_for_evaluation: bool = False  # compiled late, once that had run often enough
    gradient_rules: list[str] = field(default_factory=list)
    programs: list[ProgramRecord] = field(default_factory=list)
    has_backward: bool = False
    is_a_step: bool = False  # its first call is eager's, which sets up the optimizer
    calls: int = 0
    building_in_call: int | None = None  # the model's latest call that ran it eagerly while it was built
    decisions: dict[Decision, int] = field(default_factory=dict)  # how many calls and passes took each route
    benchmark: Choice | None = None  # against eager
    eager_because: Reason | None = None  # for good
    breaks_at: tuple[str, str] | None = None  # the reason and place of the graph break that ends it
    error: str | None = None  # if it could not be compiled
    replays: int = 0  # of CUDA graphs
    plain_because: dict[str, str | None] = field(default_factory=dict)  # why each pass was last not replayed

    def count(self, *routes: Route) -> int:
        return sum(count for (route, _), count in self.decisions.items() if route in routes)

    @property
    def settled(self) -> bool:
        """Each program is autotuned in its first run, so nothing more will be timed."""
        if self.building_in_call is not None:
            return False
        awaits_backward = self.has_backward and all(
            program.direction == "forward" for program in self.programs
        )
        awaits_a_program = awaits_backward or (self.is_a_step and not self.programs)
        return self.eager_because is not None or self.calls >= (
            SETTLED_AFTER_CALLS if awaits_a_program else 1
        )


class Lap(NamedTuple):
    """A stretch of a timed step runs either a graph's program, or the eager code that follows that graph."""

    graph: GraphRecord | None
    is_compiled: bool
    seconds: Callable[[], float]


@dataclass(eq=False)
class TimedStep:
    laps: list[Lap] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(lap.seconds() for lap in self.laps)

    @property
    def compiled_share(self) -> float:
        return sum(lap.seconds() for lap in self.laps if lap.is_compiled) / (self.seconds or 1)

    @property
    def seconds_in_eager(self) -> float | None:
        """Scales each graph's time by its benchmark against eager. It is None if one has had none."""
        total = self.seconds
        for graph, is_compiled, seconds in self.laps:
            if graph and is_compiled:
                eager, ours = map(
                    (graph.benchmark.seconds if graph.benchmark else {}).get, ("eager", "compiled")
                )
                if not (eager and ours):
                    return None
                total += seconds() * (eager / ours - 1)
        return total


@dataclass(eq=False)
class Record:
    name: str
    decisions: dict[Decision, int] = field(default_factory=dict)  # how many calls took each route
    graphs: list[GraphRecord] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    start_up_seconds: float = 0.0  # spent in the calls that compiled something
    fallbacks: dict[str, str] = field(default_factory=dict)  # code that could not be compiled, and why
    eager_layers: set[str] = field(default_factory=set)  # classes of torch.nn that ran between the graphs
    graph_breaks: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # reason and place
    timed_steps: deque[TimedStep] = field(default_factory=lambda: deque(maxlen=TIMED_STEPS_KEPT))
    training_calls: int = 0
    next_timed_call: int = 3  # the first autotunes, and the second times each instruction

    @staticmethod
    def merged(records: list[Record]) -> Record:
        if len(records) == 1:
            return records[0]
        whole = Record(", ".join(record.name for record in records) or "nothing that was trained")
        whole.timed_steps = deque(dict.fromkeys(step for record in records for step in record.timed_steps))
        whole.decisions = sum((Counter(record.decisions) for record in records), Counter())
        for record in records:
            whole.graphs += (replace(g, name=f"{g.name} of {record.name}") for g in record.live_graphs)
            whole.choices += record.choices
            whole.start_up_seconds += record.start_up_seconds
            whole.fallbacks |= {f"{what} of {record.name}": why for what, why in record.fallbacks.items()}
            whole.eager_layers |= record.eager_layers
            whole.graph_breaks |= record.graph_breaks
        return whole

    @property
    def typical_step(self) -> TimedStep | None:
        """The median is safe from a step in which the user's loop paused."""
        ranked = sorted(self.timed_steps, key=lambda step: step.compiled_share)
        return ranked[len(ranked) // 2] if ranked else None

    @property
    def calls(self) -> int:
        return sum(self.decisions.values())

    @property
    def tuning_done(self) -> bool:
        graphs = self.live_graphs
        return bool(graphs or self.fallbacks) and all(graph.settled for graph in graphs)

    @property
    def live_graphs(self) -> list[GraphRecord]:
        """A graph is built only as it is called, and one for the first sizes may never be called again."""
        oldest = self.calls - SETTLED_AFTER_CALLS
        return [g for g in self.graphs if g.building_in_call is None or g.building_in_call > oldest]

    @property
    def has_eager_graphs(self) -> bool:
        return any(graph.eager_because for graph in self.graphs)

    @property
    def benchmarks(self) -> list[Choice]:
        """These are the comparisons of training's graphs with eager."""
        found = (graph.benchmark for graph in self.graphs if not graph.is_for_evaluation)
        return [benchmark for benchmark in found if benchmark and benchmark.seconds["eager"]]

    @property
    def benchmarked_seconds(self) -> tuple[float, float]:
        """The first is eager's time, and the second the winners'."""
        return (
            sum(each.seconds["eager"] or 0 for each in self.benchmarks),
            sum(each.seconds[each.winner] or 0 for each in self.benchmarks),
        )

    @property
    def programs_in_use(self) -> list[ProgramRecord]:
        return [program for graph in self.graphs if graph.eager_because is None for program in graph.programs]
