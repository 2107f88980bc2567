"""Finds the attributes in which a module keeps its number of attention heads."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import nn

_NAME = re.compile(r"(n|num)_?(\w+_)?heads?(_kv)?|heads|n_?h|h")


def head_attributes(holder: object) -> dict[str, int]:
    return {name: n for name, n in vars(holder).items() if type(n) is int and _NAME.fullmatch(name)}


def declared_heads(block: nn.Module) -> list[int]:
    """Also looks in `config`, for transformers. It skips short names such as `h`, which may mean anything."""
    holders = [each for module in block.modules() for each in (module, getattr(module, "config", None))]
    found = (head_attributes(holder) for holder in holders if hasattr(holder, "__dict__"))
    return [count for attributes in found for name, count in attributes.items() if "head" in name]


def require_divisible(heads: Iterable[int], block: str, tensor: int, context: int) -> None:
    for count in heads:
        if count % (tensor * context):
            degrees = [f"{name}={n}" for name, n in (("tensor", tensor), ("context", context)) if n > 1]
            raise ValueError(
                f"{' x '.join(degrees)} does not divide the {count} attention heads of {block or 'the model'}"
            )
