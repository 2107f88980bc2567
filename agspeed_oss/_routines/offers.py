"""Which routines suit a library call."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _ops, _torch
from .._cache import Cache
from .._ir.dtypes import DType
from .._ir.program import Buffer, Call, View, leaves
from .._ir.sizes import hint, product
from .._lower.layout import TORCH_DTYPES
from . import attention, borrowed, convolution, winograd
from .loss_head import loss_head
from .native import MOST_TAPS, Library
from .product import lies_in_lines, multiply

log = logging.getLogger(__name__)
aten = torch.ops.aten

Candidates = dict[str, Callable[..., Any]]

WORTH_TUNING_FROM = 4096  # elements in the largest operand
WORTH_COMPILING_FROM = 1 << 20  # multiply-adds; below this, the cost of a call decides, and ATen's is lower


class Routines:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._libraries: dict[tuple[str, torch.dtype], Library] = {}

    def candidates(self, call: Call) -> Candidates:
        """Torch's come first, and are the default. Empty if the call stays as it is."""
        tensors = [leaf for leaf in leaves(call.args) if isinstance(leaf, View)]
        if call.target not in _OFFERS or not _are_worth_tuning(tensors):
            return {}
        offer, dtype = _OFFERS[call.target](call), TORCH_DTYPES[tensors[0].dtype]
        found = offer.borrowed
        if offer.multiply_adds and offer.may_widen:
            found = _in_each_precision(found, call.results, dtype)
        if offer.ours and offer.multiply_adds >= WORTH_COMPILING_FROM:
            found["ours"] = partial(offer.ours, self.library(offer.source, dtype))
            if offer.other_source:
                found[offer.other_source] = partial(offer.ours, self.library(offer.other_source, dtype))
        return found

    def library(self, source: str, dtype: torch.dtype) -> Library:
        if (source, dtype) not in self._libraries:
            self._libraries[source, dtype] = Library(source, dtype, self._cache)
        return self._libraries[source, dtype]

    def built(self, candidates: Candidates) -> Candidates:
        """Waits, so that the tuner never times a compiler. A routine that did not compile is left out."""
        return {name: routine for name, routine in candidates.items() if self._is_built(routine)}

    def _is_built(self, routine: Callable[..., Any]) -> bool:
        library = next((a for a in getattr(routine, "args", ()) if isinstance(a, Library)), None)
        if library is None or not (error := library.built.exception()):
            return True
        known = [key for key, each in self._libraries.items() if each is library]
        for key in known:  # Ctrl-C reaches the compiler too, so a later program starts afresh
            del self._libraries[key]
        if not isinstance(error, Exception):
            raise error
        if known:
            log.warning("our %s routine is left out: %s", library.name, _torch.summary(error))
        return False


class _Offer(NamedTuple):
    borrowed: Candidates
    multiply_adds: int = 0
    ours: Callable[..., Any] | None = None  # takes the library, then the call's arguments
    source: str = "product"
    other_source: str | None = None  # a second library that `ours` can take
    may_widen: bool = True


def _are_worth_tuning(tensors: list[View]) -> bool:
    return (
        all(tensor.buffer.device.type == "cpu" and 0 not in tensor.sizes for tensor in tensors)
        and max(map(_elements, tensors), default=0) >= WORTH_TUNING_FROM
        and tensors[0].dtype.widened is DType.F32
    )


def _elements(view: View) -> int:
    return hint(product(view.sizes))


def _in_each_precision(direct: Candidates, results: Any, dtype: torch.dtype) -> Candidates:
    """Without 16-bit hardware, torch's 16-bit routines are many times slower than its fp32 ones."""
    if dtype is torch.float32 or _torch.cpu_computes_natively(dtype):
        return direct
    narrow = [isinstance(r, Buffer) and TORCH_DTYPES[r.dtype] is dtype for r in leaves(results)]
    return {f"{name} in fp32": partial(borrowed.in_fp32, f, dtype, narrow) for name, f in direct.items()}


def _product(a: View, b: View, bias: View | None = None) -> _Offer:
    # oneDNN's linear misreads a weight with gaps. Like ours, it takes only a vector as the bias.
    is_vector = bias is None or (bias.sizes == b.sizes[1:] and bias.strides == (1,))
    found: Candidates = {"blas": borrowed.blas}
    if is_vector and b.strides in ((b.sizes[1], 1), (1, b.sizes[0])) and torch.backends.mkldnn.is_available():
        found["onednn"] = borrowed.onednn
    suits = is_vector and lies_in_lines(a.strides) and lies_in_lines(b.strides)
    return _Offer(found, _elements(a) * hint(b.sizes[-1]), multiply if suits else None)


def _addmm(call: Call) -> _Offer:
    def bias_first(routine: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: routine(*args[:-3], *args[-2:], args[-3])

    if call.kwargs:
        return _only_aten(call)
    bias, a, b = call.args
    offer = _product(a, b, bias)
    found = {name: bias_first(routine) for name, routine in offer.borrowed.items()}
    return offer._replace(borrowed=found, ours=offer.ours and bias_first(offer.ours))


def _convolution(call: Call) -> _Offer:
    ours: Callable[..., Any]
    if call.target is aten.convolution.default:
        (image, weight, _, stride, _, dilation, transposed, _, groups), other = call.args, call.results.whole
        ours, suits = convolution.convolution, True
    else:
        other, image, weight, _, stride, _, dilation, transposed, _, groups, wanted = call.args
        ours, suits = convolution.convolution_backward, not wanted[2]
    # What is chosen now also serves later sizes, so the limits must hold for all of them.
    if not (suits and all(isinstance(size, int) for size in (groups, *weight.sizes))):
        return _only_aten(call)
    suits = hint(product(weight.sizes[2:])) <= MOST_TAPS and len(image.sizes) == len(weight.sizes) <= 5
    work = _elements(image if transposed else other) * hint(product(weight.sizes[1:]))
    source = "depthwise" if convolution.is_depthwise(weight.sizes, groups) else "product"
    saves_products = winograd.suits([*map(hint, image.sizes)], weight.sizes, [*stride, *dilation, groups])
    return _Offer(
        {"aten": call.target}, work, ours if suits else None, source, "winograd" if saves_products else None
    )


def _attention(ours: Callable[..., Any], query_position: int, call: Call) -> _Offer:
    query, key, value = call.args[query_position : query_position + 3]
    mask = call.kwargs.get("attn_mask")
    suits = query.sizes[0] == key.sizes[0] and key.sizes[:3] == value.sizes[:3]
    suits = suits and (mask is None or mask.dtype is query.dtype)
    return _Offer(
        {"aten": call.target}, _elements(query) * hint(key.sizes[2]), ours if suits else None, "attention"
    )


def _loss_head(call: Call) -> _Offer:
    def ours(library: Library, *args: Any) -> Any:
        return loss_head(partial(multiply, library), *args)

    hidden, weight = call.args[:2]
    products = _in_each_precision({"blas": borrowed.blas}, None, TORCH_DTYPES[hidden.dtype])
    found: Candidates = {name: partial(loss_head, routine) for name, routine in products.items()}
    return _Offer(found, _elements(hidden) * hint(weight.sizes[0]), ours, may_widen=False)


def _embedding_backward(call: Call) -> _Offer:
    pooled = {} if call.args[4] else {"pooled": borrowed.embedding_backward}
    return _Offer({"aten": call.target, **pooled})


def _only_aten(call: Call) -> _Offer:
    return _Offer({"aten": call.target}, multiply_adds=1)


_OFFERS: dict[Any, Callable[[Call], _Offer]] = {
    aten.mm.default: lambda call: _product(*call.args),
    aten.bmm.default: lambda call: _product(*call.args),
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _only_aten,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution,
    aten._scaled_dot_product_flash_attention_for_cpu.default: partial(
        _attention, attention.flash_attention, 0
    ),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: partial(
        _attention, attention.flash_attention_backward, 1
    ),
    _ops.attention: partial(_attention, attention.attention, 0),
    _ops.attention_backward: partial(_attention, attention.attention_backward, 1),
    _ops.loss_head: _loss_head,
    aten.embedding_dense_backward.default: _embedding_backward,
}
