"""Undoes what a graph did before one of its ops refused a value, such as a label that is out of range."""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from agspeed_oss._support import ranks
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.compat.graphs import (
    example_of,
    example_size_of,
    graphs_in,
    nodes_in,
    opens_transform,
    target_name,
)
from agspeed_oss._torch.compat.state import is_plain_example

from .dynamic_floats import may_leave_its_domain
from .eager_graphs import as_in_eager
from .switches import leaving_blocks, switches_in

Run = Callable[..., Any]

# The inputs that a graph writes to are copied in every call. Where no Python depends on that, they must be
# small beside its other work.
ALWAYS_COPIED_BYTES, COPIED_SHARE = 256 << 10, 1 / 16

# These match the name of a node's target.
_FACTORISES = re.compile("linalg_(?!.*norm)|cholesky|inverse|svd")
_CHECKS_FLOATS = re.compile(
    "assert|binary_cross_entropy$|multinomial|bernoulli|normal|poisson|quantile|histc"
)
_ONLY_COUNTS = re.compile("i?add_?")
_HIDES_WRITES = re.compile("batch_norm|instance_norm|fake_quant")

_TRY = re.compile("SETUP_FINALLY|PUSH_EXC_INFO (?!WITH_EXCEPT_START)")  # among the opcodes of a function
_STOCK_NAMESPACES = ("aten", "prims", "agspeed_graph")
_REPEATABLE_BLOCKS = {"tag_activation_checkpoint", "autograd_function_apply", "cond", "flex_attention"}
_REPEATABLE_BLOCKS |= {"register_hook"}  # Dynamo captures it only on an activation, which the error discards


def rolled_back_on_error(module: GraphModule, has_side_effects: bool) -> Callable[[Run], Run] | None:
    """Returns a decorator for whatever runs this Dynamo graph, or None if it needs none.

    If the graph refuses its inputs, the decorated call undoes it and returns `NotImplemented`. Any other
    error is raised, once the `with` blocks that the graph had entered are left.
    """
    nodes = [*nodes_in(module)]
    calls = [node for node in nodes if node.op in ("call_function", "call_method")]
    switches = switches_in(module)
    devices = {tensor.device for node in nodes for tensor in _tensors(node)}
    may_fail = any(map(_may_refuse, calls)) or (not any(map(is_an_accelerator, devices)) and _has_a_try())
    if may_fail and (written := _inputs_to_copy(module, nodes, has_side_effects)) is not None:
        return partial(_undoing, as_in_eager(module), written, _generators_of(devices), switches)
    return partial(leaving_blocks, switches) if switches else None


def _generators_of(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """Returns the host's default generator, and those of the devices that have their own."""
    own = [device for device in devices if is_an_accelerator(device)]
    return [torch.default_generator, *(torch.get_device_module(d).default_generators[d.index] for d in own)]


def is_an_accelerator(device: torch.device) -> bool:
    return device.index is not None and hasattr(torch.get_device_module(device), "default_generators")


def _rewind(states: list[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


def _undoing(
    eager: Run, written: list[int], generators: list[torch.Generator], switches: set[str], graph: Run
) -> Run:
    graph = leaving_blocks(switches, graph)

    def run(*inputs: Any) -> Any:
        states = [(generator, generator.get_state()) for generator in generators]
        before = [(n, inputs[n].data.clone(), inputs[n].grad_fn) for n in written]
        try:
            return graph(*inputs)
        except CompileError:
            raise
        except (RuntimeError, IndexError, ValueError, ArithmeticError):
            if any(inputs[n].grad_fn is not history for n, _, history in before):
                raise
            spares = list(inputs)
            for n, copy, _ in before:
                inputs[n].data.copy_(copy)
                spares[n] = copy
            _rewind(states)
            if not _fails(eager, spares):  # the fault is ours, and eager must not hide it
                raise
            _rewind(states)
        return NotImplemented

    return run


def _fails(graph: Run, inputs: list[Any]) -> bool:
    try:
        graph(*inputs)
    except Exception:
        return True
    return False


def _may_refuse(call: Node) -> bool:
    """On a GPU, most checks are assertions on the device, which nothing survives."""
    name, operands = (
        target_name(call),
        [tensor for source in call.all_input_nodes for tensor in _tensors(source)],
    )
    if _FACTORISES.search(name) or may_leave_its_domain(call):
        return True
    if any(is_an_accelerator(tensor.device) for tensor in operands) or _ONLY_COUNTS.fullmatch(name):
        return False
    return (
        bool(_CHECKS_FLOATS.search(name))
        or _is_custom(call)
        or not all(map(Tensor.is_floating_point, operands))
    )


def _inputs_to_copy(module: GraphModule, nodes: list[Node], has_side_effects: bool) -> list[int] | None:
    """Returns the positions of the inputs that the graph writes to, or None if copies cannot undo it."""
    tensors = [tensor for node in nodes for tensor in _tensors(node)]
    inputs = [_tensors(node) for node in module.graph.find_nodes(op="placeholder")]
    if (
        not all(map(_is_repeatable, nodes))
        or (any(map(_is_custom, nodes)) and not _has_a_try())
        or any(opens_transform(part.graph) for part in graphs_in(module))
        or not all(is_plain_example(tensor) for each in inputs for tensor in each)
    ):
        return None
    tensors = [tensor for tensor in tensors if tensor.layout is torch.strided]
    # Dynamo has run the graph on these examples.
    changed = [tensor for tensor in tensors if not tensor.is_inference() and tensor._version]
    changed += (tensor for node in nodes for tensor in _hidden_writes(node))
    memory = {tensor.untyped_storage() for tensor in changed}
    written = {n: each[0] for n, each in enumerate(inputs) if each and each[0].untyped_storage() in memory}
    touched = sum(map(_bytes, {tensor.untyped_storage(): tensor for tensor in reversed(tensors)}.values()))
    is_small = sum(map(_bytes, written.values())) <= max(ALWAYS_COPIED_BYTES, COPIED_SHARE * touched)
    return [*written] if is_small or has_side_effects or _has_a_try() else None


def _is_repeatable(node: Node) -> bool:
    """One rank cannot repeat a collective by itself, and a custom op may hold one."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return target_name(node) in _REPEATABLE_BLOCKS
    if not _is_custom(node):
        return True
    op: Any = node.target
    schemas = op._schemas.values() if isinstance(op, torch._ops.OpOverloadPacket) else [op._schema]
    return not (ranks.is_distributed() or any(schema.is_mutable for schema in schemas))


def _is_custom(node: Node) -> bool:
    """A custom op may do more than its schema says, so it is run again only for the sake of a handler."""
    op: Any = getattr(node.target, "overloadpacket", node.target)
    is_an_op = isinstance(op, torch._ops.OpOverloadPacket)
    return is_an_op and op._qualified_op_name.partition("::")[0] not in _STOCK_NAMESPACES


def _has_a_try() -> bool:
    """Whether any function that Dynamo has traced for this graph has a `try`, apart from torch's own."""
    for code in set(torch._guards.TracingContext.get_traced_code() or ()):
        names = " ".join(instruction.opname for instruction in dis.get_instructions(code))
        if not code.co_filename.startswith(torch.__path__[0]) and _TRY.search(names):
            return True
    return False


def _hidden_writes(node: Node) -> list[Tensor]:
    """No version counts a write to a running statistic, or to a tensor that was made in inference mode."""
    operands = [tensor for source in node.all_input_nodes for tensor in _tensors(source)]
    is_training = any(flag is True for flag in (*node.args, *node.kwargs.values()))
    if _HIDES_WRITES.search(target_name(node)) and (is_training or "quant" in target_name(node)):
        return [tensor for tensor in operands if tensor.dim() <= 1 and not tensor.requires_grad]
    results = _tensors(node) or (operands[:1] if target_name(node) == "setitem" else [])
    return [t for t in operands if t.is_inference() and any(t is result for result in results)]


def _tensors(node: Node) -> list[Tensor]:
    example = example_of(node)
    values = tree_leaves(example) if isinstance(example, list | tuple) else [example]
    return [value for value in values if isinstance(value, Tensor)]


def _bytes(tensor: Tensor) -> int:
    return example_size_of(tensor.numel()) * tensor.itemsize
