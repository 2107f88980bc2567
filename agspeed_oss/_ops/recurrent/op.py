"""The loop over time as one op, and its gradient as another. `loops` says what they take and give."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

from ..registry import define, differentiate
from . import loops
from .loops import CELLS, Gradients


def _units(weight: Tensor, cell: str) -> int:
    return weight.shape[0] // CELLS[cell].gates


def _fake(inputs: Tensor, hidden: Tensor, memory: Tensor | None, weight: Tensor, *rest: Any) -> list[Tensor]:
    rows, cell = inputs.shape[0], rest[-2]
    widths = hidden.shape[1], hidden.shape[1], CELLS[cell].kept * _units(weight, cell)
    states = [state.shape for state in (hidden, memory) if state is not None]
    return [inputs.new_empty(shape) for shape in (*((rows, width) for width in widths), *states)]


def _fake_backward(kept: Tensor, previous: Tensor, _grad: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    hidden, memory, weight, inputs, input_weight, projection, _, cell, _ = rest
    rows, units = kept.shape[0], _units(weight, cell)
    shapes, sums = Gradients(hidden.shape, None if memory is None else memory.shape), CELLS[cell].sums * units
    if inputs is None:
        shapes = shapes._replace(sums=(rows, sums))
    else:
        input_shape = weight.shape[0], inputs.shape[1]
        shapes = shapes._replace(input_weight=input_shape, weight=weight.shape, bias=(sums,))
    if input_weight is not None:
        shapes = shapes._replace(inputs=inputs.shape)
    if projection is not None:
        shapes = shapes._replace(projected=previous.shape, unprojected=(rows, units))
    return tuple(None if shape is None else kept.new_empty(shape) for shape in shapes)


_SHARED = "Tensor? input_weight, Tensor? projection, Tensor? batch_sizes, str cell, bool reverse"
recurrence = define(
    f"recurrence(Tensor inputs, Tensor hidden, Tensor? memory, Tensor weight, Tensor bias, {_SHARED})"
    " -> Tensor[]",
    loops.forward,
    _fake,
)
recurrence_backward = define(
    "recurrence_backward(Tensor kept, Tensor previous, Tensor? grad, Tensor grad_hidden, "
    f"Tensor? grad_memory, Tensor weight, Tensor? inputs, {_SHARED})"
    f" -> ({', '.join(['Tensor'] * len(Gradients._fields))})",
    loops.backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """A traced graph keeps only those that its backward reads."""
    ctx.mark_non_differentiable(*output[1:3])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:3], *inputs[:8])
    ctx.settings = inputs[8:]


def _gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    previous, kept, *arguments = ctx.saved_tensors
    if torch.is_grad_enabled():
        return _differentiable_gradients([*arguments, *ctx.settings], grads)
    inputs, hidden, memory, weight, _, input_weight, projection, batch_sizes = arguments
    grad, _, _, grad_hidden, grad_memory = [*grads, None][:5]
    for_last = [
        state.new_zeros(state.shape) if given is None and state is not None else given
        for state, given in ((hidden, grad_hidden), (memory, grad_memory))
    ]
    wanted_weight = input_weight if ctx.needs_input_grad[0] else None
    whole = (None, None) if input_weight is None else (inputs, wanted_weight)
    rest = *whole, projection, batch_sizes, *ctx.settings
    found = Gradients(*recurrence_backward(kept, previous, grad, *for_last, weight, *rest))
    if input_weight is None:
        for_weight, for_bias = loops.for_weight_and_bias(found.sums, previous, ctx.settings[0])
        found = found._replace(inputs=found.sums[:, : inputs.shape[1]], weight=for_weight, bias=for_bias)
    for_projection = None if projection is None else found.projected.T @ found.unprojected
    for_parameters = found.weight, found.bias, found.input_weight, for_projection
    return found.inputs, found.hidden, found.memory, *for_parameters, None, None, None


def _differentiable_gradients(arguments: list[Any], grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Runs the loop again for `create_graph=True`, to which what forward kept would be a constant."""
    # Through views of its own, since one argument may also be, or be computed from, another.
    sources = {n: x.view_as(x) for n, x in enumerate(arguments) if getattr(x, "requires_grad", False)}
    results = loops.forward(*(sources.get(n, x) for n, x in enumerate(arguments)))
    used = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
    roots, upstream = zip(*used, strict=True)
    found = torch.autograd.grad(roots, [*sources.values()], upstream, create_graph=True, allow_unused=True)
    return tuple(map(dict(zip(sources, found, strict=True)).get, range(len(arguments))))


differentiate(recurrence, _gradients, _save)
leave_to_the_library(recurrence, recurrence_backward)
