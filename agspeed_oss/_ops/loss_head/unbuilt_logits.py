"""Joins a linear layer and its cross-entropy in a Dynamo graph, where nothing else reads the logits.

Logits that are returned have to be built. `built_logits` deals with those.
"""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from agspeed_oss import _torch
from agspeed_oss._compiler.target import target_of

from .gpu import ChunkedLossHead
from .op import loss_head

WORTH_JOINING_FROM = 48 << 20  # bytes of logits

_KEEP_ROWS = ("view", "reshape", "flatten", "contiguous", "float", "to", torch.reshape, torch.flatten)
_PLAIN_LOSS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


def join_loss_heads(module: fx.GraphModule) -> None:
    if sum(map(_join, module.graph.find_nodes(op="call_function", target=F.cross_entropy))):
        module.recompile()


def _join(loss: fx.Node) -> bool:
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    path = _path_to(given["input"])
    if not (path and _is_plain(loss, given) and _only_labels_are_touched(path, loss)):
        return False
    linear, logits = path[0], _example(path[0])
    if linear.kwargs or _torch.example_size_of(logits.numel()) * logits.element_size() < WORTH_JOINING_FROM:
        return False
    slices = [node.args[1] for node in path if node.target is operator.getitem]
    settings = given["ignore_index"], given["reduction"] == "mean", logits.dtype
    loss.target = linear_cross_entropy
    loss.args, loss.kwargs = (given["target"], slices, *settings, *linear.args), {}
    for node in reversed(path):
        loss.graph.erase_node(node)
    return True


def linear_cross_entropy(
    labels: Tensor,
    slices: list[Any],
    ignored: int,
    mean: bool,
    dtype: torch.dtype,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """Takes the place of the layer and its loss in the graph. AOTAutograd traces through it."""
    for index in slices:
        hidden = hidden[index]
    hidden = hidden.reshape(-1, weight.shape[1])
    operands = [None if x is None else x.to(dtype) for x in (hidden, weight, bias)]
    if not target_of(hidden.device).is_host:
        return ChunkedLossHead.apply(*operands, labels, ignored, mean)
    wanted = [x is not None and x.requires_grad for x in operands]
    return loss_head(*operands, labels, ignored, mean, wanted)[0]


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_plain(loss: fx.Node, given: dict[str, Any]) -> bool:
    result, scores, labels = map(_example, (loss, given["input"], given["target"]))
    return (
        all(_torch.is_plain_example(each) for each in (result, scores, labels))
        and all(given[name] == value for name, value in _PLAIN_LOSS.items())
        and given["reduction"] in ("mean", "sum")
        and type(given["ignore_index"]) is int
        and (result.dtype, result.requires_grad) == (torch.float32, True)
        and (scores.dim(), labels.dim(), labels.dtype) == (2, 1, torch.int64)
    )


def _path_to(scores: fx.Node) -> list[fx.Node]:
    """Returns a linear layer, slices of whole rows, and then reshapes and widenings, or else nothing."""
    path = [scores]
    while path[0].target in _KEEP_ROWS and path[0].args:
        path.insert(0, path[0].args[0])  # type: ignore[arg-type]
    while path[0].target is operator.getitem and _takes_whole_rows(*path[0].args):
        path.insert(0, path[0].args[0])  # type: ignore[arg-type]
    linear = path[0]
    if linear.target is not F.linear or len(linear.args) < 2:
        return []
    operands, logits = [*map(_example, linear.all_input_nodes)], _example(linear)
    weight, bias, *_ = *map(_example, linear.args[1:]), None
    is_covered = (
        all(_torch.is_plain_example(each) for each in (*operands, *map(_example, path)))
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
        and logits.dtype in (torch.float32, torch.bfloat16)  # fp16 gradients need the scale of the loss first
        and type(logits.shape[-1]) is int
        and all(len(node.users) == 1 and _keeps_classes(_example(node), logits) for node in path)
    )
    return path if is_covered else []


def _keeps_classes(later: Tensor, logits: Tensor) -> bool:
    classes = later.shape[-1] if later.dim() else None
    is_same = type(classes) is int and classes == logits.shape[-1]
    return is_same and later.dtype in (logits.dtype, torch.float32)


def _takes_whole_rows(source: Any, index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    slices = [part for part in parts if part is not ...]
    are_slices = all(isinstance(part, slice) for part in slices)
    if not (isinstance(_example(source), Tensor) and are_slices):
        return False
    ends_at_classes = ... in parts[:-1] or len(slices) == _example(source).dim()
    return not (slices and ends_at_classes and slices[-1] != slice(None))


def _only_labels_are_touched(path: list[fx.Node], loss: fx.Node) -> bool:
    """The layer now runs where the loss did, so nothing between them may change its operands or a mode."""
    node = path[0]
    while (node := node.next) is not loss:
        values = [_example(each) for each in (node, *node.all_input_nodes)]
        is_whole = (
            isinstance(value, torch.SymInt | torch.Size)
            or (isinstance(value, Tensor) and not value.is_floating_point())
            for value in values
        )
        if node not in path and not all(is_whole):
            return False
    return True
