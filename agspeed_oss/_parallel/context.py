"""Context parallelism: splits the sequence across ranks in each block, with an all-to-all around attention.

Every collective here has its exact adjoint for a gradient. So the ranks' gradients average to the true one,
as they do under data parallelism. The proof runs these same wrappers, with nodes in the place of collectives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import Partial, Shard
from torch.overrides import TorchFunctionMode

from agspeed_oss._torch.compat.distributed import all_to_all, map_tensors, tensors_in

from .analysis.graph import Graph, Node, values_in
from .analysis.members import Path
from .analysis.proof import WHOLE, Cut, Proof, Redistribute, Unproven, Whole, follow
from .analysis.units import Assignment, Assignments, Gathering, Unit
from .blocks import is_within
from .rng import OnRngStream, RngFork
from .tensor.linear import made_whole

TOKENS = 1  # a hidden state is [batch, tokens, ...]
HEADS, POSITIONS = 1, 2  # attention's operands are [batch, heads, positions, features]
ATTENTION = "scaled_dot_product_attention"


class Collectives:
    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self.ranks, self._rank, self._mesh = mesh.size(), mesh.get_local_rank(), mesh
        self.fork = RngFork(self._rank, device)

    def own(self, x: Tensor, dim: int) -> Tensor:
        """Returns this rank's part as a copy, so that backward does not keep the whole."""
        _require_divisible(x.shape[dim], self.ranks)
        size = x.shape[dim] // self.ranks
        return x.narrow(dim, size * self._rank, size).clone(memory_format=torch.contiguous_format)

    def gathered(self, x: Tensor, dim: int) -> Tensor:
        return made_whole(x, Shard(dim), self._mesh, grad_placements=[Partial()])

    def exchanged(self, x: Tensor, split: int, join: int) -> Tensor:
        by_rank = x.unflatten(split, (self.ranks, -1)).movedim(split, 0)
        return all_to_all(by_rank, self._mesh).movedim(0, join).flatten(join, join + 1)

    def require_whole(self, x: Tensor) -> None:
        """Only the proof has anything to check."""


class _Declared(Collectives):
    """Adds nodes to a graph in the place of collectives. A run on the whole sequence has one rank."""

    def __init__(self, graph: Graph, ranks: int) -> None:
        self.ranks, self._declare = ranks, graph.declare

    def own(self, x: Tensor, dim: int) -> Tensor:
        return self._moved(x, None, dim)

    def gathered(self, x: Tensor, dim: int) -> Tensor:
        return self._moved(x, dim, None)

    def exchanged(self, x: Tensor, split: int, join: int) -> Tensor:
        return self._moved(x, join, split)

    def require_whole(self, x: Tensor) -> None:
        self._moved(x, None, None)

    def _moved(self, x: Tensor, source: int | None, target: int | None) -> Tensor:
        shape = [
            n * self.ranks if d == source else n // self.ranks if d == target else n
            for d, n in enumerate(x.shape)
        ]
        ends = (WHOLE if dim is None else Cut(dim) for dim in (source, target))
        return self._declare(Redistribute(next(ends), next(ends), "a collective"), x, shape)


@dataclass(frozen=True)
class SequenceSplit:
    """Says how a block runs on a part of the sequence."""

    attending: tuple[str, ...]  # the modules that call attention
    whole_for: tuple[str, ...] = ()  # children that need all of it. With none, attention exchanges parts.
    cuts: tuple[tuple[Any, int, int], ...] = ()  # an argument's position or name, one of its tensors, a dim
    gathered: tuple[tuple[Path, int], ...] = ()
    own_rng: bool = False  # it draws masks over its own tokens
    takes_part: bool = False  # the block before it hands over a part, not the whole
    reason: str = field(default="", compare=False)  # why the first of `whole_for` needs the sequence

    def assignments(self, block: nn.Module, collectives: Collectives) -> Iterator[Assignment]:
        yield from self.inside(block, collectives)
        forward = Gathering(block, self.gathered, collectives.gathered).forward
        forward = _OnOwnTokens(forward, self, collectives).forward
        yield (
            block,
            "forward",
            OnRngStream(forward, collectives.fork, True).forward if self.own_rng else forward,
        )

    def inside(self, block: nn.Module, collectives: Collectives) -> Iterator[Assignment]:
        for name in self.attending:
            module = block.get_submodule(name)
            has_all_tokens = any(is_within(name, child) for child in self.whole_for)
            yield module, "forward", _Attending(module.forward, collectives, has_all_tokens).forward
        for child in map(block.get_submodule, self.whole_for):
            forward = _OnAllTokens(child.forward, collectives).forward
            if self.own_rng:
                forward = OnRngStream(forward, collectives.fork, False).forward
            yield child, "forward", forward
        yield block, "forward", partial(_without_fast_paths, block.forward)


def has_a_sequence(arguments: Sequence[Tensor]) -> bool:
    return bool(arguments) and arguments[0].dim() >= 3 and arguments[0].is_floating_point()


def chained(split: SequenceSplit, following: SequenceSplit) -> tuple[SequenceSplit, SequenceSplit]:
    """Between two blocks of which one only hands its result to the other, the sequence stays split."""
    stored = tuple((path, dim) for path, dim in split.gathered if path[0] != "output")
    if [dim for path, dim in split.gathered if path[0] == "output"] != [TOKENS]:
        return split, following
    return replace(split, gathered=stored), replace(following, takes_part=True)


def find_split(unit: Unit, ranks: int) -> SequenceSplit:
    """Gives the whole sequence to one child after another, until the proof holds or the block fails it."""
    _require_divisible(tensors_in(unit.arguments)[0].shape[TOKENS], ranks)
    plain = unit.trace(partial(_prepare, SequenceSplit(()), 1))
    attending = dict.fromkeys((node.scope or ("",))[-1] for node in plain.nodes if node.name == ATTENTION)
    split = SequenceSplit(tuple(attending))
    while True:
        try:
            return _proven(unit, split, ranks)
        except Unproven as failure:
            if not failure.scope or failure.scope[0] in split.whole_for:
                raise
            whole_for = (*split.whole_for, failure.scope[0])
            split = replace(split, whole_for=whole_for, reason=split.reason or str(failure))


def _prepare(split: SequenceSplit, ranks: int, block: nn.Module, graph: Graph) -> None:
    Assignments().add(split.inside(block, _Declared(graph, ranks)))


def _proven(unit: Unit, split: SequenceSplit, ranks: int) -> SequenceSplit:
    def is_on_a_part(node: Node) -> bool:
        return not node.scope or node.scope[0] not in split.whole_for

    whole = unit.trace(partial(_prepare, split, 1))
    if read := next(filter(is_on_a_part, whole.data_dependent), None):
        raise Unproven(f"{read} depends on the values of a tensor", read.scope)
    if whole.failure:
        raise Unproven(whole.failure, tuple(whole.scope))
    args, kwargs = whole.arguments
    arguments = (*enumerate(args), *kwargs.items())
    inputs = {(key, n): x for key, each in arguments for n, x in enumerate(values_in(each))}
    hidden = next(iter(inputs.values()))
    followed = follow(whole, hidden, Cut(TOKENS))
    given = {
        x: cut
        for x in inputs.values()
        if (cut := followed.get(x)) and cut.runs == 1 and x.shape[cut.dim] == hidden.shape[TOKENS]
    }
    cuts = tuple((*place, given[x].dim) for place, x in inputs.items() if x in given)
    args, kwargs = unit.arguments
    parts = _with_cuts(args, kwargs, cuts, lambda x, dim: x.narrow(dim, 0, x.shape[dim] // ranks))
    proof = Proof(whole, unit.trace(partial(_prepare, split, ranks), parts), given, ranks)
    for node in whole.nodes:
        if isinstance(node.op, Redistribute):
            proof.require(node.results[0], node.name, Whole, Cut)
    random_ops = {node: placement for node, placement in proof.random_ops.items() if is_on_a_part(node)}
    has_masks = any(placement != WHOLE for placement in random_ops.values())
    for node, placement in random_ops.items():
        if has_masks and placement == WHOLE:
            reason = f"{node} needs the same numbers on all ranks, beside a mask that needs others"
            raise Unproven(reason, node.scope)
    for path, _ in proof.left_behind():
        if path[0] == "arguments" and any(path[2] == key for key, *_ in cuts):
            raise Unproven(f"{unit.name} adds to an argument that is cut")
    return replace(split, cuts=cuts, gathered=unit.parts_left_behind(proof), own_rng=has_masks)


def _require_divisible(tokens: int, ranks: int) -> None:
    if tokens % ranks:
        raise ValueError(f"context={ranks} does not divide the sequence of {tokens} tokens")


def _with_cuts(
    args: Any, kwargs: Any, cuts: Sequence[tuple[Any, int, int]], own: Callable[[Tensor, int], Tensor]
) -> tuple[Any, Any]:
    """Replaces the cut arguments by their parts. A tensor that is passed twice stays one tensor."""
    made: list[tuple[Tensor, Tensor]] = []
    for key, number, dim in cuts:
        for x in tensors_in(args[key] if isinstance(key, int) else kwargs.get(key))[number : number + 1]:
            if not any(x is whole for whole, _ in made):
                made.append((x, own(x, dim)))

    return _replaced(args, kwargs, made)


def _replaced(args: Any, kwargs: Any, made: Sequence[tuple[Tensor, Tensor]]) -> tuple[Any, Any]:
    """Swaps tensors in arguments. One that holds none stays the same object: it may be a list to fill."""

    def new(x: Tensor) -> Tensor:
        for old, its_new in made:
            if x is old:
                return its_new
        return x

    def replaced(argument: Any) -> Any:
        has_any = any(new(x) is not x for x in tensors_in(argument))
        return map_tensors(new, argument) if has_any else argument

    return tuple(replaced(each) for each in args), {name: replaced(each) for name, each in kwargs.items()}


class _OnOwnTokens:
    """Wraps a block's forward, which takes the whole sequence unless the previous block hands over a part."""

    def __init__(self, forward: Callable[..., Any], split: SequenceSplit, collectives: Collectives) -> None:
        self._forward, self._split, self._collectives = forward, split, collectives

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        split, collectives, hidden = self._split, self._collectives, tensors_in((args, kwargs))[0]

        def own(x: Tensor, dim: int) -> Tensor:
            return x if split.takes_part and x is hidden else collectives.own(x, dim)

        args, kwargs = _with_cuts(args, kwargs, split.cuts, own)
        return self._forward(*args, **kwargs)


class _OnAllTokens:
    """Gives the whole sequence to a child that mixes tokens by other means, or counts positions itself."""

    def __init__(self, forward: Callable[..., Any], collectives: Collectives) -> None:
        self._forward, self._collectives = forward, collectives

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        collectives, part = self._collectives, tensors_in((args, kwargs))[0]
        whole = collectives.gathered(part, TOKENS)
        args, kwargs = _replaced(args, kwargs, [(part, whole)])
        for x in tensors_in((args, kwargs)):
            collectives.require_whole(x)
        output = self._forward(*args, **kwargs)

        def own(x: Tensor) -> Tensor:
            has_tokens = x.dim() == whole.dim() and x.shape[: TOKENS + 1] == whole.shape[: TOKENS + 1]
            return collectives.own(x, TOKENS) if has_tokens else x

        return map_tensors(own, output)


class _WithoutFastPaths(TorchFunctionMode):
    """Does nothing, but without a mode torch's own layers may run as one fused op and call no child."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def _without_fast_paths(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _WithoutFastPaths():
        return forward(*args, **kwargs)


class _Attending:
    """Wraps a forward that calls attention, so that a checkpoint around it repeats the exchange too."""

    def __init__(self, forward: Callable[..., Any], collectives: Collectives, has_all_tokens: bool) -> None:
        self._forward, self._collectives, self._has_all_tokens = forward, collectives, has_all_tokens

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with _AttentionByHeads(self._collectives, self._has_all_tokens):
            return self._forward(*args, **kwargs)


class _AttentionByHeads(TorchFunctionMode):
    """Each rank attends over the whole sequence, with its share of the heads."""

    def __init__(self, collectives: Collectives, has_all_tokens: bool) -> None:
        super().__init__()
        self._collectives, self._has_all_tokens = collectives, has_all_tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        collectives, operands = self._collectives, [query, key, value]
        if self._has_all_tokens and (dropout_p or query.dim() != 4):  # here all ranks draw the same numbers
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)
        if attn_mask is not None and attn_mask.dim() >= 3 and attn_mask.shape[-3] > 1:
            attn_mask = collectives.own(attn_mask, attn_mask.dim() - 3)
        if self._has_all_tokens:
            query, key, value = (collectives.own(x, HEADS) for x in operands)
        else:
            query, key, value = (collectives.exchanged(x, HEADS, POSITIONS) for x in operands)
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)
        if self._has_all_tokens:
            return collectives.gathered(mixed, HEADS)
        return collectives.exchanged(mixed, POSITIONS, HEADS)


class WithAveragedGradient(torch.autograd.Function):
    """Averages the ranks' gradients of an input to the model, which neither DDP nor FSDP does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.group = mesh.get_group()
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        dist.all_reduce(total := gradient.contiguous() / ctx.group.size(), group=ctx.group)
        return total, None
