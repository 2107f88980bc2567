"""Records what was done to one model. The compiler writes this, and the report reads it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from .routes import Decision, Reason, Route

BENCHMARK_GIVES_UP_AT = 4  # times our time
SETTLED_AFTER_CALLS = 8  # a graph whose backward has not run by now is not being trained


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


@dataclass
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
    decisions: dict[Decision, int] = field(default_factory=dict)  # how many calls and passes took each route
    benchmark: Choice | None = None  # against eager
    eager_because: Reason | None = None  # for good
    error: str | None = None  # if it could not be compiled

    def count(self, *routes: Route) -> int:
        return sum(count for (route, _), count in self.decisions.items() if route in routes)

    @property
    def settled(self) -> bool:
        """Each program is autotuned in its first run, so nothing more will be timed."""
        awaits_backward = self.has_backward and all(
            program.direction == "forward" for program in self.programs
        )
        awaits_a_program = awaits_backward or (self.is_a_step and not self.programs)
        return self.eager_because is not None or self.calls >= (
            SETTLED_AFTER_CALLS if awaits_a_program else 1
        )


@dataclass
class Record:
    name: str
    decisions: dict[Decision, int] = field(default_factory=dict)  # how many calls took each route
    graphs: list[GraphRecord] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    start_up_seconds: float = 0.0  # spent in the calls that compiled something
    fallbacks: dict[str, str] = field(default_factory=dict)  # code that could not be compiled, and why
    eager_layers: set[str] = field(default_factory=set)  # classes of torch.nn that ran between the graphs
    graph_breaks: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # reason and place

    @property
    def tuning_done(self) -> bool:
        return bool(self.graphs or self.fallbacks) and all(graph.settled for graph in self.graphs)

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
