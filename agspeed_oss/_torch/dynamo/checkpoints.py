"""Captures a checkpointed block whose side effects nobody could see happen a second time.

Eager runs a block's side effects again when it recomputes, and a graph cannot. So Dynamo refuses nearly all
of them. We allow two kinds:

- The block assigns an attribute, a global or a cell, and restores it, as a context manager does.
- The block appends to a *collector*: a list that the frame has made, and that dies with the frame.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from .node_watch import break_graph

# We keep notes under these names on Dynamo's objects, so that they live just as long.
_BLOCK = "agspeed_block"  # on the tracer that calls a block
_COLLECTORS = "agspeed_collectors"  # on the graph of one attempt at a frame
_COLLECTOR_ESCAPES = "agspeed_collector_escapes"  # on the log that all attempts at a frame share

_ABSENT = object()


@dataclass
class _Block:
    may_collect: bool
    attributes: dict[tuple[Any, str], Any] = field(default_factory=dict)  # what each held before the block


def checking_blocks(stock: Callable[..., Any]) -> Callable[..., Any]:
    def call_checkpoint(checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if checkpoint.allow_side_effects:  # the user has told Dynamo not to mind
            return stock(checkpoint, tx, args, kwargs)
        # A reentrant block runs without gradients, so what it collects would have none.
        has_gradients = "use_reentrant" in kwargs and kwargs["use_reentrant"].as_python_constant() is False
        is_outermost = tx.output.is_root_tracer()  # Dynamo returns intermediates through one level only
        block = _Block(has_gradients and is_outermost and not hasattr(tx.speculation_log, _COLLECTOR_ESCAPES))
        with mock.patch.object(tx.output.current_tracer, _BLOCK, block, create=True):
            result = stock(checkpoint, tx, args, kwargs)
        for (item, name), before in block.attributes.items():
            if before is None or not _is_same(before, _read(tx, item, name)):
                break_graph(f"A checkpointed block changes `{name}`, and so must run again in backward")
        return result

    return call_checkpoint


def allowing_assignments(stock: Callable[..., None]) -> Callable[..., None]:
    def store_attr(effects: Any, item: Any, name: str, *args: Any, **kwargs: Any) -> None:
        output = effects.output_graph_weakref()
        block = _block_of(output.current_tracer)
        if block is None or _is_local(item):
            return stock(effects, item, name, *args, **kwargs)
        if (item, name) not in block.attributes:
            block.attributes[item, name] = _read(output.current_tx, item, name)
        with mock.patch.object(output.current_tracer, "allow_side_effects_in_hop", True):
            return stock(effects, item, name, *args, **kwargs)

    return store_attr


def allowing_appends(stock: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.variables.base import ValueMutationNew

    def call_method(items: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        block = _block_of(tracer := tx.output.current_tracer)
        is_collecting = name == "append" and block and block.may_collect
        if not is_collecting or not isinstance(items.mutation_type, ValueMutationNew) or _is_local(items):
            return stock(items, tx, name, *args, **kwargs)
        tracer.traced_with_externally_visible_side_effects = True  # it then returns what was collected
        vars(tx.output).setdefault(_COLLECTORS, []).append(items)
        with mock.patch.object(tracer, "allow_side_effects_in_hop", True):
            return stock(items, tx, name, *args, **kwargs)

    return call_method


def refusing_escapes(stock: Callable[..., None]) -> Callable[..., None]:
    """Dynamo builds a real object only if it outlives the graph. The next attempt breaks at the block."""

    def reconstruct(codegen: Any, value: Any) -> None:
        if any(value is collector for collector in getattr(codegen.tx.output, _COLLECTORS, ())):
            setattr(codegen.tx.speculation_log, _COLLECTOR_ESCAPES, True)
            raise torch._dynamo.exc.RestartAnalysis(restart_reason="a checkpoint's collector escapes")
        return stock(codegen, value)

    return reconstruct


def _block_of(tracer: Any) -> Any:
    return getattr(tracer.parent, _BLOCK, None)


def _is_local(item: Any) -> bool:
    """Whether the block has made it."""
    return torch._dynamo.variables.base.is_side_effect_safe(item.mutation_type)


def _read(tx: Any, item: Any, name: str) -> Any:
    """Returns the variable for what an attribute, a cell or a global holds by now, or None if unknown."""
    from torch._dynamo import source, variables

    effects = tx.output.side_effects
    if effects.has_pending_mutation_of_attr(item, name):
        return effects.load_attr(item, name, deleted_ok=True)
    if isinstance(item, variables.CellVariable):
        return item.pre_existing_contents
    if isinstance(item, variables.NewGlobalVariable):
        value, origin = tx.output.global_scope.get(name, _ABSENT), item.source
    elif item.source and "value" in vars(item):
        default = inspect.getattr_static(item.value, name, _ABSENT)
        value = getattr(item.value, "__dict__", {}).get(name, default)
        origin = source.AttrSource(item.source, name)
    else:
        return None
    is_unknown = value is _ABSENT or hasattr(type(value), "__get__")
    return None if is_unknown else variables.VariableTracker.build(tx, value, origin)


def _is_same(first: Any, second: Any) -> bool:
    """It realizes both, which guards what they hold."""
    first, second = first.realize(), second.realize()
    if all(isinstance(each, torch._dynamo.variables.ConstantVariable) for each in (first, second)):
        return repr(first.value) == repr(second.value)  # which tells 1 from True, and 0.0 from -0.0
    return first is second
