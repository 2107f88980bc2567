"""Splits `EmbeddingBag` into a gather that feeds a scatter. Autograd derives its gradients.

A GPU keeps ATen's, which adds in a fixed order where a scatter would not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.values import Checked, Complaint
from agspeed_oss._compiler.lower.site import Site, lowers

from ..registry import define, is_on_a_cpu, replaces

_BAD_INDEX = "embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be {}"
_BAD_OFFSET = "embedding_bag: offsets must rise from 0 to the input's length, but one is {}"


def _required(numbers: Tensor, valid: Tensor, complaint: str) -> Tensor:
    if not valid.all():
        raise RuntimeError(complaint.format(int(numbers[~valid][0])))
    return numbers.clone()


# The same integers, if all are valid.
required = define(
    "required(Tensor numbers, Tensor valid, str complaint) -> Tensor",
    _required,
    lambda numbers, *_: torch.empty_like(numbers),
)


@lowers(required)
def _lower_check(site: Site, numbers: View, valid: View, complaint: str) -> View:
    nest = site.nest()
    number = nest.load(numbers).to(DType.I64)
    return site.store(nest, Checked(DType.I64, number, nest.load(valid), Complaint(RuntimeError, complaint)))


@replaces(F.embedding_bag, where=is_on_a_cpu)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    scales, spare_offsets = per_sample_weights, int(include_last_offset)  # a symbolic size takes no bool
    is_covered = (
        mode in ("sum", "mean")
        and max_norm is None
        and not scale_grad_by_freq
        and not (sparse and padding_idx is not None)
        and weight.dtype in (torch.float32, torch.float64)
        and (scales is None or scales.dtype is weight.dtype)
        and all(each.dtype in (torch.int32, torch.int64) for each in (input, offsets) if each is not None)
        and input.numel()
        and weight.numel()
        and (not include_last_offset if offsets is None else offsets.shape[0] > spare_offsets)
    )
    if not is_covered:
        how = max_norm, norm_type, scale_grad_by_freq, mode, sparse, scales, include_last_offset, padding_idx
        return F.embedding_bag(input, weight, offsets, *how)

    indices = required(input, (input >= 0) & (input < weight.shape[0]), _BAD_INDEX)
    counts = torch.ones_like(input, dtype=torch.bool)
    rows = F.embedding(indices, weight, sparse=sparse)
    if padding_idx is not None:
        # Both factors are masked, so that a NaN in one cannot reach the gradient of the other.
        counts = input != padding_idx % weight.shape[0]
        rows = torch.where(counts[..., None], rows, 0)
        scales = None if scales is None else torch.where(counts, scales, 0)
    if scales is not None:
        rows = rows * scales[..., None]

    def summed(terms: Tensor) -> Tensor:
        if offsets is None:
            return terms.sum(1)
        bags = _bag_of_each(input.shape[0], offsets, include_last_offset)
        totals = terms.new_zeros(offsets.shape[0] - spare_offsets, terms.shape[1])
        return totals.index_add(0, bags, terms)

    if mode == "sum":
        return summed(rows)
    return summed(rows) / summed(counts[..., None].to(weight.dtype)).clamp(min=1)


def _bag_of_each(length: int, offsets: Tensor, include_last_offset: bool) -> Tensor:
    """Counts, for each place in the input, how many bags after the first have begun."""
    place = torch.arange(offsets.shape[0], device=offsets.device)
    is_valid = (offsets >= F.pad(offsets, (1, -1))) & (offsets <= length) & ((place > 0) | (offsets == 0))
    if include_last_offset:  # ATen reads memory that it never wrote if some of the input is left over
        is_valid = is_valid & ((place < offsets.shape[0] - 1) | (offsets == length))
    starts = required(offsets, is_valid, _BAD_OFFSET)
    begun = starts.new_zeros(length + 1).index_add(0, starts, torch.ones_like(starts))
    return begun[:-1].cumsum(0) - 1
