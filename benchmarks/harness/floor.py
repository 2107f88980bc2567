"""Computes a step's floor, which is the time of its GEMM FLOPs at the best matmul rate seen here."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

_REPEATS = 30
_PATIENCE_S = 2  # for each routine: emulated bf16 can take seconds for one GEMM


def floor_seconds(step: Callable[[], object], dtype: torch.dtype, device: str) -> float:
    return _matrix_flops(step) / _best_matmul_rate(dtype, device)


def _matrix_flops(step: Callable[[], object]) -> int:
    def conv_backward(grad: Any, x: Any, w: Any, *args: Any, out_shape: Any = None) -> int:
        transposed, wanted = args[4], args[7]
        return conv_flop_count(x, w, grad, transposed) * sum(wanted[:2])

    rules = {torch.ops.aten.convolution_backward: conv_backward}  # the stock rule ignores groups
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=rules) as mode:
        step()
    return mode.get_total_flops()


def _best_matmul_rate(dtype: torch.dtype, device: str) -> float:
    n = 8192 if device == "cuda" else 768
    a, b = torch.randn(2, n, n, device=device).to(dtype)
    best = _best_time(lambda: a @ b.t(), device)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        with contextlib.suppress(RuntimeError):  # oneDNN refuses bf16 on processors without it
            best = min(best, _best_time(lambda: linear(a, b, None, "none", [], ""), device))
    return 2 * n**3 / best


def _best_time(routine: Callable[[], object], device: str) -> float:
    best, deadline = math.inf, time.perf_counter() + _PATIENCE_S
    for _ in range(_REPEATS):
        start = time.perf_counter()
        routine()
        torch.get_device_module(device).synchronize()
        best = min(best, time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return best
