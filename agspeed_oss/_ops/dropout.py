"""Dropout masks, as a pure function of a seed and a position."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import affine
from agspeed_oss._compiler.ir.program import Call, View
from agspeed_oss._compiler.ir.sizes import provably_at_most
from agspeed_oss._compiler.ir.values import Position, Value
from agspeed_oss._compiler.lower.layout import dense_strides
from agspeed_oss._compiler.lower.library_calls import variable_for
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import Site, lowers

from .registry import decompose_as_torch_does, decomposes, define

aten = torch.ops.aten

RANDOM = torch.Tag.nondeterministic_seeded
_SEED_LIMIT = 2**63 - 1


def scramble(counter: Any, low_key: Any, high_key: Any, wrap: Callable[[Any], Any]) -> Any:
    """32 random bits for each counter. `wrap` reduces a word modulo 2**32.

    Two rounds of the xorshift-multiply mixer "lowbias32" (Chris Wellons, public domain), keyed before each.
    """

    def mix(word: Any) -> Any:
        word = wrap((word ^ (word >> 16)) * 0x7FEB352D)
        word = wrap((word ^ (word >> 15)) * 0x846CA68B)
        return word ^ (word >> 16)

    return mix(wrap(mix(counter ^ low_key) + high_key))


def drop_threshold(probability: float) -> int:
    """An element is dropped if 31 random bits fall below this."""
    return min(round(probability * 2**31), 2**31 - 1)


def _mask_like(like: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(like, dtype=torch.bool)


def seeded_bits(like: Tensor, seed: Tensor) -> Tensor:
    def wrap(word: Tensor) -> Tensor:
        return word & 0xFFFFFFFF

    position = torch.arange(like.numel(), device=like.device).view(like.shape)
    return scramble(wrap(position), wrap(seed), wrap((seed >> 32) + (position >> 32)), wrap)


def _seeded_mask(like: Tensor, seed: Tensor, probability: float) -> Tensor:
    return _mask_like(like).copy_(seeded_bits(like, seed) >> 1 >= drop_threshold(probability))


def _seeds(count: int, device: torch.device) -> Tensor:
    return torch.randint(_SEED_LIMIT, (count,), device=device)


fresh_seed = define(
    "fresh_seed(Tensor like) -> Tensor",
    lambda like: _seeds(1, like.device)[0],
    lambda like: like.new_empty((), dtype=torch.int64),
    RANDOM,
)
# An unused dropout keeps its place, so the nth seed is the nth dropout's.
torch.fx.has_side_effect(fresh_seed)
# True where dropout keeps an element. Only the shape and layout of `like` matter.
seeded_mask = define(
    "seeded_mask(Tensor like, Tensor seed, float probability) -> Tensor", _seeded_mask, _mask_like
)
seeds = define(
    "seeds(int count, Device device) -> Tensor",
    _seeds,
    lambda count, device: torch.empty(count, dtype=torch.int64, device=device),
    RANDOM,
)

decompose_as_torch_does("native_dropout_backward")


@decomposes(aten.native_dropout.default)
def dropout(x: Tensor, probability: float, train: bool | None) -> Any:
    if train is False or not 0 < probability < 1:
        return NotImplemented
    return dropout_from(fresh_seed(x), x, probability)


def dropout_from(seed: Tensor, x: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    kept = seeded_mask(x, seed, probability)
    return x * kept * (1 / (1 - probability)), kept


def draw_seeds_together(joint: Graph) -> None:
    """Gives every dropout a seed, all drawn from torch's generator in one call.

    A mask is then a pure function: kernels can compute it in any order, and a checkpointed block recomputes
    the same one. This must precede the partitioner, which would save each mask that it saw drawn.
    """
    wanted: dict[torch.device, list[Node]] = defaultdict(list)
    for node in joint.find_nodes(op="call_function", target=fresh_seed):
        wanted[node.meta["val"].device].append(node)

    for device, nodes in wanted.items():
        drawn = _torch.insert(nodes[0], seeds, len(nodes), device)
        for number, node in enumerate(nodes):
            node.replace_all_uses_with(_torch.insert(node, aten.select.int, drawn, 0, number))
            joint.erase_node(node)


@lowers(seeds)
def _lower_seeds(site: Site, count: int, device: torch.device) -> View:
    result, args = variable_for(site.traced), (_SEED_LIMIT, [count])
    site.steps.append(
        Call(aten.randint.default, args, {"device": device}, result, site.origin, has_effects=True)
    )
    return result.whole


@lowers(seeded_mask)
def _lower_mask(site: Site, _like: View, seed: View, probability: float) -> View:
    nest = site.nest()
    return site.store(nest, (bits_in_kernel(nest, seed) >> 1).to(DType.I32) >= drop_threshold(probability))


def bits_in_kernel(nest: Nest, seed: View) -> Value:
    """A function of the seed and the element's logical position, so no layout or tiling can change it."""
    position = affine(zip(nest.coordinates, dense_strides(nest.sizes), strict=True))
    key = nest.load(seed)
    low_key, high_key = key.to(DType.U32), (key >> 32).to(DType.U32)
    if not provably_at_most(position.largest, 2**32 - 1):
        high_key = high_key + (Position(DType.I64, position) >> 32).to(DType.U32)
    return scramble(Position(DType.U32, position), low_key, high_key, wrap=lambda word: word)
