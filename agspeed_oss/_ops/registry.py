"""Registers what op families need for tracing: ops of our own, replacements and decompositions."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from agspeed_oss import _torch

Function = TypeVar("Function", bound=Callable[..., Any])

GRAPH_OPS = torch.library.Library("agspeed_graph", "DEF")
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
STOCK_DECOMPOSITIONS: list[str] = []


def define(schema: str, eager: Callable[..., Any] | None, fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Defines an op in `torch.ops.agspeed_graph`. `eager` is for a graph without kernels and routines.

    It is None for an op that `csrc/` implements.
    """
    name = schema.partition("(")[0]
    GRAPH_OPS.define(schema, tags=tags)
    if eager:
        GRAPH_OPS.impl(name, eager, "CompositeExplicitAutograd")
    torch.library.register_fake(f"agspeed_graph::{name}", fake, lib=GRAPH_OPS)
    return getattr(torch.ops.agspeed_graph, name).default


def differentiate(op: Any, backward: Callable[..., Any], save: Callable[..., Any]) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=GRAPH_OPS)


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Tracing is the slow part of start-up, so most composite ops stay whole and are lowered directly.

    An op is decomposed if the partitioner should see inside it. The rule may return NotImplemented.
    """

    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def decompose_as_torch_does(names: str) -> None:
    """Uses torch's own decompositions, for ops that are too rare to deserve a lowering rule."""
    STOCK_DECOMPOSITIONS.extend(names.split())


class _Replacement(NamedTuple):
    function: Callable[..., Any]
    suits: Callable[[Tensor], bool]
    corrects_torch: bool


REPLACEMENTS: dict[Any, _Replacement] = {}


def replaces(
    target: Any, where: Callable[[Tensor], bool] = lambda _: True, *, corrects_torch: bool = False
) -> Callable[[Function], Function]:
    """AOTAutograd traces through the function in the target's place, if `where` holds for all its tensors.

    The function takes torch's arguments, and leaves to torch what it does not cover. It `corrects_torch` if
    torch's decomposition of the target differs from eager. Then it must have a second derivative.
    Another library's op is given by its name, as `namespace.op`, since it may never be defined.
    """

    def register(function: Function) -> Function:
        REPLACEMENTS[target] = _Replacement(function, where, corrects_torch)
        return function

    return register


def replace_within(callers: Iterable[Any], target: Any) -> None:
    """Extends the target's replacement to functions in torch.nn.functional that Dynamo does not look into."""
    replacement = REPLACEMENTS[target]
    for caller in callers:
        names = {**vars(F), target.__name__: replacement.function}
        copy = types.FunctionType(caller.__code__, names, argdefs=caller.__defaults__)
        copy.__module__, copy.__kwdefaults__ = replacement.function.__module__, caller.__kwdefaults__
        # fx prints the copy by name, and then looks for it there.
        names[caller.__name__] = replacement.function.__globals__[caller.__name__] = copy
        REPLACEMENTS[caller] = replacement._replace(function=copy)


def replace_ops(module: fx.GraphModule, only_corrections: bool = False) -> None:
    """Rewrites a Dynamo graph in place, checkpointed blocks included."""
    for part in _torch.graphs_in(module):
        nodes = list(filter(is_corrected if only_corrections else is_replaced, part.graph.nodes))
        for node in nodes:
            node.target = REPLACEMENTS[_key_of(node)].function
        if nodes:
            part.recompile()


def is_corrected(node: fx.Node) -> bool:
    """Whether torch's own trace of it would differ from eager."""
    return is_replaced(node) and REPLACEMENTS[_key_of(node)].corrects_torch


def _key_of(node: fx.Node) -> Any:
    return node.target if node.target in REPLACEMENTS else str(node.target).removesuffix(".default")


def is_replaced(node: fx.Node) -> bool:
    if node.op != "call_function" or _key_of(node) not in REPLACEMENTS:
        return False
    suits = REPLACEMENTS[_key_of(node)].suits
    examples = [source.meta.get("example_value") for source in node.all_input_nodes]
    tensors: list[Any] = [example for example in examples if example is None or isinstance(example, Tensor)]
    return all(_torch.is_plain_example(tensor) and suits(tensor) for tensor in tensors)


# What several families' rules are written with


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def along_channels(vector: Tensor, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - 2))


def is_on_a_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def is_narrow_on_a_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is not torch.float64
