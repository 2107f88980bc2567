"""The routines for attention on a CPU. Tensors are [batch, head, position, feature].

`attention.cpp` is a candidate both for our op and for ATen's flash attention, which has no dropout.
"""

from __future__ import annotations

import ctypes
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Call, View, leaves
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower.layout import dense_strides
from agspeed_oss._compiler.lower.library_calls import call as call_library
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._compiler.routine import BoundRoutine, Candidates, Sizes, register_candidates
from agspeed_oss._ops.gemm.matrix import MATRIX_H, TILES_H
from agspeed_oss._ops.gemm.tasks import ROW_UNIT, STRAGGLING, parts_of, share_of
from agspeed_oss._ops.precompile import precompiles
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import in_passes, integers
from agspeed_oss._targets.cpu.routines import Binary, Source

from .op import attention, attention_backward

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_Heads = ctypes.c_int64 * 3

BLOCK_QUERIES = 96  # at most; their share of the keys' gradients is added at once
TASK_COST = 20  # in queries: each task packs the keys and values anew, and has sums of its own


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, _Heads) for name in ("query", "key", "value", "mask", "out")),
        ("extra", _Heads * 4),
        *integers("batches", "heads", "key_heads", "queries", "keys", "width", "value_width"),
        *integers("causal", "parts", "block_queries", "workers"),
        *((name, ctypes.c_double) for name in ("scale", "kept_scale")),
    )


SOURCE = Source((MATRIX_H, TILES_H, Path(__file__).with_name("attention.cpp")), (Attention,))


class _Arguments(NamedTuple):
    """The arguments of any of the four ops."""

    grad: View | None
    query: Any
    key: Any
    value: Any
    mask: Any
    kept: View | None
    probability: float
    causal: bool
    scale: float | None

    @staticmethod
    def of(call: Call) -> _Arguments:
        args: Any = call.args if call.target in (attention_backward, flash_backward) else (None, *call.args)
        if call.target in (attention, attention_backward):
            return _Arguments(*args[:9])
        args = *args[:4], call.kwargs["attn_mask"], None, *args[-2:], call.kwargs["scale"]
        return _Arguments(*args)


@lowers(attention, attention_backward, flash, flash_backward)
def _with_features_together(site: Site, *args: Any) -> Any:
    """A gradient may be a broadcast one, and a mask may be the same for all keys."""
    op = site.node.target
    keys = args[2 if op in (attention_backward, flash_backward) else 1].sizes[2]
    at_mask = {attention: 3, attention_backward: 4}.get(op, len(args) - 2)

    def in_rows(position: int, view: View) -> View:
        view = site.as_in_eager(view)
        if position == at_mask and view.sizes[-1:] in ((), (1,)):
            view = replace(view, sizes=(*view.sizes[:-1], keys), strides=(*view.strides[:-1], 0))
        needs_rows = len(view.sizes) == 4 or position == at_mask
        is_fit = not needs_rows or _is_in_rows(view)
        return view if is_fit else site.restride(view, dense_strides(view.sizes))

    given = [in_rows(position, arg) if isinstance(arg, View) else arg for position, arg in enumerate(args)]
    if op in (flash, flash_backward):
        return call_library(site, given[:-2], {"attn_mask": given[-2], "scale": given[-1]})
    return call_library(site, given, {})


def _is_in_rows(view: Any) -> bool:
    return view.strides[-1] == 1 or view.sizes[-1] == 1


@precompiles(torch.nn.functional.scaled_dot_product_attention, on="cpu")
def _start_attention(dtype: DType, cache: Cache, *_: object) -> None:
    routines.start_early(SOURCE, dtype, cache)


@register_candidates(attention, attention_backward, flash, flash_backward, on="cpu")
def _attention_candidates(call: Call, cache: Cache) -> Candidates:
    if not routines.is_worth_autotuning(call):
        return {}
    found = routines.torchs_own(call)
    if call.target in (flash, flash_backward) and len(call.kwargs) < 2:  # kernels are off, and so is its rule
        return found
    grad, query, key, value, mask, *_ = _Arguments.of(call)
    results = [result for result in leaves(call.results) if result and len(result.sizes) == 4]
    if (
        query.sizes[0] == key.sizes[0]
        and key.sizes[:3] == value.sizes[:3]
        and (mask is None or (mask.dtype is query.dtype and mask.sizes[-1:] == key.sizes[2:3]))
        and all(_is_in_rows(tensor) for tensor in (grad, query, key, value, mask, *results) if tensor)
        and routines.is_worth_compiling(routines.elements(query) * hint(key.sizes[2]))
    ):
        found["ours"] = routines.compiled(SOURCE, call, cache, prepare)
    return found


def prepare(binary: Binary, call: Call, sizes: Sizes) -> BoundRoutine:
    grad, query, key, value, mask, kept, probability, causal, scale = _Arguments.of(call)
    # ATen's backward needs forward's logarithms, and may be the one chosen. Our op has none.
    others = [grad, *call.writes, None][:5] if grad else [*call.writes, None][:2]
    strides = [t.strides[:3] if t else (0, 0, 0) for t in sizes([query, key, value, None, *others])]
    if mask:  # it is broadcast from the right
        dims = zip(*sizes([mask.sizes, mask.strides]), strict=True)
        strides[3] = (0, 0, 0, *(0 if size == 1 else stride for size, stride in dims))[-4:-1]
    (batches, heads, queries, width), (_, key_heads, keys, value_width) = sizes([query.sizes, value.sizes])
    workers = torch.get_num_threads()
    cut = _cut(batches * key_heads, heads // key_heads, queries, workers, causal or strides[3][2] != 0)
    problem = Attention(
        *strides[:5],
        tuple(strides[5:]),
        *(batches, heads, key_heads, queries, keys, width, value_width),
        *(causal, *cut, workers),
        *(width**-0.5 if scale is None else scale, 1 / (1 - probability)),
    )
    tensors = routines.positions(call, query, key, value, mask, kept, *others)
    return in_passes([binary.pass_of("attention_backward" if grad else "attention", problem, *tensors)])


def _cut(key_heads: int, group: int, queries: int, workers: int, rows_differ: bool) -> tuple[int, int]:
    """Returns into how many tasks the queries of one head of keys are dealt, and the size of their blocks."""

    def candidate(parts: int) -> tuple[float, tuple[int, int]]:
        dealt_at_once = 2 * parts if rows_differ and parts > 1 else parts  # there and back evens them out
        wanted = share_of(group * parts_of(queries, BLOCK_QUERIES), 1, dealt_at_once)
        block = share_of(queries, parts_of(wanted, group), ROW_UNIT)
        each = min(parts_of(group * parts_of(queries, block), parts) * block, group * queries) + TASK_COST
        return each * (parts_of(key_heads * parts, workers) + STRAGGLING), (parts, block)

    most_parts = min(parts_of(4 * workers, key_heads), parts_of(group * queries, 2 * ROW_UNIT))
    return min(map(candidate, range(1, most_parts + 1)))[1]
