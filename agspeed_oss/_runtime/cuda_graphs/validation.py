"""Validates a capture: a replay of forward and backward must agree with plain launches, and be no slower.

The plain runs all come first, and their memory is freed before the capture takes its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Launch, View
from agspeed_oss._compiler.target import target_of
from agspeed_oss._runtime.agreement import agree, in_their_own_precision, sample
from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.dry_run import blank_like, dry_run

from .capturable import Capturable, NotReplayable
from .capture import Capture, Pair, Results
from .graph import has_memory

REPLAY, PLAIN = "replay", "launches"
ROUNDS = 3

Run = Callable[[list[Any]], Sequence[Any]]


class ReplayDiffers(NotReplayable):
    pass


class Validation:
    """Its runs leave no trace in the inputs or the generators."""

    def __init__(
        self,
        pair: Pair,
        inputs: Sequence[Any],
        in_place: Collection[int],
        capture: Callable[[Sequence[Any]], tuple[Capture, Results]],
    ) -> None:
        self._pair, self._capture, self._device = pair, capture, pair.forward.device
        copied = set(pair.forward.read).difference(in_place)
        self._inputs = [_aligned(value) if n in copied else value for n, value in enumerate(inputs)]
        self._before = {n: inputs[n].clone() for n in pair.forward.written}
        self.shapes = [inputs[n].shape for n in pair.forward.read if isinstance(inputs[n], Tensor)]
        self.homes = dict[
            int, torch.device
        ]()  # of forward's outputs that only a plain run leaves on the host

        # What a library saves for its own backward may be partly undefined.
        program = pair.forward.program
        ours = {buffer for inst in program.instructions if isinstance(inst, Launch) for buffer in inst.writes}
        defined = {n for n, out in enumerate(program.outputs) if isinstance(out, View) and out.buffer in ours}
        self._compared = sorted({*range(pair.forward.visible), *defined})

    def times(self) -> Times:
        seconds = self._best(self._for_each(lambda part: part.executable.run))
        return {REPLAY: self._best(_replays(*self.validated)), PLAIN: seconds}

    def unvalidated(self) -> tuple[Capture, Results]:
        """This will do where a capture of the same shape has passed, and only addresses differ."""
        with self._dry_run():
            return self._capture(self._inputs)

    @cached_property
    def validated(self) -> tuple[Capture, Results]:
        plain = self._for_each(lambda part: part.executable)
        (expected, homes), (again, _) = self._samples(plain), self._samples(plain)
        with self._dry_run():  # a body's first run binds its routines, which no capture may have to do
            self._run(self._for_each(lambda part: partial(self._run_body, part)))
        target_of(self._device).release_spare_memory()
        captured = self.unvalidated()
        found, devices = self._samples(_replays(*captured))
        # Some libraries add in no fixed order, and the second plain run shows how much that matters.
        if not all(starmap(agree, starmap(in_their_own_precision, zip(found, expected, again, strict=True)))):
            raise ReplayDiffers("a replay differed from a plain run")
        self.homes = {n: home for n, home in homes.items() if home != devices[n]}
        return captured

    def _for_each(self, run_of: Callable[[Capturable], Run]) -> list[Run]:
        return [run_of(part) for part in (self._pair.forward, self._pair.backward) if part]

    def _run_body(self, part: Capturable, inputs: list[Any]) -> Sequence[Any]:
        layouts = self._pair.forward.layouts_of(part.large_results, self._inputs)
        inputs += [*(layout.empty(self._device) for layout in layouts), *part.run_prologue(inputs)]
        return part.body.run(inputs)

    def _run(self, runs: Sequence[Run], look: Callable[[Sequence[Any]], Any] = len) -> Sequence[Any]:
        """Runs forward, shows its outputs to `look`, and returns those of backward."""
        outputs = runs[0]([*self._inputs])
        look(outputs)
        if not self._pair.backward:
            return ()
        saved = self._pair.backward_inputs(self._inputs, outputs)
        del outputs
        return runs[1](saved)

    def _samples(self, runs: Sequence[Run]) -> tuple[list[Tensor], dict[int, torch.device]]:
        """Also returns the device of each of forward's outputs."""
        samples, devices = list[Tensor](), dict[int, torch.device]()

        def take(results: Sequence[Any]) -> None:
            samples.extend(sample(result) for result in results if isinstance(result, Tensor))

        def look(outputs: Sequence[Any]) -> None:
            devices.update(
                (n, output.device) for n, output in enumerate(outputs) if isinstance(output, Tensor)
            )
            take([*(outputs[n] for n in self._compared), *(self._inputs[n] for n in self._before)])

        with self._dry_run():
            take(self._run(runs, look))
        return samples, devices

    def _best(self, runs: Sequence[Run]) -> float:
        def once() -> float:
            with self._dry_run():
                return target_of(self._device).wall_time(partial(self._run, runs), self._device)

        return min(once() for _ in range(ROUNDS))

    @contextlib.contextmanager
    def _dry_run(self) -> Iterator[None]:
        try:
            with dry_run(self._device), torch.no_grad():
                yield
        finally:
            for n, before in self._before.items():
                self._inputs[n].data.copy_(before)


def _replays(capture: Capture, results: Results) -> list[Run]:
    return [partial(capture.replay_forward, results=results, step=-1), capture.replay_backward]


def _aligned(value: Any) -> Any:
    """An input's copy is aligned, and another alignment may pick another binary, which rounds otherwise."""
    is_suspect = has_memory(value) and value.storage_offset() and 0 not in value.stride()
    return blank_like(value).copy_(value.detach()) if is_suspect else value
