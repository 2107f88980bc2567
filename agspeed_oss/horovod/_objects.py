"""Implements the collectives on Python objects, on a model's weights and on an optimizer's state."""

from __future__ import annotations

import importlib
import importlib.util
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._collectives import broadcast_async_, gather
from ._handles import untraced
from ._process_sets import ProcessSet, global_process_set

# cloudpickle also takes lambdas and local classes, and Horovod's users have it.
_pickler = importlib.import_module("cloudpickle") if importlib.util.find_spec("cloudpickle") else pickle


@untraced
def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    is_root = global_process_set.place() == root_rank
    data = _pickled(obj if is_root else None)
    length = broadcast_async_(torch.tensor(len(data), device="cpu"), root_rank, name, process_set).result()
    broadcast_async_(data.resize_(int(length)), root_rank, name, process_set).result()
    return obj if is_root else _unpickled(data)


@untraced
def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    ((data, lengths),) = gather([_pickled(obj)], name, process_set).result()
    return [_unpickled(part) for part in data.split(lengths)]


@untraced
def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Tensor | tuple[str, Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites the tensors of a `state_dict()`, of `named_parameters()` or of `parameters()`."""
    items = params.items() if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (None, item) for item in items]
    for name, value in named:
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise ValueError(f"{name or 'a parameter'} is a {kind}: use broadcast_object for it")
    for handle in [broadcast_async_(tensor, root_rank, name, process_set) for name, tensor in named]:
        handle.result()


@untraced
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and options. Horovod needs `model`, and we do not."""

    def roots(value: Any) -> Any:
        on_host = tree_map_only(Tensor, Tensor.cpu, value) if is_root else None
        return broadcast_object(on_host, root_rank, "optimizer state", process_set)

    is_root = global_process_set.place() == root_rank
    own = optimizer.state_dict()
    received = roots(own | {"state": list(own["state"])})
    received["state"] = {key: roots(own["state"].get(key)) for key in received["state"]}
    if not is_root:
        groups = optimizer.param_groups
        # The root's reduction goes on, so this rank's must too.
        getattr(optimizer, "_load_state_alone", optimizer.load_state_dict)(received)
        # A scheduler may hold the same groups through the optimizer that was wrapped.
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            for key, value in loaded.items():
                are_tensors = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                group[key] = value.to(group[key].device) if are_tensors else value
        optimizer.param_groups = groups


def _pickled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(_pickler.dumps(value)), dtype=torch.uint8).clone()


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)
