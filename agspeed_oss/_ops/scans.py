"""Lowers scans, such as `cumsum` and `cumprod`."""

from typing import Any

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.values import Running
from agspeed_oss._compiler.lower.site import Declined, Site, lowers
from agspeed_oss._compiler.target import target_of

aten = torch.ops.aten


def _scans(combine: Running, *ops: Any) -> None:
    @lowers(*ops)
    def rule(site: Site, view: View, dim: int, *_: Any) -> View:
        if not view.sizes:
            raise Declined("a tensor has no dimensions")
        nest, dim, dtype = site.nest(), dim % len(view.sizes), site.traced.dtype
        is_host = target_of(site.traced.device).is_host
        if not is_host and nest.has_few_long_rows([dim]):
            raise Declined("its few rows would leave the device idle")
        wide = DType.F64 if is_host and dtype is DType.F32 else dtype.widened  # as ATen accumulates
        return site.store(nest, nest.scan(combine, nest.load(view).to(dtype).to(wide), dim))


_scans("add", aten.cumsum.default)
_scans("mul", aten.cumprod.default)
_scans("logaddexp", aten.logcumsumexp.default)
