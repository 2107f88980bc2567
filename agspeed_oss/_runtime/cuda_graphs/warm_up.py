"""Learns from plain calls when to capture, and what a capture may assume.

A *step* lasts until the first forward call that follows a backward one. Blocks that share a graph call it
many times in a step, so steps are counted, and not calls. A wrong guess costs replays, and never a result.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from agspeed_oss import _torch
from agspeed_oss._torch.compat.engine import after_this_pass

from .capturable import Capturable
from .capture import Assumptions, Pair
from .graph import has_memory

# In how many steps a shape must come up. Each capture of it makes the wait for the next one longer.
STEPS, STEPS_IF_DYNAMIC, GROWTH = 2, 3, 2
SHAPES_IN_VIEW = 16  # a shape that has no capture is forgotten after so many others
SHARE_WORTH_COPYING = 1 / 8  # of the saved bytes

Storages = dict[int, "weakref.ref[UntypedStorage]"]


@dataclass(eq=False)
class Shape:
    """Calls of one shape, on one stream and under the same settings."""

    description: Any
    wait: int  # steps
    missed: int = 0  # the steps in which it ran plainly for want of a capture
    last_missed: int = -1
    places: set[Any] = field(default_factory=set)  # of its inputs in that step
    earlier_places: set[Any] = field(default_factory=set)  # and in the one before
    was_tried: bool = False  # since the count began
    validated: list[Pair] = field(default_factory=list)
    obstacle: str | None = None  # that the last try met
    refusal: str | None = None  # for good


class WarmUp:
    def __init__(self, forward: Capturable) -> None:
        self._forward = forward
        self.steps = STEPS_IF_DYNAMIC if forward.program.symbols else STEPS
        self._shapes: list[Shape] = []  # the latest first
        self._watched: list[tuple[Storages, Storages]] = []  # the inputs and activations of plain calls
        self._watched_in = -1
        self.saved_bytes = self._outliving_bytes = 0
        self._outliving = set[int]()  # saved outputs that somebody holds after backward
        self._reallocated = set[int]()  # inputs whose memory is freed between steps, as FSDP's parameters

    def shape_of(self, description: Any, captured: Collection[Shape]) -> Shape:
        if self._shapes and self._shapes[0].description == description:
            return self._shapes[0]
        shape = next(
            (s for s in self._shapes if s.description == description), Shape(description, self.steps)
        )
        others = enumerate(s for s in self._shapes if s is not shape)
        self._shapes = [shape, *(s for age, s in others if age < SHAPES_IN_VIEW or s in captured)]
        return shape

    def is_due(self, shape: Shape, inputs: Sequence[Any], step: int) -> bool:
        """Counts a call that no capture serves. Once a shape is due, it stays so for the rest of the step."""
        if shape.last_missed != step:
            if shape.was_tried:
                shape.missed, shape.wait, shape.was_tried = 0, shape.wait * GROWTH, False
            shape.missed, shape.last_missed = shape.missed + 1, step
            shape.earlier_places, shape.places = shape.places, set()
        if shape.missed >= shape.wait - 1:
            shape.places.update(self._places_of(inputs).values())
        if shape.missed == shape.wait - 1 and self._watched_in != step:
            self._watched, self._watched_in = [], step
        return shape.missed >= shape.wait

    def assumptions(self, shape: Shape, inputs: Sequence[Any]) -> Assumptions:
        staying = {n for n, place in self._places_of(inputs).items() if place in shape.earlier_places}
        # What an unused head has saved lives as long as its output, and would hold the whole pool up.
        is_little = self._outliving_bytes <= SHARE_WORTH_COPYING * self.saved_bytes
        spared, copied_out = (set(), self._outliving) if is_little else (self._outliving, set())
        return Assumptions(staying - self._reallocated, spared, copied_out)

    def _places_of(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """A new batch often gets the last one's address, but never its storage."""
        tensors = ((n, inputs[n]) for n in self._forward.read if has_memory(inputs[n]))
        return {n: (StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr()) for n, tensor in tensors}

    # The last step before a capture shows how long its tensors live.

    def run_forward(
        self, run: Callable[[list[Any]], Sequence[Any]], inputs: list[Any], step: int
    ) -> Sequence[Any]:
        if self._watched_in != step:
            return run(inputs)
        given, outputs = _storages(inputs, self._forward.read), run(inputs)
        self._watched.append((given, saved := _storages(outputs, self._forward.activations)))
        self.saved_bytes = _bytes_alive(saved)
        return outputs

    def note_backward(self, step: int) -> None:
        """The step's last backward has the last word."""
        if self._watched_in == step and self._watched:
            self._outliving = {
                n for _, saved in self._watched for n, known in saved.items() if known() is not None
            }
            self._outliving_bytes = max(_bytes_alive(saved) for _, saved in self._watched)
            if _torch.backward_is_running():
                after_this_pass(self._look_for_freed_inputs)

    def _look_for_freed_inputs(self) -> None:
        for inputs, _ in self._watched:
            storages = ((n, known()) for n, known in inputs.items())
            self._reallocated.update(
                n for n, storage in storages if storage is not None and not storage.nbytes()
            )


def _storages(values: Sequence[Any], positions: Sequence[int]) -> Storages:
    return {n: weakref.ref(values[n].untyped_storage()) for n in positions if has_memory(values[n])}


def _bytes_alive(storages: Storages) -> int:
    return sum(
        storage.nbytes() for storage in {known() for known in storages.values()} if storage is not None
    )
