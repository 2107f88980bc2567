"""Proves that Dynamo would trace a module's twin as it did the module, and adds the twin's guards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._guards import ChainedSource, Guard, Source
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from agspeed_oss._torch.compat.graphs import are_apart, example_of, is_never_written, layout_of
from agspeed_oss._torch.compat.state import is_plain_example
from agspeed_oss._torch.compat.symbols import depends_on_data, is_symbolic
from agspeed_oss._torch.dynamo.sources import BY_IDENTITY, BY_VALUE, LITERALS, fields_of, read

from .copies import Differs, TracedCall, copy_call
from .twins import Twins, are_equal

# Two modules that are built alike give these guards the same answer.
_BY_STRUCTURE = {
    *("TYPE_MATCH", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT", "NOT_NONE_MATCH", "TENSOR_MATCH"),
    *("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT", "DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"),
}
_DUPLICATE = "DUPLICATE_INPUT"


class Template:
    def __init__(self, output: Any, call: TracedCall) -> None:
        self._output, self.call, self.root = output, call, call.module.source
        self._inside: dict[Source, tuple[Any, ...] | None] = {self.root: ()}  # each one's fields, if it is
        self._values: dict[Source, Any] = {}
        self._results = call.result_nodes
        self._as_returned = [_facts(node) for node in self._results]

    def repeat(self, tx: Any, twin: Any, arguments: list[Node], number: int) -> Any:
        """Returns the result of calling `twin`. Whatever it adds before it raises is true, and harmless."""
        twins = Twins(self.call.module.value, twin.value)
        if not twins.are_alike or type(twin.source) is not type(self.root):
            raise Differs("it is built otherwise")
        if self._obstacle:
            raise Differs(self._obstacle)
        outside = map(example_of, self._taken.difference(self.call.arguments))
        if not all(is_never_written(x) for x in outside if isinstance(x, Tensor)):
            raise Differs("the frame writes to an input that it reads")
        if self._as_returned != [*map(_facts, self._results)]:
            raise Differs("the frame has changed its result in place")
        self._check_reads(twins)
        moved = self._moved_to(twin.source)
        for guard in self._guards:
            self._check_guard(guard, moved)
        inputs = dict(zip(self.call.arguments, arguments, strict=True)) | self._add_inputs(tx, moved)
        for guard in self._guards:
            if _kind_of(guard) != "TENSOR_MATCH":
                self._output.guards.add(_moved_guard(guard, moved), collect_debug_stack=False)
        self._output.guard_on_key_order.update(map(moved, self._ordered))
        return copy_call(tx, self.call, inputs, number)

    # Sources

    @cached_property
    def _guards(self) -> list[Guard]:
        return [guard for guard in self._output.guards if any(map(self._is_inside, _sources_of(guard)))]

    @cached_property
    def _ordered(self) -> list[Source]:
        return [*filter(self._is_inside, self._output.guard_on_key_order)]

    def _is_inside(self, source: Any) -> bool:
        if not isinstance(source, Source):
            return False
        if source not in self._inside:
            fields = fields_of(source)
            self._inside[source] = fields if any([*map(self._is_inside, fields)]) else None
        return self._inside[source] is not None

    def _moved_to(self, root: Source) -> Callable[[Any], Any]:
        known = {self.root: root}

        def moved(source: Any) -> Any:
            if not self._is_inside(source):
                return source
            if source not in known:
                known[source] = type(source)(*map(moved, self._inside[source] or ()))
            return known[source]

        return moved

    def _value(self, source: Any) -> Any:
        """Reads the source in the live frame."""
        if source not in self._values:
            try:
                self._values[source] = read(
                    source, self._value, self._output.local_scope, self._output.global_scope
                )
            except Exception as error:
                raise Differs(f"{source.name} cannot be read") from error
        return self._values[source]

    # Proof

    @cached_property
    def _taken(self) -> set[Node]:
        return {source for node in self.call.nodes for source in node.all_input_nodes} - {*self.call.nodes}

    @cached_property
    def _obstacle(self) -> str | None:
        """Says why no twin can repeat the call, if so."""
        for guard in self._guards:
            kind, operands = _kind_of(guard), getattr(guard.create_fn, "args", ())
            if operands or kind not in {*_BY_STRUCTURE, *BY_IDENTITY, *BY_VALUE, _DUPLICATE}:
                return f"it has a guard of the kind {kind}"
        own, taken = {*self.call.nodes}, self._taken
        attributes = (self._output.nn_modules.get(node.target) for node in own if node.op == "get_attr")
        if not all(isinstance(attribute, GraphModule) for attribute in attributes):
            return "it has made a constant"
        if not all(map(_is_plain, tree_leaves([*map(example_of, own | taken)]))):
            return "a tensor is of a subclass, or a size depends on data"
        others = (node for node in taken.difference(self.call.arguments) if node.op != "placeholder")
        if not all(isinstance(example_of(node), torch.SymInt) for node in others):
            return "it reads a value that it was not given"
        if any(x.requires_grad and x.is_leaf for x in map(example_of, self._results)):
            return "a result is a new leaf"
        given = [x for x in map(example_of, taken) if isinstance(x, Tensor)]
        is_new = own.issuperset(self._results) and are_apart([*map(example_of, self._results)], given)
        return None if is_new else "its results are not new tensors"

    def _check_reads(self, twins: Twins) -> None:
        """The call must have reached its own objects through `self` alone, and nothing of the twin's."""
        effects = self._output.side_effects
        if any(x in effects and not self._is_inside(effects[x].source) for x in twins.own.values()):
            raise Differs("Dynamo knows a part of it by another name")
        known = (effects.id_to_variable.get(key) for key in twins.others | twins.own.keys())
        if not self.call.effects.owners.isdisjoint(map(id, known)):
            raise Differs("the frame has assigned to a part of it")
        foreign = [x for source, x in self.call.reads if not (id(x) in twins.own and self._is_inside(source))]
        stored = (variable.source for variable in self.call.effects.reachable.values())
        foreign += map(self._value, filter(None, (*self.call.passed, *stored)))
        holders = {id(self._value(base)) for base in _bases_of(self.root)} - {id(self.call.module.value)}
        reached = {*map(id, _with_members(foreign))}
        if not reached.isdisjoint(holders | twins.others | twins.own.keys()):
            raise Differs("it reaches a block, or what holds the blocks, by another way")

    def _check_guard(self, guard: Guard, moved: Callable[[Any], Any]) -> None:
        kind, sources = _kind_of(guard), _sources_of(guard)
        old, new, *others = map(self._value, (sources[0], *map(moved, sources)))
        if kind == _DUPLICATE:
            holds = new is others[0]
        elif kind in BY_VALUE or type(old) in LITERALS:
            holds = are_equal(old, new)
        else:
            holds = type(old) is type(new) and (kind in _BY_STRUCTURE or old is new)
        if not holds:
            raise Differs(f"{sources[0].name} is another")

    def _add_inputs(self, tx: Any, moved: Callable[[Any], Any]) -> dict[Node, Node]:
        from torch._dynamo.variables.builder import VariableBuilder

        inputs = {}
        for guard in self._guards:
            if _kind_of(guard) == "TENSOR_MATCH":
                source = moved(guard.originating_source)
                old = self._output.input_source_to_var.get(guard.originating_source)
                new: Any = VariableBuilder(tx, source)(self._value(source))
                if (
                    old is None
                    or type(old) is not type(new)
                    or _facts(old.proxy.node) != _facts(new.proxy.node)
                ):
                    raise Differs(f"{source.name} is of another kind")
                inputs[old.proxy.node] = new.proxy.node
        if any(self._is_inside(_source_of(node)) for node in self._taken.difference(inputs)):
            raise Differs("one of its own numbers is dynamic")
        return inputs


def _kind_of(guard: Guard) -> str:
    check = guard.inner_create_fn()
    return getattr(check, "__wrapped__", check).__name__  # we patch one


def _sources_of(guard: Guard) -> list[Source]:
    options = getattr(guard.create_fn, "keywords", {}).values()
    return [guard.originating_source, *(option for option in options if isinstance(option, Source))]


def _moved_guard(guard: Guard, moved: Callable[[Any], Any]) -> Guard:
    check: Any = guard.create_fn
    if len(_sources_of(guard)) > 1:
        check = partial(check.func, **{name: moved(option) for name, option in check.keywords.items()})
    return Guard(moved(guard.originating_source), check, user_stack=guard.user_stack)


def _bases_of(source: Source) -> Iterator[Source]:
    while isinstance(source, ChainedSource):
        yield (source := source.base)


def _source_of(node: Node) -> Source | None:
    return getattr(node.meta.get("grapharg"), "source", None)


def _with_members(values: Iterable[Any]) -> Iterator[Any]:
    pending, seen = [*values], set[int]()
    while pending:
        if id(value := pending.pop()) not in seen and type(value) not in LITERALS:
            seen.add(id(value))
            yield value
            if isinstance(value, dict):
                pending += (*dict.keys(value), *dict.values(value))
            elif type(value) in (list, tuple, set, frozenset):
                pending += value


def _is_plain(example: Any) -> bool:
    if isinstance(example, Tensor):
        return is_plain_example(example)
    return not (is_symbolic(example) and depends_on_data(example))


def _facts(node: Node) -> tuple[Any, ...]:
    example = example_of(node)
    return is_plain_example(example) and layout_of(example), example.requires_grad, example.is_leaf
