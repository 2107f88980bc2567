"""Makes a routine of one configuration of a kernel, for the executor or for Triton's interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy
import torch
from triton.backends.compiler import GPUTarget

from agspeed_oss._compiler.ir.formulas import NumberTable
from agspeed_oss._compiler.routine import BoundRoutine, Routine, Sizes

from . import driver
from .kernel import ALIGNMENT, BUFFER_REACH, NARROW_REACH, Assumptions, TritonKernel
from .tiling import Config

MOST_PROGRAMS = 2**31 - 1
MOST_THREADS_ON_AMD = 2**32 - 1  # there a grid is counted in threads
UNLIMITED = 2**63 - 1


class Launcher:
    """The executor calls the driver (`csrc/launch.h`), and comes back only for a binary that it lacks."""

    def __init__(self, kernel: TritonKernel, config: Config, targets: dict[int, GPUTarget]) -> None:
        """`targets` has the GPUs that it will run on. Whatever might fail at the traced sizes fails here."""
        self._kernel, self._config, self._targets = kernel, config, targets
        self._binaries: dict[tuple[int, Assumptions], driver.Loaded] = {}
        _launchers[id(self)] = self
        self(Sizes(dict(zip(kernel.symbols, kernel.example_sizes, strict=True))))
        for device in targets:
            self.binary(device, kernel.assumptions(kernel.example_sizes))

    def __call__(self, sizes: Sizes) -> BoundRoutine:
        kernel, numbers, target = self._kernel, NumberTable(sizes.values), next(iter(self._targets.values()))
        launch = (
            *(kernel.name, driver.functions(target.backend).encoded(), self._limits_on(target)),
            tuple(numbers.position(symbol.size) for symbol in kernel.symbols),
            tuple(map(numbers.position, kernel.reach)),
            *(numbers.position(kernel.grid(self._config)), kernel.initial, id(self)),
        )
        thunk = torch.classes.agspeed_executor.Thunk.launching((launch, numbers.encoded()))
        bound = thunk.at([*sizes.values.values()])

        def run(tensors: Sequence[torch.Tensor], _kept_alive: object = self) -> None:
            bound.run(tensors)

        return BoundRoutine(run, thunk=thunk, serves_any_sizes=True)

    def binary(self, device: int, assumptions: Assumptions) -> driver.Loaded:
        if (device, assumptions) not in self._binaries:
            compiled = self._kernel.compile(self._config, assumptions, self._targets[device])
            self._binaries[device, assumptions] = driver.load(compiled, device)
        return self._binaries[device, assumptions]

    def _limits_on(self, target: GPUTarget) -> tuple[int, ...]:
        """They are in the order of `Limits` in csrc/launch.h."""
        if target.backend != "hip":
            return ALIGNMENT, NARROW_REACH, UNLIMITED, MOST_PROGRAMS
        most_programs = MOST_THREADS_ON_AMD // (self._config.warps * target.warp_size)
        return ALIGNMENT, NARROW_REACH, BUFFER_REACH, most_programs


@torch.compiler.disable  # a native node's backward may run inside a frame that Dynamo watches
def _load_binary(
    launcher: int, device: int, narrow: bool, unaligned: list[int], vast: list[int]
) -> tuple[int, ...]:
    return tuple(_launchers[launcher].binary(device, Assumptions(narrow, (*unaligned,), (*vast,))))


_launchers: WeakValueDictionary[int, Launcher] = WeakValueDictionary()
_LIBRARY = torch.library.Library("agspeed_executor", "FRAGMENT")
_LIBRARY.define(
    "load_binary(int launcher, int device, bool narrow, int[] unaligned, int[] vast) -> (int, int, int, int)"
)
_LIBRARY.impl("load_binary", _load_binary, "CompositeImplicitAutograd")


def interpreted(kernel: TritonKernel, config: Config) -> Routine:
    def bind(sizes: Sizes) -> BoundRoutine:
        values = [sizes.values[symbol] for symbol in kernel.symbols]
        constants = kernel.constants(config, kernel.assumptions(values))

        def run(tensors: Sequence[torch.Tensor]) -> None:
            if kernel.initial is not None:
                tensors[-1].fill_(kernel.initial)
            with numpy.errstate(all="ignore"):
                kernel.function[(kernel.programs(config, values),)](*tensors, *values, **constants)

        return BoundRoutine(run)

    return bind
