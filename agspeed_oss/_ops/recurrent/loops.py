"""Runs one direction of one layer in torch's ops, which defines what `recurrence.cpp` computes.

Rows are ordered as in a packed sequence: by step, and within a step from the longest sequence on.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Cell(NamedTuple):
    """A cell's widths, in multiples of the hidden size."""

    gates: int
    kept: int  # for backward
    sums: int  # a GRU's last gate has one for its input, and then one for its recurrent part


CELLS = {"tanh": Cell(1, 1, 1), "relu": Cell(1, 1, 1), "gru": Cell(3, 4, 4), "lstm": Cell(4, 5, 4)}
MALFORMED = "the batch sizes of a packed sequence do not fit its data and its state, at step {}"


def _steps(rows: int, batch: int, batch_sizes: Tensor | None, reverse: bool) -> list[tuple[int, int]]:
    """Returns the first row of each time step, and how many sequences it has."""
    counts = [batch] * (rows // batch) if batch_sizes is None else batch_sizes.tolist()
    ends = list(itertools.accumulate(counts))
    for step, (before, count) in enumerate(itertools.pairwise([batch, *counts])):
        if not (0 <= count <= before and counts[0] == batch and (ends[-1] == rows or step < len(counts) - 1)):
            raise RuntimeError(MALFORMED.format(step))
    steps = [(end - count, count) for end, count in zip(ends, counts, strict=True)]
    return steps[::-1] if reverse else steps


def _updated(state: Tensor, first_rows: Tensor) -> Tensor:
    count = first_rows.shape[0]
    return first_rows if count == state.shape[0] else torch.cat([first_rows, state[count:]])


def _joined(steps: list[tuple[Tensor, ...]], reverse: bool) -> list[Tensor]:
    return [torch.cat(parts[::-1] if reverse else parts) for parts in zip(*steps, strict=True)]


def forward(
    inputs: Tensor,
    hidden: Tensor,
    memory: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    input_weight: Tensor | None,
    projection: Tensor | None,
    batch_sizes: Tensor | None,
    cell: str,
    reverse: bool,
) -> list[Tensor]:
    """The outputs, the state before each step, what else backward needs, and the last states.

    With `input_weight` it is a *whole* layer. Otherwise `inputs` are already multiplied by that.
    There is a bias for each of the cell's sums.
    """
    found: list[tuple[Tensor, ...]] = []
    hidden, weight = hidden.float(), weight.float()
    bias, inner_bias = bias.float().tensor_split([weight.shape[0]])
    biased = (inputs if input_weight is None else inputs @ input_weight.T) + bias
    memory, projection = (None if x is None else x.float() for x in (memory, projection))
    for first, count in _steps(inputs.shape[0], hidden.shape[0], batch_sizes, reverse):
        given, before = biased[first : first + count], hidden[:count]
        fed_back = before @ weight.T
        if memory is not None:
            i, f, g, o = (given + fed_back).chunk(4, 1)
            i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
            kept = torch.cat([i, f, g, o, memory[:count]], 1)
            memory = _updated(memory, f * memory[:count] + i * g)
            after = o * memory[:count].tanh()
            after = after if projection is None else after @ projection.T
        elif cell == "gru":
            (r, z, n), (back_r, back_z, back_n) = given.chunk(3, 1), fed_back.chunk(3, 1)
            r, z = (r + back_r).sigmoid(), (z + back_z).sigmoid()
            back_n = back_n + inner_bias
            n = (n + r * back_n).tanh()
            kept, after = torch.cat([r, z, n, back_n], 1), n + z * (before - n)
        else:
            kept = after = getattr(given + fed_back, cell)()
        hidden = _updated(hidden, after)
        found.append((after, before, kept))
    return [x.to(inputs.dtype) for x in (*_joined(found, reverse), hidden, memory) if x is not None]


def _recurrent_part(for_sums: Tensor, cell: str) -> list[Tensor]:
    """The columns of the sums' gradient that flow into the recurrent weight, in its order."""
    units = for_sums.shape[1] // CELLS[cell].sums
    return [for_sums[:, : 2 * units], for_sums[:, 3 * units :]] if cell == "gru" else [for_sums]


class Gradients(NamedTuple):
    """Any gradient may be None. A whole layer gives the last four, and any other the three before them."""

    hidden: Any
    memory: Any
    sums: Any = None
    projected: Any = None  # these two are the factors of a projection's gradient
    unprojected: Any = None
    inputs: Any = None
    input_weight: Any = None
    weight: Any = None
    bias: Any = None


def for_weight_and_bias(for_sums: Tensor, previous: Tensor, cell: str) -> tuple[Tensor, Tensor]:
    parts = [part.T @ previous for part in _recurrent_part(for_sums, cell)]
    return torch.cat(parts) if len(parts) > 1 else parts[0], for_sums.sum(0)


def backward(
    kept: Tensor,
    previous: Tensor,
    grad: Tensor | None,
    grad_hidden: Tensor,
    grad_memory: Tensor | None,
    weight: Tensor,
    inputs: Tensor | None,
    input_weight: Tensor | None,
    projection: Tensor | None,
    batch_sizes: Tensor | None,
    cell: str,
    reverse: bool,
) -> Gradients:
    """A whole layer is given its `inputs`, and their weight if they need a gradient."""
    found: list[tuple[Tensor, ...]] = []
    hidden, weight = grad_hidden.float(), weight.float()
    memory, projection = (None if x is None else x.float() for x in (grad_memory, projection))
    for first, count in _steps(kept.shape[0], hidden.shape[0], batch_sizes, not reverse):
        rows = slice(first, first + count)
        gates = kept[rows].float().chunk(CELLS[cell].kept, 1)
        for_after = hidden[:count] if grad is None else hidden[:count] + grad[rows]
        factors: tuple[Tensor, ...] = ()
        if memory is not None:
            i, f, g, o, before = gates
            squashed = (f * before + i * g).tanh()
            if projection is not None:
                factors, for_after = (for_after, o * squashed), for_after @ projection
            for_memory = memory[:count] + for_after * o * (1 - squashed * squashed)
            memory = _updated(memory, for_memory * f)
            parts = [for_memory * g * i * (1 - i), for_memory * before * f * (1 - f)]
            parts += [for_memory * i * (1 - g * g), for_after * squashed * o * (1 - o)]
        elif cell == "gru":
            r, z, n, back_n = gates
            for_n = for_after * (1 - z) * (1 - n * n)
            for_z = for_after * (previous[rows] - n) * z * (1 - z)
            parts = [for_n * back_n * r * (1 - r), for_z, for_n, for_n * r]
        elif cell == "tanh":
            parts = [for_after * (1 - gates[0] * gates[0])]
        else:
            parts = [for_after.masked_fill(gates[0] <= 0, 0)]
        for_sums = torch.cat(parts, 1)
        for_before = torch.cat(_recurrent_part(for_sums, cell), 1) @ weight
        hidden = _updated(hidden, for_before + for_after * gates[1] if cell == "gru" else for_before)
        found.append((for_sums, *factors))
    joined = Gradients(hidden, memory, *_joined(found, not reverse))
    if inputs is None:
        return Gradients(*(None if x is None else x.to(kept.dtype) for x in joined))
    for_gemm = joined.sums[:, : weight.shape[0]]
    for_inputs = None if input_weight is None else for_gemm @ input_weight
    for_parameters = for_gemm.T @ inputs, *for_weight_and_bias(joined.sums, previous, cell)
    return Gradients(hidden, memory, None, None, None, for_inputs, *for_parameters)
