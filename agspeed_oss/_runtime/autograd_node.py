"""A small graph as one node of autograd's graph, in C++: see `csrc/autograd_node.h`.

In a step of a millisecond, AOTAutograd's Python around the two programs costs more than they do. A graph
whose inputs and outputs are plain, distinct and unwritten needs none of it. The node covers the backward
that the graph has had so far. For any other, such as one under `create_graph`, it runs forward again the long
way, and is not used from then on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Buffer, Call, View
from agspeed_oss._compiler.ir.sizes import hint

from .executable import Executable

LARGEST_BYTES = 32 << 20  # that the steps write; Ctrl-C waits for the node, and it keeps all inputs alive

_LIBRARY = torch.library.Library("agspeed_executor", "FRAGMENT")


@dataclass(frozen=True)
class Wiring:
    differentiable: Sequence[bool]  # for each of the caller's outputs
    saved: Sequence[int]  # backward's first inputs, as positions among forward's outputs
    expected: Sequence[bool]  # whether each output gets a gradient


@dataclass
class _Companion:
    """The node keeps it alive, so it must not refer to the node."""

    long_way: Callable[..., Sequence[Tensor]]
    bindings: Any
    was_needed: bool = False


class AutogradNode:
    def __init__(
        self,
        forward: Executable,
        backward: Executable,
        wiring: Wiring,
        long_way: Callable[..., Sequence[Tensor]],
    ) -> None:
        bindings = forward.binding(), backward.binding()
        self.companion, token = _Companion(long_way, bindings), torch.empty(0, device="cpu")
        vars(token)["companion"] = self.companion
        encoded = tuple(tuple(map(int, field)) for field in vars(wiring).values())
        natives = (binding.native for binding in bindings)
        self.apply = torch.classes.agspeed_executor.Differentiable(*natives, encoded, token).apply


def qualify(forward: Executable, backward: Executable) -> bool:
    """Both must have settled. Forward must give the same again, so it draws no random numbers."""
    steps = [*forward.program.steps, *backward.program.steps]
    written = (v for step in steps for v in step.writes if isinstance(v, Buffer))
    return (
        all(each.runs_without_python() for each in (forward, backward))
        and all(
            isinstance(value, Buffer | View) for value in (*forward.program.inputs, *forward.program.outputs)
        )
        and not any(isinstance(step, Call) and step.has_effects for step in steps)
        and sum(hint(buffer.whole.span) * buffer.dtype.bits // 8 for buffer in written) <= LARGEST_BYTES
    )


def _differentiate_again(token: Tensor, tensors: Any) -> list[Tensor | None]:
    companion: _Companion = vars(token)["companion"]
    companion.was_needed, keeps_history = True, torch.is_grad_enabled()
    with torch.enable_grad():
        # Through a view, each gradient is this node's own share, and the input's hooks do not fire for it.
        inputs = [x.view_as(x) if x.requires_grad else x for x in tensors[0]]
        pairs = [
            pair for pair in zip(companion.long_way(*inputs), tensors[1], strict=True) if pair[1] is not None
        ]
    roots, gradients = ([pair[side] for pair in pairs] for side in (0, 1))
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(
        torch.autograd.grad(roots, wanted, gradients, create_graph=keeps_history, allow_unused=True)
        if pairs
        else ()
    )
    return [next(found, None) if x.requires_grad else None for x in inputs]


_LIBRARY.define("differentiate_again(Tensor token, Any tensors) -> Tensor?[]")
_LIBRARY.impl("differentiate_again", _differentiate_again, "CompositeImplicitAutograd")
