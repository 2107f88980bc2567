"""Rewrites the complex ops of an ATen graph as real ops.

A complex tensor has two real forms here. Its *parts* are two tensors, on which formulas compute. Its *pairs*
are its own memory, as `view_as_real` shows it. Each rewritten node becomes `view_as_complex` of its pairs, so
a library call or the caller gets eager's strides and aliases. Whatever none of them reads is then deleted.
"""

from __future__ import annotations

import operator
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import TARGETS

from .formulas import FORMULAS, Pair, Real, conjugate, on_each_part
from .op import interleave
from .views import VIEWS, for_a_part, for_pairs

aten = torch.ops.aten

_PART_DTYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_CHECKPOINT_TAGS = ("recompute", "ac_graph_id")
_READ_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)

# The factories that take a number last, those that imply one, and those that need none.
_FULL = aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default
_ZEROS = aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default
_ONES = aten.ones.default, aten.ones_like.default, aten.new_ones.default
_AS_FULL: dict[Any, Any] = dict(zip((*_ZEROS, *_ONES), _FULL[:3] * 2, strict=True))
_EMPTY = (
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
)


def split_complex_numbers(graph: Graph) -> None:
    if not any(map(_is_complex, graph.nodes)):
        return
    rewriter = _Rewriter(graph)
    for node in list(graph.nodes):
        rewriter.visit(node)
    for node in reversed(graph.nodes):
        if not node.users and (node in rewriter.spare or getattr(node.target, "is_view", False)):
            graph.erase_node(node)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.spare: set[Node] = set()  # these may go if nothing reads them
        self._parts: dict[Node, Pair] = {}
        self._pairs: dict[Node, Real] = {}
        self._originals: dict[Node, Node] = {}  # by their replacements

        owners = {node: _torch.memory_owner(node) for node in graph.nodes}
        strided = {owners[node.all_input_nodes[0]] for node in graph.nodes if node.target in _READ_STORAGE}
        self._pinned = {node for node, owner in owners.items() if owner in strided}
        returned = Counter(owners[node] for node in graph.output_node().all_input_nodes)
        self._shared = {node for node, owner in owners.items() if returned[owner] > 1}

    def visit(self, node: Node) -> None:
        if node.op != "call_function" or node in self._pinned or not _suits_kernels(node):
            return
        example, self._node = node.meta.get("val"), node
        if isinstance(example, Tensor) and not example.is_conj() and (result := self._rewritten(node)):
            result.node.meta["val"] = example  # lowering lays a result out as its example is
            node.replace_all_uses_with(result.node)
            self._originals[result.node] = node
            self.spare.add(node)

    def _rewritten(self, node: Node) -> Real | None:
        if node.target is aten.view_as_real.default:
            return self._pairs_of(node.all_input_nodes[0]).call(aten.alias.default)
        if not any(map(_is_complex, (node, *node.all_input_nodes))):
            return self._one_part(*node.args) if node.target is aten.select.int else None
        if _is_known_view(node):
            return self._view_of_pairs(node).call(aten.view_as_complex.default)
        if node.target in (*_FULL, *_AS_FULL, *_EMPTY):
            result = self._filled(node)
        else:
            result = self._computed(node) if node.target in FORMULAS else None
        if not isinstance(result, Pair):
            return result
        pairs = self._emit(interleave, *result)
        whole = pairs.call(aten.view_as_complex.default)
        pairs.node.meta["val"], self._parts[whole.node] = torch.view_as_real(node.meta["val"]), result
        return whole

    def _computed(self, node: Node) -> Pair | Real | None:
        function, promoted = FORMULAS[node.target]
        rest = _torch.schema_of(node.target).arguments[len(node.args) :]
        args = [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]
        if not (dtype := _computes_in(node)):
            return None
        promote = partial(self._promoted, dtype=_PART_DTYPES[dtype])
        for position, value in enumerate(args):
            if position in promoted:
                args[position] = [*map(promote, value)] if isinstance(value, list) else promote(value)
            elif _examples(value):
                args[position] = self._real(value)
        return function(*args)

    def _filled(self, node: Node) -> Pair | Real | None:
        if node.target in _FULL and isinstance(node.args[-1], Node):
            return None
        args: list[Any] = [self._parts_of(arg).real if _is_complex(arg) else arg for arg in node.args]
        if not _is_complex(node):
            return self._emit(node.target, *args, **node.kwargs)
        kwargs = {**node.kwargs, "dtype": _PART_DTYPES[node.meta["val"].dtype]}
        if node.target in _EMPTY:
            return Pair(part := self._emit(node.target, *args, **kwargs), part)
        number = complex(args.pop() if node.target in _FULL else node.target in _ONES)
        op = _AS_FULL.get(node.target, node.target)
        return Pair(*(self._emit(op, *args, part, **kwargs) for part in (number.real, number.imag)))

    def _one_part(self, pairs: Any, dim: Any, index: Any) -> Real | None:
        """`real` and `imag` select from the pairs. A copy of the part does, unless the caller could tell."""
        source, rank = self._originals.get(pairs), pairs.meta["val"].dim()
        if (
            not (source and source.target is aten.view_as_real.default and dim % rank == rank - 1)
            or _torch.memory_owner(pairs).target is not interleave
            or not isinstance(index, int)
            or self._node in self._shared
        ):
            return None
        return self._parts_of(source.all_input_nodes[0])[index].call(aten.clone.default)

    def _promoted(self, value: Any, dtype: torch.dtype) -> Pair:
        def converted(part: Real) -> Real:
            is_right = part.node.meta["val"].dtype is dtype
            return part if is_right else part.call(aten._to_copy.default, dtype=dtype)

        if _is_complex(value):
            return Pair(*map(converted, self._parts_of(value)))
        if _examples(value):
            real = converted(self._real(value))
            return Pair(real, real.call(aten.zeros_like.default))
        parts = (value, 0) if isinstance(value, Node) else (complex(value).real, complex(value).imag)
        how = {"dtype": dtype, "device": self._node.meta["val"].device}
        return Pair(*(self._emit(aten.scalar_tensor.default, part, **how) for part in parts))

    def _parts_of(self, node: Any) -> Pair:
        if node not in self._parts:
            self._parts[node] = self._split(node, self._originals.get(node, node))
        return self._parts[node]

    def _split(self, node: Node, original: Node) -> Pair:
        """A view is taken of its base's parts, so that those need never be put together."""
        if original.target is aten._conj.default:
            return conjugate(self._parts_of(original.args[0]))
        if not _is_known_view(original):
            return Pair(*(self._pairs_of(node).call(aten.select.int, -1, index) for index in (0, 1)))
        base, *args = (view := _maker(original)).args
        parts = on_each_part(for_a_part(view.target), self._parts_of(base), *args)
        return parts if view is original else on_each_part(operator.getitem, parts, original.args[1])

    def _pairs_of(self, node: Node) -> Real:
        if node.target is aten.view_as_complex.default:
            return self._real(node.args[0])
        if node not in self._pairs:
            # A gradient may come with its conjugate bit set, although it was not traced so.
            is_new = getattr(node.target, "namespace", None) == "aten" and _torch.memory_owner(node) is node
            is_resolved = is_new and not node.meta["val"].is_conj()
            resolved = self._real(node) if is_resolved else self._emit(aten.resolve_conj.default, node)
            self._pairs[node] = resolved.call(aten.view_as_real.default)
        return self._pairs[node]

    def _view_of_pairs(self, node: Node) -> Real:
        base, *args = (view := _maker(node)).args
        assert isinstance(base, Node)
        translated = VIEWS[view.target](base.meta["val"].dim(), *args)
        pairs = self._pairs_of(base).call(for_pairs(view.target), *translated)
        return pairs if view is node else pairs.call(operator.getitem, node.args[1])

    def _real(self, node: Any) -> Real:
        return Real(node, self._emit)

    def _emit(self, op: Any, *args: Any, **kwargs: Any) -> Real:
        """Adds a node before the one that is being visited."""
        args = map_aggregate(args, lambda value: value.node if isinstance(value, Real) else value)
        made = _torch.insert(self._node, op, *args, **kwargs)
        made.meta.update({tag: self._node.meta[tag] for tag in _CHECKPOINT_TAGS if tag in self._node.meta})
        self.spare.add(made)
        return self._real(made)


def _computes_in(node: Node) -> torch.dtype | None:
    """Returns None for an op that discards the imaginary part, of which ATen warns."""
    target: Any = node.target
    if _is_complex(node):
        return node.meta["val"].dtype
    examples: Any = map_arg(node.args, lambda source: source.meta["val"])
    if target.overloadpacket in (aten.eq, aten.ne):
        tensor, other = examples
        return torch.result_type(tensor, other if isinstance(other, Tensor) else 0j)
    return examples[0].dtype if target.overloadpacket in (aten.abs, aten.angle) else None


def _examples(value: Any) -> list[Tensor]:
    found = leaves(value.meta.get("val")) if isinstance(value, Node) else ()
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def _is_complex(value: Any) -> bool:
    return any(example.is_complex() for example in _examples(value))


def _maker(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _is_known_view(node: Node) -> bool:
    maker = _maker(node)
    return maker.target in VIEWS and not maker.kwargs and _suits_kernels(maker)


def _suits_kernels(node: Node) -> bool:
    examples = [example for each in (node, *node.all_input_nodes) for example in _examples(each)]
    return len({example.device for example in examples}) == 1 and all(
        example.device.type in TARGETS
        and (example.dtype in _PART_DTYPES or not example.is_complex())
        and _torch.is_plain_example(example.conj() if example.is_conj() else example)
        and all(map(_torch.example_size_of, example.shape))
        for example in examples
    )
