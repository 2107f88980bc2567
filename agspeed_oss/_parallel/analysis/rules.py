"""Says for each ATen op along which dimensions it works independently, in the manner of an einsum.

A rule gives each dimension of each operand and result a label. Dimensions with one label run together, and
element `i` of the results depends only on element `i` of the operands. The label None marks a dimension along
which the op mixes. An op without a rule is taken to mix along every dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .graph import RESHAPES, Node, Value, values_in

Labels = Sequence[Hashable]


class Signature(NamedTuple):
    operands: Sequence[tuple[Value, Labels]]
    first_result: Labels
    other_results: Labels | None = None  # where they differ

    def labels_of(self, node: Node, result: Value) -> Labels:
        return self.first_result if result is node.results[0] else self.other_results or self.first_result


Rule = Callable[[Node], Signature]
_RULES: dict[str, Rule] = {}

NO_REDUCTION, MEAN, SUM = range(3)  # a loss's `reduction`
ELEMENTWISE_LOSSES = [
    *(f"{kind}_loss" for kind in ("mse", "l1", "smooth_l1", "huber", "soft_margin")),
    *("kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
]
CLASS_LOSSES = ["cross_entropy_loss", "nll_loss_nd"]
# Their results do not depend on the values of their operands.
FACTORIES = [
    form.format(kind)
    for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
    for form in ("{}", "new_{}", "{}_like")
]
COPIES = ["clone", "detach", "to", "_to_copy"]


def is_known(name: str) -> bool:
    return name in _RULES or name in RESHAPES or name in FACTORIES or name in ("contiguous", "alias")


def signature_of(node: Node) -> Signature | None:
    is_pointwise = torch.Tag.pointwise in getattr(node.op, "tags", ())
    rule = _RULES.get(node.name, _pointwise if is_pointwise else None)
    return rule(node) if rule and node.results else None


def _rule(names: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split() if isinstance(names, str) else names, rule))
        return rule

    return register


def _from_the_right(value: Value, mixed: int = 0) -> list[Hashable]:
    """Labels dimensions as broadcasting aligns them. The op mixes along the last few."""
    return [*range(-len(value.shape), -mixed), *[None] * min(mixed, len(value.shape))]


def _except(value: Value, dims: Iterable[int]) -> list[Hashable]:
    mixed = {dim % max(len(value.shape), 1) for dim in dims}
    return [None if dim in mixed else dim for dim in range(len(value.shape))]


def _first_only(node: Node, labels: Labels, results: Labels | None = None) -> Signature:
    """Labels the first operand, and takes the others for weights, which mix along every dimension."""
    first, *others = node.operands
    operands = [(first, labels), *((other, [None] * len(other.shape)) for other in others)]
    return Signature(operands, labels if results is None else results)


@_rule(COPIES)
@_rule(ELEMENTWISE_LOSSES)
@_rule("""expand broadcast_tensors copy fill zero where masked_fill dropout native_dropout bernoulli uniform
    normal exponential gelu silu mish softplus hardswish hardsigmoid hardtanh leaky_relu elu log_sigmoid relu
    __and__ __or__ __iand__ __ior__ floor_divide _prelu_kernel""")
def _pointwise(node: Node) -> Signature:
    operands = node.operands[:1] if node.name in COPIES else node.operands
    return Signature([(each, _from_the_right(each)) for each in operands], _from_the_right(node.results[0]))


@_rule("""softmax _softmax log_softmax _log_softmax cumsum cumprod logcumsumexp sort topk flip roll slice
    split split_with_sizes chunk cat stack select unbind glu gather scatter scatter_add sum mean prod amax
    amin argmax argmin var std var_mean std_mean linalg_vector_norm logsumexp any all""")
def _along_dims(node: Node) -> Signature:
    dims: Any = node.arguments.get("dim", node.arguments.get("dims"))
    result, rank = node.results[0], max(len(each.shape) for each in node.operands)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    if node.name == "cat" and sum(0 not in each.shape for each in node.operands) == 1:
        dims = []  # a copy, as when a cache is empty
    if node.name == "stack":
        kept = [label for label in _except(result, dims) if label is not None]
        return Signature([(each, kept) for each in node.operands], _except(result, dims))
    labels = _except(next(each for each in node.operands if len(each.shape) == rank), dims)
    results = labels if len(result.shape) == rank else [label for label in labels if label is not None]
    # `cat` takes an empty vector beside tensors of any rank.
    return Signature([(each, labels) for each in node.operands if len(each.shape) == rank], results)


@_rule("max min")
def _extreme(node: Node) -> Signature:
    return _pointwise(node) if "other" in node.arguments else _along_dims(node)


@_rule("permute transpose t")
def _permutation(node: Node) -> Signature:
    given, rank = node.arguments, len(node.results[0].shape)
    order = [dim % rank for dim in given.get("dims", range(rank))]
    if node.name != "permute" and rank:
        first, second = given.get("dim0", 0), given.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return _first_only(node, range(rank), order)


@_rule("repeat")
def _repeat(node: Node) -> Signature:
    """Repeating a dimension of size 1 is expanding it."""
    x, counts = node.arguments["self"], node.arguments["repeats"]
    labels = [dim if counts[dim] == 1 or x.shape[dim] == 1 else None for dim in range(-len(x.shape), 0)]
    return _first_only(node, labels, [*range(-len(counts), -len(x.shape)), *labels])


@_rule("linear embedding one_hot")
def _last_dimension_made(node: Node) -> Signature:
    x, labels = node.arguments.get("indices", node.operands[0]), _except(node.results[0], [-1])
    operands = [(each, labels[: len(x.shape)] if each is x else [None] * 2) for each in node.operands]
    is_by_counts = node.arguments.get("scale_grad_by_freq")
    return Signature(operands, [None] * len(labels) if is_by_counts else labels)


@_rule("matmul mm bmm addmm baddbmm")
def _matmul(node: Node) -> Signature:
    *bias, left, right = node.operands
    if len(right.shape) == 1 or len(left.shape) == 1:
        labels = _except(left, [-1]) if len(right.shape) == 1 else [None]
        return _first_only(node, labels, labels[:-1])
    operands = [(left, _from_the_right(left, 1)), (right, [*_from_the_right(right, 2)[:-1], -1])]
    operands += [(each, _from_the_right(each)) for each in bias]
    return Signature(operands, _from_the_right(node.results[0]))


@_rule("layer_norm rms_norm")
def _norm_of_the_last(node: Node) -> Signature:
    return _first_only(node, _from_the_right(node.operands[0], len(node.arguments["normalized_shape"])))


@_rule("tril triu pixel_shuffle pixel_unshuffle")
def _of_the_last_few(node: Node) -> Signature:
    return _first_only(node, _from_the_right(node.operands[0], 2 if node.name.startswith("tri") else 3))


_SPATIAL = [
    *(f"{adaptive}{kind}_pool" for adaptive in ("", "adaptive_") for kind in ("max", "avg")),
    *(f"upsample_{kind}" for kind in ("nearest", "linear", "bilinear", "bicubic", "trilinear")),
    *("reflection_pad", "replication_pad"),
]


@_rule(f"{op}{n}d{suffix}" for op in _SPATIAL for n in (1, 2, 3) for suffix in ("", "_with_indices"))
def _spatial(node: Node) -> Signature:
    return _first_only(node, _from_the_right(node.operands[0], int(next(filter(str.isdigit, node.name)))))


@_rule("convolution group_norm")
def _by_sample(node: Node) -> Signature:
    return _first_only(node, [0, *[None] * (len(node.operands[0].shape) - 1)])


@_rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(node: Node) -> Signature:
    """An RNN's initial and final states have the batch in their second dimension."""
    if "batch_sizes" in node.arguments:
        return Signature([], [None] * 3)
    labels, of_states = _except(node.results[0], [int(node.arguments["batch_first"]), 2]), [None, 0, None]
    labels = [None if label is None else 0 for label in labels]
    operands: list[tuple[Value, Labels]] = [(node.arguments["input"], labels)]
    operands += [(state, of_states) for state in values_in(node.arguments["hx"])]
    operands += [(weight, [None] * 2) for weight in node.arguments["params"]]
    return Signature(operands, labels, of_states)


@_rule("batch_norm instance_norm")
def _norm_with_statistics(node: Node) -> Signature:
    given, x = node.arguments, node.operands[0]
    if not given.get("training", given.get("use_input_stats")):
        return _first_only(node, _except(x, [1]))
    is_by_sample = node.name == "instance_norm" and given["running_mean"] is None
    return _by_sample(node) if is_by_sample else _first_only(node, [None] * len(x.shape))


@_rule("constant_pad_nd")
def _pad(node: Node) -> Signature:
    padded = [-1 - place // 2 for place, width in enumerate(node.arguments["pad"]) if width]
    return _first_only(node, _except(node.operands[0], padded))


@_rule("index_select")
def _index_select(node: Node) -> Signature:
    x, index, dim = (node.arguments[name] for name in ("self", "index", "dim"))
    return Signature([(x, _except(x, [dim])), (index, [dim % len(x.shape)])], _except(x, []))


@_rule("index")
def _index(node: Node) -> Signature:
    """An index that counts through a dimension, as in `x[arange(len(x)), labels]`, leaves it as it is."""
    x, result, indices = node.arguments["self"], node.results[0], node.arguments["indices"]
    places = [dim for dim, index in enumerate(indices) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in values_in(indices)):
        return Signature([], [None] * len(result.shape))
    rank = max(len(indices[dim].shape) for dim in places)
    labels, operands = _except(x, places), list[tuple[Value, Labels]]()
    for dim in places:
        index = indices[dim]
        if index.is_a_range and x.shape[dim] > 1 and x.shape[dim] in index.shape:
            labels[dim] = index.shape.index(x.shape[dim]) - len(index.shape)
        else:
            operands.append((index, _from_the_right(index)))
    start = places[0] if places[-1] - places[0] < len(places) else 0
    others = [dim for dim in range(len(x.shape)) if dim not in places]
    return Signature([(x, labels), *operands], [*others[:start], *range(-rank, 0), *others[start:]])


@_rule("scaled_dot_product_attention")
def _attention(node: Node) -> Signature:
    operands: list[tuple[Value, Labels]] = [(each, _from_the_right(each, 2)) for each in node.operands]
    return Signature(operands, _from_the_right(node.results[0], 2))


@_rule(CLASS_LOSSES)
def _class_loss(node: Node) -> Signature:
    scores, target, *weight = node.operands
    labels = _except(scores, [min(1, len(scores.shape) - 1)])
    kept = [label for label in labels if label is not None]
    operands = [(scores, labels), (target, labels if target.shape == scores.shape else kept)]
    return Signature([*operands, *((each, [None]) for each in weight)], kept[: len(node.results[0].shape)])
