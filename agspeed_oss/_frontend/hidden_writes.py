"""Writes that eager does not count, such as BatchNorm's to its running statistics, or one through `.data`.

AOTAutograd counts them all. A call that has saved such a tensor would then refuse its backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from agspeed_oss._torch.aot.interception import counts_a_write_to, writes_uncounted
from agspeed_oss._torch.aot.tracing import TracedInputs


def kept_hidden(run: Callable[..., Any], module: GraphModule, traced: TracedInputs) -> Callable[..., Any]:
    """`run`, counting only the writes that eager counts."""
    counted = counts_a_write_to(module)
    if not traced.are_plain or len(traced.mutated) != len(counted):
        return run
    hidden = [n for n, is_written in enumerate(traced.mutated) if is_written and not counted[n]]

    def run_uncounted(*inputs: Any) -> Any:
        with writes_uncounted(tuple(inputs[n] for n in hidden)):
            return run(*inputs)

    return run_uncounted if hidden else run
