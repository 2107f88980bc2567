"""Counts the launches and bytes of the ATen ops that are dispatched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.ir.sizes import Size, hint


@dataclass
class Count:
    launches: int = 0
    bytes: int = 0

    def add(self, moved: int) -> None:
        self.launches += 1
        self.bytes += moved


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = Count()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would run the model eagerly

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        if launches(op) and any(isinstance(result, Tensor) for result in leaves(results)):
            read = () if op.overloadpacket.__name__.endswith("_like") else (args, kwargs)
            tensors = [leaf for leaf in leaves((read, results)) if isinstance(leaf, Tensor)]
            self.count.add(sum(elements(t.shape, t.stride()) * t.element_size() for t in tensors))
        return results


def launches(op: Any) -> bool:
    name = op.overloadpacket.__name__
    reshapes = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    return not reshapes and "empty" not in name


def elements(sizes: Sequence[Size], strides: Sequence[Size]) -> int:
    return math.prod(hint(size) for size, stride in zip(sizes, strides, strict=True) if stride != 0)
