"""Makes RNG ops give eager's numbers: ATen draws them, into tensors that are laid out as eager's are.

Which element gets which number depends on the layout, and so does ATen's method. Tracing turns an op such as
`x.normal_()` into a functional twin that draws into a copy of `x`, and these rules restore the layout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

from .dropout import mask_like
from .registry import decomposes, define

aten = torch.ops.aten

RANDOM = torch.Tag.nondeterministic_seeded

_IN_PLACE = {
    aten.bernoulli.p: aten.bernoulli_.float,
    aten.bernoulli.Tensor: aten.bernoulli_.Tensor,
    aten.normal_functional.default: aten.normal_.default,
    **{
        getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
        for name, overloads in {
            "random": ("default", "from", "to"),
            **dict.fromkeys(("cauchy", "exponential", "geometric", "log_normal", "uniform"), ("default",)),
        }.items()
        for overload in overloads
    },
}

leave_to_the_library(*_IN_PLACE, aten.rand, aten.rand_like, aten.randn, aten.randn_like)


def is_rng_op(node: Node) -> bool:
    """Whether it moves a generator. ATen also tags attention that drops nothing, and attention's backward."""
    if _torch.is_rng_wrapper(node.target):
        return node.target.__name__ == "run_and_save_rng_state"  # type: ignore[union-attr]
    if RANDOM not in getattr(node.target, "tags", ()) or "backward" in str(node.target):
        return False
    names = (argument.name for argument in _torch.schema_of(node.target).arguments)
    given: dict[str, Any] = dict.fromkeys(names, 0) | node.kwargs
    given.update(zip(given, node.args, strict=False))
    return given.get("dropout_p") != 0


def make_bernoulli_contiguous(module: GraphModule) -> None:
    """`torch.bernoulli(x, p)` ignores the layout of `x`, yet is traced just like `x.bernoulli_(p)`."""
    for part in _torch.graphs_in(module):
        for node in part.graph.nodes:
            if node.target in (torch.bernoulli, "bernoulli") and node.op.startswith("call"):
                source = node.all_input_nodes[0]
                with part.graph.inserting_before(node):
                    dense = part.graph.call_method("contiguous", (source,))
                dense.meta.update(source.meta)
                node.replace_input_with(source, dense)
                part.recompile()


def _draw_with_strides(in_place: Any, like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    drawn = in_place(like.new_empty_strided(like.shape, like.stride()), *args, **kwargs)
    return torch.empty_like(like).copy_(drawn)


def _keeping_layout(op: Any, strided: Callable[..., Tensor], like: Tensor, *args: Any, **kwargs: Any) -> Any:
    if op is aten.bernoulli.p and like.is_cpu and _is_dense(like) and kwargs.get("generator") is None:
        (probability,) = args or (kwargs.get("p", 0.5),)
        if isinstance(probability, float) and 0 <= probability <= 1:
            return mask_like(like, probability).to(like.dtype)
    return NotImplemented if like.is_contiguous() else strided(like, *args, **kwargs)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or torch.empty_like(tensor).stride() == tensor.stride()


for _op, _in_place in _IN_PLACE.items():
    _parameters = str(_torch.schema_of(_op)).partition("(")[2]
    _strided = define(
        f"strided_{_op.__name__.replace('.', '_')}({_parameters}",
        partial(_draw_with_strides, _in_place),
        lambda like, *_, **__: torch.empty_like(like),
        RANDOM,
    )
    leave_to_the_library(_strided)
    decomposes(_op)(partial(_keeping_layout, _op, _strided))
