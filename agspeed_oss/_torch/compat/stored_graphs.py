"""Turns an FX graph and its example values into plain data for the cache, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from .graphs import is_never_written, module_of
from .pickling import NotStorable
from .symbols import Formula, depends_on_data, is_symbolic


@dataclass(frozen=True)
class _Tensor:
    storage: int | None  # its number, if other examples may share it
    layout: tuple[Any, Any, Any]  # its offset, sizes and strides
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_written: bool


class _Reference(int):
    """A node's position in its graph."""


class _Node(NamedTuple):
    op: str
    name: str
    target: Any
    annotation: Any
    arguments: Any
    meta: dict[str, Any]


@dataclass
class StoredGraph:
    nodes: list[_Node]
    attributes: dict[str, StoredGraph | Tensor]
    meta: dict[str, Any] = field(default_factory=dict)  # only that of a block


def is_storable(example: Tensor) -> bool:
    is_dense = type(example) is torch._subclasses.FakeTensor and example.layout is torch.strided
    return is_dense and not (example.is_nested or example.is_neg() or example.is_conj())


class Writer:
    """Keeps what `kept_of` picks from each node's metadata, which has the example value under `key`.

    Unless it `keeps_aliases`, equal examples become one, and none shares its memory with another.
    """

    def __init__(self, key: str, kept_of: Callable[[Node], dict[str, Any]], keeps_aliases: bool) -> None:
        self._key, self._kept_of, self._keeps_aliases = key, kept_of, keeps_aliases
        self._tensors: dict[int, _Tensor] = {}  # by identity: an op may return the very tensor that it got
        self._storages: dict[torch.UntypedStorage, int] = {}
        self._equal: dict[Any, Any] = {}  # so that each is pickled once: sympy is slow to rebuild a formula

    def graph(self, module: GraphModule) -> StoredGraph:
        references = {node: _Reference(n) for n, node in enumerate(module.graph.nodes)}
        names = (node.target for node in module.graph.find_nodes(op="get_attr"))
        attributes = {name: self._attribute(getattr(module, name)) for name in names}
        return StoredGraph([self._node(node, references) for node in references], attributes)

    def _attribute(self, value: Any) -> StoredGraph | Tensor:
        if isinstance(value, GraphModule):
            (block := self.graph(value)).meta.update(value.meta)
            return block
        if type(value) is not Tensor:
            raise NotStorable("it holds a constant that is no plain tensor")
        return value

    def _node(self, node: Node, references: dict[Node, Any]) -> _Node:
        kept = self._kept_of(node).items()
        meta = {key: self._shared(value) if type(value) is str else value for key, value in kept}
        if self._key in meta:
            meta[self._key] = _mapped(self._example, meta[self._key])
        arguments = map_aggregate((node.args, node.kwargs), partial(_argument, references))
        return _Node(node.op, node.name, node.target, node.type, arguments, meta)

    def _shared(self, value: Any) -> Any:
        return self._equal.setdefault(value, value)

    def _example(self, example: Any) -> Any:
        if is_symbolic(example):
            if depends_on_data(example):
                raise NotStorable("its sizes depend on data")
            return self._shared(Formula.of(example))
        if not isinstance(example, Tensor):
            return example
        if id(example) not in self._tensors:
            self._tensors[id(example)] = self._tensor(example)
        return self._tensors[id(example)]

    def _tensor(self, example: Tensor) -> _Tensor:
        if not is_storable(example):
            raise NotStorable("it holds a value that is no plain tensor")
        layout = _layout(example)
        layout = self._shared(
            _mapped(self._example, layout) if example._has_symbolic_sizes_strides else layout
        )
        traits = layout, example.dtype, self._shared(example.device), example.requires_grad
        if not self._keeps_aliases:
            return self._shared(_Tensor(None, *traits, is_written=False))
        storage = self._storages.setdefault(example.untyped_storage(), len(self._storages))
        return _Tensor(storage, *traits, is_written=not is_never_written(example))


class Reader:
    """Its examples have the layout, the memory and the version of the first ones, but no autograd history."""

    def __init__(self, key: str, fake_mode: Any) -> None:
        self._key, self._mode = key, fake_mode
        self._tensors: dict[int, Tensor] = {}  # by the identity of their descriptions
        self._storages: dict[int | None, torch.UntypedStorage] = {}
        self._layouts = cache(lambda layout: _mapped(self._example, layout))
        self._numbers = cache(lambda formula: formula.number_in(fake_mode.shape_env))

    def graph(self, stored: StoredGraph, inputs: Sequence[Node] = ()) -> GraphModule:
        """If live placeholders are given, the graph's own take their metadata and their examples."""
        # Nothing would check a guard that was added here, and lowering would rely on it.
        with self._mode.shape_env.suppress_guards():
            return self._module(stored, iter(inputs))

    def _module(self, stored: StoredGraph, inputs: Iterator[Node]) -> GraphModule:
        graph, nodes = Graph(), list[Node]()

        def argument(value: Any) -> Any:
            return nodes[value] if type(value) is _Reference else value

        for op, name, target, annotation, arguments, meta in stored.nodes:
            args, kwargs = map_aggregate(arguments, argument)
            nodes.append(node := graph.create_node(op, target, args, kwargs, name, annotation))
            node.meta.update(meta)
            if op == "placeholder" and (live := next(inputs, None)):
                self._adopt(meta[self._key], live.meta[self._key])
                node.meta.update(live.meta | meta | {self._key: live.meta[self._key]})
            elif self._key in meta:
                node.meta[self._key] = _mapped(self._example, meta[self._key])
        attributes = {
            name: self._module(value, iter(())) if isinstance(value, StoredGraph) else value
            for name, value in stored.attributes.items()
        }
        module = module_of(attributes, graph)
        module.meta.update(stored.meta)
        return module

    def _adopt(self, stored: Any, example: Any) -> None:
        if type(stored) is _Tensor:
            layout, expected = (
                _mapped(Formula.of, x) for x in (_layout(example), self._layouts(stored.layout))
            )
            if (layout, example.requires_grad) != (expected, stored.requires_grad):
                raise NotStorable("it changes the layout of an input")
            self._storages[stored.storage] = example.untyped_storage()
            self._keep(stored, example)

    def _example(self, stored: Any) -> Any:
        if type(stored) is Formula:
            return self._numbers(stored)
        if type(stored) is not _Tensor:
            return stored
        if id(stored) not in self._tensors:
            shape = torch.empty(0, dtype=stored.dtype, device="meta")
            storage = shape.untyped_storage()
            if stored.storage is not None:
                storage = self._storages.setdefault(stored.storage, storage)
            offset, sizes, strides = self._layouts(stored.layout)
            if any(map(is_symbolic, (offset, *sizes, *strides))):  # `set_` would work out the storage's size
                shape = shape.set_(storage, 0, (0,), (1,)).as_strided(sizes, strides, offset)
            else:
                shape.set_(storage, offset, sizes, strides)
            shape.requires_grad_(stored.requires_grad)
            self._keep(stored, torch._subclasses.FakeTensor(self._mode, shape, stored.device))
        return self._tensors[id(stored)]

    def _keep(self, stored: _Tensor, fake: Tensor) -> None:
        self._tensors[id(stored)] = fake
        if not fake.is_inference():
            torch._C._autograd._unsafe_set_version_counter((fake,), (int(stored.is_written),))


def _argument(references: dict[Node, Any], value: Any) -> Any:
    if is_symbolic(value):
        raise NotStorable("a size is no node of it")
    return references[value] if type(value) is Node else value


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _mapped(function: Callable[[Any], Any], example: Any) -> Any:
    if not isinstance(example, list | tuple):
        return function(example)
    return type(example)([_mapped(function, item) for item in example])
