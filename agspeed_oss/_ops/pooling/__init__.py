"""Pooling. Small max pools become an `op` of ours, and then `kernels`. The rest are library calls."""

import torch

from agspeed_oss._compiler.lower.library_calls import follow_channels_last
from agspeed_oss._compiler.lower.site import lowers

aten = torch.ops.aten

for _name in ("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"):
    lowers(getattr(aten, _name), getattr(aten, f"{_name}_backward"))(follow_channels_last)
