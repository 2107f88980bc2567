"""Attention. With dropout on a CPU it is an `op` of ours, and otherwise one of ATen's fused ones."""

import torch

from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

leave_to_the_library(
    *(
        getattr(torch.ops.aten, f"_scaled_dot_product_{kind}{direction}")
        for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
        for direction in ("", "_backward")
    )
)
