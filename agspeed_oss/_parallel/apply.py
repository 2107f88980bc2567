"""Turns a plain model into a distributed one: checks the plan, shards the weights and installs the driver."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from agspeed_oss._compiler.target import target_of
from agspeed_oss._frontend.optimize import optimize, restore
from agspeed_oss._support import logs
from agspeed_oss._support.cache import digest
from agspeed_oss._support.options import Options
from agspeed_oss._torch.compat.distributed import hooks_of

from . import world
from .analysis.meta_copy import meta_copy_of
from .analysis.profile import ModelCall, Profile, hooks_on, model_call_for
from .blocks import blocks_of, is_within, shard_units
from .choose import choose
from .driver import Driver
from .gradients import Replicas, ShardsAllUsed, ShardsWithUnused
from .pipeline.schedule import Pipeline
from .pipeline.stages import Layout, Stage, lay_out
from .plan import Meshes, Plan, meshes_of, require_count
from .splitter import Splitter
from .tensor import heads, linear
from .weights import Loader

_distributed: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class Request:
    """Holds the arguments of `distribute`."""

    degrees: dict[str, int]
    offload: bool
    example: Any
    memory: int | None
    loss: Callable[[Any, Any], Tensor] | None
    microbatches: int | None
    find_unused_parameters: bool
    options: dict[str, Any]

    @property
    def example_call(self) -> ModelCall | None:
        return None if self.example is None else model_call_for(self.example)


def apply(model: nn.Module, request: Request) -> None:
    device = world.join(model)
    plan = _agreed_plan(model, request, device)
    blocks = blocks_of(restore(model))
    with world.failing_together():  # before the model is changed
        _require_suitable(model, blocks, plan, request.find_unused_parameters)
        meta_copy, users_hooks = _meta_copy(model, plan), set(hooks_on(model))
        sides = linear.sides_of(model, blocks, plan.tensor) if plan.tensor > 1 else {}
        layout = _layout(meta_copy, blocks, plan, request.example_call, device)

    meshes, loader = meshes_of(plan, device), Loader(model, device)
    stage = None
    if layout := world.from_every_rank(layout)[0]:
        stage = Stage(model, layout, meshes.pipeline.get_local_rank(), device)
        logs.announce(f"{plan}: stages begin at {', '.join(layout.order[cut - 1] for cut in layout.cuts)}")
    own_blocks = stage.layout.blocks_in(stage.number) if stage else blocks
    units = set(own_blocks).intersection(shard_units(model) if plan.uses_fsdp else ())
    if units and request.find_unused_parameters:  # ranks that ran different units would wait for each other
        logs.announce(f"{plan} with find_unused_parameters gathers all weights at once, not block by block")
        units = set()

    # One block at a time is whole on the device.
    for part, without in [("", blocks), *((name, []) for name in blocks)]:
        loader.load(part, without)
        if stage:
            stage.drop_others_weights(part, without)
        if plan.tensor > 1:
            _split_layers(model, part, without, sides, meshes)
        if part in units:
            _shard(unit := model.get_submodule(part), plan, meshes, device)
            if getattr(unit.forward, "__module__", "").startswith("torch."):
                unit.forward = _Capturable(unit.forward)

    driver = Driver(model, plan, meshes, device, loader, blocks, meta_copy, users_hooks)
    if stage:
        stage.take_over()
        call = driver.call_plainly
        driver.pipeline = Pipeline(stage, call, plan, meshes, device, request.loss, request.microbatches)
    if plan.uses_fsdp:
        _shard(model, plan, meshes, device)
        if request.find_unused_parameters:
            driver.shards = ShardsWithUnused(model, meshes.fsdp)
        elif plan.data * plan.shard > 1:
            driver.shards = ShardsAllUsed(model, plan, meshes.fsdp)
    elif plan.copies > 1:
        driver.replicas = Replicas(model, driver.call_local, meshes.copies, request.find_unused_parameters)
    if meta_copy is not None and plan.tensor * plan.context > 1:
        driver.splitter = Splitter(model, meta_copy, own_blocks, list(sides), plan, meshes, device)
    training_step = vars(model).get("training_step")
    optimize(model, **_with_named_backend(request.options, device) if plan.tensor > 1 else request.options)
    if meta_copy is not None:  # a graph of `training_step` would call parts behind the driver's back
        vars(model).pop("training_step", None)
        vars(model).update({"training_step": training_step} if training_step else {})
    driver.install()
    _distributed.add(model)


def _agreed_plan(model: nn.Module, request: Request, device: torch.device) -> Plan:
    with world.failing_together():
        plan = _checked(model, request)
    world.require_alike("plan", str(plan) if request.degrees else "none" + " but offload" * plan.offload)
    world.require_alike("model", _summary(model))
    if request.degrees:
        return plan
    options = Options.read(**request.options)
    return choose(model, request.example_call, request.memory, plan.offload, device, options)


def _require_suitable(model: nn.Module, blocks: list[str], plan: Plan, finds_unused: bool) -> None:
    if plan.uses_fsdp and finds_unused and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        raise ValueError(f"{plan} uses FSDP, and this torch's has no find_unused_parameters")
    for name in blocks:
        counts = heads.declared_heads(model.get_submodule(name))
        heads.require_divisible(counts, name, plan.tensor, plan.context)
    for name, parameter in model.named_parameters():
        if plan.uses_fsdp and parameter.dim() == 0:
            raise ValueError(f"{plan} uses FSDP, which takes no scalar parameter: give {name} the shape [1]")


def _meta_copy(model: nn.Module, plan: Plan) -> nn.Module | None:
    """Copies the model for analysis, unless DDP serves alone. Only a pipeline's copy keeps all hooks."""
    if not (plan.uses_fsdp or plan.shares_batches):
        return None
    try:
        meta_copy = meta_copy_of(model)
    except Exception as error:
        if plan.shares_batches:
            raise ValueError(f"{plan} must copy the model to prove its cuts: {error}") from error
        warnings.warn(f"{plan} cannot check that forward writes to no weight: {error}", stacklevel=2)
        return None
    for module in meta_copy.modules() if plan.pipeline == 1 else ():
        for hooks in hooks_of(module)[1:]:
            hooks.clear()
    return meta_copy


def _checked(model: nn.Module, request: Request) -> Plan:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    if is_wrapped or model in _distributed or any(isinstance(p, DTensor) for p in model.parameters()):
        raise ValueError(f"this {type(model).__name__} is distributed already")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("call a model with lazy layers once before distribute, so that they have sizes")
    logs.set_up(Options.read(**request.options).log_level)
    plan = Plan(offload=request.offload, **request.degrees)
    if request.degrees:
        plan.require_ranks(dist.get_world_size())
    for name in ("memory", "microbatches"):
        if (value := getattr(request, name)) is not None:
            require_count(name, value)
    if plan.pipeline == 1 and (request.loss or request.microbatches):
        raise ValueError("loss and microbatches are for a pipeline of at least two stages")
    if request.example is not None:
        model_call_for(request.example)
    return plan


def _summary(model: nn.Module) -> str:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    layout = digest([(name, x.shape, x.dtype) for name, x in tensors])[:6]
    return f"{sum(p.numel() for p in model.parameters())} parameters (layout {layout})"


def _layout(
    meta_copy: nn.Module | None, blocks: list[str], plan: Plan, call: ModelCall | None, device: torch.device
) -> Layout | None:
    """Places a pipeline's stages. Rank 0 alone measures, and so has the host's cores to itself."""
    if meta_copy is None or plan.pipeline == 1 or dist.get_rank():
        return None
    profile = Profile(meta_copy, blocks, call, device) if call else None
    return lay_out(meta_copy, blocks, plan.pipeline, profile, device)


def _split_layers(
    model: nn.Module, part: str, without: Sequence[str], sides: dict[str, str], meshes: Meshes
) -> None:
    made: dict[Tensor, Tensor] = {}
    for name, module in model.get_submodule(part).named_modules(prefix=part):
        if not any(is_within(name, block) for block in without):
            linear.split_module(module, sides.get(name), meshes.tensor, made)


def _shard(part: nn.Module, plan: Plan, meshes: Meshes, device: torch.device) -> None:
    for parameter in part.parameters():
        if not parameter.is_contiguous():  # FSDP refuses channels-last
            parameter.data = parameter.data.contiguous()
    policy = CPUOffloadPolicy(pin_memory=not target_of(device).is_host) if plan.offload else OffloadPolicy()
    fully_shard(part, mesh=meshes.fsdp, offload_policy=policy)


class _Capturable:
    """FSDP's hooks break the graph around a block, and Dynamo starts no new one in torch's own code."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def _with_named_backend(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Keeps timings from leaving a graph to eager, since ranks that share layers need the same bits."""
    is_auto = options.get("backend", "auto") == "auto"
    return options | {"backend": target_of(device).backend} if is_auto else options
