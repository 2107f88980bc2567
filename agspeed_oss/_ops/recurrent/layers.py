"""Splits torch's recurrent ops into GEMMs and a `recurrence` for each layer and direction.

On a GPU they stay outside the graph, with cuDNN or MIOpen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from agspeed_oss import _torch
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.dynamo.fake_impls import register_fake_impl

from ..registry import is_narrow_on_a_cpu, replaces
from .loops import CELLS
from .op import recurrence

WHOLE_UP_TO = 1 << 16  # weights, which with their gradients fill half of a 1 MB cache
WHOLE_FROM = 12  # sequences for each thread

_OPS: dict[str, Any] = {"tanh": torch.rnn_tanh, "relu": torch.rnn_relu, "gru": torch.gru, "lstm": torch.lstm}
_NOT_COVERED = "it has a recurrent layer that we cannot trace, such as one beside a torch.func transform"


class _Weights(NamedTuple):
    """The weights of one direction of one layer."""

    input: Tensor
    hidden: Tensor
    biases: Sequence[Tensor]  # both, or none
    projection: Tensor | None


class _Stack(NamedTuple):
    """A call of any of the four ops, on padded or on packed sequences."""

    cell: str
    input: Tensor
    batch_sizes: Tensor | None
    states: Sequence[Tensor]
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool
    is_batch_first: bool = False

    @staticmethod
    def of(cell: str, input: Tensor, *rest: Any) -> _Stack:
        is_packed = isinstance(rest[2], list | tuple)  # the parameters come one place later
        arguments: Sequence[Any] = rest if is_packed else (None, *rest)
        batch_sizes, states, *settings = arguments
        return _Stack(cell, input, batch_sizes, states if cell == "lstm" else [states], *settings)

    @property
    def directions(self) -> int:
        return 1 + self.is_bidirectional

    @property
    def projects(self) -> bool:
        return bool(self.states[0].shape[2] != self.states[-1].shape[2])

    def weights(self, number: int) -> _Weights:
        count = len(self.parameters) // (self.layers * self.directions)
        input, hidden, *rest = self.parameters[number * count : (number + 1) * count]
        return _Weights(input, hidden, rest[: 2 * self.has_biases], rest[-1] if self.projects else None)

    def is_well_formed(self) -> bool:
        """Whether the shapes fit. If they do not, eager says what is wrong."""
        is_packed, parts = self.batch_sizes is not None, self.layers * self.directions
        ranks = [tensor.dim() for tensor in (self.input, *self.states)]
        if ranks != [3 - is_packed, *[3] * (1 + (self.cell == "lstm"))] or not 0 <= self.dropout <= 1:
            return False
        batch = self.states[0].shape[1] if is_packed else self.input.shape[not self.is_batch_first]
        width, units = self.states[0].shape[2], self.states[-1].shape[2]
        gates = CELLS[self.cell].gates * units
        shapes: list[tuple[int, ...]] = [(parts, batch, state.shape[2]) for state in self.states]
        for number in range(parts):
            features = self.input.shape[-1] if number < self.directions else self.directions * width
            shapes += [(gates, features), (gates, width), *[(gates,)] * (2 * self.has_biases)]
            shapes += [(width, units)] * self.projects
        tensors = [*self.states, *self.parameters]
        return (
            [tensor.shape for tensor in tensors] == shapes
            and all(tensor.numel() > 0 and tensor.is_floating_point() for tensor in (self.input, *tensors))
            and (self.batch_sizes is None or _could_be_batch_sizes(self.batch_sizes))
        )

    def result_types(self) -> Sequence[torch.dtype] | None:
        """Returns None if eager refuses these types."""
        types = tuple(tensor.dtype for tensor in (self.input, *self.states, *self.parameters))
        if not torch.is_autocast_enabled("cpu"):
            return types[: 1 + len(self.states)] if len(set(types)) == 1 else None
        form = self.cell, self.batch_sizes is not None, self.projects
        modes = torch.get_autocast_dtype("cpu"), torch.is_grad_enabled(), torch.backends.mkldnn.enabled
        with ThreadPoolExecutor(1) as untraced:  # tracing is a state of the thread
            return untraced.submit(_types_under_autocast, *form, types[:3], *modes).result()


def _could_be_batch_sizes(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64 and tensor.dim() == 1 and bool(tensor.numel() > 0)


@cache
def _types_under_autocast(
    cell: str,
    is_packed: bool,
    projects: bool,
    given: tuple[torch.dtype, ...],
    narrow: torch.dtype,
    needs_gradients: bool,
    _may_use_onednn: bool,
) -> Sequence[torch.dtype] | None:
    """Asks eager for the result types, which depend on the cell, the processor and torch's version."""

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu")

    gates, width = 2 * CELLS[cell].gates, 2 - projects
    input, hidden = zeros(1, 1, 2, dtype=given[0]), zeros(1, 1, width, dtype=given[1])
    states = [hidden, zeros(1, 1, 2, dtype=given[2])] if cell == "lstm" else hidden
    rest = states, [zeros(gates, 2), zeros(gates, width), *[zeros(1, 2)] * projects], False, 1, 0, True, False
    arguments = (input[0], zeros(1, dtype=torch.int64) + 1, *rest) if is_packed else (input, *rest, False)
    try:
        with torch.autocast("cpu", narrow), torch.set_grad_enabled(needs_gradients):
            return [result.dtype for result in _OPS[cell](*arguments)]
    except RuntimeError:
        return None


def _bias_of_each_sum(weights: _Weights, cell: str) -> Tensor:
    units = weights.hidden.shape[0] // CELLS[cell].gates
    if not weights.biases:
        return weights.hidden.new_zeros(CELLS[cell].sums * units)
    if cell != "gru":
        return weights.biases[0] + weights.biases[1]
    (first, last), (back_first, back_last) = (bias.split([2 * units, units]) for bias in weights.biases)
    return torch.cat([first + back_first, last, back_last])


def _is_better_whole(stack: _Stack, weights: _Weights, rows: Tensor) -> bool:
    """Whether the loop should do the other GEMMs too, while their operands are in cache."""
    batch, size = stack.states[0].shape[1], weights.input.numel() + weights.hidden.numel()
    if rows.dtype is not torch.float32 or torch.is_autocast_enabled("cpu") or stack.projects:
        return False
    is_static = isinstance(batch, int) and isinstance(size, int)  # so that the choice adds no guard
    return is_static and size <= WHOLE_UP_TO and batch >= WHOLE_FROM * torch.get_num_threads()


def _one_direction(stack: _Stack, rows: Tensor, number: int) -> list[Tensor]:
    """Returns the direction's outputs, and its last states."""
    weights = stack.weights(number)
    is_whole = _is_better_whole(stack, weights, rows)
    inputs, input_weight = (rows, weights.input) if is_whole else (F.linear(rows, weights.input), None)
    hidden, memory = [*(state[number] for state in stack.states), None][:2]
    bias = _bias_of_each_sum(weights, stack.cell)
    operands = [  # autocast knows nothing of our op
        None if operand is None else operand.to(inputs.dtype)
        for operand in (hidden, memory, weights.hidden, bias, input_weight, weights.projection)
    ]
    reverse = number % stack.directions == 1
    outputs, _, _, *states = recurrence(inputs, *operands, stack.batch_sizes, stack.cell, reverse)
    return [outputs, *states]


def _run(stack: _Stack, types: Sequence[torch.dtype]) -> tuple[Tensor, ...]:
    by_step = stack.input.transpose(0, 1) if stack.is_batch_first else stack.input
    rows, last_states = by_step.flatten(0, -2), []
    for layer in range(stack.layers):
        if layer and stack.dropout and stack.is_training:
            rows = F.dropout(rows, stack.dropout)
        found = [_one_direction(stack, rows, layer * stack.directions + n) for n in range(stack.directions)]
        rows = torch.cat([each[0] for each in found], 1) if stack.is_bidirectional else found[0][0]
        last_states += [each[1:] for each in found]
    output = rows.to(types[0]).view(*by_step.shape[:-1], rows.shape[1])
    states = (torch.stack(each) for each in zip(*last_states, strict=True))
    return output.transpose(0, 1) if stack.is_batch_first else output, *map(Tensor.to, states, types[1:])


def refuse_other_recurrent_ops(module: fx.GraphModule) -> None:
    """Refuses the ops that were not replaced, which torch would trace unrolled and without their dropout."""
    if any(node.target in _OPS.values() for part in _torch.graphs_in(module) for node in part.graph.nodes):
        raise CompileError(_NOT_COVERED)


def _register(cell: str) -> Callable[..., Any]:
    def if_covered(*args: Any) -> tuple[Tensor, ...] | None:
        stack = _Stack.of(cell, *args)
        tensors = stack.input, *stack.states, *stack.parameters
        is_covered = all(map(is_narrow_on_a_cpu, tensors)) and stack.is_well_formed()
        return _run(stack, types) if is_covered and (types := stack.result_types()) else None

    def layers(*args: Any) -> Any:
        if (results := if_covered(*args)) is None:
            raise CompileError(_NOT_COVERED)
        return results

    layers.__name__ = layers.__qualname__ = f"{cell}_layers"  # fx prints it by name
    # Dynamo would unroll the op over time to find its example values, which is slow and fixes the length.
    register_fake_impl(
        _OPS[cell],
        lambda _, *args, **kwargs: None if kwargs else if_covered(*args),
        or_break="A recurrent layer runs eagerly",
    )
    return replaces(_OPS[cell])(layers)


tanh_layers, relu_layers, gru_layers, lstm_layers = map(_register, _OPS)
