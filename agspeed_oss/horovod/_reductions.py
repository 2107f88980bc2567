"""Defines how the ranks' values combine, and the scaling before and after that."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Op(enum.Enum):
    Average, Sum, Adasum, Min, Max, Product = range(6)


Average, Sum, Adasum, Min, Max, Product = Op


class Reduction(NamedTuple):
    op: Op
    prescale: float = 1.0
    postscale: float = 1.0

    @classmethod
    def chosen(
        cls, op: Op | None, prescale: float, postscale: float, average: bool | None = None
    ) -> Reduction:
        """Checks a user's arguments. `average` is Horovod's older spelling of `op`."""
        if average is not None:
            if op is not None:
                raise ValueError("give `op` or `average`, not both")
            op = Average if average else Sum
        if op is Adasum:
            raise NotImplementedError(
                "Adasum is not supported: use op=hvd.Average, and scale the learning rate with hvd.size()"
            )
        return cls(Average if op is None else Op(op), float(prescale), float(postscale))

    @property
    def is_linear(self) -> bool:
        return self.op in (Average, Sum)

    @property
    def torch_op(self) -> dist.ReduceOp.RedOpType:
        others = {Min: dist.ReduceOp.MIN, Max: dist.ReduceOp.MAX, Product: dist.ReduceOp.PRODUCT}
        return others.get(self.op, dist.ReduceOp.SUM)

    def neutral(self, dtype: torch.dtype) -> float:
        """Returns the value that leaves the other ranks' result as it is."""
        if self.op in (Min, Max):
            if dtype.is_floating_point:
                return math.inf if self.op is Min else -math.inf
            return torch.iinfo(dtype).max if self.op is Min else torch.iinfo(dtype).min
        return int(self.op is Product)

    def over_rows(self, rows: Tensor) -> Tensor:
        others: dict[Op, Callable[..., Tensor]] = {Min: torch.amin, Max: torch.amax, Product: torch.prod}
        return others.get(self.op, torch.sum)(rows, 0).to(rows.dtype)

    def before(self, tensor: Tensor) -> Tensor:
        """Scales the operand in place."""
        return _scale(tensor, self.prescale, 1)

    def after(self, tensor: Tensor, ranks: int) -> Tensor:
        """Scales the result in place."""
        return _scale(tensor, self.postscale, ranks if self.op is Average else 1)


def _scale(tensor: Tensor, factor: float, divisor: int) -> Tensor:
    """Integers round towards zero, once."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    if is_integer and factor != 1:
        return tensor.copy_(tensor.double() * factor / divisor)
    if divisor != 1:
        tensor.div_(divisor, rounding_mode="trunc" if is_integer else None)
    return tensor if factor == 1 else tensor.mul_(factor)
