"""Fusion: fewer kernels, and fewer trips through memory.

Lowering gives one small kernel per operation. Two transformations combine them:

inline   recompute an elementwise producer inside its consumers, wherever they read it
merge    run two kernels in one loop nest, which keeps reductions and several outputs

Each is a memoised function of nameless kernels, so a repeated layer is fused once. `policy` decides
where to try them, and the scheduler has the last word. Whether a GEMM should take part is for the
autotuner to say, so `gemms` only offers such fusions.
"""

from .policy import fuse

__all__ = ["fuse"]
