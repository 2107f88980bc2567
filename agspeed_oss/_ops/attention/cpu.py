"""The routines for attention on a CPU. Tensors are [batch, head, position, feature].

Ours is a candidate both for our op and for ATen's flash attention, which has no dropout.
"""

from __future__ import annotations

import ctypes
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Call, View, leaves
from agspeed_oss._compiler.ir.sizes import Size, hint
from agspeed_oss._compiler.lower.layout import dense_strides
from agspeed_oss._compiler.lower.library_calls import call as call_library
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._compiler.routine import Candidates, Routine, register_candidates
from agspeed_oss._ops.gemm.matrix import AMX_HEADERS, HEADERS
from agspeed_oss._ops.precompile import precompiles
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import Structure, in_passes, integers
from agspeed_oss._targets.cpu.routines import Binary, Source
from agspeed_oss._torch.compat import cpu_library

from .op import attention, attention_backward

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Heads(Structure):
    _fields_ = integers("batch_stride", "head_stride", "row_stride")


class Attention(Structure):
    _fields_ = (
        *((name, Heads) for name in ("query", "key", "value", "mask", "out")),
        ("extra", Heads * 4),
        ("mask_sizes", ctypes.c_int64 * 3),
        *integers("batches", "heads", "key_heads", "queries", "keys", "width", "value_width"),
        *integers("causal", "scales_by_width", "workers"),
        *((name, ctypes.c_double) for name in ("scale", "kept_scale")),
        *integers("parts", "block_queries"),
    )


_FILES = tuple(map(Path(__file__).with_name, ("attention.h", "forward.cpp", "backward.cpp")))
SOURCE = Source("attention", (*HEADERS, *_FILES), (Heads, Attention))
ON_AMX = Source("AMX attention", (*AMX_HEADERS, *_FILES), (Heads, Attention), ("-DAG_AMX_TILE",))


def _sources_for(dtype: DType) -> dict[str, Source]:
    return {"ours": SOURCE} | (
        {"ours on AMX": ON_AMX} if dtype is DType.BF16 and cpu_library.can_use_amx() else {}
    )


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
    for source in _sources_for(dtype).values():
        routines.start_early(source, dtype, cache)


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
        found |= routines.compiled(_sources_for(query.dtype), call, cache, describe)
    return found


def describe(binary: Binary, call: Call) -> Routine:
    grad, query, key, value, mask, kept, probability, causal, scale = _Arguments.of(call)
    # ATen's backward needs forward's logarithms, and may be the one chosen. Our op has none.
    others = [grad, *call.writes, None][:5] if grad else [*call.writes, None][:2]
    heads = [Heads(*t.strides[:3]) if t else Heads() for t in (query, key, value, None, *others)]
    mask_sizes: tuple[Size, ...] = ()
    if mask:  # it is broadcast from the right
        mask_sizes, heads[3] = (1, 1, 1, *mask.sizes)[-4:-1], Heads(*(0, 0, 0, *mask.strides)[-4:-1])
    (batches, query_heads, queries, width), (_, key_heads, keys, value_width) = query.sizes, value.sizes
    problem = Attention(
        *(*heads[:5], tuple(heads[5:]), mask_sizes),
        *(batches, query_heads, key_heads, queries, keys, width, value_width),
        *(causal, scale is None, torch.get_num_threads()),
        *(1 if scale is None else scale, 1 / (1 - probability)),
    )
    tensors = routines.positions(call, query, key, value, mask, kept, *others)
    return in_passes([binary.pass_of("attention_backward" if grad else "attention", problem, *tensors)])
