"""The sequence split across ranks inside each block, with an all-to-all around attention.

Every collective here has its exact adjoint for a gradient. So the ranks' gradients average to the true one,
as they do under data parallelism.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import Partial, Shard
from torch.overrides import TorchFunctionMode

from agspeed_oss._torch.distributed import all_to_all, map_tensors, tensors_in

from .blocks import is_within
from .tensor import made_whole
from .trial import Trial

TOKENS = 1  # a hidden state is [batch, tokens, ...]
HEADS, POSITIONS = 1, 2  # attention's operands are [batch, heads, positions, features]


@dataclass(frozen=True)
class Way:
    """How a block runs on a part of the sequence."""

    attending: tuple[str, ...]  # the modules that call attention
    whole_for: tuple[str, ...] = ()  # children that need all of it. With none, attention exchanges parts.

    def apply(self, block: nn.Module, mesh: DeviceMesh) -> OnOwnTokens:
        arguments = list(inspect.signature(type(block).forward).parameters)[1:]
        for name in self.attending:
            module, has_all_tokens = (
                block.get_submodule(name),
                any(is_within(name, c) for c in self.whole_for),
            )
            module.forward = _Attending(module.forward, mesh, has_all_tokens)
        for child in map(block.get_submodule, self.whole_for):
            child.forward = _OnAllTokens(child.forward, mesh)
        masks = [n for n, name in enumerate(arguments) if "mask" in name]
        block.forward = wrapper = OnOwnTokens(block.forward, mesh, masks, splits_others=not self.whole_for)
        return wrapper


def way_for(trial: Trial, block: nn.Module) -> Way | None:
    """None for a block that has no sequence, or that mixes its tokens in its own code."""
    hidden = next(iter(tensors_in(trial.inputs())), None)
    if hidden is None or hidden.dim() < 3 or not hidden.is_floating_point():
        return None
    _require_divisible(hidden.shape[TOKENS], trial.mesh)
    children = [name for name, child in block.named_children() if _may_mix_tokens(child)]
    attending = tuple(trial.attention())
    for whole_for in dict.fromkeys([(), *((name,) for name in children), tuple(children)]):
        way = Way(attending, whole_for)
        if trial.passes(partial(way.apply, mesh=trial.mesh), gradients=False):
            return way
    return None


def _may_mix_tokens(module: nn.Module) -> bool:
    by_token = nn.Linear | nn.LayerNorm | nn.RMSNorm | nn.ModuleList
    return any(True for _ in module.parameters()) and not isinstance(module, by_token)


def _require_divisible(tokens: int, mesh: DeviceMesh) -> None:
    if tokens % mesh.size():
        raise ValueError(f"context={mesh.size()} does not divide the sequence of {tokens} tokens")


def _own(x: Tensor, dim: int, mesh: DeviceMesh) -> Tensor:
    """A copy, so that backward does not keep the whole."""
    size = x.shape[dim] // mesh.size()
    return x.narrow(dim, size * mesh.get_local_rank(), size).clone(memory_format=torch.contiguous_format)


def _gathered(x: Tensor, dim: int, mesh: DeviceMesh) -> Tensor:
    return made_whole(x, Shard(dim), mesh, grad_placements=[Partial()])


def _exchanged(x: Tensor, split: int, join: int, mesh: DeviceMesh) -> Tensor:
    by_rank = x.unflatten(split, (mesh.size(), -1)).movedim(split, 0)
    return all_to_all(by_rank, mesh).movedim(0, join).flatten(join, join + 1)


def _follows(x: Tensor, hidden: Tensor, tokens: int) -> bool:
    return x.dim() == hidden.dim() and x.shape[0] == hidden.shape[0] and x.shape[TOKENS] == tokens


class OnOwnTokens:
    """A block's forward. It takes and gives the whole sequence, except from and to a block like itself."""

    def __init__(
        self, forward: Callable[..., Any], mesh: DeviceMesh, masks: list[int], splits_others: bool
    ) -> None:
        """`masks` are positions among its arguments. Attention needs those whole."""
        self.takes_part = self.gives_part = False
        self._forward, self._mesh, self._masks, self._splits_others = forward, mesh, masks, splits_others

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mesh, hidden = self._mesh, tensors_in((args, kwargs))[0]
        tokens = hidden.shape[TOKENS] * (mesh.size() if self.takes_part else 1)
        _require_divisible(tokens, mesh)
        part = hidden if self.takes_part else _own(hidden, TOKENS, mesh)

        def own(x: Tensor) -> Tensor:
            if x is hidden:
                return part
            dim = _positions_of(x, hidden.shape[0], tokens) if self._splits_others else None
            return x if dim is None else _own(x, dim, mesh)

        args = tuple(x if n in self._masks else map_tensors(own, x) for n, x in enumerate(args))
        kwargs = {name: x if "mask" in name else map_tensors(own, x) for name, x in kwargs.items()}
        with _WithoutFastPaths():
            output = self._forward(*args, **kwargs)
        if self.gives_part:
            return output
        size = part.shape[TOKENS]
        return map_tensors(lambda x: _gathered(x, TOKENS, mesh) if _follows(x, part, size) else x, output)


def _positions_of(x: Tensor, batch: int, tokens: int) -> int | None:
    """The dimension along which another argument, such as a table of rotations, follows the sequence."""
    if x.dim() == 4 and x.shape[0] in (1, batch) and x.shape[2] == x.shape[3] == tokens:
        return None  # a bias of the scores
    dims = [dim for dim in range(x.dim()) if x.shape[dim] == tokens]
    if len(dims) > 1 and dims[0] == 0 and batch == tokens and not (x.dim() == 2 and x.is_floating_point()):
        return dims[1]
    return dims[0] if dims else None


class _OnAllTokens:
    """The forward of a child that mixes tokens in a way of its own, or that counts positions itself."""

    def __init__(self, forward: Callable[..., Any], mesh: DeviceMesh) -> None:
        self._forward, self._mesh = forward, mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mesh, part = self._mesh, tensors_in((args, kwargs))[0]
        whole = _gathered(part, TOKENS, mesh)
        args, kwargs = map_tensors(lambda x: whole if x is part else x, (args, kwargs))
        output = self._forward(*args, **kwargs)
        size = whole.shape[TOKENS]
        return map_tensors(lambda x: _own(x, TOKENS, mesh) if _follows(x, whole, size) else x, output)


class _WithoutFastPaths(TorchFunctionMode):
    """Under no mode, torch's own layers may evaluate in one fused op, and call none of their children."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class _Attending:
    """The forward of a module that calls attention. A checkpoint around it repeats the exchange too."""

    def __init__(self, forward: Callable[..., Any], mesh: DeviceMesh, has_all_tokens: bool) -> None:
        self._forward, self._mesh, self._has_all_tokens = forward, mesh, has_all_tokens

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = _AttentionByHeads(self._mesh, self._has_all_tokens)
        with mode:
            output = self._forward(*args, **kwargs)
        if not (mode.was_used or self._has_all_tokens):
            raise RuntimeError("context needs scaled_dot_product_attention in every call, as in the first")
        return output


class _AttentionByHeads(TorchFunctionMode):
    """Each rank attends over the whole sequence, with its share of the heads."""

    def __init__(self, mesh: DeviceMesh, has_all_tokens: bool) -> None:
        super().__init__()
        self._mesh, self._has_all_tokens = mesh, has_all_tokens
        self._has_gradients, self.was_used = torch.is_grad_enabled(), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        mesh, self.was_used = self._mesh, True
        if self._has_gradients and not (torch.is_grad_enabled() or self._has_all_tokens):
            raise RuntimeError("context cannot follow a checkpoint inside attention's module: put it outside")
        if attn_mask is not None and attn_mask.dim() >= 3 and attn_mask.shape[-3] > 1:
            attn_mask = _own(attn_mask, attn_mask.dim() - 3, mesh)
        if self._has_all_tokens:
            query, key, value = (_own(x, HEADS, mesh) for x in (query, key, value))
        else:
            query, key, value = (_exchanged(x, HEADS, POSITIONS, mesh) for x in (query, key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
        if self._has_all_tokens:
            return _gathered(mixed, HEADS, mesh)
        return _exchanged(mixed, POSITIONS, HEADS, mesh)
