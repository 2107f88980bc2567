"""Writes that eager does not count, such as BatchNorm's to its running statistics, or one through `.data`.

AOTAutograd counts them all. An eager call that has saved such a tensor would then refuse its backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from torch import UntypedStorage
from torch.fx import GraphModule

from agspeed_oss import _torch

# Our backward may recompute from an input what eager would have saved. It must hear of any write to that.
_read_by_a_backward: WeakSet[UntypedStorage] = WeakSet()


def note_reads(inputs: Sequence[Any], traced: _torch.TracedInputs) -> None:
    """Of a graph that has a backward. Inputs that it writes to are saved as copies."""
    written = traced.mutated if len(traced.mutated) == len(inputs) else [False] * len(inputs)
    for value, is_written in zip(inputs, written, strict=True):
        if _torch.is_plain_tensor(value) and not is_written:
            _read_by_a_backward.add(value.untyped_storage())


def kept_hidden(
    run: Callable[..., Any], module: GraphModule, traced: _torch.TracedInputs
) -> Callable[..., Any]:
    """`run`, counting only the writes that eager counts."""
    counted = _torch.counts_a_write_to(module)
    if not traced.are_plain or len(traced.mutated) != len(counted):
        return run
    hidden = [n for n, is_written in enumerate(traced.mutated) if is_written and not counted[n]]

    def run_uncounted(*inputs: Any) -> Any:
        unread = (inputs[n] for n in hidden if inputs[n].untyped_storage() not in _read_by_a_backward)
        with _torch.writes_uncounted(tuple(unread)):
            return run(*inputs)

    return run_uncounted if hidden else run
