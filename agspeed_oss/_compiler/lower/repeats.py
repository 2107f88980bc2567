"""Applies a lowering rule once for all the nodes of repeated blocks that stand in the same place."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from ..ir.program import Buffer, Launch, View, leaves, mapped
from .site import Site


class RuleMemo:
    """It remembers the rules that only launch kernels, which are most of the time that lowering takes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[list[Buffer], list[Any], Any]] = {}

    def apply(self, rule: Callable[..., Any], site: Site, arguments: list[Any]) -> Any:
        given = [*dict.fromkeys(leaf.buffer for leaf in leaves(arguments) if isinstance(leaf, View))]
        if known := self._known.get(key := _key(site, arguments, given)):
            return _repeated(site, given, *known)
        result = rule(site, *arguments)
        if site.instructions and not site.relaid and all(isinstance(i, Launch) for i in site.instructions):
            self._known[key] = given, [*site.instructions], result
        return result


def _key(site: Site, arguments: list[Any], given: list[Buffer]) -> Hashable:
    """It has all that a rule can see."""

    def spelled(value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(spelled, value))
        if isinstance(value, View):
            return given.index(value.buffer), value.sizes, value.strides, value.offset
        return repr(value)  # since 1 == 1.0 == True

    node = site.node
    producers = (source.target if source.op == "call_function" else None for source in node.all_input_nodes)
    operands = *producers, *(traced for _, traced in site.operands)
    buffers = ((buffer.dtype, buffer.device, buffer.sizes, buffer.strides) for buffer in given)
    return node.target, tuple(leaves(site.traced)), spelled(arguments), *operands, *buffers


def _repeated(site: Site, given: list[Buffer], old: list[Buffer], launches: list[Launch], result: Any) -> Any:
    buffers = dict(zip(old, given, strict=True))
    for launch in launches:
        buffers.update({buffer: replace(buffer) for buffer in launch.writes})
        operands = tuple(map(buffers.__getitem__, launch.buffers))
        site.instructions.append(Launch(launch.kernel, operands, frozenset([site.origin])))
    return mapped(lambda x: replace(x, buffer=buffers[x.buffer]) if isinstance(x, View) else x, result)
