"""Lowers a GPU's dropout to kernels that draw ATen's numbers, so that it fuses with its neighbours."""

from __future__ import annotations

import bisect
import ctypes
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import affine
from agspeed_oss._compiler.ir.program import Buffer, Call, View
from agspeed_oss._compiler.ir.sizes import exact_quotient, product
from agspeed_oss._compiler.ir.values import Bernoulli, Position
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES, Traced, dense_strides, has_strides, memory_order
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library
from agspeed_oss._compiler.lower.site import Declined, Site, lowers
from agspeed_oss._compiler.philox import WORDS, random_bits
from agspeed_oss._compiler.target import forked_rng, target_of

from ..indexing.selection import position_type
from ..registry import define

aten = torch.ops.aten
log = logging.getLogger(__name__)

# What ATen's kernel is launched with.
BLOCK_THREADS = 256
VECTOR_BITS = 128


class Grid(NamedTuple):
    """How ATen shares out a large dropout."""

    threads: int
    unroll: int  # each thread reserves a multiple of this many numbers


def _fake_state(*_: int, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.empty((), dtype=torch.int64, device=device) for _ in ("seed", "offset"))


# Moves the generator past what that many threads draw, and returns its seed and its offset from before.
philox_state = define(
    "philox_state(SymInt numbers, int threads, int unroll, *, Device device) -> (Tensor, Tensor)",
    None,
    _fake_state,
    torch.Tag.nondeterministic_seeded,
)
leave_to_the_library(philox_state)


@lowers(aten.native_dropout.default)
def dropout(site: Site, x: View, probability: float, train: bool | None) -> tuple[View, View]:
    ((_, eager),), (result, mask) = site.operands, site.traced
    device, count, vector = eager.device, product(x.sizes), VECTOR_BITS // x.dtype.bits
    if train is False or not 0 < probability < 1 or x.dtype.widened is not DType.F32:
        raise Declined("it is no ordinary dropout")
    if not _is_in_whole_vectors(site.node.all_input_nodes[0], eager, vector):
        raise Declined("ATen may draw in another order for this operand")
    try:
        grid = grid_of(device, x.dtype)
    except torch.OutOfMemoryError:
        raise Declined("there is no memory left to compare our mask with ATen's") from None
    if not grid:
        raise Declined("ATen draws other numbers on this device")

    state = [Buffer(DType.I64, device, (), ()) for _ in ("seed", "offset")]
    origin, how = replace(site.origin, op=str(philox_state.overloadpacket)), {"device": device}
    site.instructions.append(Call(philox_state, (count, *grid), how, state, origin, has_effects=True))

    nest, keeping = site.nest(), _in_fp32(1 - probability)
    seed, offset = (nest.load(each.whole) for each in state)
    position = Position(position_type(count), affine(zip(nest.coordinates, eager.strides, strict=True)))
    drawn = Bernoulli(DType.BOOL, seed, offset, position, grid.threads, vector, _limit(keeping))
    kept = site.store(nest, drawn, mask)
    return site.store(nest, nest.load(x) * nest.load(kept).to(DType.F32) * (1 / keeping), result), kept


def _is_in_whole_vectors(node: Node, x: Traced, vector: int) -> bool:
    """The allocator aligns what a graph makes, but an input may lie at any address."""
    return (
        _torch.memory_owner(node).op == "call_function"
        and has_strides(x, dense_strides(x.sizes, memory_order(x.sizes, x.strides)))
        and all(exact_quotient(size, vector) is not None for size in (x.offset, product(x.sizes)))
    )


def _in_fp32(number: float) -> float:
    return ctypes.c_float(number).value


def _limit(keeping: float) -> int:
    """Returns the first 32 bits that drop an element. ATen compares the float that cuRAND makes of them."""
    return bisect.bisect_left(range(2**32), keeping, key=lambda bits: _in_fp32(_in_fp32(bits) + 0.5) / 2**32)


@cache
def grid_of(device: torch.device, dtype: DType) -> Grid | None:
    """Returns None unless we can draw ATen's mask, and leave the generator where ATen does."""
    if target_of(device).is_host or not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(device)
    blocks = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // BLOCK_THREADS)
    try:
        # Torch 2.14 reserves four numbers at a time, and 2.16 a whole vector.
        for unroll in sorted({WORDS, VECTOR_BITS // dtype.bits}):
            if _agrees_with_aten(device, dtype, grid := Grid(blocks * BLOCK_THREADS, unroll)):
                return grid
        log.debug("dropout is left to ATen, which draws other numbers on %s than we would", device)
    except NotImplementedError as error:
        log.debug("dropout is left to ATen: %s", error)
    return None


def _agrees_with_aten(device: torch.device, dtype: DType, grid: Grid) -> bool:
    """Compares samples of a mask for which some threads take a second turn, and where the generator ends."""
    vector = VECTOR_BITS // dtype.bits
    count = (grid.threads + grid.threads // 8) * vector
    step = 251  # a prime, so that the samples fall on every place in a vector

    def drawn_by(function: Callable[[], Any]) -> tuple[Any, Any]:
        with forked_rng([device]):
            philox_state(2**34 + 4, 1, WORDS, device=device)  # so that both halves of the counter matter
            return function(), target_of(device).generator_state(device)

    zeros = torch.zeros(count, dtype=TORCH_DTYPES[dtype], device=device)
    (_, theirs), their_end = drawn_by(lambda: torch.native_dropout(zeros, 0.5, True))
    (seed, offset), our_end = drawn_by(lambda: philox_state(count, *grid, device=device))
    bits = random_bits(seed, offset, torch.arange(0, count, step, device=device), grid.threads, vector)
    return (bits < _limit(0.5)).equal(theirs[::step]) and our_end.equal(their_end)
