"""Shards the weights of linear layers across ranks, as DTensors.

A split layer starts out *unpaired*: it takes and gives whole tensors, which is right whatever surrounds it.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from agspeed_oss import _torch
from agspeed_oss._parallel.analysis.meta_copy import in_place_of
from agspeed_oss._parallel.blocks import is_within, joined, uses_of_weights
from agspeed_oss._support.attributes import set_temporarily
from agspeed_oss._torch.compat.distributed import own_parameters

P = ParamSpec("P")
T = TypeVar("T")

COLUMNS, ROWS = "colwise", "rowwise"  # a rank has some of the layer's outputs, or some of its inputs


@dataclass(frozen=True)
class Split:
    side: str
    is_paired: bool = False
    parts: int = 1  # a layer that makes queries, keys and values at once has three, each split by itself


class _Running(threading.local):
    is_in_forward = False


running = _Running()


def as_plain_tensors() -> contextlib.AbstractContextManager[None]:
    """Marks a block in which the model's own code runs, and so reads its parameters as whole tensors."""
    return set_temporarily(running, "is_in_forward", True)


def inlined_or_eager(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps Dynamo out of a function that runs between two graphs, or it would capture DTensor's own code."""
    eager = torch.compiler.disable(function)

    def either(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if torch.compiler.is_compiling() else eager)(*args, **kwargs)

    return either


def is_linear(module: nn.Module) -> bool:
    plain = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
    return (plain or _is_transposed(module)) and "weight" in own_parameters(module)


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer, in transformers


def features(layer: nn.Module) -> tuple[int, int]:
    """Returns the numbers of input and output features."""
    first, second = own_parameters(layer)["weight"].shape
    return (first, second) if _is_transposed(layer) else (second, first)


def _weight_dim(layer: nn.Module, side: str) -> int:
    return int((side == ROWS) != _is_transposed(layer))


def sides_of(model: nn.Module, blocks: list[str], ranks: int) -> dict[str, str]:
    """Says which layers are sharded, by columns or by rows. A wrong side costs only communication."""
    uses = uses_of_weights(model)
    layers = {
        name: module
        for name, module in model.named_modules()
        if is_linear(module) and uses[own_parameters(module)["weight"]] == 1
    }
    sides = _own_plan(model, layers) or _by_shape(layers, blocks)
    for name, side in list(sides.items()):
        if (width := features(layers[name])[side == COLUMNS]) % ranks:
            # Such as a head with an odd vocabulary, or a gate with one output.
            if width < ranks or not any(is_within(name, block) and name != block for block in blocks):
                del sides[name]
            else:
                raise ValueError(f"tensor={ranks} does not divide the {width} features of {name}")
    if not sides:
        raise ValueError(f"tensor={ranks} found no linear layer whose features it divides")
    return sides


def _own_plan(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str]:
    """Reads the tensor-parallel plan that transformers declares, unless it names only the head."""
    sides = {
        name: side
        for prefix, module in model.named_modules()
        for pattern, style in (getattr(module, "_tp_plan", None) or {}).items()
        for name in fnmatch.filter(layers, joined(prefix, pattern))
        for side in (COLUMNS, ROWS)
        if side in str(style)
    }
    return sides if ROWS in sides.values() else {}


def _by_shape(layers: dict[str, nn.Module], blocks: list[str]) -> dict[str, str]:
    """A layer takes rows if it narrows, or if it is square and ends its module or follows a widening."""
    last = {name.rpartition(".")[0]: name for name in layers}.values()
    sides, widened_to = {}, 0
    for name, layer in layers.items():
        inputs, outputs = features(layer)
        is_in_block = any(is_within(name, block) for block in blocks)
        ends_a_pair = (is_in_block and name in last) or inputs == widened_to
        sides[name] = ROWS if outputs < inputs or (outputs == inputs and ends_a_pair) else COLUMNS
        widened_to = outputs if outputs > inputs else 0
    return sides


def split_module(module: nn.Module, side: str | None, mesh: DeviceMesh, made: dict[Tensor, Tensor]) -> None:
    """Makes all of a module's own parameters DTensors, since optimizers and clipping refuse a mixture."""
    for name, parameter in dict(module.named_parameters(recurse=False, remove_duplicate=False)).items():
        placement: Placement = Replicate()
        if side and name == "weight":
            placement = Shard(_weight_dim(module, side))
        elif side == COLUMNS and name == "bias":
            placement = Shard(0)
        if parameter not in made:
            shard = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
            made[parameter] = in_place_of(parameter, shard.clone())  # a view would keep the whole alive
        own_parameters(module)[name] = made[parameter]
    if names := tuple(name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)):
        module.__class__ = _with_dtensors(cast(type, type(module)), names, is_split=side is not None)
        # A module that sees only this rank's heads, as a norm of the queries does, `_meets_parts`.
        vars(module).update(_split=side and Split(side), _meets_parts=False)


@functools.cache
def _with_dtensors(plain: type, names: tuple[str, ...], is_split: bool) -> type:
    """Makes a subclass whose parameters are properties, as `torch.nn.utils.parametrize` does."""
    members: dict[str, Any] = {name: _as_a_plain_tensor(name) for name in names}
    members |= {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    return type(plain.__name__, (plain,), members | ({"forward": _split_forward} if is_split else {}))


def _as_a_plain_tensor(name: str) -> property:
    """To the model's own code, a parameter is the whole, plain tensor that it always was."""

    def read(module: Any) -> Any:
        value = own_parameters(module)[name]
        is_the_model = torch.compiler.is_compiling() or running.is_in_forward or _torch.backward_is_running()
        if not (is_the_model and isinstance(value, DTensor) and value.device_mesh.ndim == 1):
            return value  # with more dimensions, it is FSDP's shard, which FSDP itself asks for
        return _whole_weight(value, module._meets_parts)

    return property(read)


@inlined_or_eager
def _whole_weight(weight: DTensor, meets_parts: bool) -> Tensor:
    whole = weight.full_tensor()
    return _with_summed_gradient(whole, weight.device_mesh) if meets_parts else whole


def _with_summed_gradient(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


@inlined_or_eager
def made_whole(part: Tensor, placement: Placement, mesh: DeviceMesh, **how: Any) -> Tensor:
    """Gathers or sums parts into a copy, since autograd lets nobody write to what a DTensor gives."""
    whole = DTensor.from_local(part.contiguous(), mesh, [placement]).full_tensor(**how)
    return whole.clone(memory_format=torch.contiguous_format)


@inlined_or_eager
def _split_forward(layer: Any, input: Tensor) -> Tensor:
    split, weight, bias = layer._split, own_parameters(layer)["weight"], own_parameters(layer).get("bias")
    mesh = weight.device_mesh
    weight = _own_part(weight, _weight_dim(layer, split.side), split.parts)
    weight = weight.t() if _is_transposed(layer) else weight
    if split.side == COLUMNS:
        bias = None if bias is None else _own_part(bias, 0, split.parts)
        result = F.linear(_with_summed_gradient(input, mesh), weight, bias)
        return result if split.is_paired else made_whole(result, Shard(result.dim() - 1), mesh)
    if not split.is_paired:
        input = _own_part(DTensor.from_local(input, mesh, [Replicate()]), input.dim() - 1)
    result = made_whole(F.linear(input, weight), Partial(), mesh)
    return result if bias is None else result + bias.full_tensor().to(result.dtype)


def _own_part(whole: DTensor, dim: int, parts: int = 1) -> Tensor:
    """Returns this rank's part, which needs no communication if the tensor is stored that way."""
    if parts == 1:
        return whole.redistribute(placements=[Shard(dim)]).to_local()
    mesh = whole.device_mesh
    by_rank = whole.full_tensor(grad_placements=[Partial()]).unflatten(dim, (parts, mesh.size(), -1))
    return by_rank.select(dim + 1, mesh.get_local_rank()).flatten(dim, dim + 1)
