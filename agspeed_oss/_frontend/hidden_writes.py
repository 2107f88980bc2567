"""Hides writes that eager does not count, such as BatchNorm's to its statistics, or one through `.data`.

AOTAutograd counts them all. A call that has saved such a tensor would then refuse its backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from agspeed_oss._torch.aot.interception import counts_a_write_to, writes_uncounted
from agspeed_oss._torch.aot.tracing import TracedInputs

Function = Callable[..., Any]


def hider(module: GraphModule, traced: TracedInputs) -> Callable[[Function], Function]:
    """Returns a decorator, under which a run of the graph counts only the writes that eager counts."""
    counted = counts_a_write_to(module)
    is_known = traced.are_plain and len(traced.mutated) == len(counted)
    hidden = [n for n, is_written in enumerate(traced.mutated) if is_known and is_written and not counted[n]]

    def hide(run: Function) -> Function:
        def run_uncounted(*inputs: Any) -> Any:
            with writes_uncounted(tuple(inputs[n] for n in hidden)):
                return run(*inputs)

        return run_uncounted if hidden else run

    return hide
