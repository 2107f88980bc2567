"""Leaves out the guards that others imply. In a step, each costs the host a few cache misses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

from torch._guards import ChainedSource, Guard

from agspeed_oss._torch.patches import Patch

from .sources import read


def _without_implied(stock: Callable[..., Any]) -> Callable[..., Any]:
    def build_guards(
        manager: Any, guards: list[Guard], differing: Any, code: Any, output: Any, *more: Any, **named: Any
    ) -> Any:
        implied = {*map(id, _on_keyword_hooks(guards)), *map(id, _repeated_on_a_class(guards, output))}
        needed = [guard for guard in guards if id(guard) not in implied]
        return stock(manager, needed, differing, code, output, *more, **named)

    return build_guards


def _on_keyword_hooks(guards: list[Guard]) -> Iterator[Guard]:
    """A module notes which of its hooks take keyword arguments. If it has no hooks, then none does."""
    empty = {guard.name: guard for guard in _of_kind("EMPTY_NN_MODULE_HOOKS_DICT", guards)}
    return filter(None, (empty.get(f"{name}_with_kwargs") for name in empty))


def _repeated_on_a_class(guards: list[Guard], output: Any) -> Iterator[Guard]:
    """Dynamo reaches a class anew through each instance. Where their types are guarded, once is enough."""
    from torch._dynamo.source import TypeSource

    @cache
    def value_of(source: Any) -> Any:
        return read(source, value_of, output.local_scope, output.global_scope)

    @cache
    def class_in(source: Any) -> Any:
        """Returns the link in the source's chain that is the type of a guarded instance, if one is."""
        if type(source) is TypeSource and source.base.name in typed:
            return source
        return class_in(source.base) if isinstance(source, ChainedSource) else None

    typed, checks = {guard.name for guard in _of_kind("TYPE_MATCH", guards)}, dict[Hashable, Guard]()
    for guard in guards:
        with contextlib.suppress(Exception):  # a guard whose source we cannot read stays
            if link := class_in(guard.originating_source):
                check = guard.create_fn, id(value_of(link)), guard.name.replace(link.name, "")
                if checks.setdefault(check, guard) is not guard:
                    yield guard


def _of_kind(kind: str, guards: list[Guard]) -> Iterator[Guard]:
    return (guard for guard in guards if getattr(guard.create_fn, "__name__", None) == kind)


LEFT_OUT = Patch(
    "implied guards",
    loss="each call checks some more guards for each module",
    wraps={
        "torch._dynamo.guards:CheckFunctionManager.build_guards"
        "(self, sorted_guards, existing_diff_guard_sources, f_code, output_graph)": _without_implied
    },
    needs=("torch._dynamo.source:TypeSource(base)",),
)
