"""What a kind of device must provide. Each folder of `_targets` registers one."""

from __future__ import annotations

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from agspeed_oss._support.cache import Cache

from .ir.dtypes import DType
from .ir.plan import Plan
from .ir.program import Program
from .routine import Routine

Context = contextlib.AbstractContextManager[Any]


@dataclass(frozen=True)
class BuiltKernel:
    name: str
    source: str
    configurations: dict[str, Routine]  # the default first


class DeviceGraph(Protocol):
    def replay(self) -> None:
        """Does the recorded work again, on the same memory, with new random numbers."""


class GraphCapturer(ABC):
    """Records the work that one device is given, so that a single launch can repeat it."""

    @abstractmethod
    def circumstances(self) -> Hashable | None:
        """A tape holds only where these are the same. None while nothing may be recorded or replayed."""

    @abstractmethod
    def may_capture(self) -> bool:
        """Whether one more tape would do no harm, as by the memory that it keeps."""

    @abstractmethod
    def record(self, function: Callable[[], Any], beside: Any = None) -> tuple[DeviceGraph, Any]:
        """Also gives the function's results, which hold nothing until a replay.

        It may use the memory that the tape `beside` has no more use for. A failure leaves nothing behind.
        """


class Target(ABC):
    kind: str  # as in `torch.device.type`
    title: str
    backend: str  # as in `optimize(backend=...)`

    channels_last_dtypes: Collection[DType]  # in which its convolutions prefer that layout
    is_host: bool  # if not, each launch and each pass over memory is costly, and reading a value is a wait
    scatters_in_order: bool  # if not, it adds atomically, and two runs may round differently
    checks_first_launch: bool  # of each kernel, against ATen

    @property
    @abstractmethod
    def busy_rows(self) -> int:
        """How many rows of a row reduction keep it busy."""

    @property
    @abstractmethod
    def busy_chunks(self) -> int:
        """How many chunks of a column reduction do. Any multiple of it shares out evenly."""

    # Building

    @abstractmethod
    def build(
        self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]
    ) -> list[BuiltKernel]:
        """One kernel for each name. All are passed at once, so that they can compile side by side."""

    def batch_launches(self, program: Program) -> Program:
        """Where a launch is costly, it may do many small steps on its own devices as one."""
        return program

    @abstractmethod
    def remedy(self) -> str:
        """What to do if `build` fails."""

    # The machine

    @abstractmethod
    def is_present(self) -> bool: ...

    @abstractmethod
    def describe(self) -> str:
        """For `doctor`. It raises if something is missing."""

    @abstractmethod
    def hardware(self, device: torch.device) -> str:
        """Timings hold only where this is the same."""

    @abstractmethod
    def current_device(self) -> torch.device | None:
        """None if the process has not used one."""

    def made_current(self, device: torch.device) -> Context:
        return contextlib.nullcontext()

    # Memory

    def pools(self, size: int) -> bool:
        """Whether a buffer of that many bytes should come from our pool."""
        return False

    def lend_pool(self, lends: bool) -> None:
        """From now on, this thread's eager ops take their buffers from our pool too, or no longer."""
        return

    def page_fault_seconds(self, results: Sequence[Tensor | None]) -> float:
        """What these would cost in a real step, and do not in a timing loop."""
        return 0.0

    @abstractmethod
    def release_spare_memory(self) -> None: ...

    def zeros_for_reading(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """In as little memory as it can."""
        return torch.zeros(count, dtype=dtype, device=device)

    # Timing

    long_step_seconds = math.inf  # a step that takes longer holds enough memory for a race to raise the peak
    benchmarks_in_turns = (
        False  # its times are steady, so the two sides need not alternate and hold memory at once
    )

    @abstractmethod
    def synchronize(self, device: torch.device) -> None: ...

    def wall_time(self, function: Callable[[], Any], device: torch.device) -> float:
        """Seconds until the work is done, Python included."""
        self.synchronize(device)
        start = time.perf_counter()
        function()
        self.synchronize(device)
        return time.perf_counter() - start

    def device_time(self, function: Callable[[], Any], device: torch.device) -> float:
        """Seconds that the device is busy."""
        return self.wall_time(function, device)

    def lap(self, function: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], float]]:
        """The result, and a way to ask later how long it took. The device is not waited for until then."""
        began = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - began
        return result, lambda: seconds

    # Replaying

    def capturer(self, device: torch.device) -> GraphCapturer | None:
        return None

    # Random numbers

    @abstractmethod
    def generator_state(self, device: torch.device) -> Tensor | None:
        """None while the device's work is being recorded, since a replay then decides what is drawn."""

    @abstractmethod
    def set_generator_state(self, device: torch.device, state: Tensor) -> None: ...

    @abstractmethod
    def forked_rng(self, devices: Collection[torch.device]) -> Context:
        """This thread draws the numbers that it would have drawn, and the generators end as they were."""


TARGETS: dict[str, Target] = {}


def register(target: Target) -> None:
    TARGETS[target.kind] = target


def target_of(device: torch.device) -> Target:
    return TARGETS[device.type]


def autocast_state() -> Hashable:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in TARGETS)


@contextlib.contextmanager
def forked_rng(devices: Collection[torch.device]) -> Iterator[None]:
    """For runs that the user did not ask for."""
    with contextlib.ExitStack() as stack:
        for kind, target in TARGETS.items():
            stack.enter_context(target.forked_rng([device for device in devices if device.type == kind]))
        yield
