"""Finds a model's repeated blocks, which are the members of its outermost lists of modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

LARGE_LAYER = 64 << 20  # bytes


def blocks_of(model: nn.Module) -> list[str]:
    """Returns the blocks' names. A module that shares a weight with another part of the model is no block."""
    uses = uses_of_weights(model)
    return [
        name
        for name, member in _members(model, "")
        if (own := uses_of_weights(member)) and all(uses[weight] == count for weight, count in own.items())
    ]


def shard_units(model: nn.Module) -> list[str]:
    """Names the blocks that FSDP wraps. Each becomes a graph, where a lone layer has nothing to fuse with."""
    members = {name: model.get_submodule(name) for name in blocks_of(model)}
    return [
        name
        for name, member in members.items()
        if any(True for _ in member.children()) or sum(p.nbytes for p in member.parameters()) >= LARGE_LAYER
    ]


def is_within(name: str, part: str) -> bool:
    return not part or f"{name}.".startswith(f"{part}.")


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def uses_of_weights(module: nn.Module) -> Counter[Tensor]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    is_list = _is_list(module) or (not prefix and isinstance(module, nn.Sequential))
    for name, child in module.named_children():
        if is_list and not _holds_blocks(child):
            yield joined(prefix, name), child
        else:
            yield from _members(child, joined(prefix, name))


def _is_list(module: nn.Module) -> bool:
    """A Sequential of one linear layer, such as a head, repeats nothing."""
    if isinstance(module, nn.Sequential | nn.ModuleDict):
        kinds = Counter(type(child) for child in module.children() if any(True for _ in child.parameters()))
        return max(kinds.values(), default=0) > 1
    return isinstance(module, nn.ModuleList)


def _holds_blocks(member: nn.Module) -> bool:
    if isinstance(member, nn.Sequential):
        return _is_list(member) and all(any(True for _ in child.children()) for child in member)
    return isinstance(member, nn.ModuleList | nn.ModuleDict)
