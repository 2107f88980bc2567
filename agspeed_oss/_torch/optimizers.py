"""torch's optimizers and its gradient scaler: which we can trace, and copies of them over other tensors."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# The others branch on their step count, run closures, or take sparse gradients.
_TRACEABLE = (optim.SGD, optim.Adam, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam)
_ONE_TENSOR_AT_A_TIME = {"foreach": False, "fused": False, "capturable": False}


def is_stock(owner: object) -> bool:
    """Whether it does what torch's source says: no subclass overrides it, and nobody has patched it."""
    if isinstance(owner, GradScaler):
        methods: Any = ("scale", "unscale_", "step", "update", "_unscale_grads_", "_maybe_opt_step")
    elif isinstance(owner, _TRACEABLE) and not owner.defaults.get("differentiable"):
        methods = ("step", "zero_grad", "_init_group")
    else:
        return False
    for name in methods:
        own = vars(owner).get(name)
        home = inspect.unwrap(getattr(type(owner), name, Optimizer.step)).__code__.co_filename
        is_the_schedulers = own and getattr(own, "__globals__", None) is vars(optim.lr_scheduler)
        if (own and not is_the_schedulers) or not home.startswith(torch.__path__[0]):
            return False
    return not (isinstance(owner, Optimizer) and has_hooks(owner))


def has_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def scaler_state(scaler: GradScaler) -> tuple[list[Tensor], Any]:
    """Its tensors and its settings, which are None before its first step and in the middle of one."""
    if not scaler._enabled:
        return [], ()
    if scaler._per_optimizer_states or scaler._scale is None or scaler._growth_tracker is None:
        return [], None
    settings = scaler._growth_factor, scaler._backoff_factor, scaler._growth_interval
    return [scaler._scale, scaler._growth_tracker], settings


def scaler_over(scaler: GradScaler, substitute: Callable[[Any], Any], never_skips: bool) -> GradScaler:
    twin = object.__new__(type(scaler))
    vars(twin).update({name: substitute(value) for name, value in vars(scaler).items()})
    if scaler._enabled:
        twin._per_optimizer_states = copy.copy(scaler._per_optimizer_states)
    if never_skips:
        vars(twin)["_maybe_opt_step"] = lambda optimizer, _state: optimizer.step()
    return twin


def optimizer_over(
    optimizer: Optimizer, substitute: Callable[[Any], Any], groups: list[dict[str, Any]], for_tracing: bool
) -> Optimizer:
    """With its state substituted. `for_tracing` picks its plainest code, which computes the same."""
    twin = object.__new__(type(optimizer))
    state = {
        substitute(parameter): {name: substitute(value) for name, value in optimizer.state[parameter].items()}
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter in optimizer.state
    }
    vars(twin).update(vars(optimizer), state=defaultdict(dict, state), param_groups=groups)
    # Without the wrappers, which call hooks and mark the profile.
    vars(twin)["step"] = partial(torch.no_grad()(inspect.unwrap(type(optimizer).step)), twin)
    if for_tracing:
        for group in groups:
            group.update({name: off for name, off in _ONE_TENSOR_AT_A_TIME.items() if name in group})
        vars(twin).update(_step_supports_amp_scaling=False, zero_grad=partial(_zero_grad, groups))
    return twin


def _zero_grad(groups: list[dict[str, Any]], set_to_none: bool = True) -> None:
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.grad is not None:
            parameter.grad = None if set_to_none else parameter.grad.detach_().zero_()


def leaves_user_code_alone(scheduler: Any) -> bool:
    """`LambdaLR` calls the user's function, and `SequentialLR` may hold a `LambdaLR`."""
    held = [
        item for value in vars(scheduler).values() for item in (value if type(value) is list else [value])
    ]
    return type(scheduler).__module__ == optim.lr_scheduler.__name__ and not any(
        callable(item) or isinstance(item, optim.lr_scheduler.LRScheduler) for item in held
    )
