"""Tells early that a graph will be too large, from the loops that Dynamo is unrolling into it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from .utils import traced_frames

LOOKS = 20  # at the loops, on the way to the limit
_ITERATOR = re.compile("Iterator|GeneratorObject|ZipVariable")
_PLAIN_WHILE = re.compile(r"(\s*)while\b(?!.*\b(and|or|not|if)\b).*:\s*(#.*)?$")
_WAY_OUT = re.compile(r"\b(break|return)\b")


class _Countdown(NamedTuple):
    """It follows the gap between the two integers in a `while` loop's condition."""

    gap: int
    step: int  # by which each turn has closed it
    turns: int
    nodes: int  # before the first of those


class GraphSize:
    """It counts the nodes of one attempt at a frame."""

    def __init__(self, limit: int) -> None:
        self._limit, self._nodes = limit, 0
        self._first_seen: dict[int, tuple[Any, int, int]] = {}  # an iterator, the nodes, and its items left
        self._countdowns: dict[tuple[int, int], _Countdown] = {}  # by frame and line
        self._will_pass = False

    def add_node(self) -> bool:
        """Returns whether the graph has passed the limit, or will if a loop goes on to its end like this."""
        self._nodes += 1
        if self._nodes % max(self._limit // LOOKS, 1):
            return self._nodes > self._limit or self._will_pass
        iterators = [each for tx in traced_frames() for each in _iterators(tx)]
        return self._nodes + max(map(self._nodes_to_come, iterators), default=0) > self._limit

    def note_comparison(self, tx: Any, operands: Sequence[Any], result: Any) -> None:
        """A `while` loop that counts in equal steps tells how many turns it has left."""
        if not _is_all_that_ends_a_loop(tx.f_code.co_filename, tx.lineno):
            return
        last = self._countdowns.pop(loop := (id(tx), tx.lineno), None)
        match [each.as_python_constant() for each in (*operands, result) if each.is_python_constant()]:
            case [int(first), int(second), True]:
                gap = abs(first - second)
                step = last.gap - gap if last else 0
                if not last or step <= 0 or step != last.step:
                    self._countdowns[loop] = _Countdown(gap, step, 0, self._nodes)
                    return
                self._countdowns[loop] = now = last._replace(gap=gap, turns=last.turns + 1)
                if (added := self._nodes - now.nodes) >= self._limit // LOOKS:
                    self._will_pass = self._nodes + gap // step * added // now.turns > self._limit

    def _nodes_to_come(self, iterator: Any) -> int:
        left = _items_left(iterator)
        _, nodes, left_then = self._first_seen.setdefault(id(iterator), (iterator, self._nodes, left))
        if left_then <= left:
            return 0
        return left * (self._nodes - nodes) // (left_then - left + 1)  # both looks fell inside an iteration


def _is_all_that_ends_a_loop(file: str, line: int) -> bool:
    """Whether the line is a `while` with one condition, whose body has no other way out."""
    if not (head := _PLAIN_WHILE.match(linecache.getline(file, line))):
        return False
    inside = re.compile(rf"{head[1]}\s|\s*(#|$)")
    return not any(map(_WAY_OUT.search, takewhile(inside.match, linecache.getlines(file)[line:])))


def _iterators(tx: Any) -> list[Any]:
    return [each for each in tx.stack if _ITERATOR.search(type(each).__name__)]


def _items_left(iterator: Any) -> int:
    """It is 0 where unknown."""
    match vars(iterator):
        case {"len": int(left)}:
            return left
        case {"items": list(items), "index": int(index)}:
            return len(items) - index
        case {"inline_tracer": generator}:  # such as `enumerate`
            return max(map(_items_left, _iterators(generator)), default=0)
        case {"iterable": object(items=list(zipped))}:
            return min(map(_items_left, zipped), default=0)
        case {"iterables": list(zipped), "index": int(index)}:  # the same in torch 2.11
            return min((len(x) - index if isinstance(x, list) else _items_left(x) for x in zipped), default=0)
    return 0
