"""Walks over an FX graph, and builds a program by applying each node's lowering rule."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from agspeed_oss import _torch
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.compat.graphs import writes_to_an_argument

from ..ir.program import Buffer, Call, Given, Origin, Program, Variable, View, leaves, mapped
from ..ir.sizes import Polynomial, Size, hint, symbols_of
from ..target import TARGETS
from . import library_calls
from .constants import Constants
from .ending import Ending
from .layout import DTYPES, Sizes, Traced, dense_strides, has_strides
from .repeats import RuleMemo
from .site import NO_KERNEL, RULES, Declined, Site
from .symbols import SymbolTable

aten = torch.ops.aten

_ASSIGNMENTS = (aten.fill.Tensor, aten.copy.default, aten.index_put.default)  # a number comes from the host

Layouts = Mapping[str, Sizes]  # the strides of saved tensors, by node name


def lower(
    module: GraphModule,
    symbols: SymbolTable,
    *,
    visible_outputs: int | None = None,
    saved: Layouts | None = None,
    volatile: Collection[str] = (),
    use_kernels: bool = True,
) -> tuple[Program, Layouts]:
    """Lower a functional ATen graph.

    Outputs past the first `visible_outputs` are saved for backward, so they keep whichever layout they
    were made in. Those layouts are returned, to be passed as `saved` when the backward graph is lowered.
    The inputs named in `volatile` may be overwritten before backward, which therefore gets copies.
    Without `use_kernels`, every node is a library call.
    """
    require_functional(module, but_for_inputs=saved is None)
    outputs: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
    exposed = [*outputs[:visible_outputs], *(n.args[0] for n in module.graph.nodes if _reads_storage(n))]
    pinned = {alias for node in exposed if isinstance(node, Node) for alias in _aliased(node)}
    lowering = _Lowering(module, symbols, saved, pinned, use_kernels)
    for position, node in enumerate(module.graph.nodes):
        if node.op != "output":
            lowering.visit(node, position)
    program = lowering.program
    program.outputs = list(map_arg(outputs, lowering.values.__getitem__))
    sites = [lowering.site_at_the_end(node) if isinstance(node, Node) else None for node in outputs]
    ending = Ending(program, sites, use_kernels)
    tensors = (n for n in module.graph.find_nodes(op="placeholder") if torch.is_tensor(n.meta.get("val")))
    changing = [
        *(lowering.values[n] for n in tensors if n.name in volatile),
        *(w[1] for w in lowering.writes),
    ]
    ending.save_copies_of(changing, len(outputs) if visible_outputs is None else visible_outputs)
    ending.write_to_inputs(lowering.writes)
    if saved is not None:
        ending.keep_gradients_apart()
    program.symbols = symbols.definitions(lowering.given_sizes)
    views = zip(outputs, program.outputs, strict=True)
    return program, {node.name: view.strides for node, view in views if isinstance(view, View)}


def require_functional(module: GraphModule, but_for_inputs: bool = False) -> None:
    for node in module.graph.nodes:
        if writes_to_an_argument(node) and not (but_for_inputs and _torch.overwrites_an_input(node)):
            raise CompileError(f"{node.target} writes to its argument, which we cannot reorder safely")


def _reads_storage(node: Node) -> bool:
    return node.target in (aten.as_strided.default, aten.as_strided_scatter.default)


def _aliased(node: Node) -> list[Node]:
    """The node, and those that it is a view of."""
    source = node.args[0] if node.target is operator.getitem else node
    if isinstance(source, Node) and getattr(source.target, "is_view", False):
        return [node, *_aliased(source.all_input_nodes[0])]
    return [node]


class _Lowering:
    def __init__(
        self,
        module: GraphModule,
        symbols: SymbolTable,
        saved: Layouts | None,
        pinned: set[Node],
        use_kernels: bool,
    ) -> None:
        self.module = module
        self.symbols = symbols
        self.saved = saved  # None unless this is a backward graph
        self.pinned = pinned  # these must be laid out exactly as in eager
        self.use_kernels = use_kernels
        self.program = Program()
        self.constants, self.memo = Constants(), RuleMemo()
        self.values: dict[Node, Any] = {}
        self.traced: dict[Node, Any] = {}
        self.descriptions: dict[int, Any] = {}  # by the identity of an example, which repeated blocks share
        self.writes: list[Any] = []
        self.copies: dict[tuple[View, Any], View] = {}  # of scalars, on other devices
        self.given_sizes: dict[Size, Given] = {}

    def visit(self, node: Node, position: int) -> None:
        self.constants.consider(node)
        example = node.meta.get("val")
        if node.op == "get_attr":
            example = operator.attrgetter(str(node.target))(self.module)
        if id(example) not in self.descriptions:
            self.descriptions[id(example)] = mapped(self._describe, example)
        self.traced[node] = traced = self.descriptions[id(example)]
        origin = Origin(position, _op_name(node), _torch.source_line(node))
        operands = [(self.values[n], self.traced[n]) for n in node.all_input_nodes]
        site = Site(node, origin, traced, [pair for pair in operands if isinstance(pair[0], View)], [])

        if node.op == "placeholder":
            value = self._input(site)
        elif node.op == "get_attr":
            value = self._constant(site, example)
        elif isinstance(example, torch.SymInt):
            value = traced
        elif node.target is operator.getitem and isinstance(operands[0][0], list | tuple):
            value = operator.getitem(*map_arg(node.args, self.values.__getitem__))
        elif _torch.overwrites_an_input(node):
            self.writes.append((site, *map_arg(node.args[:2], self.values.__getitem__)))
            value = self.values[node.all_input_nodes[-1]]
        else:
            value = self._operation(site)

        if isinstance(value, View) and (node in self.pinned or not self.use_kernels):
            value = self._as_in_eager(site, value)
        for source in set(node.all_input_nodes) - self.pinned if site.relaid else ():
            if isinstance(old := self.values[source], View) and old.buffer not in self.program.inputs:
                self.values[source] = site.relaid.get(old, old)
        self.values[node] = value
        self.program.instructions += site.instructions

    def site_at_the_end(self, node: Node) -> Site:
        origin = Origin(len(self.values), _op_name(node), _torch.source_line(node))
        return Site(node, origin, self.traced[node], [], self.program.instructions)

    def _describe(self, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self.symbols.size(example)
        if not isinstance(example, torch.Tensor) or not _is_plain(example):
            return example
        sizes, strides = (tuple(map(self.symbols.size, s)) for s in (example.shape, example.stride()))
        offset = self.symbols.size(example.storage_offset())
        return Traced(DTYPES[example.dtype], example.device, sizes, strides, offset)

    def _input(self, site: Site) -> Any:
        traced, position = site.traced, len(self.program.inputs)
        if not isinstance(traced, Traced):
            self.program.inputs.append(variable := Variable())
            if isinstance(traced, Polynomial):
                self.given_sizes[traced] = Given(position, "value")
            elif _torch.is_gradient(site.node) and traced.layout is torch.strided:
                return library_calls.conform(site, variable, [*map(self.symbols.size, traced.stride())])
            return traced if isinstance(traced, int | Polynomial) else variable
        for dim, size in enumerate(traced.sizes):
            self.given_sizes.setdefault(size, Given(position, "size", dim))
        if self.saved is None:
            strides = traced.strides
            for dim, stride in enumerate(strides):
                if isinstance(stride, Polynomial):
                    self.given_sizes.setdefault(stride, Given(position, "stride", dim))
        else:
            strides = self._strides_in_backward(traced, self.saved.get(site.node.name, traced.strides))
        buffer = Buffer(traced.dtype, traced.device, traced.sizes, strides)
        self.program.inputs.append(buffer)
        if _torch.is_gradient(site.node):
            self.program.incoming_gradients.add(buffer)
        return buffer.whole

    def _strides_in_backward(self, traced: Traced, expected: Sizes) -> Sizes:
        """A gradient, or a tensor from a hook, may come with any strides, so no symbol is read from one.

        Where only a stride would give a symbol, the executor copies the tensor to a dense one.
        """
        needed = symbols_of(expected)
        is_known = not needed or needed <= self.symbols.definitions(self.given_sizes).keys()
        return expected if is_known else dense_strides(traced.sizes)

    def _constant(self, site: Site, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        self.program.constants[variable := library_calls.variable_for(site.traced)] = value
        return library_calls.value_of(variable)

    def _as_in_eager(self, site: Site, view: View) -> View:
        if self.use_kernels or has_strides(view, site.traced.strides):
            return site.restride(view, site.traced.strides)
        return library_calls.restride(site, view)

    def _operation(self, site: Site) -> Any:
        target: Any = site.node.target
        schema = _torch.schema_of(target)
        given = site.node.args, site.node.kwargs
        args, kwargs = map_arg(given, self.values.__getitem__)
        rule = RULES.get(target) or RULES.get(getattr(target, "overloadpacket", None))
        try:
            if not self.use_kernels:
                raise Declined("kernels are off")
            if rule and (torch.Tag.pointwise in getattr(target, "tags", ()) or target in _ASSIGNMENTS):
                args, kwargs = self._with_scalars_moved(site, (args, kwargs))
            self._require_addressable(site)
            if rule is None or schema is None:
                raise Declined(NO_KERNEL)
            rest = schema.arguments[len(args) :]
            named = (kwargs.get(each.name, each.default_value) for each in rest)
            return self.memo.apply(rule, site, [*args, *named])
        except Declined as reason:
            site.instructions.clear()
            if site.node not in self.pinned and (constant := self.constants.value(site.node)) is not None:
                return self._constant(site, constant)
            args, kwargs = map_arg(given, lambda node: self._for_library(site, node))
            return library_calls.call(site, args, kwargs, declined=str(reason))

    def _with_scalars_moved(self, site: Site, arguments: Any) -> Any:
        """An op on one device may take a scalar from the host. Each is copied over once, without a wait."""
        device = site.results[0].device if site.results else None

        def moved(view: Any) -> Any:
            if not isinstance(view, View) or view.sizes or device in (None, view.buffer.device):
                return view
            if not TARGETS[view.buffer.device.type].is_host:  # a copy to the host must be waited for
                return view
            if (view, device) not in self.copies:
                copy, how = Buffer(view.dtype, device, (), ()), {"device": device, "non_blocking": True}
                self.program.instructions.append(Call(aten._to_copy.default, (view,), how, copy, site.origin))
                self.copies[view, device] = copy.whole
            return self.copies[view, device]

        site.operands = [(moved(v), replace(t, device=moved(v).buffer.device)) for v, t in site.operands]
        return mapped(moved, arguments)

    def _for_library(self, site: Site, node: Node) -> Any:
        value = self.values[node]
        return site.restride(value, self.traced[node].strides) if isinstance(value, View) else value

    def _require_addressable(self, site: Site) -> None:
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves(site.traced)):
            raise Declined("kernels cannot write this kind of tensor")
        if any(type(self.values[node]) is Variable for node in site.node.all_input_nodes):
            raise Declined("kernels cannot read this kind of operand")
        tensors = site.results + [traced for _, traced in site.operands]
        if any(0 in tensor.sizes for tensor in tensors) and site.node.target is not aten.cat.default:
            raise Declined("a tensor is empty")
        sizes = (size for _, traced in site.operands for size in traced.sizes)
        if any(isinstance(size, Polynomial) and hint(size) <= 1 for size in sizes):
            # A guard may hold it there without making it a constant, and then the op may broadcast it.
            raise Declined("a size that may vary was 0 or 1 when it was traced")
        if len({tensor.device for tensor in tensors}) > 1:
            raise Declined("its tensors are on different devices")


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a pointer, sizes and strides say all there is to say about it."""
    return (
        tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and tensor.device.type in TARGETS
        and not tensor.is_neg()
    )


def _op_name(node: Node) -> str:
    if hasattr(node.target, "overloadpacket"):
        return str(node.target.overloadpacket)
    return getattr(node.target, "__name__", node.op)
