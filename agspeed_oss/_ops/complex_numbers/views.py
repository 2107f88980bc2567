"""Translates a view of a complex tensor into the same view of its pairs, which have one more dimension."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _same(_rank: int, *args: Any) -> tuple[Any, ...]:
    return args


def _sizes(_rank: int, sizes: list[Any], *rest: Any) -> tuple[Any, ...]:
    return [*sizes, 2], *rest


def _dim_first(rank: int, dim: int = 0, *rest: Any) -> tuple[Any, ...]:
    return dim % max(rank, 1), *rest


def _dim_second(rank: int, pieces: Any, dim: int = 0) -> tuple[Any, ...]:
    return pieces, dim % rank


# Each takes the complex tensor's rank and the op's other arguments, and returns those for the pairs.
VIEWS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys([aten.alias.default, aten.detach.default, aten.squeeze.default], _same),
    **dict.fromkeys([aten.view.default, aten._unsafe_view.default, aten.expand.default], _sizes),
    **dict.fromkeys([aten.slice.Tensor, aten.select.int, aten.unbind.int, aten.squeeze.dim], _dim_first),
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _dim_second),
    aten.unsqueeze.default: lambda rank, dim: (dim % (rank + 1),),
    aten.squeeze.dims: lambda rank, dims: ([dim % max(rank, 1) for dim in dims],),
    aten.permute.default: lambda rank, dims: ([*(dim % rank for dim in dims), rank],),
    aten.transpose.int: lambda rank, *dims: tuple(dim % max(rank, 1) for dim in dims),
    aten.t.default: lambda rank: (0, max(rank - 1, 0)),
}


def for_pairs(op: Any) -> Any:
    return aten.transpose.int if op is aten.t.default else op


def for_a_part(op: Any) -> Any:
    """A part need not be laid out as the complex tensor is, so it may have to be copied."""
    return aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op
