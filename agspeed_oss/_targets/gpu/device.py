"""Functions that generated kernels call. They are where Triton's defaults differ from torch's."""

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:
    from .interpreter import libdevice
else:
    from triton.language.extra import libdevice  # type: ignore[no-redef]

__all__ = ["checked", "combine_max", "combine_min", "libdevice", "maximum", "minimum"]


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def _or_nan(result: tl.tensor, tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    nans = tl.sum(tl.where(tile != tile, tile, 0), axis, keep_dims=True)
    return tl.where(nans != nans, nans, result)


@triton.jit
def combine_max(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return _or_nan(tl.max(tile, axis, keep_dims=True), tile, axis)


@triton.jit
def combine_min(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return _or_nan(tl.min(tile, axis, keep_dims=True), tile, axis)


@triton.jit
def checked(label: tl.tensor, valid: tl.tensor) -> tl.tensor:
    tl.device_assert(valid, "Target is out of bounds.")
    return label
