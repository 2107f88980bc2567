"""Undoes a graph's *switches*, which are its calls that change a global setting.

In Dynamo's graph, a `with` block is a pair of them, and an error would skip the second.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch._C import _autograd, _functorch
from torch.autograd import forward_ad
from torch.fx import GraphModule, Interpreter

from agspeed_oss._torch.compat.graphs import nodes_in, target_name
from agspeed_oss._torch.compat.state import started_accelerator

Run = Callable[..., Any]
Setting = tuple[Run, Run]  # how to read it, and how to write it

# These match the name of a node's target.
_UNDONE = re.compile(
    "autocast|grad_(enabled|allowed)$|_nesting$|^_sdpa_kernel$|^_saved_tensors_hooks_|exchange_?[dD]evice$"
    "|^_enter_(inference_mode|dual_level)$"
)
_OTHER_SWITCHES = re.compile("^_?(set|enter)_")


def switches_in(module: GraphModule) -> set[str]:
    names = {target_name(node) for node in nodes_in(module) if node.op.startswith("call")}
    return {name for name in names if _UNDONE.search(name) or _OTHER_SWITCHES.match(name)}


def can_be_undone(module: GraphModule) -> bool:
    return all(map(_UNDONE.search, switches_in(module)))


def refuses_saved_tensor_hooks(module: GraphModule) -> bool:
    """Whether the caller has disabled them, or the graph will, as `torch.func.grad` does."""
    are_disabled = _autograd._saved_tensors_hooks_get_disabled_error_message() is not None
    return are_disabled or "_saved_tensors_hooks_disable" in switches_in(module)


def leaving_blocks(switches: set[str], graph: Run) -> Run:
    """Returns a function that runs a graph with these switches, and leaves its blocks as Python would."""

    def run(*inputs: Any) -> Any:
        settings = read_settings()
        try:
            return graph(*inputs)
        except BaseException as error:
            _leave_open_blocks(error)
            _write(_SETTINGS, settings)
            raise
        finally:
            if "_sdpa_kernel" in switches:  # it goes back to what tracing found, which nothing guards
                _write(_OF_ATTENTION, settings[-len(_OF_ATTENTION) :])

    return run if switches else graph


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    """Tracing a graph runs its switches, and may stop between two."""
    settings = read_settings()
    try:
        yield
    except BaseException as error:
        _leave_open_blocks(error)
        raise
    finally:
        _write(_SETTINGS, settings)


def read_settings() -> list[Any]:
    """Returns grad mode, autocast's state, and what else a graph can switch."""
    return [read() for read, _ in _SETTINGS]


def _write(settings: Sequence[Setting], values: list[Any]) -> None:
    for (read, write), value in zip(settings, values, strict=True):
        if read() != value:
            write(value)


def _leave_open_blocks(error: BaseException) -> None:
    """Sees to the two settings that cannot be both read and written."""
    if forward_ad._current_level < 0:  # a graph enters a level behind that module's back
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=0)
    # Inference mode would last while the traceback holds its guard, which would then reset grad mode too.
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        runner = frame.f_locals.get("self")
        values = runner.env if issubclass(type(runner), Interpreter) else frame.f_locals  # type: ignore[union-attr]
        for value in reversed([*values.values()]):
            if type(value) is torch._C._InferenceMode:
                value.__exit__(None, None, None)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _leave_transforms(depth: int) -> None:
    """Torch 2.11's own function for this pops each level twice."""
    while _functorch.get_dynamic_layer_stack_depth() > depth:
        kind = _functorch.peek_interpreter_stack().key().name.lower().replace("functionalize", "func")
        getattr(_functorch, f"_{kind}_decrement_nesting")()


def _refuse_saved_tensor_hooks(message: str | None) -> None:
    """`torch.func.grad` refuses them while it runs."""
    if message is None:
        _autograd._saved_tensors_hooks_enable()
    else:
        _autograd._saved_tensors_hooks_disable(message)


def _current_device() -> int:
    """It starts no device that the script has not started."""
    devices = started_accelerator()
    return devices.current_device() if devices else 0


_AUTOCAST_DEVICES = ("cpu", "cuda")
_OF_ATTENTION: list[Setting] = [
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    *(
        (getattr(torch._C, f"_get_{kind}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{kind}"))
        for kind in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
]
_SETTINGS: list[Setting] = [
    (_functorch.get_dynamic_layer_stack_depth, _leave_transforms),
    (_functorch.get_inplace_requires_grad_allowed, _functorch.set_inplace_requires_grad_allowed),
    (_autograd._saved_tensors_hooks_get_disabled_error_message, _refuse_saved_tensor_hooks),
    (torch._C._is_fwd_grad_enabled, torch._C._set_fwd_grad_enabled),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    # Leaving inference mode also puts these back as it found them, which may be as a tracer had set them.
    (torch._C._is_multithreading_enabled, torch._C._set_multithreading_enabled),
    (torch._C._is_view_replay_enabled, torch._C._set_view_replay_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_current_device, lambda index: started_accelerator().set_device(index)),
    (_autocast_depth, _set_autocast_depth),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *(
        (partial(read, kind), partial(write, kind))
        for kind in _AUTOCAST_DEVICES
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
    *_OF_ATTENTION,
]
