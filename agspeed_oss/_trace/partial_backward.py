"""Specialises a backward graph to the gradients that it is given.

AOTAutograd would hand it dense zeros for the outputs that did not reach the loss. That costs a
vocabulary-sized tensor in every language model, and gives an unused head a zero gradient (and so weight
decay) where eager gives None.
"""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._ops.result_gradients import gradient_of_result
from agspeed_oss._ops.rng import is_rng_op

from .results import Result

aten = torch.ops.aten


def without_gradients(
    backward: GraphModule, absent_inputs: Collection[int], is_linear: bool, unwanted: Collection[int] = ()
) -> GraphModule:
    """Copies backward, and returns None for `unwanted`. Unless it `is_linear`, absent gradients are zeros."""
    graph = copy.deepcopy(backward.graph)
    end: Any = graph.output_node()
    end.args = (tuple(None if n in unwanted else output for n, output in enumerate(end.args[0])),)
    inputs = graph.find_nodes(op="placeholder")
    absent = {inputs[position] for position in absent_inputs}
    if is_linear:
        _drop_absent(graph, set(filter(_torch.is_gradient, inputs)) - absent, set(absent))
    else:
        for source in absent:
            for user in list(source.users):
                _replace_by_zeros(source, user)
    return _finished(backward, graph, absent)


def segment_of(backward: GraphModule, result: Result) -> GraphModule:
    """Returns the part of backward that leads from one result's gradient to its parents' and its inputs'.

    It takes the saved values, and then that result's gradient.
    """
    graph = copy.deepcopy(backward.graph)
    inputs, marks = graph.find_nodes(op="placeholder"), marks_in(graph)
    with graph.inserting_after(inputs[-1]):
        start = graph.placeholder("tangents_of_result")
    start.meta.update(marks[result.number].meta)
    marks.pop(result.number).replace_all_uses_with(start)
    for mark in marks.values():  # what flows on from there is another segment's work
        with graph.inserting_after(start):
            cut = graph.placeholder(f"tangents_of_{mark.name}")
        cut.meta.update(mark.meta)
        mark.replace_all_uses_with(cut)
    end: Any = graph.output_node()
    end.args = ((*map(marks.get, result.parents), *(end.args[0][position] for position in result.inputs)),)
    absent = set(filter(_torch.is_gradient, graph.find_nodes(op="placeholder"))) - {start}
    _drop_absent(graph, {start}, set(absent))
    module = _finished(backward, graph, absent)
    for unused in absent:
        graph.erase_node(unused)
    return module


def marks_in(backward: Graph) -> dict[Any, Node]:
    """Returns the marks by their results' numbers. A view that only the caller differentiates has none."""
    return {mark.args[1]: mark for mark in backward.find_nodes(op="call_function", target=gradient_of_result)}


def _drop_absent(graph: Graph, present: set[Node], absent: set[Node]) -> None:
    """Backward is linear in the incoming gradients, so what depends only on absent ones is absent."""
    dropped = []
    for node in list(graph.nodes):
        missing = [source for source in node.all_input_nodes if source in absent]
        if node.op == "output":
            node.args = torch.fx.node.map_arg(node.args, lambda result: None if result in absent else result)
        elif not present.isdisjoint(node.all_input_nodes):
            present.add(node)
            for source in missing:
                _drop(source, node)
        elif missing and not isinstance(node.meta.get("val"), torch.SymInt):
            absent.add(node)
            dropped.append(node)
        elif missing:
            _drop(missing[0], node)
    for node in reversed(dropped):  # even those with an effect, which eager would not have run
        graph.erase_node(node)


def _finished(backward: GraphModule, graph: Graph, absent: Collection[Node]) -> GraphModule:
    for placeholder in absent:
        placeholder.meta["val"] = None
    module = _torch.module_of(backward, graph)
    module.graph.eliminate_dead_code(_has_an_effect)
    return module


def _has_an_effect(node: Node) -> bool:
    return is_rng_op(node) or node.is_impure(impure_random=False)


def _drop(source: Node, user: Node) -> None:
    if user.target is aten.add.Tensor and not user.kwargs:
        (other,) = (node for node in user.all_input_nodes if node is not source)
        result, operand = user.meta["val"], other.meta["val"]
        if result.dtype == operand.dtype and list(map(str, result.shape)) == list(map(str, operand.shape)):
            user.target, user.args = aten.clone.default, (other,)
            return
    _replace_by_zeros(source, user)


def _replace_by_zeros(source: Node, user: Node) -> None:
    example = source.meta["val"]
    with user.graph.inserting_before(user):
        sizes = [_size_node(user, size) for size in example.shape]
        zeros = user.graph.call_function(
            aten.zeros.default, (sizes,), {"dtype": example.dtype, "device": example.device}
        )
    zeros.meta["val"] = example
    user.replace_input_with(source, zeros)


def _size_node(user: Node, size: int | torch.SymInt) -> int | Node:
    """Lowering reads a symbolic size from a node's metadata alone, so the node need not compute it."""
    if isinstance(size, int):
        return size
    node = user.graph.call_function(int)
    node.meta["val"] = size
    return node
