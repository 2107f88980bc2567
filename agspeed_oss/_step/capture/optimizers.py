"""Says which of torch's optimizers and gradient scalers we can trace, and copies them onto other tensors."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves

# The others branch on their step count, run closures, or take sparse gradients.
_TRACEABLE = (optim.SGD, optim.Adam, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam)
_WIDE, _NARROW = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
# These options of a group choose the code that runs, or what it runs on.
STRUCTURE = ("params", "foreach", "fused", "capturable", "differentiable")
_ONE_TENSOR_AT_A_TIME = {"foreach": False, "fused": False, "capturable": False}


def is_stock(owner: object) -> bool:
    """Whether it does what torch's source says: no subclass overrides it, and nobody has patched it."""
    if isinstance(owner, GradScaler):
        methods: Any = ("scale", "unscale_", "step", "update", "_unscale_grads_", "_maybe_opt_step")
    elif isinstance(owner, _TRACEABLE) and all(map(_is_modelled, owner.param_groups)):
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


def _is_modelled(group: dict[str, Any]) -> bool:
    """We trace the plain update. A fused one computes the same only where that does not round its steps."""
    dtypes = _WIDE if group.get("fused") else _WIDE + _NARROW
    return not group.get("differentiable") and all(
        p.dtype in dtypes or not p.requires_grad for p in group["params"]
    )


def containers_of(owner: Optimizer | GradScaler) -> list[Any]:
    """Returns the Python objects that the owner's methods read, apart from the groups themselves."""
    if isinstance(owner, GradScaler):
        return [owner, vars(owner)]
    lists = [value for group in owner.param_groups for value in group.values() if isinstance(value, list)]
    return [owner, vars(owner), owner.defaults, owner.param_groups, *lists, *state_of(owner)]


def state_of(optimizer: Optimizer) -> list[Any]:
    return [optimizer.state, *optimizer.state.values()]


def tensors_of(scheduler: Any) -> list[Tensor]:
    """Returns the tensors that a step of the scheduler may write to, such as a learning rate."""
    options = [{**group, "params": None} for group in scheduler.optimizer.param_groups]
    return [leaf for leaf in tree_leaves((options, vars(scheduler))) if isinstance(leaf, Tensor)]


def has_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or (_global_optimizer_post_hooks and not all(map(_is_ours, _global_optimizer_post_hooks.values())))
    )


def _is_ours(hook: Any) -> bool:
    """`optimize_all` has one that only counts steps, and may miss some."""
    return getattr(hook, "__module__", "").startswith("agspeed_oss.")


def scaler_state(scaler: GradScaler) -> tuple[list[Tensor], Any]:
    """Returns its tensors, and its settings, which are None before its first step and during one."""
    if not scaler._enabled:
        return [], ()
    if scaler._per_optimizer_states or scaler._scale is None or scaler._growth_tracker is None:
        return [], None
    settings = scaler._growth_factor, scaler._backoff_factor, scaler._growth_interval
    return [scaler._scale, scaler._growth_tracker], settings


def scaler_over(scaler: GradScaler, substitute: Callable[[Any], Any], never_skips: bool) -> GradScaler:
    other = object.__new__(type(scaler))
    vars(other).update({name: substitute(value) for name, value in vars(scaler).items()})
    if scaler._enabled:
        other._per_optimizer_states = copy.copy(scaler._per_optimizer_states)
    if never_skips:
        vars(other)["_maybe_opt_step"] = lambda optimizer, _state: optimizer.step()
    return other


def optimizer_over(
    optimizer: Optimizer, substitute: Callable[[Any], Any], groups: list[dict[str, Any]], for_tracing: bool
) -> Optimizer:
    """Returns a copy with its state substituted. `for_tracing` picks its plainest equivalent code."""
    other = object.__new__(type(optimizer))
    state = {
        substitute(parameter): {name: substitute(value) for name, value in optimizer.state[parameter].items()}
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter in optimizer.state
    }
    vars(other).update(vars(optimizer), state=defaultdict(dict, state), param_groups=groups)
    # Without the wrappers, which call hooks and mark the profile.
    vars(other)["step"] = partial(torch.no_grad()(inspect.unwrap(type(optimizer).step)), other)
    if for_tracing:
        for group in groups:
            group.update({name: off for name, off in _ONE_TENSOR_AT_A_TIME.items() if name in group})
        vars(other).update(_step_supports_amp_scaling=False, zero_grad=partial(_zero_grad, groups))
    return other


def _zero_grad(groups: list[dict[str, Any]], set_to_none: bool = True) -> None:
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if parameter.grad is not None:
            parameter.grad = None if set_to_none else parameter.grad.detach_().zero_()


def end_check(called: list[Any]) -> Callable[[], bool] | None:
    """Returns a check of whether one of these calls would raise, as `OneCycleLR` does at its end."""
    finite = Counter(each for each in called if isinstance(each, optim.lr_scheduler.OneCycleLR))
    steps = [(weakref.proxy(schedule), count) for schedule, count in finite.items()]
    return (lambda: any(each.last_epoch + n > each.total_steps for each, n in steps)) if steps else None


def leaves_user_code_alone(scheduler: Any) -> bool:
    """`LambdaLR` calls the user's function, and `SequentialLR` may hold a `LambdaLR`."""
    held = [item for v in vars(scheduler).values() for item in (v if type(v) is list else [v])]
    return type(scheduler).__module__ == optim.lr_scheduler.__name__ and not any(
        callable(item) or isinstance(item, optim.lr_scheduler.LRScheduler) for item in held
    )
