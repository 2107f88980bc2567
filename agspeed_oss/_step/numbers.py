"""Traces Python's numbers as fp64 or int64 tensors of no dimensions that behave as the numbers would.

torch's optimizers do arithmetic on a learning rate and on `step.item()`, and pass the result as `alpha`.
Under this mode the very same code is traced, and none of those values is fixed in the graph.

A tensor differs from a number in most ops: it is another kind of index, and it takes part in type promotion.
So `operand_dtype` and `fill_dtype` list the uses that we model, and every other one is refused.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Ops go by their bare names, which are the same for a function, a method and an operator.
_RING = {"add", "sub", "mul"}
_QUOTIENTS = {"div", "truediv", "true_divide"}
_ARITHMETIC = _RING | _QUOTIENTS | {"pow"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_BLENDS = {"addcmul", "addcdiv", "lerp"}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}  # of the second operand
FILLS = {fill.__name__: fill for fill in (torch.tensor, torch.as_tensor, torch.scalar_tensor)}

_WIDE, _NARROW = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
_LARGEST_INTEGER = 2**53  # all numbers travel as doubles


def bare_name(op: Any) -> str:
    """Returns `add` for `add_`, `__radd__` and `iadd` alike."""
    name = getattr(op, "__name__", str(op)).strip("_")
    return name[1:] if name[:1] in "ir" and name[1:] in _ARITHMETIC else name


def operand_dtype(
    name: str, tensors: Sequence[Tensor], is_float: bool, options: Mapping[str, Any]
) -> torch.dtype | None:
    """Returns the dtype in which the op combines a number with these tensors, if we model that."""
    if len({tensor.dtype for tensor in tensors}) != 1 or not options.keys() <= {_FACTORS.get(name)}:
        return None
    dtype = tensors[0].dtype
    if not (dtype.is_floating_point or dtype.is_complex) and (is_float or name in _QUOTIENTS):
        return torch.get_default_dtype() if name in _ARITHMETIC | _COMPARISONS and not options else None
    if dtype in _WIDE and name in _ARITHMETIC | _BLENDS | _COMPARISONS:
        return dtype
    if dtype in _NARROW and name in _ARITHMETIC | _BLENDS:
        return torch.float32
    return dtype if dtype is torch.int64 and name in _RING | _COMPARISONS else None


def fill_dtype(name: str, is_float: bool, options: Mapping[str, Any]) -> torch.dtype | None:
    """Returns the dtype of the tensor that the op makes of a number, if we model that."""
    if name not in FILLS or not options.keys() <= {"dtype", "device"}:
        return None
    usual = torch.get_default_dtype() if is_float or name == "scalar_tensor" else torch.int64
    dtype = options.get("dtype") or usual
    return dtype if dtype in _WIDE or (dtype is torch.int64 and not is_float) else None


class Numbers(TorchFunctionMode):
    def __init__(self, assume: Callable[[Tensor], None]) -> None:
        """`assume` takes a condition under which the trace holds."""
        super().__init__()
        self._assume = assume
        self._numbers: dict[int, Tensor] = {}
        self._positive: set[int] = set()
        self._worked_out: dict[Hashable, Any] = {}  # once, and not for each parameter

    def adopt(self, tensor: Tensor, is_positive: bool = False) -> Tensor:
        self._numbers[id(tensor)] = tensor
        if is_positive:
            self._positive.add(id(tensor))
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, bare_name(function)
        if name == "item":
            return self._item(args[0])
        option = _FACTORS.get(name, "")
        if isinstance(kwargs.get(option), Tensor):  # ATen would call `item`
            kwargs = kwargs | {option: self._item(kwargs[option])}
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self._numbers]
        if len(others) == len(tensors):
            return function(*args, **kwargs)
        is_float = any(each.is_floating_point() for each in tensors if id(each) in self._numbers)
        if others and (dtype := operand_dtype(name, others, is_float, kwargs)):
            return self._with_tensors(function, list(args), dict(kwargs), others[0].dtype, dtype)
        if not others and (dtype := fill_dtype(name, is_float, kwargs)):
            return self._as(args[0], dtype).to(kwargs.get("device"), copy=True)
        if others:
            raise _unmodelled(name)
        return self._among_themselves(function, name, args, kwargs)

    def _item(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._numbers:
            return tensor
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        return self.adopt(tensor.reshape(()).to(wide, copy=True))

    def _as(self, number: Tensor, dtype: torch.dtype) -> Tensor:
        if (id(number), dtype) not in self._worked_out:
            self._worked_out[id(number), dtype] = number.to(dtype)
            if dtype is torch.int64:
                self._assume((number > -_LARGEST_INTEGER) & (number < _LARGEST_INTEGER))
        return self._worked_out[id(number), dtype]

    def _among_themselves(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Traces an optimizer's arithmetic on numbers alone, in floats. The user's own stays in Python."""
        if name == "to":  # it moves a tensor that it finds among its options
            return args[0]
        is_against_zero = name in _COMPARISONS and type(args[1]) in (int, float) and not args[1]
        if is_against_zero and id(args[0]) in self._positive:
            return getattr(operator, name)(1, 0)
        key = function, *(id(x) if isinstance(x, Tensor) else repr(x) for x in (*args, *kwargs.items()))
        if key not in self._worked_out:
            floats = [self._as(x, torch.float64) if isinstance(x, Tensor) else x for x in args]
            self._worked_out[key] = result = function(*floats, **kwargs)
            if isinstance(result, Tensor):
                if name not in {*_ARITHMETIC, *_COMPARISONS, "neg"} or result is floats[0]:
                    raise _unmodelled(name)
                self.adopt(result)
        return self._worked_out[key]

    def _with_tensors(
        self, function: Any, args: list[Any], kwargs: dict[str, Any], given: torch.dtype, dtype: torch.dtype
    ) -> Any:
        """Traces an op on numbers and tensors of the `given` dtype. It widens them, and rounds once."""

        def operand(value: Any) -> Any:
            if id(value) in self._numbers:
                return self._as(value, dtype)
            return value.to(dtype) if isinstance(value, Tensor) and given in _NARROW else value

        operands = [*map(operand, args)]
        if id(factor := kwargs.get(option := _FACTORS.get(bare_name(function), ""))) in self._numbers:
            del kwargs[option]
            operands[1] = operands[1] * operand(factor)
        result = function(*operands, **kwargs)
        is_in_place = result is operands[0]
        if is_in_place and id(args[0]) in self._numbers:
            raise _unmodelled(function.__name__)
        if given not in _NARROW:
            return result
        return args[0].copy_(result) if is_in_place else result.to(given)


def _unmodelled(name: str) -> NotImplementedError:
    return NotImplementedError(f"a Python number that changes goes to `{name}`")
