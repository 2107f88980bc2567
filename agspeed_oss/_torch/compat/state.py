"""Tells what torch is in the middle of doing, and what it knows about a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_exporting
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.parallel import DistributedDataParallel

from agspeed_oss._support.routes import Reason

autocast_disabled = torch._C._DisableAutocast
profiler_is_active = torch._C._autograd._profiler_enabled
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def another_tracer_is_active() -> bool:
    return (
        _is_tracing()
        or _are_functorch_transforms_active()
        or (_len_torch_dispatch_stack() > 0 and _a_mode_wants_every_op())
        or is_fx_symbolic_tracing()
        or is_exporting()
        or forward_ad._current_level >= 0
    )


def _a_mode_wants_every_op() -> bool:
    """The dispatch modes of make_fx, fake tensors and the FLOP counter do."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(mode.is_infra_mode() or not mode.ignore_compile_internals() for mode in modes)


def under_ddp() -> bool:
    return DistributedDataParallel._active_ddp_module is not None


def fake_mode_is_active() -> bool:
    return torch._guards.active_fake_mode() is not None


def saved_tensor_hooks_are_active() -> bool:
    return _top_hooks(True) is not None


def route_must_stay() -> bool:
    """A checkpoint expects the same saved tensors twice, and a static DDP the same hooks in each step."""
    ddp = DistributedDataParallel._active_ddp_module
    return saved_tensor_hooks_are_active() or (ddp is not None and ddp.static_graph)


def torchscript_is_compiling() -> bool:
    return not getattr(torch.jit._script, "_TOPLEVEL", True)


def unpack_hook() -> Any:
    """Returns the hook that would unpack a tensor which autograd saved now, if any."""
    hooks = _top_hooks(True)
    return hooks and hooks[1]


def watcher() -> Reason | None:
    """Says who wants to see this thread's work from inside. Of several, it names the most demanding."""
    if torch.is_anomaly_enabled():
        return Reason.ANOMALY_MODE
    if saved_tensor_hooks_are_active():
        return Reason.SAVED_TENSOR_HOOKS
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active():
        return Reason.DISPATCH_MODE
    return Reason.PROFILER if profiler_is_active() else None


def is_fake(value: object) -> bool:
    return type(value) is torch._subclasses.FakeTensor


def is_plain_example(value: Any) -> bool:
    """Whether a traced value is a dense tensor: no subclass such as DTensor, and no data-dependent size."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    is_dense = is_fake(value) and value.layout is torch.strided and not value.is_nested
    if not is_dense or value.is_neg() or value.is_conj():
        return False
    return not (value._has_symbolic_sizes_strides and has_free_unbacked_symbols(value))


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's zero tensors, which have no memory behind them."""
    return tensor._is_zerotensor()


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """Returns the memory format that ATen gives a result which follows this tensor."""
    return torch._prims_common.suggest_memory_format(tensor)


def is_plain_tensor(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided  # type: ignore[attr-defined]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def started_accelerator() -> Any:
    """Returns the module of the accelerator, such as `torch.cuda`, once the script has started that."""
    kind = torch.accelerator.current_accelerator()
    devices: Any = kind and torch.get_device_module(kind.type)
    return devices if hasattr(devices, "is_initialized") and devices.is_initialized() else None
