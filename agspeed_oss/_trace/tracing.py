"""Turns a Dynamo graph into its forward and backward graphs, by tracing or from the cache."""

from __future__ import annotations

import contextlib
import copy
import logging
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._passes import order
from agspeed_oss._passes.padding.derivative import has_its_true_derivative
from agspeed_oss._passes.saved_inputs import SavedInputs
from agspeed_oss._support.cache import Cache, checksum, code_version, digest
from agspeed_oss._torch.aot.error_checks import keep_error_checks
from agspeed_oss._torch.aot.tracing import (
    Boxed,
    TracedInputs,
    inputs_seen_by,
    keeping_wrappers,
    rewrap,
    trace_with_autograd,
    traces_repeatably,
    tracing_settings,
)
from agspeed_oss._torch.compat import pickling
from agspeed_oss._torch.compat.pickling import NotStorable
from agspeed_oss._torch.compat.stored_graphs import Reader, StoredGraph, Writer
from agspeed_oss._torch.compat.symbols import Assumptions, Symbols
from agspeed_oss._torch.dynamo.utils import is_restart, summary

from .blocks.inline import inline_repeats
from .blocks.outline import outline_repeats
from .results import Results, note_results

log = logging.getLogger(__name__)

WORTH_STORING_FROM = 32  # nodes
TRACES_PER_KEY = 8  # for dynamic shapes: tracing may branch on them, and they steer its choices
SIMILAR_WITHIN = 8  # times; choices that were made for much smaller or larger inputs may be poor

# The key covers the code of these: torch's version, and ours.
_KNOWN_NAMESPACES = ("aten", "prims", "higher_order", "agspeed", "agspeed_graph", "agspeed_c10d")
_ARITHMETIC_MODULES = ("_operator", "builtins", "math", "torch")  # of the functions that work on sizes
_EXAMPLES = (torch.Tensor, int, float, type(None))  # flash and cuDNN attention return their lengths


@dataclass
class _Trace:
    forward: StoredGraph
    backward: StoredGraph | None
    wrappers: Any
    visible_outputs: int | None
    results: Results
    saved_inputs: SavedInputs
    gradient_rules: list[str]
    symbols: Symbols
    assumed: list[Any]  # by tracing, beyond what the key holds
    elements: list[int]  # of each input

    def suits(self, inputs: Sequence[Any], assumptions: Assumptions) -> bool:
        pairs = zip(self.elements, _elements(inputs), strict=True)
        is_similar = all(max(pair) <= SIMILAR_WITHIN * min(pair) for pair in pairs)
        return assumptions.hold(self.assumed) and is_similar

    def restore(self, programs: Programs, assumptions: Assumptions) -> Callable[..., Any]:
        reader = Reader("val", self.symbols.revived())
        forward, backward = reader.graph(self.forward), self.backward and reader.graph(self.backward)
        assumptions.make(self.assumed)
        programs.results, programs.saved_inputs = self.results, self.saved_inputs
        run_forward = programs.set_forward(forward, self.visible_outputs, inputs_seen_by(self.wrappers))
        run_backward = programs.set_backward(backward) if backward else None
        return rewrap(self.wrappers, run_forward, run_backward)


class Programs(Protocol):
    """The receiver of the two traced graphs, which gives a function that runs each."""

    forward_module: GraphModule
    backward_module: GraphModule | None
    visible_outputs: int | None
    inputs: TracedInputs
    results: Results
    saved_inputs: SavedInputs
    stored_trace: str | None  # its checksum

    def set_forward(
        self, module: GraphModule, visible_outputs: int | None, inputs: TracedInputs
    ) -> Boxed: ...
    def set_backward(self, module: GraphModule) -> Boxed: ...


def trace(
    module: GraphModule, inputs: Sequence[Any], programs: Programs, cache: Cache, memory_budget: float
) -> tuple[Callable[..., Any], list[str]]:
    """Hands both graphs to `programs`. Returns a function that runs those under autograd, and the rules used.

    `module` is left as it is.
    """
    keep_error_checks()
    assumptions = Assumptions()
    key = _key(module, inputs, memory_budget, assumptions)
    places = [digest(key, number) for number in range(TRACES_PER_KEY)] if key else []
    for stored in filter(None, map(cache.read, places)):
        try:
            if (found := pickle.loads(stored)).suits(inputs, assumptions):
                function, programs.stored_trace = found.restore(programs, assumptions), checksum(stored)
                return function, found.gradient_rules
        except Exception as error:  # torch changes its wrappers freely, and tracing again is always right
            log.debug("a stored trace could not be used: %s", summary(error))

    wrappers = list[Any]()
    with keeping_wrappers(wrappers) if key else contextlib.nullcontext():
        function, rules = _trace_anew(module, inputs, programs, memory_budget)
    programs.inputs = programs.inputs.with_whole_subclasses()
    # For inputs that overlap and are written to, tracing also adds guards, which a stored trace would lack.
    if key and wrappers and not _writes_to_shared_memory(inputs, programs.inputs.mutated):
        try:
            writer = Writer("val", _read_by_lowering, keeps_aliases=False)
            forward = writer.graph(programs.forward_module)
            backward = writer.graph(programs.backward_module) if programs.backward_module else None
            made = _Trace(
                *(forward, backward, wrappers[0], programs.visible_outputs),
                *(programs.results, programs.saved_inputs, rules),
                *(assumptions.symbols, assumptions.added(), _elements(inputs)),
            )
            stored = pickling.dumps(made)
            cache.write(next((p for p in places if not cache.read(p)), places[-1]), stored)
            programs.stored_trace = checksum(stored)
        except Exception as error:
            log.debug("a trace could not be stored: %s", summary(error))
    return function, rules


def _trace_anew(
    original: GraphModule, inputs: Sequence[Any], programs: Programs, budget: float, outlines: bool = True
) -> tuple[Callable[..., Any], list[str]]:
    rules = order.before_autograd(module := copy_of(original))
    blocks = outline_repeats(module) if outlines else 0
    programs.results = note_results(module)

    def before_partition(joint: Graph, visible_outputs: int | None, written: list[Node]) -> float:
        inline_repeats(joint)
        programs.saved_inputs = SavedInputs.of(joint, written)
        order.before_partition(joint, visible_outputs, lambda: has_its_true_derivative(original))
        return order.share_to_save(joint, visible_outputs, written, budget) if visible_outputs else 1.0

    try:
        function = trace_with_autograd(
            module,
            inputs,
            decompositions=order.decompositions(),
            before_partition=before_partition,
            after_partition=order.after_partition,
            forward=programs.set_forward,
            backward=programs.set_backward,
        )
    except Exception as error:
        if not blocks or is_restart(error):
            raise
        log.debug("each of %d repeated blocks is traced by itself: %s", blocks, summary(error))
        return _trace_anew(original, inputs, programs, budget, outlines=False)
    return function, rules


def _key(
    module: GraphModule, inputs: Sequence[Any], memory_budget: float, assumptions: Assumptions
) -> str | None:
    """Returns the cache key, or None if the trace may depend on what we cannot see, such as a user's op."""
    nodes, parts = list(_torch.nodes_in(module)), _torch.graphs_in(module)
    examples = [leaf for node in nodes for leaf in leaves(node.meta.get("example_value"))]
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    is_self_contained = (
        len(nodes) >= WORTH_STORING_FROM
        and all(type(value) in (torch.Tensor, torch.nn.Parameter, torch.SymInt) for value in inputs)
        and all(map(_torch.is_plain_example, tensors))
        and len(parts) == len(list(module.modules()))
        and not module.state_dict()
        and not _torch.saved_tensor_hooks_are_active()
        and not any(_is_users_op(node.target) for node in nodes)
        and all(map(traces_repeatably, parts))
    )
    if not is_self_contained:
        return None
    layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.requires_grad) for t in tensors]
    lines = [_torch.source_line(node) for node in nodes]
    return digest(
        *(part.code for part in parts),
        layouts,
        list(filter(_torch.is_symbolic, examples)),
        assumptions,
        _memory_owners(inputs),
        lines,
        memory_budget,
        tracing_settings(),
        autocast_state(),
        code_version(),
    )


def _read_by_lowering(node: Node) -> dict[str, Any]:
    """Picks the metadata to store, or raises if the node would not mean the same in another process."""
    target = node.args[1] if _torch.is_effects_wrapper(node.target) else node.target
    example = node.meta.get("val")
    is_an_op = hasattr(target, "overloadpacket") or _torch.is_rng_wrapper(target) or isinstance(target, str)
    if not (is_an_op or getattr(target, "__module__", None) in _ARITHMETIC_MODULES):
        raise NotStorable(f"it calls {target}")
    if not all(isinstance(x, _EXAMPLES) or _torch.is_symbolic(x) for x in leaves(example)):
        raise NotStorable("it holds a value that is no tensor and no number")
    return {"val": example, "source_line": _torch.source_line(node)}


def _elements(inputs: Sequence[Any]) -> list[int]:
    return [value.numel() for value in inputs if isinstance(value, torch.Tensor)]


def _memory_owners(inputs: Sequence[Any]) -> list[int]:
    """Returns, for each input, the first one that shares its memory."""
    first: dict[torch.UntypedStorage, int] = {}
    return [
        first.setdefault(value.untyped_storage(), number) if isinstance(value, torch.Tensor) else number
        for number, value in enumerate(inputs)
    ]


def _writes_to_shared_memory(inputs: Sequence[Any], mutated: list[bool]) -> bool:
    owners = _memory_owners(inputs)
    return len(mutated) != len(owners) or any(
        owners.count(owner) > 1 for owner, is_written in zip(owners, mutated, strict=True) if is_written
    )


def _is_users_op(target: Any) -> bool:
    name = getattr(target, "__module__", None) or ""
    return name.startswith("torch._ops.") and name.rpartition(".")[2] not in _KNOWN_NAMESPACES


def copy_of(module: GraphModule) -> GraphModule:
    """Copies the module's graphs for passes to change, and shares its tensors."""
    duplicate = _torch.module_of(module, copy.deepcopy(module.graph))
    duplicate.meta.update(module.meta)
    for name, child in duplicate.named_children():
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_of(child))
    return duplicate
