"""Defines `distribute`, which trains a model on several ranks under a parallel plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def distribute(
    model: Model,
    *,
    data: int | None = None,
    shard: int | None = None,
    tensor: int | None = None,
    context: int | None = None,
    pipeline: int | None = None,
    offload: bool = False,
    example: Any = None,
    memory: int | None = None,
    loss: Callable[[Any, Any], Tensor] | None = None,
    microbatches: int | None = None,
    find_unused_parameters: bool = False,
    **options: Any,
) -> Model:
    """Spread a model over the ranks of a job, and `optimize` it. Make the optimizer afterwards.

    Every rank calls this. The model is changed in place and returned, with the same names in its
    `state_dict()`. The degrees must multiply to the number of ranks, and one that is left out is 1. If all
    are left out, the simplest plan that fits in memory is chosen.

    Args:
        data: Copies of the model. Each gets its own part of the batch.
        shard: Ranks that share out weights, gradients and optimizer state. Each gets its own part too.
        tensor: Ranks that share each linear layer. They get the same batch.
        context: Ranks that share the sequence. They get the same batch.
        pipeline: Stages. They get the same batch.
        offload: Keep weights, gradients and optimizer state on the host.
        example: One rank's batch, for estimating memory and placing stages: a tensor, a tuple of arguments,
            a dict of keyword arguments, or a function from the model to its loss.
        memory: The bytes that a chosen plan may use on each rank. By default, most of the device's.
        loss: For a pipeline whose model returns no loss. `model(x, target=y)` then gives `loss(output, y)`.
        microbatches: How many pieces a pipeline cuts a batch into. By default, up to four for each stage.
        find_unused_parameters: As in DDP.
        options: As in `optimize`.
    """
    from .apply import Request, apply  # FSDP and DTensor take a second to import

    degrees = {"data": data, "shard": shard, "tensor": tensor, "context": context, "pipeline": pipeline}
    given = {name: degree for name, degree in degrees.items() if degree is not None}
    request = Request(given, offload, example, memory, loss, microbatches, find_unused_parameters, options)
    apply(model, request)
    return model
