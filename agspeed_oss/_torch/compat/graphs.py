"""Reads and edits FX graphs: their source lines, example values, views and subgraphs."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .state import autocast_disabled
from .symbols import examples_in

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_INHERITED = ("partitioner_tag", "stack_trace")
_NOT_STOCK = ("torch._dynamo.", "torch._ops.", "torch.ops.", "torch.autograd.", "torch.distributed.")
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")


def insert(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call with its example value, in the same pass and at the same source line as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    examples, named_examples = map_arg((args, kwargs), lambda source: source.meta["val"])
    with before.meta["val"].fake_mode, autocast_disabled():
        node.meta["val"] = op(*examples, **named_examples)
    node.meta.update({key: before.meta[key] for key in _INHERITED if key in before.meta})
    return node


def source_line(node: Node) -> str | None:
    """Returns the innermost line outside torch that the node came from."""
    if "source_line" in node.meta:  # restored from the cache
        return node.meta["source_line"]
    return _innermost_line(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=4096)
def _innermost_line(stack_trace: str) -> str | None:
    ours = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
    frames = reversed(_FRAME.findall(stack_trace))
    return next((f"{file}:{line}" for file, line in frames if not file.startswith(ours)), None)


def frames_of(node: Node) -> list[tuple[str, int]]:
    """Returns the files and lines that the node came from, outermost first."""
    return [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def module_calls_of(node: Node) -> tuple[str, ...]:
    """Names the calls of modules that a node of Dynamo's came from, outermost first."""
    return tuple(node.meta.get("nn_module_stack") or ())


def is_a_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def is_never_written(example: torch.Tensor) -> bool:
    """Dynamo has run the whole graph on its examples."""
    return not (example.is_inference() or example._version)


def calls_a_stock_function(node: Node) -> bool:
    """Whether it is an op or a function of torch's or Python's. A collective or a higher-order op is not."""
    home = f"{getattr(node.target, '__module__', None)}."
    is_stock = home.startswith(("torch.", "_operator.", "builtins.", "math."))
    return home == "torch._ops.aten." or (is_stock and not home.startswith(_NOT_STOCK))


def has_opaque_ops(module: GraphModule) -> bool:
    """Whether it has custom ops, collectives or higher-order ops, which may do more than a schema says."""
    ops = (node.target for node in nodes_in(module) if not is_rng_wrapper(node.target))
    return not {getattr(op, "namespace", "aten") for op in ops} <= {"aten", "prims", "agspeed_graph"}


def target_name(node: Node) -> str:
    """Names the node's function, method or op, without an overload."""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def is_rng_wrapper(op: Any) -> bool:
    """Whether the op saves or restores the RNG state around a random op in a checkpoint."""
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

    return op is run_and_save_rng_state or op is run_with_rng_state


def is_effects_wrapper(op: Any) -> bool:
    """Whether the op keeps another in its place by a token, as AOTAutograd does to a check for errors."""
    return isinstance(op, torch._ops.HigherOrderOperator) and op.__name__ == "with_effects"


def example_size(expression: Any, shape_env: Any) -> int | None:
    """Returns a symbolic size's value at tracing time, or None if it depends on data."""
    value = expression.xreplace(examples_in(shape_env))
    return None if getattr(value, "free_symbols", None) else int(value)


def example_size_of(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else example_size(size.node.expr, size.node.shape_env) or 0


def example_bytes(node: Node) -> int:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return 0
    return math.prod(map(example_size_of, value.shape)) * value.itemsize


def layout_of(tensor: torch.Tensor) -> str:
    """Symbolic sizes go by their text, since comparing them would add guards."""
    return str((tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device))


def are_apart(outputs: Sequence[torch.Tensor], inputs: Iterable[torch.Tensor]) -> bool:
    """Whether each output has memory of its own."""
    memory = {output.untyped_storage() for output in outputs}
    return len(memory) == len(outputs) and memory.isdisjoint(x.untyped_storage() for x in inputs)


def memory_owner(node: Node) -> Node:
    """Returns the node whose memory this one is a view of, or else the node itself."""
    source = node.all_input_nodes[0] if node.all_input_nodes else node
    maker = source if node.target is operator.getitem else node
    is_view = getattr(maker.target, "is_view", False) or maker.target is torch.ops.aten._unsafe_view.default
    return memory_owner(source) if is_view and source is not node else node


def is_in_backward(node: Node) -> bool:
    """Whether eager runs this node of a joint graph in backward."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def needed_for(outputs: Iterable[object], graph: torch.fx.Graph) -> set[Node]:
    needed = {output for output in outputs if isinstance(output, Node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def module_of(root: Any, graph: torch.fx.Graph) -> GraphModule:
    """Returns a graph module that generates its Python only if it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(root, graph)


def writes_to_an_argument(node: Node) -> bool:
    """Some of ATen's norms update running statistics, although their schemas do not say so."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or schema.is_mutable:
        return schema is not None
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
    return (
        given.get("running_mean") is not None
        and bool(given.get("training", True))
        and not any(word in schema.name for word in ("backward", "functional", "no_training", "no_update"))
    )


def is_gradient(placeholder: Node) -> bool:
    """The gradient of a tensor subclass brings its other parts along, such as a DTensor's mesh."""
    return placeholder.name.startswith("tangents") and isinstance(placeholder.meta["val"], torch.Tensor)


def graphs_in(module: GraphModule) -> list[GraphModule]:
    """Returns the module, and the bodies of its checkpoints and other higher-order ops."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def nodes_in(module: GraphModule) -> Iterator[Node]:
    return (node for part in graphs_in(module) for node in part.graph.nodes)


def example_of(value: Any) -> Any:
    """Returns the example value of a node in a Dynamo graph. Any other argument is its own example."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def opens_transform(graph: torch.fx.Graph) -> bool:
    """Whether the graph enters torch.func or forward-mode AD, for which our own ops have no rules."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    return any((getattr(call.target, "__module__", None) or "").startswith(_TRANSFORMS) for call in calls)


def hooked_examples(module: GraphModule) -> list[Any]:
    """Returns the tensors on which a Dynamo graph registers a hook of its own."""
    hooks = (node for node in nodes_in(module) if getattr(node.target, "__name__", None) == "register_hook")
    return list(map(example_of, hooks))


def schema_of(op: Any) -> Any:
    """Returns None for anything but an overload of an op."""
    return getattr(op, "_schema", None)


def is_in_dispatcher(op: Any) -> bool:
    """Some ops, such as those on numbers, exist only in TorchScript's interpreter."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def overwrites_an_input(node: Node) -> bool:
    """AOTAutograd leaves one such node for each input that is written to, after all that read it."""
    return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "placeholder"
