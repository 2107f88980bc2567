"""Traces a function to a functional graph below autograd, where a derivative is just more ops."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


def functional_graph(
    function: Callable[..., Sequence[Any]],
    examples: Sequence[Tensor],
    decompositions: dict[Any, Callable[..., Any]],
    conclude: Callable[[Sequence[Tensor], dict[int, Tensor], list[Any]], Sequence[Any]],
) -> GraphModule:
    """Returns the ATen ops that the function runs on tensors laid out like these, which share no memory.

    No op writes to its argument. `conclude` gets the inputs, the new values of those that the function wrote
    to, and its results. It may write to the inputs, and gives the graph's results.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def unwrapped(value: Any) -> Any:
        return value.from_functional() if isinstance(value, FunctionalTensor) else value

    def traced(*inputs: Tensor) -> Sequence[Any]:
        only_in_python = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with torch._C._ExcludeDispatchKeyGuard(only_in_python), FunctionalTensorMode():
            wrapped = [*map(FunctionalTensor.to_functional, inputs)]
            results = [*map(unwrapped, function(*wrapped))]
            values = [*map(unwrapped, wrapped)]
            if any(torch._functionalize_has_metadata_mutation(each.elem) for each in wrapped):
                raise NotImplementedError("it changes the shape of an input in place")
        with torch._C._DisableAutocast(), torch.no_grad():
            return conclude(inputs, {n: new for n, new in enumerate(values) if new is not inputs[n]}, results)

    with torch._subclasses.FakeTensorMode():
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
    torch.clear_autocast_cache()
    try:
        with (
            enable_python_dispatcher(),
            torch.fx.traceback.preserve_node_meta(),
            torch.autograd.set_multithreading_enabled(False),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            fakes[0].fake_mode,  # type: ignore[attr-defined]
        ):
            return make_fx(traced, decompositions)(*fakes)
    finally:
        torch.clear_autocast_cache()


def host_vector(numbers: Sequence[float]) -> Tensor:
    """Returns the numbers and a spare, as it cannot be empty. `torch.tensor` takes ten times as long."""
    return torch.frombuffer(array("d", (*numbers, 0)), dtype=torch.float64)
