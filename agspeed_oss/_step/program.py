"""Runs the compiled program of one specialization of a step, and commits its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.overwrite import last_refuser
from agspeed_oss._compiler.target import target_of
from agspeed_oss._runtime import Executable
from agspeed_oss._runtime.dry_run import blank_like

from .arguments import Arguments
from .capture import training_calls
from .graph import StepGraph
from .specialization import Guards
from .tracing import Traced

Run = Callable[[list[Any]], Sequence[Any]]


class StepProgram:
    """Taking a step gives the step graph's results. None means that nothing changed, so eager can run."""

    def __init__(
        self, traced: Traced, guards: Guards, executable: Executable, run: Run, run_scalars: Run | None
    ) -> None:
        self.guards, self.written, self.device = guards, traced.written, traced.device
        self._executable, self._run, self._run_scalars = executable, run, run_scalars
        self._last_refuser = last_refuser(executable.program)
        self._written_scalars = traced.scalars.written if traced.scalars else []
        self._results, self._constants = traced.results, traced.constants
        self._gradients, self._verdict = traced.gradients, traced.verdict
        self.is_native = self._is_complete = False
        self._native: Callable[..., list[Tensor] | None]
        self._may_become_native = target_of(self.device).is_host
        self._generators = traced.generators if max(self._verdict, self._last_refuser) >= 0 else []

    def take(self, arguments: Arguments, tensors: list[Tensor]) -> list[Any] | None:
        states = self._generator_states()
        try:
            values = self.run(tensors, arguments.numbers)
        except (RuntimeError, IndexError):
            _rewind(states)
            if not self._refuses(tensors, arguments.numbers):
                raise
            values = None
        if values is None:
            _rewind(states)
            return None
        torch.autograd.graph.increment_version([tensors[place] for place in self.written])
        for leaf, gradient in self._gradients.items():
            tensors[leaf].grad = values[gradient]
        if self._may_become_native and self._executable.is_settled:
            self._become_native(arguments.step_graph)
        return self._completed([values[place] for place in self._results], arguments)

    def take_natively(self, arguments: Arguments) -> list[Any] | None:
        """Takes the step in one C++ call. It also returns None if a guard fails."""
        if self.guards.hookable and self.guards.meets_hooks(arguments.listed):
            return None
        states = self._generator_states() if self._generators else []
        if (results := self._native(arguments.listed, arguments.numbers)) is None:
            _rewind(states)
            return None
        return results if self._is_complete else self._completed(results, arguments)

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Any] | None:
        """Returns the value at each place, or None if an assumption of the trace failed."""
        inputs, scalars = [*tensors, _torch.host_vector(numbers)], list[Tensor]()
        if self._run_scalars:
            scalars += self._run_scalars([*inputs])
            inputs += (v.to(self.device, non_blocking=True) for v in scalars[len(self._written_scalars) :])
        values = [*tensors, *self._run(inputs), None]
        if self._verdict >= 0 and not values[self._verdict]:
            return None
        if written := self._written_scalars:
            with torch.no_grad():
                _torch.copy_together([tensors[place] for place in written], scalars[: len(written)])
        return values

    def with_copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns the tensors, with copies in place of those that the program writes to."""
        inputs = [tensor.detach() for tensor in tensors]
        for place in self.written:
            inputs[place] = blank_like(inputs[place]).copy_(inputs[place])
        return inputs

    def _generator_states(self) -> list[tuple[torch.device, Tensor | None]]:
        return [(device, target_of(device).generator_state(device)) for device in self._generators]

    def _refuses(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> bool:
        """Whether the program fails here before its first write. Only then may eager repeat the call."""
        if self._last_refuser < 0:
            return False
        copies = self.with_copies(tensors)
        try:
            self.run(copies, numbers)
        except (RuntimeError, IndexError) as error:
            return not isinstance(error, torch.OutOfMemoryError) and all(
                torch.allclose(copies[n], tensors[n], rtol=0, atol=0, equal_nan=True) for n in self.written
            )
        return False

    def _completed(self, results: list[Any], arguments: Arguments) -> list[Any]:
        for position, constant in self._constants.items():
            results.insert(position, constant)
        for position in arguments.step_graph.spent_outputs:
            results[position] = training_calls.as_spent(results[position])
        for position, number in zip(arguments.step_graph.counted_outputs, arguments.counted, strict=True):
            results[position] = number
        return results

    def _become_native(self, step_graph: StepGraph) -> None:
        self._may_become_native = False
        if not self._executable.runs_without_python():
            return
        places = map(tuple, (self._results, self._gradients, self._gradients.values()))
        encoded, binding = (*places, self._verdict, self._last_refuser), self._executable.binding()
        native = torch.classes.agspeed_executor.NativeStep(self.guards.native, binding.native, encoded)
        self._is_complete = not (self._constants or step_graph.spent_outputs or step_graph.counted_outputs)
        self._native, self.is_native = native.take, True


def _rewind(states: list[tuple[torch.device, Tensor | None]]) -> None:
    """Resets the generators, since eager is about to draw the numbers that the program has drawn."""
    for device, state in states:
        if state is not None:
            target_of(device).set_generator_state(device, state)
