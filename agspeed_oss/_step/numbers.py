"""Python's numbers, as fp64 or int64 tensors of no dimensions that behave as the numbers would.

torch's optimizers do arithmetic on a learning rate and on `step.item()`, and pass the result as `alpha`.
Under this mode the very same code is traced, and none of those values is fixed in the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}  # of the second operand
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FILLS = (torch.tensor, torch.as_tensor, torch.scalar_tensor)


class Numbers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[int, Tensor] = {}
        self._positive: set[int] = set()
        self._worked_out: dict[Hashable, Any] = {}  # once, and not for each parameter

    def adopt(self, tensor: Tensor, is_positive: bool = False) -> Tensor:
        self._numbers[id(tensor)] = tensor
        if is_positive:
            self._positive.add(id(tensor))
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "item":
            return self._item(args[0])
        option = _FACTORS.get(name.strip("_"), "")
        if isinstance(kwargs.get(option), Tensor):  # ATen would call `item`
            kwargs = kwargs | {option: self._item(kwargs[option])}
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self._numbers]
        if len(others) == len(tensors):
            return function(*args, **kwargs)
        if others:
            return self._with_tensors(function, name, list(args), dict(kwargs), others)
        if function in _FILLS:
            dtype = kwargs.get("dtype") or torch.result_type(torch.ones((), dtype=torch.bool), _like(args[0]))
            return args[0].to(kwargs.get("device"), dtype, copy=True)
        return self._among_themselves(function, name.strip("_"), args, kwargs)

    def _item(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._numbers:
            return tensor
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        return self.adopt(tensor.reshape(()).to(wide, copy=True))

    def _among_themselves(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "to":  # an optimizer moves a tensor that it finds among its options
            return args[0]
        if (
            name in _COMPARISONS
            and id(args[0]) in self._positive
            and type(args[1]) in (int, float)
            and not args[1]
        ):
            return getattr(operator, name)(1, 0)
        key = function, *(id(x) if isinstance(x, Tensor) else repr(x) for x in (*args, *kwargs.items()))
        if key not in self._worked_out:
            self._worked_out[key] = result = function(*args, **kwargs)
            if isinstance(result, Tensor):
                self.adopt(result)
        return self._worked_out[key]

    def _with_tensors(
        self,
        function: Callable[..., Any],
        name: str,
        args: list[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        """A number takes the type that the tensors are computed in, and leaves the result's alone."""
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])
        is_narrow = {tensor.itemsize for tensor in tensors if tensor.is_floating_point()} == {2}

        def narrowed(value: Any) -> Any:
            if id(value) not in self._numbers:
                return value
            dtype = torch.result_type(first, _like(value))
            dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
            if (id(value), dtype) not in self._worked_out:
                self._worked_out[id(value), dtype] = value.to(dtype)
            return self._worked_out[id(value), dtype]

        if id(factor := kwargs.get(option := _FACTORS.get(name.strip("_"), ""))) in self._numbers:
            del kwargs[option]
            args[1] = args[1].to(torch.promote_types(args[1].dtype, narrowed(factor).dtype)) * narrowed(
                factor
            )
        elif name.strip("_") == "lerp" and is_narrow:  # it would round a weight that is a tensor
            blend = torch.lerp(args[0].float(), args[1].float(), narrowed(args[2]))
            return args[0].copy_(blend) if name.endswith("_") else blend.to(first.dtype)
        result = function(*map(narrowed, args), **{key: narrowed(value) for key, value in kwargs.items()})
        return (
            result.to(first.dtype)
            if is_narrow and getattr(result, "dtype", None) is torch.float32
            else result
        )


def _like(number: Tensor) -> float:
    return 1.0 if number.is_floating_point() else 1
