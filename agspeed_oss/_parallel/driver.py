"""What a call of a distributed model does. It sits outside the model's hooks, where FSDP's are."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss._compiler.target import autocast_state, private_draws
from agspeed_oss._frontend.session import Session
from agspeed_oss._torch.distributed import call_with_hooks, flatten, intercept_calls, map_tensors, tensors_in

from . import job, tensor
from .schedule import Batch, Pipeline, Prepared, gradient_norm
from .splitter import Splitter
from .survey import NotTraceable, Step, Survey
from .weights import Loader

KINDS_REMEMBERED = 256  # of batch

# Of one kind of batch: the blocks that hand their result straight on, and a pipeline's route.
Findings = tuple[list[tuple[str, str]], Prepared | None]


@dataclass
class Driver:
    model: nn.Module
    device: torch.device
    loader: Loader
    blocks: list[str]
    skeleton: nn.Module | None
    splitter: Splitter | None = None
    pipeline: Pipeline | None = None
    splits_sequences: bool = False
    _replicated: nn.parallel.DistributedDataParallel | None = None
    _kinds: dict[Hashable, Findings] = field(default_factory=dict)
    _has_started: bool = False
    _is_inside: bool = False

    def replicate(self, **how: Any) -> None:
        """DDP stays out of sight, so that the model keeps its class and its names."""
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            inner = _Calling(self.model, self._step)
            self._replicated = nn.parallel.DistributedDataParallel(
                inner, init_sync=False, gradient_as_bucket_view=True, **how
            )

    def install(self) -> None:
        intercept_calls(self.model, self.call)
        self.model.forward = _Forward(self.model.forward, self)
        for method in (self.no_sync, self.clip_grad_norm_):
            setattr(self.model, method.__name__, _Uncopied(method))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return call_with_hooks(self.model, *args, **kwargs)
        if any(x.device != self.device for x in tensors_in((args, kwargs))):
            args, kwargs = map_tensors(lambda x: x.to(self.device), (args, kwargs))
        return (self._replicated or self._step)(*args, **kwargs)

    def call_plainly(self, /, *args: Any, **kwargs: Any) -> Any:
        earlier = tensor.running.is_in_forward
        self._is_inside = tensor.running.is_in_forward = True
        try:
            return call_with_hooks(self.model, *args, **kwargs)
        finally:
            self._is_inside, tensor.running.is_in_forward = False, earlier

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """As DDP's. Under FSDP, gradients add up in their shards, which needs the communication."""
        return self._replicated.no_sync() if self._replicated else contextlib.nullcontext()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, which in a pipeline would see one stage only."""
        named = dict(self.model.named_parameters())
        norm = self.pipeline.total_norm(named) if self.pipeline else gradient_norm([*named.values()])
        nn.utils.clip_grads_with_norm_(named.values(), max_norm, norm)
        return norm

    def _step(self, /, *args: Any, **kwargs: Any) -> Any:
        if pipeline := self.pipeline:
            batches = pipeline.split(args, kwargs)
            prepared = self._get_ready(lambda model: pipeline.through(model, batches[0]), batches)
            assert prepared
            return pipeline.step(prepared, batches, dict(self.model.named_parameters()))
        self._get_ready(lambda model: model(*args, **kwargs), [(args, kwargs)])
        return self.call_plainly(*args, **kwargs)

    def _get_ready(self, step: Step, batches: list[Batch]) -> Prepared | None:
        if not self._has_started:
            self._start(step, batches)
        if not (self.pipeline or self.splits_sequences):
            return None
        chained, prepared = self._surveyed(step, batches)
        if self.splitter:
            self.splitter.chain(chained)
        return prepared

    def _start(self, step: Step, batches: list[Batch]) -> None:
        """What waited for the first batch."""
        if self.loader.had_meta_tensors:
            with job.failing_together():
                self.loader.require_all_set()
        prepared = self._surveyed(step, batches)[1] if self.pipeline else None
        if self.splitter:
            with job.failing_together(), self._unnoticed(), self.splitter.watching():
                if self.pipeline and prepared:
                    self.pipeline.rehearse(prepared, batches[0])
                else:
                    step(self.call_plainly)
        self._has_started = True

    def _surveyed(self, step: Step, batches: list[Batch]) -> Findings:
        leaves, structure = flatten(batches[0])
        forms = (_form_of(leaf, with_sizes=bool(self.pipeline)) for leaf in leaves)
        modes = self.model.training, torch.is_grad_enabled(), autocast_state()
        if (kind := (len(batches), str(structure), *forms, *modes)) not in self._kinds:
            if len(self._kinds) == KINDS_REMEMBERED:
                del self._kinds[next(iter(self._kinds))]
            self._kinds[kind] = self._survey(step)
        return self._kinds[kind]

    def _survey(self, step: Step) -> Findings:
        assert self.skeleton is not None
        for blank, module in zip(self.skeleton.modules(), self.model.modules(), strict=True):
            blank.training = module.training
        try:
            survey = Survey(self.skeleton, self.blocks, step, self.device)
        except NotTraceable:
            if self.pipeline:
                raise
            return [], None
        prepared = self.pipeline.prepare(survey) if self.pipeline else None
        survey.note_reads(tensors_in(survey.result))
        return [pair for pair in pairwise(survey.order) if survey.hands_over(*pair)], prepared

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """For a pass that the user did not ask for. It shows what has gradients, and saves nothing."""
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        try:
            with Session.all_eager(), private_draws([self.device]), torch.enable_grad(), forgetting:
                yield
        finally:
            for buffer, value in buffers.items():
                buffer.data = value


def _form_of(leaf: Any, with_sizes: bool) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape if with_sizes else leaf.dim(), leaf.dtype
    return leaf if isinstance(leaf, bool | str) or (with_sizes and isinstance(leaf, int)) else type(leaf)


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, call


class _Forward:
    """`model.forward(x)` must not go round the driver, and so leave gradients unaveraged."""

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
    """A copy of the model, as for an average of its weights, is an ordinary model."""

    def __reduce__(self) -> Any:
        return type(None), ()
