"""Spares Dynamo and FX work that serves only logs, warnings and debugging. It changes no graph or guard."""

from __future__ import annotations

from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

import torch
from torch.fx import Graph, Node

from agspeed_oss._torch.patches import Patch


def _once_for_each_line(stock: Callable[..., str]) -> Callable[..., str]:
    texts: dict[tuple[Any, ...], str] = {}

    def format_frame(frame: FrameSummary, **options: Any) -> str:
        if (key := (frame.filename, frame.lineno, frame.name, *options.items())) not in texts:
            texts[key] = stock(frame, **options)
        return texts[key]

    return format_frame


def _adding_arguments_afterwards(stock: Callable[..., Node]) -> Callable[..., Node]:
    """FX would search them for symbolic numbers, to warn of those. That doubles the cost of a node."""

    def create_node(
        graph: Graph, op: str, target: Any, args: Any = None, kwargs: Any = None, *more: Any, **named: Any
    ) -> Node:
        if type(args) is not tuple or getattr(graph.owning_module, "_create_node_hooks", None):
            return stock(graph, op, target, args, kwargs, *more, **named)
        node = stock(graph, op, target, None, None, *more, **named)
        node._update_args_kwargs(args, kwargs or {})
        return node

    return create_node


def _only_in_a_transform(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    """It looks up the eager back end before it asks whether it needs that."""
    return lambda tx: None if torch._C._functorch.peek_interpreter_stack() is None else stock(tx)


def _only_for_a_hook(stock: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """It imports `torch.export`, to list a frame's side effects for the hooks on bytecode."""
    return stock if torch._dynamo.convert_frame._bytecode_hooks else lambda *_, **__: []


_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslator"
TEXTS = Patch(
    "texts for logs",
    loss="a model starts a little later",
    wraps={
        "torch._dynamo.guards:format_frame(frame)": _once_for_each_line,
        # It flushes the processor's caches to time the guards.
        "torch._dynamo.guards:profile_guard_manager": lambda _: lambda *_: 0.0,
        # It tokenizes each traced file, to add the name of a class to that of a method.
        "torch._dynamo.symbolic_convert:get_funcname(filename, lineno)": lambda _: lambda *_: None,
    },
)
NODES = Patch(
    "unchecked nodes",
    loss="a deep model starts later",
    wraps={"torch.fx.graph:Graph.create_node(self, op, target, args, kwargs)": _adding_arguments_afterwards},
    needs=("torch.fx.node:Node._update_args_kwargs",),
    since=(2, 14),
)
IMPORTS = Patch(
    "needless imports",
    loss="a warm start imports the partitioner and each of Dynamo's back ends",
    wraps={
        # It wraps the back end for the minifier.
        "torch._dynamo.eval_frame:get_compiler_fn(compiler_fn)": lambda _: lambda backend: backend,
        f"{_TRANSLATOR}._throw_if_in_functorch(self)": _only_in_a_transform,
        "torch._dynamo.output_graph:OutputGraph.get_replayed_side_effect_source_refs": _only_for_a_hook,
    },
    # It would list the back ends, to find that ours is none of them.
    settings={"torch._dynamo.config:invalidate_compile_context_weakrefs": False},
    needs=("torch._dynamo.convert_frame:_bytecode_hooks",),
    since=(2, 14),
)
NO_STACKS = Patch(
    "stacks of restored inputs",
    loss="a warm start imports the partitioner",
    # It imports `torch.export`, to leave that out of a stack which the stored one then replaces.
    wraps={"torch._dynamo.output_graph:uninteresting_files": lambda _: frozenset},
    since=(2, 14),
)
