"""Triton functions that generated kernels call, mostly where Triton's defaults differ from torch's."""

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:
    from .interpreter import libdevice
else:
    from triton.language.extra import libdevice  # type: ignore[no-redef]

__all__ = [
    "bernoulli",
    "checked",
    "combine_max",
    "combine_min",
    "last_column",
    "libdevice",
    "logaddexp",
    "maximum",
    "minimum",
    "online_softmax",
    "online_softmax_by_tiles",
    "running",
    "with_nans_signed",
]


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
def online_softmax(largest: tl.tensor, total: tl.tensor, x: tl.tensor):  # type: ignore[no-untyped-def]
    """Updates the running maximum and the sum of `exp(x - maximum)`. The larger of two weights is 1."""
    grows = x > largest
    weight = tl.where(x == float("-inf"), 0, libdevice.exp(tl.where(grows, largest - x, x - largest)))
    return maximum(largest, x), tl.where(grows, total * weight + 1, total + weight)


@triton.jit
def online_softmax_by_tiles(largest: tl.tensor, total: tl.tensor, x: tl.tensor):  # type: ignore[no-untyped-def]
    """Does the same with one maximum and one sum for each row of `x`."""
    grown = maximum(largest, combine_max(x, 1))
    shift = tl.where(grown == float("-inf"), 0, grown)
    return grown, total * libdevice.exp(largest - shift) + tl.sum(libdevice.exp(x - shift), 1, keep_dims=True)


@triton.jit
def logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    gap = tl.where(a == b, 0, tl.abs(a - b))  # two infinities have none
    return maximum(a, b) + libdevice.log1p(libdevice.exp(-gap))


@triton.jit
def running(tile: tl.tensor, combine: tl.constexpr) -> tl.tensor:
    if combine == "add":
        return tl.cumsum(tile, 1)
    elif combine == "mul":
        return tl.cumprod(tile, 1)
    else:
        return tl.associative_scan(tile, 1, logaddexp)


@triton.jit
def last_column(tile: tl.tensor) -> tl.tensor:
    is_last = tl.arange(0, tile.shape[1])[None, :] == tile.shape[1] - 1
    return tl.sum(tl.where(is_last, tile, 0), 1, keep_dims=True)


@triton.jit
def checked(label: tl.tensor, valid: tl.tensor, complaint: tl.constexpr) -> tl.tensor:
    tl.device_assert(valid, complaint)
    return label


@triton.jit
def with_nans_signed(x: tl.tensor, negative: tl.constexpr) -> tl.tensor:
    """Atomics compare floats by their bits, so a NaN wins a maximum if positive, and a minimum if not."""
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    nan = tl.full([1, 1], -1 if negative else 2 ** (x.dtype.primitive_bitwidth - 1) - 1, bits.dtype)
    return tl.where(x != x, nan, bits).to(x.dtype, bitcast=True)


@triton.jit
def _four_words(  # type: ignore[no-untyped-def]
    seed: tl.tensor, offset: tl.tensor, position: tl.tensor, threads: tl.constexpr, vector: tl.constexpr
):
    """Returns the random bits of the aligned run of four that the position lies in."""
    run = position.to(tl.uint32 if position.dtype == tl.int32 else tl.uint64) // 4
    turn = run // (vector // 4)
    counter = offset.to(tl.uint64) // 4 + (turn // threads * (vector // 4) + run % (vector // 4))
    thread = (turn % threads).to(tl.uint32)
    return tl.philox(seed, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), thread, thread * 0)


@triton.jit
def bernoulli(
    seed: tl.tensor,
    offset: tl.tensor,
    position: tl.tensor,
    threads: tl.constexpr,
    vector: tl.constexpr,
    limit: tl.constexpr,
    runs_along: tl.constexpr,
) -> tl.tensor:
    """`runs_along` is the tile's dimension along which positions come in aligned runs of four, or None.

    Each run then shares one call of Philox, which is most of the arithmetic of such a kernel.
    """
    if runs_along == 0:
        return tl.trans(bernoulli(seed, offset, tl.trans(position), threads, vector, limit, 1))
    elif runs_along == 1 and position.shape[1] >= 4:
        # `split` and `join` take a last dimension of two, so a run is two pairs.
        runs = tl.reshape(position, [position.shape[0], position.shape[1] // 4, 2, 2])
        firsts = tl.split(tl.split(runs)[0])[0]
        a, b, c, d = _four_words(seed, offset, firsts, threads, vector)
        evens, odds = tl.join(a < limit, c < limit), tl.join(b < limit, d < limit)
        return tl.reshape(tl.join(evens, odds), position.shape)
    else:
        a, b, c, d = _four_words(seed, offset, position, threads, vector)
        word = position % 4
        return tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d)) < limit
