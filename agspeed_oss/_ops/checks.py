"""Keeps ATen's checks of values, which a decomposition or a kernel would otherwise lose."""

import math
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.lower.site import Declined


def assert_between(values: Tensor, lowest: int, highest: int, message: str) -> None:
    """Traces an assertion, which stays in the graph even where nothing uses the op's result. NaN fails it."""
    torch.ops.aten._assert_async.msg(((values >= lowest) & (values <= highest)).all(), message)


def decline_overflow(number: Any, dtype: DType) -> None:
    """Leaves the op to ATen, which refuses to fill an fp16 tensor with -1e9 where a cast would give -inf."""
    if isinstance(number, int | float) and math.isfinite(number) and dtype is not DType.BOOL:
        limits = (torch.finfo if dtype.is_float else torch.iinfo)(TORCH_DTYPES[dtype])
        if not limits.min <= number <= limits.max:
            raise Declined("a number does not fit the tensor's dtype")
