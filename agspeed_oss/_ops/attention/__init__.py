"""Attention runs as one of ATen's fused ops, or on a CPU as an `op` of ours where ATen has none.

op.py         that op, and when it replaces ATen's
cpu.py        the candidates for both on a CPU
attention.h   our routine's tasks, and the steps that forward.cpp and backward.cpp share
"""

import torch

from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

leave_to_the_library(
    *(
        getattr(torch.ops.aten, f"_scaled_dot_product_{kind}{direction}")
        for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
        for direction in ("", "_backward")
    )
)
