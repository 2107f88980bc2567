"""Defines a parallel plan by its degrees, and builds its device mesh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh

from agspeed_oss._torch.compat.distributed import inherit_timeout

# Outermost first, so that the ranks which share a layer are neighbours, on one host.
DEGREES = ("pipeline", "data", "shard", "context", "tensor")
_AXES = ("pipeline", "copies", "shard", "tensor")


@dataclass(frozen=True)
class Plan:
    data: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    offload: bool = False

    def __post_init__(self) -> None:
        for name, degree in self.degrees.items():
            require_count(name, degree)
        if not isinstance(self.offload, bool):
            raise TypeError(f"offload must be True or False, not {self.offload!r}")

    def __str__(self) -> str:
        degrees = " x ".join(f"{name}={degree}" for name, degree in self.degrees.items() if degree > 1)
        return (degrees or "data=1") + " with offload" * self.offload

    @property
    def degrees(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in DEGREES}

    @property
    def copies(self) -> int:
        """Counts each weight's replicas. Context-parallel ranks average gradients like data-parallel ones."""
        return self.data * self.context

    @property
    def uses_fsdp(self) -> bool:
        """DDP takes no DTensors, so under `tensor` FSDP with shards of one rank takes its place."""
        return self.shard > 1 or self.offload or (self.tensor > 1 and self.copies > 1)

    @property
    def shares_batches(self) -> bool:
        return self.tensor * self.context * self.pipeline > 1

    def require_ranks(self, ranks: int) -> None:
        if (product := math.prod(self.degrees.values())) != ranks:
            raise ValueError(f"the degrees {self} multiply to {product}, but the world size is {ranks}")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


class Meshes:
    """Holds this rank's process groups, one for each axis of the plan."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        ranks = torch.arange(math.prod(plan.degrees.values())).view(*plan.degrees.values())
        self.whole = DeviceMesh(device.type, ranks.transpose(2, 3).flatten(1, 2), mesh_dim_names=_AXES)
        self.pipeline, self.copies, _, self.tensor = (self.whole[name] for name in _AXES)
        self.fsdp = self.whole["copies", "shard"] if plan.copies > 1 else self.whole["shard"]
        self.context = self.copies
        if plan.data > 1 and plan.context > 1:
            self.context = DeviceMesh(device.type, ranks, mesh_dim_names=DEGREES)["context"]
        sharing = (self.tensor, plan.tensor), (self.context, plan.context), (self.pipeline, plan.pipeline)
        self.sharing = [mesh for mesh, degree in sharing if degree > 1]  # the groups that get one batch
        for group in (*self.whole.get_all_groups(), self.context.get_group()):
            inherit_timeout(group, device)


_meshes: WeakKeyDictionary[Any, dict[Any, Meshes]] = WeakKeyDictionary()


def meshes_of(plan: Plan, device: torch.device) -> Meshes:
    """Models under one plan share their groups, each of which costs threads and memory on the device."""
    made = _meshes.setdefault(dist.group.WORLD, {})
    if (plan, device) not in made:
        made[plan, device] = Meshes(plan, device)
    return made[plan, device]
