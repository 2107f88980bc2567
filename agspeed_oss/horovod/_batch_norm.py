"""Implements batch normalization over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ._collectives import allreduce_async
from ._reductions import Sum
from ._world import rank, size


class SyncBatchNorm(_BatchNorm):
    """Takes inputs of two or more dimensions, on any device. The ranks' batches may differ in size."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"the input's shape must be (batch, {self.num_features}, ...), not {input.shape}"
            )

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance = self._statistics(x)

        per_channel = (-1, *[1] * (x.dim() - 2))
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        result = (x - mean.view(per_channel)) * scale.view(per_channel)
        return (result if self.bias is None else result + self.bias.view(per_channel)).to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        others, own_count = [0, *range(2, x.dim())], x.numel() // self.num_features
        # An empty batch stays in the graph, since its rank must take part in backward.
        variance, mean = torch.var_mean(x, others, correction=0) if own_count else [x.sum(others)] * 2
        own = torch.stack([torch.full_like(mean, own_count), mean, variance])
        # Each rank fills its own row. An all-gather would fail once a rank has joined.
        table = _sum_over_ranks(F.pad(own[None], (0, 0, 0, 0, rank(), size() - 1 - rank())), "batch norm")

        counts, means, variances = table[:, 0].detach(), table[:, 1], table[:, 2]
        count = counts.sum(0)
        if own_count < 2 and count[0] < 2:
            raise ValueError("batch statistics need more than one value for each channel")
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        if self.training and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))
        return mean, variance

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            gap = value - running
            running.add_(gap / self.num_batches_tracked if self.momentum is None else gap * self.momentum)


# An op stays in the graph, where a call would break it at every layer. "c10d" in its name keeps the compiler
# from running it again on one rank alone.
@torch.library.custom_op("agspeed_c10d::sum_over_ranks", mutates_args=())
def _sum_over_ranks(tensor: Tensor, name: str) -> Tensor:
    return allreduce_async(tensor, name=name, op=Sum).result()


@_sum_over_ranks.register_fake
def _(tensor: Tensor, name: str) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _keep_name(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.name_in_backward = f"gradient of {inputs[1]}"


_sum_over_ranks.register_autograd(
    lambda ctx, gradient: (_sum_over_ranks(gradient, ctx.name_in_backward), None), setup_context=_keep_name
)
