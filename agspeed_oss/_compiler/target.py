"""A `Target` is what the compiler knows of a kind of device. Each folder of `_targets` registers one."""

from __future__ import annotations

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from agspeed_oss._support.cache import Cache

from .ir.dtypes import DType
from .ir.plan import Plan
from .ir.program import Program
from .routine import Routine

Context = contextlib.AbstractContextManager[Any]
Stopwatch = Callable[[], Callable[[], float]]


@dataclass(frozen=True)
class BuiltKernel:
    name: str
    source: str
    configurations: dict[str, Routine]  # the default first


class Layout(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=device)


ResultPool = Callable[[Sequence[Layout]], list[Tensor]]


class DeviceGraph(Protocol):
    def replay(self) -> None:
        """Does the captured work again, on the same memory, with new random numbers."""


class GraphCapturer(ABC):
    """Captures the work that one device is given, as in a CUDA graph, so that one launch can repeat it."""

    @abstractmethod
    def capture_state(self) -> Hashable | None:
        """Returns what must be the same for a replay, or None while nothing may be captured or replayed."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Says what harm one more graph would do, as by the memory that it keeps."""

    @abstractmethod
    def result_pool(self) -> ResultPool:
        """Returns an allocator of ordinary tensors. Its memory is its own, so its addresses recur."""

    @abstractmethod
    def capture(self, function: Callable[[], Any], beside: Any, least_bytes: int) -> tuple[DeviceGraph, Any]:
        """Captures the function, and also returns its results, which hold nothing until a replay.

        It may use the free blocks in the pool of the graph `beside`. Without one, it begins a pool that will
        need `least_bytes` or more. A failure leaves nothing behind.
        """


class Target(ABC):
    kind: str  # as in `torch.device.type`
    title: str
    backend: str  # as in `optimize(backend=...)`

    channels_last_dtypes: Collection[DType]  # in which its convolutions prefer that layout
    is_host: bool  # if not, each launch and each pass over memory is costly, and reading a value is a wait
    scatters_in_order: bool  # if not, it adds atomically, and two runs may round differently
    checks_first_launch: bool  # of each kernel, against ATen
    fuses_gemms = False  # its renderer has a main loop for a `Dot`

    @property
    @abstractmethod
    def busy_rows(self) -> int:
        """How many rows of a row reduction keep it busy."""

    @property
    @abstractmethod
    def busy_chunks(self) -> int:
        """How many chunks of a column reduction keep it busy. Any multiple of that shares out evenly."""

    # Building

    @abstractmethod
    def build(
        self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]
    ) -> list[BuiltKernel]:
        """Builds a kernel for each name. All are passed at once, so that they can compile side by side."""

    @abstractmethod
    def precompile(self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> None:
        """Starts workers that fill the cache for `build`, which is the one to tell of any failure."""

    def batch_launches(self, program: Program) -> Program:
        """A target whose launches are costly may join many small instructions on its devices into one."""
        return program

    @abstractmethod
    def remedy(self) -> str:
        """Tells the user what to do if `build` fails."""

    # The machine

    @abstractmethod
    def is_present(self) -> bool: ...

    @abstractmethod
    def describe(self) -> str:
        """Describes the device for `doctor`, or raises if something is missing."""

    @abstractmethod
    def hardware(self, device: torch.device) -> str:
        """Names the hardware. Timings hold only where that is the same."""

    @abstractmethod
    def current_device(self) -> torch.device | None:
        """Returns None if the process has not used a device of this kind."""

    def made_current(self, device: torch.device) -> Context:
        return contextlib.nullcontext()

    # Memory

    def own_memory(self, device: torch.device) -> int:
        """Returns the bytes that the device has apart from the host's."""
        return 0

    def pools(self, size: int) -> bool:
        """Whether a buffer of that many bytes should come from our pool."""
        return False

    def lend_pool(self, lends: bool) -> None:
        """Sets whether this thread's eager ops take their buffers from our pool too."""
        return

    def page_fault_seconds(self, results: Sequence[Tensor | None]) -> float:
        """Estimates the page faults that these would take in a real step, and do not in a timing loop."""
        return 0.0

    @abstractmethod
    def release_spare_memory(self) -> None: ...

    def zeros_for_reading(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Makes zeros that will never be written, in as little memory as it can."""
        return torch.zeros(count, dtype=dtype, device=device)

    # Timing

    long_step_seconds = math.inf  # a longer step holds enough memory for a benchmark to raise the peak
    benchmarks_in_turns = False  # with steady times, the two sides need not alternate and both hold memory

    def attention_backends(self, device: torch.device, is_dynamic: bool) -> dict[str, Any]:
        """Names those of torch's `SDPBackend`s that are worth autotuning."""
        return {}

    def favours_our_routines(self, dtype: torch.dtype) -> bool:
        """Whether they can be expected to beat the libraries' on this type, where nothing may be timed."""
        return False

    @abstractmethod
    def synchronize(self, device: torch.device) -> None: ...

    def wall_time(self, function: Callable[[], Any], device: torch.device) -> float:
        """Returns the seconds until the work is done, Python included."""
        self.synchronize(device)
        start = time.perf_counter()
        function()
        self.synchronize(device)
        return time.perf_counter() - start

    def device_time(self, function: Callable[[], Any], device: torch.device) -> float:
        """Returns the seconds for which the device is busy."""
        return self.wall_time(function, device)

    def stopwatch(self, device: torch.device) -> Stopwatch:
        """Starts now. Stopping it gives a function that tells the seconds, and only that one waits."""
        began = time.perf_counter()

        def stop() -> Callable[[], float]:
            seconds = time.perf_counter() - began
            return lambda: seconds

        return stop

    def fence(self, device: torch.device) -> Callable[[], bool]:
        """Returns a function that tells, without waiting, whether the work given so far is done."""
        return lambda: True

    # CUDA graphs

    def capturer(self, device: torch.device) -> GraphCapturer | None:
        return None

    # Random numbers

    @abstractmethod
    def generator_state(self, device: torch.device) -> Tensor | None:
        """Returns None during a capture, since the replay then decides which numbers are drawn."""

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


def make_room_for_eager() -> None:
    """Eager cannot use the idle blocks of a host's pool, so its own memory would come on top of them."""
    for target in TARGETS.values():
        if target.is_host:
            target.release_spare_memory()


def autocast_state() -> Hashable:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in TARGETS)


@contextlib.contextmanager
def forked_rng(devices: Collection[torch.device]) -> Iterator[None]:
    """Hides from the user's generators the runs that the user did not ask for."""
    with contextlib.ExitStack() as stack:
        for kind, target in TARGETS.items():
            stack.enter_context(target.forked_rng([device for device in devices if device.type == kind]))
        yield
