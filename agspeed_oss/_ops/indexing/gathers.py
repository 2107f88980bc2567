"""Lowers the ops that read at indices: `embedding`, `index_select`, `gather` and subscripts."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.values import Complaint, lookup
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library
from agspeed_oss._compiler.lower.site import Site, lowers

from . import selection
from .selection import OUT_OF_RANGE, Selection, Subscript

aten = torch.ops.aten

leave_to_the_library(aten.embedding, aten.index, aten.index_select, aten.gather)  # where a rule declines


def _gather(site: Site, table: View, chosen: Selection) -> View:
    nest = site.nest()
    coordinates, strides = [], list(table.strides)
    for dim, each in enumerate(chosen.along):
        if isinstance(each, Subscript):
            # A broadcast dimension has one element, but a stride of 0 would drop its check.
            extent, strides[dim] = (1, 1) if strides[dim] == 0 else (each.extent, strides[dim])
            coordinates.append(lookup(each.position(nest), extent))
        else:
            coordinates.append(nest.coordinates[each])
    table = View(table.buffer, table.sizes, tuple(strides), table.offset)
    return site.store(nest, nest.load_at(table, coordinates))


@lowers(aten.embedding.default)
def embedding(site: Site, table: View, indices: View, *_: Any) -> View:
    return _gather(site, table, selection.slices(table.sizes, 0, indices, OUT_OF_RANGE))


@lowers(aten.index_select.default)
def index_select(site: Site, table: View, dim: int, indices: View) -> View:
    dim, complaint = selection.dimension(table.sizes, dim), OUT_OF_RANGE
    if dim == 1:
        text = "INDICES element is out of DATA bounds, id={} axis_dim={size}"
        complaint = Complaint(RuntimeError, text, table.sizes[dim])
    indices = site.reshape(indices, site.traced.sizes[dim : dim + 1])
    return _gather(site, table, selection.slices(table.sizes, dim, indices, complaint))


@lowers(aten.gather.default)
def gather(site: Site, table: View, dim: int, indices: View, _sparse_grad: bool) -> View:
    return _gather(site, table, selection.elements(table.sizes, dim, indices))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(site: Site, table: View, indices: list[View | None]) -> View:
    return _gather(site, table, selection.subscripted(table.sizes, indices))


def recompute_gathered_rows(joint: Graph) -> None:
    """Backward gathers again from a table that is smaller than its result, as nodes are fewer than edges."""
    for node in joint.find_nodes(op="call_function", target=aten.index_select.default):
        table: Any = node.args[0]
        is_an_input = _torch.memory_owner(table).op == "placeholder"  # which may be written to
        if _elements(node) > 2 * _elements(table) and not is_an_input:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            node.meta.setdefault("ac_graph_id", 0)


def _elements(node: Node) -> int:
    return math.prod(map(_torch.example_size_of, node.meta["val"].shape))
