"""Pooling. Small max pools become an `op` of ours, and then `kernels`. The rest are library calls."""

import torch

from agspeed_oss._compiler.lower.library_calls import follow_channels_last
from agspeed_oss._compiler.lower.site import lowers

aten = torch.ops.aten

lowers(
    aten.max_pool2d_with_indices,
    aten.max_pool2d_with_indices_backward,
    aten.avg_pool2d,
    aten.avg_pool2d_backward,
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool2d_backward,
)(follow_channels_last)
