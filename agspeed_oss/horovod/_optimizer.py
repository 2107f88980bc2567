"""Wraps an optimizer so that it steps on the gradients of all ranks."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from agspeed_oss._support.attributes import set_temporarily

from ._buckets import ReduceConfig
from ._collectives import reduce
from ._compression import Compression, Compressor
from ._handles import untraced
from ._process_sets import ProcessSet, global_process_set
from ._reducer import Reducer
from ._reductions import Average, Op, Reduction


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Distributed:
    """Returns an instance of the optimizer's own class, which shares its parameter groups and its state."""
    if isinstance(optimizer, Distributed):
        raise ValueError("this optimizer is distributed already")
    if gradient_predivide_factor <= 0 or (gradient_predivide_factor != 1 and op is not Average):
        raise ValueError("gradient_predivide_factor must be positive, and needs op=hvd.Average")
    reduction = Reduction.chosen(op, 1 / gradient_predivide_factor, gradient_predivide_factor)
    parameters = _parameters_of(optimizer)
    names = {} if named_parameters is None else _checked_names(named_parameters, parameters)
    trained = [parameter for parameter in names or parameters if parameter.requires_grad]

    base = type(optimizer)
    wrapped: Distributed = object.__new__(type(base.__name__, (Distributed, base), {}))
    # A scheduler puts a `step` of its own on the instance.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    wrapped._names, wrapped._reduce_config = (
        names,
        ReduceConfig(process_set, reduction, compression, sparse_as_dense),
    )
    wrapped._reducer = Reducer(wrapped._reduce_config, _group_numbers(groups or num_groups, trained), 1)
    wrapped.set_backward_passes_per_step(backward_passes_per_step)
    wrapped._watch_new_parameters()
    return wrapped


class Distributed(Optimizer):
    """Holds the methods that `DistributedOptimizer` adds to an optimizer's class."""

    _names: dict[Tensor, str]
    _reduce_config: ReduceConfig
    _reducer: Reducer
    _is_synchronized = _skips_synchronize = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes < 1:
            raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
        self._require_reduced("set_backward_passes_per_step")
        self._reducer.passes_per_step = passes

    @untraced
    def synchronize(self) -> None:
        """Waits until each `.grad` holds the gradient of all ranks."""
        self._watch_new_parameters()
        self._reducer.finish()
        self._is_synchronized = True

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a `step()` that follows `synchronize()` from reducing the gradients again."""
        return set_temporarily(self, "_skips_synchronize", True)

    @untraced
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if closure is not None:
            options["closure"] = functools.partial(self._run, closure)
        elif self._skips_synchronize:
            self._require_reduced("step")
        else:
            if self._is_synchronized and not self._reducer.has_unreduced_gradients:
                advice = "after synchronize(), step under skip_synchronize()"
                warnings.warn(f"the gradients are reduced twice: {advice}", stacklevel=3)
            self.synchronize()
        result = super().step(**options)
        self._is_synchronized = False
        return result

    vars(step)["hooked"] = True  # or torch would run the user's step hooks here, and again in the base class

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Gives up the step that is under way, as Horovod does, and loads the state."""
        self._reducer.forget()
        self._is_synchronized = False
        self._load_state_alone(state_dict)

    def _load_state_alone(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._require_reduced("zero_grad")
        super().zero_grad(*args, **kwargs)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this first. It goes on to unscale, and to judge this rank's gradients."""
        self._require_reduced("GradScaler.step")
        name = "_step_supports_amp_scaling"
        return bool(vars(self).get(name, getattr(super(), name, False)))

    def _run(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._skips_synchronize:
            self._require_reduced("step")
            return loss
        self.synchronize()
        if isinstance(self, torch.optim.LBFGS) and self._has_peers():  # it decides by the loss as well
            config = self._reduce_config
            (loss,) = reduce([torch.as_tensor(loss)], "loss", config.reduction, config.process_set).result()
        return loss

    def _require_reduced(self, method: str) -> None:
        if self._reducer.has_unreduced_gradients:
            raise AssertionError(
                f"{method}() came while gradients were being reduced: call synchronize() first"
            )

    def _has_peers(self) -> bool:
        process_set = self._reduce_config.process_set
        return process_set.included() and len(process_set.ranks) > 1

    def _watch_new_parameters(self) -> None:
        """Watches the parameters that were added or unfrozen since the last call."""
        parameters = _parameters_of(self)
        new = {p: n for n, p in enumerate(parameters) if p.requires_grad and not self._reducer.watches(p)}
        if new and self._has_peers():
            named = {parameter: name for parameter, name in self._names.items() if parameter in new}
            self._reducer.watch(named | {p: f"parameter {n}" for p, n in new.items() if p not in named})


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _checked_names(named: Iterable[tuple[str, Tensor]], parameters: list[Tensor]) -> dict[Tensor, str]:
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters takes pairs of a name and a parameter")
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"named_parameters gives these names more than once: {repeated}")
    names = {parameter: name for name, parameter in pairs}
    if unnamed := sum(parameter not in names for parameter in parameters):
        raise ValueError(f"named_parameters lacks {unnamed} of the optimizer's {len(parameters)} parameters")
    return names


def _group_numbers(groups: int | Sequence[Sequence[Tensor]], parameters: list[Tensor]) -> dict[Tensor, int]:
    if isinstance(groups, int):
        if groups < 0:
            raise ValueError(f"there cannot be {groups} groups")
        return {p: n * groups // len(parameters) for n, p in enumerate(parameters)} if groups else {}
    pairs = [(parameter, n) for n, group in enumerate(groups) for parameter in group]
    if not all(isinstance(parameter, Tensor) for parameter, _ in pairs) or len(dict(pairs)) < len(pairs):
        raise ValueError("`groups` takes lists of parameters, with none in two places")
    return dict(pairs)
