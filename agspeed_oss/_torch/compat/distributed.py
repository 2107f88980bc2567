"""Wraps the private parts of torch that parallel plans need. It is slow to import, so only they do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed import _functional_collectives as collectives
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode
without_modes = _python_dispatch._disable_current_modes
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, nested)


def lenient_fake_mode() -> Any:
    """Returns a fake mode that takes real tensors too, such as a module's plain attributes."""
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def all_to_all(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Sends row `r` to rank `r`. The result has a gradient, and Dynamo traces the call."""
    return collectives.all_to_all_single_autograd(x.contiguous(), None, None, mesh)


def inherit_timeout(group: Any, device: torch.device) -> None:
    """Gives a new group the job's timeout, in place of its back end's default."""
    world: Any = torch.distributed.group.WORLD
    if options := getattr(world._get_backend(device), "options", None):
        c10d: Any = torch.distributed.distributed_c10d
        (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(options._timeout, group)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(module, f"_{kind}_hooks") for kind in kinds]


def intercept_calls(module: nn.Module, around: Callable[..., Any] | None) -> None:
    """`module(...)` calls `around` in place of its hooks and forward, as after `module.compile()`.

    A copy of the module does not get it.
    """
    vars(module)["_compiled_call_impl"] = around


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def is_intercepted(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def after_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the backward pass has ended: the outermost, under a reentrant checkpoint."""

    def run() -> None:
        if (enclosing := torch._C._current_autograd_node()) is None:
            callback()
        else:
            enclosing.register_hook(lambda *_: after_backward(callback))

    torch.autograd.Variable._execution_engine.queue_callback(run)


@contextlib.contextmanager
def split_as_under_ddp(bucket_bytes: int) -> Iterator[None]:
    """Dynamo splits its graphs at buckets of this size. Their size is all that it asks of the active DDP."""
    ddp: Any = nn.parallel.DistributedDataParallel
    earlier = ddp._active_ddp_module
    ddp._active_ddp_module = earlier or SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    try:
        yield
    finally:
        ddp._active_ddp_module = earlier


# Tracing ops with a dispatch mode


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Within this block a dispatch mode gets composite ops whole, while grad mode stays as it is."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autograd.forward_ad._set_fwd_grad_enabled(True):
        yield


@contextlib.contextmanager
def fake_errors_unlogged() -> Iterator[None]:
    """Fake mode logs a traceback for each op that raises."""
    log = torch._subclasses.fake_tensor.log
    earlier, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = earlier


def is_in_a_custom_function() -> bool:
    """`autograd.Function` turns off forward-mode gradients around its forward, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled()


def name_of(op: Any) -> str:
    """An op that works in place gets the name of the one that does not."""
    name = op._schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def bound_arguments(op: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Tensor]]:
    """Returns all of an op's arguments by name, and the tensors that it writes to."""
    bound, written = {}, []
    for position, argument in enumerate(op._schema.arguments):
        name = argument.name
        bound[name] = args[position] if position < len(args) else kwargs.get(name, argument.default_value)
        if argument.alias_info and argument.alias_info.is_write:
            written += tensors_in(bound[name])
    if bound.get("training") or bound.get("use_input_stats"):  # batch norm's schema does not declare these
        written += tensors_in([bound.get("running_mean"), bound.get("running_var")])
    return bound, written


def call_with_bound_arguments(op: Any, bound: dict[str, Any]) -> Any:
    arguments = op._schema.arguments
    keywords = {each.name: bound[each.name] for each in arguments if each.kwarg_only}
    return op(*(bound[each.name] for each in arguments if not each.kwarg_only), **keywords)


def run_or_make_up(op: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Runs an op on fake tensors. A result that depends on data is that for ones, and comes with True."""
    fake = torch._subclasses.fake_tensor
    if name_of(op) == "_grouped_mm":  # its fake kernel takes only the types that GPUs do
        narrow = map_tensors(lambda x: x.bfloat16() if x.is_floating_point() else x, args)
        return op(*narrow, **kwargs).to(args[0].dtype), False
    try:
        return op(*args, **kwargs), False
    except (fake.DataDependentOutputException, fake.DynamicOutputShapeException):
        device = tensors_in(args)[0].device
    with without_modes():
        args, kwargs = map_tensors(lambda x: torch.ones(x.shape, dtype=x.dtype), (args, kwargs))
        result = op(*args, **kwargs)
    return map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), result), True
