"""Traced ATen graphs as plain data: their nodes, and of each node's metadata only what lowering reads."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import mapped


class NotStorable(Exception):
    pass


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass(frozen=True)
class _Example:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Node:
    op: str
    name: str
    target: str
    arguments: tuple[Any, Any]
    example: Any
    source_line: str | None


@dataclass(frozen=True)
class StoredGraph:
    nodes: list[_Node]
    constants: dict[str, torch.Tensor]

    @staticmethod
    def of(module: GraphModule) -> StoredGraph:
        constants = {
            node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")
        }
        if any(type(constant) is not torch.Tensor for constant in constants.values()):
            raise NotStorable("it holds a constant that is no plain tensor")
        return StoredGraph([_stored(node) for node in module.graph.nodes], constants)

    def restored(self) -> GraphModule:
        """Call this under a fake tensor mode."""

        @cache
        def tensor(stored: _Example) -> torch.Tensor:
            extents = zip(stored.sizes, stored.strides, strict=True)
            span = stored.offset + 1 + sum(max(size - 1, 0) * stride for size, stride in extents)
            memory = torch.empty(span, dtype=stored.dtype, device=stored.device)
            return memory.as_strided(stored.sizes, stored.strides, stored.offset)

        def example(stored: Any) -> Any:
            return tensor(stored) if isinstance(stored, _Example) else stored

        graph, made = Graph(), dict[str, Node]()
        for node in self.nodes:
            args, kwargs = map_aggregate(
                node.arguments, lambda a: made[a.name] if isinstance(a, _Reference) else a
            )
            target = _function(node.target) if node.op == "call_function" else node.target
            made[node.name] = graph.create_node(node.op, target, args, kwargs, node.name)
            made[node.name].meta.update(val=mapped(example, node.example), source_line=node.source_line)
        return _torch.module_of(self.constants, graph)


def _stored(node: Node) -> _Node:
    target = "getitem" if node.target is operator.getitem else str(node.target)
    if node.op == "call_function" and not (
        node.target is operator.getitem or hasattr(node.target, "overloadpacket")
    ):
        raise NotStorable(f"it calls {target}")
    arguments = map_arg((node.args, node.kwargs), _reference)
    return _Node(
        node.op,
        node.name,
        target,
        arguments,
        mapped(_described, node.meta.get("val")),
        _torch.source_line(node),
    )


def _reference(node: Node) -> Any:
    return _Reference(node.name)


def _described(example: Any) -> _Example | int | None:
    if isinstance(example, int | None):  # flash and cuDNN attention return their lengths
        return example
    if not _torch.is_plain_example(example):
        raise NotStorable("it holds a value that is no plain tensor")
    return _Example(
        tuple(example.shape), example.stride(), example.storage_offset(), example.dtype, example.device
    )


@cache
def _function(name: str) -> Any:
    return operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)
