"""Turns traced ATen graphs into plain data for the cache, with only the metadata that lowering reads."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import mapped
from agspeed_oss._torch.compat.symbols import Formula, depends_on_data

_ARITHMETIC_MODULES = ("_operator", "builtins", "math", "torch")  # of the functions that work on sizes


class NotStorable(Exception):
    pass


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass(frozen=True)
class _Op:
    """An op is stored by name, since it cannot be pickled."""

    name: str  # under `torch.ops`


@dataclass(frozen=True)
class _Example:
    sizes: tuple[int | Formula, ...]
    strides: tuple[int | Formula, ...]
    offset: int | Formula
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Node:
    op: str
    name: str
    target: Any
    arguments: tuple[Any, Any]
    example: Any
    source_line: str | None


@dataclass(frozen=True)
class StoredGraph:
    nodes: list[_Node]
    constants: dict[str, torch.Tensor]

    @staticmethod
    def of(module: GraphModule) -> StoredGraph:
        attributes = module.graph.find_nodes(op="get_attr")
        constants = {node.target: getattr(module, node.target) for node in attributes}
        if any(type(constant) is not torch.Tensor for constant in constants.values()):
            raise NotStorable("it holds a constant that is no plain tensor")
        equal: dict[Any, Any] = {}  # so that each is pickled once: sympy is slow to rebuild a formula
        by_identity: dict[int, Any] = {}  # repeated blocks share their examples

        def example(value: Any) -> Any:
            if id(value) not in by_identity:
                described = _described(value)
                by_identity[id(value)] = equal.setdefault((type(described), described), described)
            return by_identity[id(value)]

        return StoredGraph([_stored(node, example) for node in module.graph.nodes], constants)

    def restored(self, number: Callable[[Any], Any]) -> GraphModule:
        """Call this within `Symbols.revived`, which gives `number`."""

        @cache
        def tensor(stored: _Example) -> torch.Tensor:
            sizes, strides, offset = mapped(number, (stored.sizes, stored.strides, stored.offset))
            extents = zip(sizes, strides, strict=True)
            span = offset + 1 + sum(torch.sym_max(size - 1, 0) * stride for size, stride in extents)
            memory = torch.empty(span, dtype=stored.dtype, device=stored.device)
            return memory.as_strided(sizes, strides, offset)

        def example(stored: Any) -> Any:
            return tensor(stored) if isinstance(stored, _Example) else number(stored)

        def argument(stored: Any) -> Any:
            if isinstance(stored, _Reference):
                return made[stored.name]
            return _op_named(stored.name) if isinstance(stored, _Op) else stored

        graph, made = Graph(), dict[str, Node]()
        for node in self.nodes:
            args, kwargs = map_aggregate(node.arguments, argument)
            made[node.name] = graph.create_node(node.op, argument(node.target), args, kwargs, node.name)
            made[node.name].meta.update(val=mapped(example, node.example), source_line=node.source_line)
        return _torch.module_of(self.constants, graph)


def _stored(node: Node, example: Callable[[Any], Any]) -> _Node:
    target = _argument(node.target)
    if not (isinstance(target, str | _Op) or getattr(target, "__module__", None) in _ARITHMETIC_MODULES):
        raise NotStorable(f"it calls {target}")
    arguments = map_aggregate((node.args, node.kwargs), _argument)
    value = mapped(example, node.meta.get("val"))
    return _Node(node.op, node.name, target, arguments, value, _torch.source_line(node))


def _argument(value: Any) -> Any:
    if isinstance(value, Node):
        return _Reference(value.name)
    if hasattr(value, "overloadpacket"):
        return _Op(str(value))
    if _torch.is_rng_wrapper(value):
        return _Op(f"higher_order.{value.__name__}")
    if _torch.is_symbolic(value):
        raise NotStorable("a size is no node of it")
    return value


def _described(example: Any) -> Any:
    if isinstance(example, int | float | None):  # flash and cuDNN attention return their lengths
        return example
    if _torch.is_symbolic(example) and not depends_on_data(example):
        return Formula.of(example)
    if not _torch.is_plain_example(example):
        raise NotStorable("it holds a value that is no plain tensor")
    layout = tuple(example.shape), example.stride(), example.storage_offset()
    sizes, strides, offset = mapped(Formula.of, layout)
    return _Example(sizes, strides, offset, example.dtype, example.device)


@cache
def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
