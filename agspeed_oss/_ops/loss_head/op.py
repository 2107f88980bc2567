"""A linear layer and its cross-entropy as one op, which finds the gradients while it has the logits.

The loss is one number, so backward has only to scale them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

from ..losses import checked_labels
from ..registry import define, differentiate

Operands = Sequence[Tensor | None]


def _where_wanted(gradients: Operands, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]


def _loss_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: int, mean: bool, wanted: Any
) -> Any:
    counted = checked_labels(labels, len(weight), ignored) >= 0
    logarithms = F.linear(hidden, weight, bias).float().log_softmax(1)
    loss = F.nll_loss(logarithms, labels, ignore_index=ignored, reduction="mean" if mean else "sum")
    errors = logarithms.exp_()
    errors[counted, labels[counted]] -= 1
    errors = errors.masked_fill_(~counted[:, None], 0).to(hidden.dtype)
    gradients = errors @ weight, errors.t() @ hidden, errors.sum(0)
    return loss, loss.new_tensor(loss_divisor(int(counted.sum()), mean)), *_where_wanted(gradients, wanted)


def loss_divisor(counted: int, mean: bool) -> int:
    """With every label ignored, the mean is NaN and its gradients are zero."""
    return max(counted, 1) if mean else 1


def _empty_results(hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
    gradients = [hidden.new_empty(shape) for shape in (hidden.shape, weight.shape, weight.shape[:1])]
    return *(hidden.new_empty((), dtype=torch.float32) for _ in range(2)), *_where_wanted(gradients, rest[-1])


# The loss; what the gradients are still to be divided by; and those of the three operands.
loss_head = define(
    "loss_head(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, int ignored, bool mean, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    _loss_head,
    _empty_results,
)


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: Operands) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    count, *gradients = ctx.saved_tensors
    scaled = (None if each is None else (each.float() * (grad / count)).to(each.dtype) for each in gradients)
    return *scaled, *[None] * 4


differentiate(loss_head, _scale_gradients, _save_gradients)
leave_to_the_library(loss_head)
