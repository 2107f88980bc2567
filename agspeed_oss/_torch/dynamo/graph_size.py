"""Tells early that a graph will be too large, from the steady loops that Dynamo is unrolling into it."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .steady_loops import Loops
from .utils import traced_frames

LOOKS = 20  # at the loops, on the way to the limit
_ITERATOR = re.compile("Iterator|GeneratorObject|ZipVariable")


@dataclass
class _Countdown:
    """It follows the gap between the two integers of a `while`, as long as that closes in equal steps."""

    gap: int
    step: int


class GraphSize:
    """It counts the nodes of one attempt at a frame."""

    def __init__(self, limit: int) -> None:
        self._limit, self._nodes, self._loops = limit, 0, Loops()
        self._first_seen: dict[int, tuple[Any, int, int]] = {}  # a loop, the nodes, and its turns left
        self._countdowns: dict[tuple[int, int], _Countdown] = {}  # by frame and line

    def add_node(self) -> bool:
        """Returns whether the graph has passed the limit, or will before a steady loop ends."""
        self._nodes += 1
        if self._nodes % max(self._limit // LOOKS, 1):
            return self._nodes > self._limit
        # A generator runs only as far as its consumer asks, so it counts through that one's loop.
        frames = (tx for tx in traced_frames() if not tx.f_code.co_flags & inspect.CO_GENERATOR)
        to_come = [self._nodes_to_come(*loop) for tx in frames for loop in self._steady_loops(tx)]
        return self._nodes + max(to_come, default=0) > self._limit

    def note_comparison(self, tx: Any, operands: Sequence[Any], result: Any) -> None:
        """A `while` loop that counts in equal steps tells how many turns it has left."""
        if "while" not in linecache.getline(tx.f_code.co_filename, tx.lineno):  # reading a value guards it
            return
        last = self._countdowns.pop(place := (id(tx), tx.lineno), None)
        match [each.as_python_constant() for each in (*operands, result) if each.is_python_constant()]:
            case [int(first), int(second), True]:
                gap = abs(first - second)
                step = last.gap - gap if last else 0
                now = self._countdowns[place] = last if last and last.step == step else _Countdown(gap, step)
                now.gap = gap

    def _nodes_to_come(self, loop: Any, left: int) -> int:
        _, nodes, left_then = self._first_seen.setdefault(id(loop), (loop, self._nodes, left))
        if left_then <= left:
            return 0
        return left * (self._nodes - nodes) // (left_then - left + 1)  # both looks fell inside a turn

    def _steady_loops(self, tx: Any) -> Iterator[tuple[Any, int]]:
        """Yields what stands for each steady loop that the frame is in, and how many turns that has left."""
        iterators = [each for each in tx.stack if _ITERATOR.search(type(each).__name__)]
        code, loops = tx.f_code, self._loops
        for iterator, is_steady in zip(iterators, loops.are_fors_steady(code, tx.lineno), strict=False):
            if is_steady:
                yield iterator, self._items_left(iterator)
        for (frame, line), countdown in self._countdowns.items():
            if frame == id(tx) and countdown.step > 0 and loops.is_a_steady_while(code, line, tx.lineno):
                yield countdown, countdown.gap // countdown.step

    def _items_left(self, iterator: Any) -> int:
        """It is 0 where unknown."""
        match vars(iterator):
            case {"len": int(left)}:
                return left
            case {"items": list(items), "index": int(index)}:
                return len(items) - index
            case {"inline_tracer": generator}:  # such as `enumerate`
                return max((left for _, left in self._steady_loops(generator)), default=0)
            case {"iterable": object(items=list(zipped))}:
                return min(map(self._items_left, zipped), default=0)
            case {"iterables": list(zipped), "index": int(index)}:  # the same in torch 2.11
                each = (len(x) - index if isinstance(x, list) else self._items_left(x) for x in zipped)
                return min(each, default=0)
        return 0
