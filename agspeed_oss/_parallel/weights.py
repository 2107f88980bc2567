"""Moves a model to its device one part at a time, with rank 0's values, and initializes a meta model."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .analysis.meta_copy import blank, in_place_of, named_tensors, own_tensors
from .blocks import joined

_UNSET = 0xFF  # in every byte. As a float, it is a NaN.


class Loader:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self.had_meta_tensors = any(x.is_meta for x in named_tensors(model).values())
        self._unset: list[str] = []  # meta tensors that no initialiser wrote to

    def load(self, part: str, without: Sequence[str] = ()) -> None:
        modules = {name: self._model.get_submodule(name) for name in self._children_first(part, without)}
        made: dict[Tensor, Tensor] = {}
        are_new = []
        for name, module in modules.items():
            for key, tensor in own_tensors(module).items():
                if tensor.is_meta:
                    if tensor not in made:
                        made[tensor] = in_place_of(tensor, self._unset_like(tensor))
                    setattr(module, key, made[tensor])
                    are_new.append(name)
        with torch.no_grad():
            self._initialise(modules, set(are_new), set(made.values()))
            self._broadcast(modules)
        for name in dict.fromkeys(are_new):
            tensors = own_tensors(modules[name])
            self._unset += [joined(name, key) for key, tensor in tensors.items() if _is_unset(tensor)]

    def require_all_set(self) -> None:
        """Raises unless a checkpoint or the user has filled the tensors that no initializer wrote to."""
        tensors = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        if unset := [name for name in self._unset if name in tensors and _is_unset(tensors[name])]:
            raise ValueError(
                f"{len(unset)} tensors of this meta model have no values, such as {', '.join(unset[:3])}: "
                "give their modules a reset_parameters(), or load them before the first step"
            )

    def _children_first(self, part: str, without: Sequence[str]) -> Iterator[str]:
        for name, _ in self._model.get_submodule(part).named_children():
            if joined(part, name) not in without:
                yield from self._children_first(joined(part, name), without)
        yield part

    def _unset_like(self, tensor: Tensor) -> Tensor:
        made = blank(tensor, self._device)
        torch.empty(0, dtype=torch.uint8, device=self._device).set_(made.untyped_storage()).fill_(_UNSET)
        return made

    def _initialise(self, modules: dict[str, nn.Module], are_new: set[str], new: set[Tensor]) -> None:
        """An initialiser may write to its module's children, so it runs only if none has real values."""
        for name, module in modules.items():
            below = (tensor for child in module.modules() for tensor in own_tensors(child).values())
            is_blank = all(tensor in new or tensor.is_meta for tensor in below)
            if new and (is_blank or (name in are_new and new >= set(own_tensors(module).values()))):
                self._run_initialisers(name, module)

    def _run_initialisers(self, name: str, module: nn.Module) -> None:
        if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()
        # transformers and timm leave it to the nearest model above.
        path = name.split(".")
        above = (self._model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
        owner = next((each for each in above if hasattr(each, "_init_weights")), None)
        initialise: Any = getattr(owner, "_init_weights", None)
        if initialise and inspect.signature(initialise).parameters:
            initialise(module)
        elif owner is module:
            initialise()

    def _broadcast(self, modules: dict[str, nn.Module]) -> None:
        for tensor in dict.fromkeys(t for module in modules.values() for t in own_tensors(module).values()):
            tensor.data = tensor.data.to(self._device)
            dist.broadcast(_bytes_of(dense := tensor.data.contiguous()), src=0)
            if not tensor.is_contiguous():
                tensor.data = torch.empty_like(tensor).copy_(dense)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _is_unset(tensor: Tensor) -> bool:
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    return local.numel() > 0 and bool((_bytes_of(local) == _UNSET).all())
