"""Max pooling that remembers each winner in one byte: its tap in the window, not its place in the image.

ATen's saves eight bytes for each result, and cannot fuse with the activation before it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from agspeed_oss import _torch

from ..registry import define, differentiate, replaces

aten = torch.ops.aten

Sizes = Sequence[int]

MOST_POOLED_TAPS = 9  # each is unrolled


def tap_radix(window: Sizes, stride: Sizes) -> int:
    """A tap's number has a digit for each dimension. The radix leaves room for those that miss the window."""
    return max(taps + step - 1 for taps, step in zip(window, stride, strict=True))


def _taps(padded: Tensor, window: Sizes, stride: Sizes) -> Iterator[tuple[int, Tensor]]:
    """Each tap's number, and what it sees in every window."""
    for dim, (taps, step) in enumerate(zip(window, stride, strict=True), start=2):
        padded = padded.unfold(dim, taps, step)
    for tap in itertools.product(*map(range, window)):
        number = sum(digit * tap_radix(window, stride) ** place for place, digit in enumerate(tap))
        yield number, padded[(slice(None),) * (padded.dim() - len(tap)) + tap]


def _both_sides(padding: Sizes, sign: int = 1) -> list[int]:
    return [sign * amount for amount in reversed(padding) for _ in range(2)]


def _empty_results(image: Tensor, window: Sizes, stride: Sizes, padding: Sizes) -> tuple[Tensor, Tensor]:
    dimensions = zip(image.shape[2:], window, stride, padding, strict=True)
    sizes = [*image.shape[:2], *((size + 2 * pad - taps) // step + 1 for size, taps, step, pad in dimensions)]
    if _torch.memory_format_of(image) == torch.contiguous_format:
        largest = image.new_empty(sizes)
    else:
        largest = image.new_empty(sizes[0], *sizes[2:], sizes[1]).movedim(-1, 1)
    return largest, torch.empty_like(largest, dtype=torch.int8)


def _max_pool(image: Tensor, window: Sizes, stride: Sizes, padding: Sizes) -> tuple[Tensor, Tensor]:
    largest, winners = _empty_results(image, window, stride, padding)
    largest.fill_(-torch.inf)
    winners.fill_(-1)
    padded = (F.pad(x, _both_sides(padding)) for x in (image, torch.ones_like(image, dtype=torch.bool)))
    for (number, values), (_, inside) in zip(*(_taps(x, window, stride) for x in padded), strict=True):
        wins = inside & ((values > largest) | values.isnan() | (winners < 0))  # ATen's order of precedence
        largest.copy_(values.where(wins, largest))
        winners.masked_fill_(wins, number)
    return largest, winners


def _max_pool_backward(
    grad: Tensor, winners: Tensor, sizes: Sizes, window: Sizes, stride: Sizes, padding: Sizes
) -> Tensor:
    wide = torch.promote_types(grad.dtype, torch.float32)
    padded = F.pad(grad.new_zeros(sizes, dtype=wide), _both_sides(padding))
    for number, pixels in _taps(padded, window, stride):
        pixels += grad.where(winners == number, 0)
    return grad.new_empty(sizes).copy_(F.pad(padded, _both_sides(padding, -1)))


_GEOMETRY = "int[] window, int[] stride, int[] padding"
max_pool = define(f"max_pool(Tensor image, {_GEOMETRY}) -> (Tensor, Tensor)", _max_pool, _empty_results)
max_pool_backward = define(
    f"max_pool_backward(Tensor grad, Tensor winners, SymInt[] sizes, {_GEOMETRY}) -> Tensor",
    _max_pool_backward,
    lambda grad, _winners, sizes, *_: grad.new_empty(sizes),
)


def _save_winners(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.geometry = inputs[0].shape, *inputs[1:]


differentiate(
    max_pool,
    lambda ctx, grad, _: (max_pool_backward(grad, *ctx.saved_tensors, *ctx.geometry), None, None, None),
    _save_winners,
)


def _pooled(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    def per_dim(setting: Any) -> list[Any]:
        listed = list(setting) if isinstance(setting, Sequence) else [setting]
        return listed * rank if len(listed) == 1 else listed

    window, steps, pads, spreads = map(per_dim, (kernel_size, stride or kernel_size, padding, dilation))
    is_covered = (
        (input.dim(), input.requires_grad, ceil_mode, return_indices) == (rank + 2, True, False, False)
        and all(type(number) is int for number in (*input.shape[2:], *window, *steps, *pads, *spreads))
        and set(spreads) == {1}
        and input.numel()
        and math.prod(window) <= MOST_POOLED_TAPS
        and tap_radix(window, steps) ** rank <= torch.iinfo(torch.int8).max
    )
    if not is_covered:
        pool: Any = F.max_pool2d if rank == 2 else F.max_pool3d
        return pool(
            input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices
        )
    is_widened = rank == 3 and input.is_cpu and torch.is_autocast_enabled("cpu")  # which runs it in fp32
    return max_pool(input.float() if is_widened else input, window, steps, pads)[0]


@replaces(F.max_pool2d, where=lambda image: image.dtype is not torch.float64)
def max_pool2d(*args: Any, **kwargs: Any) -> Any:
    return _pooled(2, *args, **kwargs)


@replaces(F.max_pool3d, where=lambda image: image.dtype is not torch.float64)
def max_pool3d(*args: Any, **kwargs: Any) -> Any:
    return _pooled(3, *args, **kwargs)


def recompute_pooled_activations(joint: Graph) -> None:
    """Our backward does not read a pool's input, so the ReLU before it need not be saved."""
    for pool in joint.find_nodes(op="call_function", target=max_pool):
        relu: Any = pool.args[0]
        copies = [user for user in relu.users if user.target is aten.detach.default]
        is_only_pooled = relu.target is aten.relu.default and len(relu.users) == len(copies) + 1
        if is_only_pooled and relu.args[0].op != "placeholder":  # the caller may write to that
            further = (user for copy in copies for user in copy.users if user.target is aten.detach.default)
            for node in (relu, *copies, *further):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                node.meta.setdefault("ac_graph_id", 0)
