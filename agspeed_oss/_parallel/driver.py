"""Runs each call of a distributed model. It sits outside the model's hooks, which include FSDP's."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from agspeed_oss import _torch
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._support.attributes import set_temporarily
from agspeed_oss._torch.compat.distributed import (
    call_with_hooks,
    intercept_calls,
    is_intercepted,
    map_tensors,
    own_parameters,
    tensors_in,
)

from . import rng, world
from .analysis.members import apply_settings, leaves_of, settings_of
from .analysis.profile import ModelCall, Profile, hooks_on
from .analysis.units import Assignments
from .analysis.variables import variables_read_by
from .blocks import is_within
from .context import WithAveragedGradient
from .gradients import Replicas
from .pipeline.microbatches import Batch
from .pipeline.schedule import Pipeline, Prepared
from .plan import Meshes, Plan
from .splitter import Splitter
from .tensor import linear
from .weights import Loader

T = TypeVar("T")

MAX_SPECIALIZATIONS = 256
_SAMPLES = 8  # of each tensor, by which ranks compare their batches


@dataclass
class Driver:
    """Analyzes the model once for each specialization: the form of the arguments and the model's settings."""

    model: nn.Module
    plan: Plan
    meshes: Meshes
    device: torch.device
    loader: Loader
    blocks: list[str]
    meta_copy: nn.Module | None
    users_hooks: set[int]  # those that the model came with
    splitter: Splitter | None = None
    pipeline: Pipeline | None = None
    replicas: Replicas | None = None
    shards: object = None  # it watches their gradients for as long as it lives
    _own_hooks: set[int] = field(default_factory=set)
    _parts: list[tuple[nn.Module, Callable[..., Any]]] = field(default_factory=list)
    _analyses: dict[Hashable, Any] = field(default_factory=dict)
    _has_started: bool = False
    _is_inside: bool = False

    def install(self) -> None:
        self._own_hooks = hooks_on(self.model).keys() - self.users_hooks
        if self.meta_copy is not None:
            parts = [each for each in self.model.named_modules() if each[0] and not is_intercepted(each[1])]
            self._parts = [(part, functools.partial(self._call_part, name, part)) for name, part in parts]
            self._guard_parts(True)
        intercept_calls(self.model, self.call)
        self.model.forward = _Forward(self.model.forward, self)
        for method in (self.no_sync, self.clip_grad_norm_):
            setattr(self.model, method.__name__, _Uncopied(method))

    @torch.compiler.disable
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return call_with_hooks(self.model, *args, **kwargs)
        if any(x.device != self.device for x in tensors_in((args, kwargs))):
            args, kwargs = map_tensors(lambda x: x.to(self.device), (args, kwargs))
        with self._parts_unguarded():
            return (self.replicas.call if self.replicas else self.call_local)(*args, **kwargs)

    def call_plainly(self, /, *args: Any, **kwargs: Any) -> Any:
        with set_temporarily(self, "_is_inside", True), linear.as_plain_tensors():
            return call_with_hooks(self.model, *args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Works as DDP's does. Under FSDP it does nothing, since gradients accumulate in their shards."""
        return self.replicas.no_sync() if self.replicas else contextlib.nullcontext()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips all parameters as torch does, and returns the norm as a plain tensor under every plan."""
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def call_local(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs this rank's part of a call. DDP, where there is one, wraps this method."""
        if self.loader.had_meta_tensors and not self._has_started:
            with world.failing_together():
                self.loader.require_all_set()
        self._has_started = True
        if self.meta_copy is None:
            return self.call_plainly(*args, **kwargs)
        batch = self._shared((args, kwargs))
        if self.splitter:
            self.splitter.use(None)
        key = self._specialization(batch)
        if self.pipeline:
            return self._pipelined(self.pipeline, self.meta_copy, key, batch)
        self._get_ready(key, lambda model: model(*batch[0], **batch[1]), batch)
        return self.call_plainly(*batch[0], **batch[1])

    def _pipelined(self, pipeline: Pipeline, meta_copy: nn.Module, key: Hashable, batch: Batch) -> Any:
        needing = [x for x in tensors_in(batch) if x.requires_grad and torch.is_grad_enabled()]
        inputs = {x: x.detach().requires_grad_() for x in needing}
        batch = map_tensors(lambda x: inputs.get(x, x), batch) if inputs else batch
        has_new_hooks = bool(hooks_on(self.model).keys() - self._own_hooks - self.users_hooks)
        cutting = self._remembered(key, lambda: pipeline.cutting_of(meta_copy, batch, has_new_hooks))
        microbatches = pipeline.cut(batch, cutting)
        first, count = microbatches.batches[0], len(microbatches.batches)
        prepared = self._get_ready((key, count), lambda model: pipeline.through(model, first), first)
        assert prepared
        return pipeline.step(prepared, microbatches, inputs)

    def _shared(self, batch: Batch) -> Batch:
        """Ranks that share a batch check that they do, and take their first rank's random generators."""
        for mesh in self.meshes.sharing:
            samples = [_sample(x) for x in tensors_in(batch)]
            states = None if mesh.get_local_rank() else (rng.torch_state(self.device), rng.python_state())
            (first, states), *others = world.from_every_rank((samples, states), mesh.get_group())
            if not all(_are_alike(first, other) for other, _ in others):
                raise ValueError(f"{self.plan} needs the same batch on all ranks of a group, and they differ")
            if states and mesh.get_local_rank():
                rng.set_torch_state(states[0], self.device)
                rng.set_python_state(states[1])
        if self.plan.context > 1 and any(x.requires_grad for x in tensors_in(batch)):
            averaged = functools.cache(lambda x: WithAveragedGradient.apply(x, self.meshes.context))
            return map_tensors(lambda x: averaged(x) if x.requires_grad else x, batch)
        return batch

    def _specialization(self, batch: Batch) -> Hashable:
        plan, modes = self.plan, (self.model.training, torch.is_grad_enabled())
        if not plan.shares_batches:
            return modes
        has_sizes = plan.pipeline * plan.context > 1  # these cut an axis whose size varies
        forms = [(path, _form(leaf, has_sizes, plan.pipeline > 1)) for path, leaf in leaves_of(batch).items()]
        # Without a pipeline, only the code inside the blocks is cut.
        cut = [""] if self.pipeline or not self.splitter else self.splitter.units
        is_cut = functools.cache(lambda name: any(is_within(name, unit) for unit in cut))
        settings = [(path, _form(x, False, is_cut(path[0]))) for path, x in settings_of(self.model).items()]
        for is_exact in True, False:
            modules = (module for name, module in self.model.named_modules() if is_cut(name) == is_exact)
            settings += ((path, _form(x, False, is_exact)) for path, x in variables_read_by(modules).items())
        return *modes, autocast_state(), *forms, *settings, *sorted(self._hooked())

    def _hooked(self) -> set[str]:
        return {name for key, name in hooks_on(self.model).items() if key not in self._own_hooks}

    def _remembered(self, key: Hashable, find: Callable[[], T]) -> T:
        if key not in self._analyses:
            if len(self._analyses) == MAX_SPECIALIZATIONS:
                del self._analyses[next(iter(self._analyses))]
            assert self.meta_copy is not None
            apply_settings(self.meta_copy, settings_of(self.model))
            self._analyses[key] = find()
        return self._analyses[key]

    def _get_ready(self, key: Hashable, call: ModelCall, batch: Batch) -> Prepared | None:
        assignments, prepared = self._remembered(key, lambda: self._analyse(call, batch))
        if self.splitter:
            self.splitter.use(assignments)
        return prepared

    def _analyse(self, call: ModelCall, batch: Batch) -> tuple[Assignments | None, Prepared | None]:
        assert self.meta_copy is not None
        watched = self.splitter.watched if self.splitter else ()
        run = functools.partial(Profile, self.meta_copy, self.blocks, call, self.device, watched)
        profile = run()
        self._require_no_lost_write(profile)
        prepared = self.pipeline.prepare(profile, batch) if self.pipeline else None
        return self.splitter.settle(profile, self._hooked(), run) if self.splitter else None, prepared

    def _require_no_lost_write(self, profile: Profile) -> None:
        """Refuses a write to a weight that is a DTensor, since forward sees only a gathered copy of it."""
        assert self.meta_copy is not None
        if not (self.plan.tensor > 1 or self.plan.uses_fsdp):
            return
        if profile.failure and not self.pipeline:
            message = f"{self.plan} cannot check that forward writes to no weight, as {profile.failure}"
            warnings.warn(message, stacklevel=2)
        for name, _ in self.meta_copy.named_parameters(remove_duplicate=False):
            if name in profile.writes:
                raise ValueError(
                    f"{self.plan} would lose the write to {name} by {profile.writes[name][0]}, since forward "
                    "sees a copy of that weight: make the write outside the model, after the optimizer's step"
                )

    def _call_part(self, name: str, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a submodule that the script calls directly. No proof covers that call, so nothing is cut."""
        if _torch.backward_is_running():  # a checkpoint runs it again
            return call_with_hooks(part, *args, **kwargs)
        if self.pipeline or (self.plan.uses_fsdp and not _is_gathered(part)):
            raise RuntimeError(
                f"{self.plan} has the weights of {name} ready only during a call of the model: call it from "
                "the model's forward"
            )
        if not self.splitter:
            return call_with_hooks(part, *args, **kwargs)
        if self.plan.tensor > 1:
            args, kwargs = self._shared((args, kwargs))
        earlier = self.splitter.current
        self.splitter.use(None)
        try:
            with self._parts_unguarded(), linear.as_plain_tensors():
                return call_with_hooks(part, *args, **kwargs)
        finally:
            self.splitter.use(earlier)

    def _guard_parts(self, is_on: bool) -> None:
        for part, guard in self._parts:
            intercept_calls(part, guard if is_on else None)

    @contextlib.contextmanager
    def _parts_unguarded(self) -> Iterator[None]:
        self._guard_parts(False)
        try:
            yield
        finally:
            self._guard_parts(True)


def _is_gathered(part: nn.Module) -> bool:
    """A unit of FSDP gathers its own weights when it is called."""
    meshes = (w.device_mesh for w in own_parameters(part).values() if isinstance(w, DTensor))
    return isinstance(part, FSDPModule) or not any("shard" in (mesh.mesh_dim_names or ()) for mesh in meshes)


def _form(leaf: Any, with_sizes: bool, with_numbers: bool) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape if with_sizes else leaf.dim(), leaf.dtype, leaf.requires_grad
    return repr(leaf) if with_numbers or isinstance(leaf, bool | str) else type(leaf)


def _sample(x: Tensor) -> tuple[Any, list[Any]]:
    flat = x.detach().flatten() if x.layout is torch.strided else torch.empty(0)
    return x.shape, flat[:: len(flat) // _SAMPLES + 1].tolist()


def _are_alike(samples: list[Any], others: list[Any]) -> bool:
    """An input that each rank computed by itself may differ in its last bits."""
    if [shape for shape, _ in samples] != [shape for shape, _ in others]:
        return False
    values = ([x for _, xs in each for x in xs] for each in (samples, others))
    ours, theirs = (torch.tensor(each, dtype=torch.cdouble) for each in values)
    return torch.allclose(ours, theirs, rtol=1e-2, atol=1e-3, equal_nan=True)


class _Forward:
    """Sends `model.forward(x)` through the driver too, or it would leave gradients unaveraged."""

    def __init__(self, forward: Callable[..., Any], driver: Driver) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward, self._driver = forward, driver

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._forward if self._driver._is_inside else self._driver.call)(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._forward, memo)

    def __reduce__(self) -> Any:
        return self._forward.__reduce__()


class _Uncopied(functools.partial[Any]):
    """Is a method that copies of the model drop: a copy, as for weight averaging, is an ordinary model."""

    def __reduce__(self) -> Any:
        return type(None), ()
