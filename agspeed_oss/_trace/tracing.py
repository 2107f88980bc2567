"""From a Dynamo graph to its forward and backward graphs, by tracing or from the cache."""

from __future__ import annotations

import contextlib
import copy
import logging
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._support.cache import Cache, code_version, digest

from . import passes
from .stored_graphs import StoredGraph

log = logging.getLogger(__name__)

WORTH_STORING_FROM = 32  # nodes


@dataclass
class _Trace:
    forward: StoredGraph
    backward: StoredGraph | None
    wrappers: Any
    visible_outputs: int | None
    gradient_rules: list[str]


class Programs(Protocol):
    """Takes the two graphs, and gives a function that runs each."""

    forward_module: GraphModule
    backward_module: GraphModule | None
    visible_outputs: int | None
    inputs: _torch.TracedInputs

    def set_forward(
        self, module: GraphModule, visible_outputs: int | None, inputs: _torch.TracedInputs
    ) -> _torch.Boxed: ...
    def set_backward(self, module: GraphModule) -> _torch.Boxed: ...


def trace(
    module: GraphModule, inputs: Sequence[Any], programs: Programs, cache: Cache, memory_budget: float
) -> tuple[Callable[..., Any], list[str]]:
    """Hands both graphs to `programs`. Returns a function that runs those under autograd, and the rules used.

    `module` is left as it is.
    """
    key = _key(module, inputs, memory_budget)
    if key and (stored := cache.read(key)):
        try:
            return _restore(pickle.loads(stored), programs)
        except Exception as error:  # torch changes its wrappers freely, and tracing again is always right
            log.debug("a stored trace could not be used: %s", _torch.summary(error))

    module, wrappers = copy_of(module), list[Any]()
    rules = passes.before_autograd(module)
    with _torch.keeping_wrappers(wrappers) if key else contextlib.nullcontext():
        function = _torch.trace_with_autograd(
            module,
            inputs,
            decompositions=passes.decompositions(),
            joint_pass=passes.before_partition,
            budget=partial(passes.share_to_save, budget=memory_budget),
            forward=programs.set_forward,
            backward=lambda graph: programs.set_backward(passes.after_partition(graph)),
        )
    # For inputs that overlap and are written to, tracing also adds guards, which a stored trace would lack.
    if key and wrappers and not _writes_to_shared_memory(inputs, programs.inputs.mutated):
        try:
            forward = StoredGraph.of(programs.forward_module)
            backward = StoredGraph.of(programs.backward_module) if programs.backward_module else None
            cache.write(
                key, pickle.dumps(_Trace(forward, backward, wrappers[0], programs.visible_outputs, rules))
            )
        except Exception as error:
            log.debug("a trace could not be stored: %s", _torch.summary(error))
    return function, rules


def _restore(stored: _Trace, programs: Programs) -> tuple[Callable[..., Any], list[str]]:
    with _torch.new_fake_mode():
        forward, backward = stored.forward.restored(), stored.backward and stored.backward.restored()
    run_forward = programs.set_forward(
        forward, stored.visible_outputs, _torch.inputs_seen_by(stored.wrappers)
    )
    run_backward = programs.set_backward(backward) if backward else None
    return _torch.rewrap(stored.wrappers, run_forward, run_backward), stored.gradient_rules


def _key(module: GraphModule, inputs: Sequence[Any], memory_budget: float) -> str | None:
    """None if the trace may depend on more than we can see: sizes that vary, or the user's own ops."""
    nodes, parts = list(_torch.nodes_in(module)), _torch.graphs_in(module)
    examples = [
        leaf
        for node in nodes
        for leaf in leaves(node.meta.get("example_value"))
        if isinstance(leaf, torch.Tensor)
    ]
    is_self_contained = (
        len(nodes) >= WORTH_STORING_FROM
        and all(type(value) in (torch.Tensor, torch.nn.Parameter) for value in inputs)
        and all(_torch.is_plain_example(example) and _torch.is_static(example) for example in examples)
        and len(parts) == len(list(module.modules()))
        and not module.state_dict()
        and not _torch.saved_tensor_hooks_are_active()
        and not any(_is_users_op(node.target) for node in nodes)
        and all(map(_torch.traces_repeatably, parts))
    )
    if not is_self_contained:
        return None
    layouts = [
        (t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.requires_grad) for t in examples
    ]
    lines = [_torch.source_line(node) for node in nodes]
    return digest(
        *(part.code for part in parts),
        layouts,
        _memory_owners(inputs),
        lines,
        memory_budget,
        _torch.tracing_settings(),
        autocast_state(),
        code_version(),
    )


def _memory_owners(inputs: Sequence[torch.Tensor]) -> list[int]:
    """For each input, the first one that shares its memory."""
    first: dict[torch.UntypedStorage, int] = {}
    return [first.setdefault(tensor.untyped_storage(), number) for number, tensor in enumerate(inputs)]


def _writes_to_shared_memory(inputs: Sequence[torch.Tensor], mutated: list[bool]) -> bool:
    owners = _memory_owners(inputs)
    return len(mutated) != len(owners) or any(
        owners.count(owner) > 1 for owner, is_written in zip(owners, mutated, strict=True) if is_written
    )


def _is_users_op(target: Any) -> bool:
    name = getattr(target, "__module__", None) or ""
    return name.startswith("torch._ops.") and name.rpartition(".")[2] not in ("aten", "prims", "higher_order")


def copy_of(module: GraphModule) -> GraphModule:
    """Graphs of its own, for passes to change, over the same tensors."""
    duplicate = _torch.module_of(module, copy.deepcopy(module.graph))
    duplicate.meta.update(module.meta)
    for name, child in duplicate.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_of(child))
    return duplicate
