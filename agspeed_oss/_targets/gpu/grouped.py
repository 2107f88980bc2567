"""Grouped GEMMs in Triton. The groups' ends are read on the device, so the host never waits for them.

They multiply fp32 in full precision, whatever torch's settings allow.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import device  # noqa: F401 (it patches the interpreter)

ROWS, COLUMNS, DEPTH = 64, 64, 32  # of a tile


def gemm(rows: Tensor, matrices: Tensor, ends: Tensor, *, out: Tensor) -> None:
    """Computes `rows[group] @ matrices[number]` for each group, and zeros behind the last."""
    # Each group may end in a partial tile, and so may the rows behind the last.
    grid = triton.cdiv(len(rows), ROWS) + len(ends), triton.cdiv(out.shape[1], COLUMNS)
    _launch(_gemm, grid, rows, matrices, ends, out, LANES=triton.next_power_of_2(len(ends) + 1))


def outer_gemm(left: Tensor, right: Tensor, ends: Tensor, *, out: Tensor) -> None:
    """Computes `left[group].T @ right[group]` for each group."""
    grid = triton.cdiv(out.shape[1], ROWS), triton.cdiv(out.shape[2], COLUMNS), len(ends)
    _launch(_outer_gemm, grid, left, right, ends, out)


def _launch(
    kernel: Any, grid: Any, a: Tensor, b: Tensor, ends: Tensor, out: Tensor, **constants: int
) -> None:
    sizes = len(a), len(ends), a.shape[1], out.shape[-1]
    strides = *a.stride(), *b.stride(), *ends.stride(), *out.stride()
    constants |= {"ROWS": ROWS, "COLUMNS": COLUMNS, "DEPTH": DEPTH}
    with torch.cuda.device_of(out):  # `debug` keeps the assertion
        kernel[grid](a, b, ends, out, *sizes, *strides, **constants, debug=True, sanitize_overflow=False)


@triton.jit
def _bounds(ends, stride, number, groups, count):  # type: ignore[no-untyped-def]
    """Returns where groups begin and end. The one after the last has the remaining rows."""
    begin = tl.load(ends + (number - 1) * stride, (number > 0) & (number <= groups), other=0)
    end = tl.load(ends + number * stride, number < groups, other=0)
    is_in_order = (number >= groups) | (begin <= end)
    tl.device_assert(is_in_order, "the offsets of a grouped GEMM must not be negative or decrease")
    begin = tl.minimum(tl.maximum(begin, 0), count)
    return begin, tl.maximum(tl.where(number == groups, count, tl.minimum(end, count)), begin)


@triton.jit(do_not_specialize=["count"])
def _gemm(  # type: ignore[no-untyped-def]
    rows, matrices, ends, out, count, groups, depth, width,
    rows_0, rows_1, matrices_0, matrices_1, matrices_2, ends_0, out_0, out_1,
    LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Tiles are numbered group by group. A program past the last finds no group, and so no rows.
    lanes = tl.arange(0, LANES)
    begins, stops = _bounds(ends, ends_0, lanes, groups, count)
    tiles = tl.cdiv(stops - begins, ROWS)
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    is_ours = (tile >= 0) & (tile < tiles)
    first, end = tl.sum(tl.where(is_ours, begins + tile * ROWS, 0)), tl.sum(tl.where(is_ours, stops, 0))
    group = tl.sum(tl.where(is_ours, lanes, 0))

    i = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    j = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    matrix = matrices + group.to(tl.int64) * matrices_0
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(0, tl.where((first < end) & (group < groups), depth, 0), DEPTH):
        k = (step + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(rows + i * rows_0 + k[None, :] * rows_1, (i < end) & (k[None, :] < depth), other=0)
        b = tl.load(
            matrix + k[:, None] * matrices_1 + j * matrices_2, (k[:, None] < depth) & (j < width), other=0
        )
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + i * out_0 + j * out_1, total.to(out.dtype.element_ty), (i < end) & (j < width))


@triton.jit(do_not_specialize=["count"])
def _outer_gemm(  # type: ignore[no-untyped-def]
    left, right, ends, out, count, groups, height, width,
    left_0, left_1, right_0, right_1, ends_0, out_0, out_1, out_2,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    begin, end = _bounds(ends, ends_0, group, groups, count)
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    j = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(begin, end, DEPTH):
        k = (step + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(left + k[None, :] * left_0 + i * left_1, (k[None, :] < end) & (i < height), other=0)
        b = tl.load(right + k[:, None] * right_0 + j * right_1, (k[:, None] < end) & (j < width), other=0)
        total = tl.dot(a, b, total, input_precision="ieee")
    places = out + group.to(tl.int64) * out_0 + i * out_1 + j * out_2
    tl.store(places, total.to(out.dtype.element_ty), (i < height) & (j < width))
