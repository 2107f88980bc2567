"""What parallel plans need of torch's private modules. Importing it is slow, so only they do."""

from __future__ import annotations

from collections.abc import Callable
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
    """It takes real tensors too, such as a module's plain attributes."""
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def all_to_all(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Row `r` goes to rank `r`. It has a gradient, and Dynamo traces it."""
    return collectives.all_to_all_single_autograd(x.contiguous(), None, None, mesh)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def is_saved(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def intercept_calls(module: nn.Module, around: Callable[..., Any]) -> None:
    """`module(...)` calls `around` in place of its hooks and forward, as after `module.compile()`.

    A copy of the module does not get it.
    """
    module._compiled_call_impl = around


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)
