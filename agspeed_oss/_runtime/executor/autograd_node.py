"""Makes a small graph one node of autograd's graph, in C++: see `csrc/autograd_node.h`.

In a step of a millisecond, AOTAutograd's Python around the two programs costs more than they do. A graph
whose inputs and outputs are plain, distinct and unwritten, and that has one differentiable result, needs none
of it. The node runs the usual backward pass, and hands any other to Python.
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

LARGEST_BYTES = 32 << 20  # that the programs write; Ctrl-C waits for the node, and it keeps all inputs alive

_LIBRARY = torch.library.Library("agspeed_executor", "FRAGMENT")


@dataclass(frozen=True)
class Wiring:
    differentiable: Sequence[bool]  # for each of the caller's outputs
    saved: Sequence[int]  # backward's first inputs, as positions among forward's outputs
    detached: Sequence[int]  # those among them that must not follow `x.data = other`
    copied: Sequence[int]  # the inputs that a rerun needs copies of


# From the inputs, their versions in forward, the copies and the outputs' gradients, to those of the inputs.
Rerun = Callable[[list[Tensor], list[int], list[Tensor], list[Tensor | None]], Sequence[Tensor | None]]


def autograd_node(
    forward: Executable, backward: Executable, wiring: Wiring, rerun: Rerun
) -> Callable[..., Any]:
    """Returns a function of the graph's inputs, as one sequence. Its nodes keep `rerun` alive."""
    bindings, token = (forward.binding(), backward.binding()), torch.empty(0, device="cpu")
    vars(token).update(rerun=rerun, bindings=bindings)
    encoded = tuple(tuple(map(int, field)) for field in vars(wiring).values())
    natives = (binding.native for binding in bindings)
    return torch.classes.agspeed_executor.Differentiable(*natives, encoded, token).apply


def qualify(forward: Executable, backward: Executable) -> bool:
    """Whether two settled programs can be one node. Forward may be rerun, so it must not use the RNG."""
    instructions = [*forward.program.instructions, *backward.program.instructions]
    written = (v for inst in instructions for v in inst.writes if isinstance(v, Buffer))
    return (
        all(each.runs_without_python() for each in (forward, backward))
        and all(isinstance(v, Buffer | View) for v in (*forward.program.inputs, *forward.program.outputs))
        and not any(isinstance(inst, Call) and inst.has_effects for inst in instructions)
        and sum(hint(buffer.whole.span) * buffer.dtype.bits // 8 for buffer in written) <= LARGEST_BYTES
    )


_LIBRARY.define("rerun(Tensor token, Any arguments) -> Tensor?[]")
_LIBRARY.impl("rerun", lambda token, arguments: token.rerun(*arguments), "CompositeImplicitAutograd")
