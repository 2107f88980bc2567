"""Autotunes attention's back end, where a device has several.

Torch picks one by an order of priority while a graph is traced, and autograd then takes that one's backward.
So the choice is an order for the whole trace, made before it on made-up operands. The key of a stored trace
covers the order.
"""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from agspeed_oss import _torch
from agspeed_oss._compiler.target import Context, target_of
from agspeed_oss._runtime.agreement import SLACK, largest_error, sample
from agspeed_oss._runtime.dry_run import dry_run, made_up
from agspeed_oss._torch.aot.tracing import attention_backends

from .autotuner import Autotuner, Times

log = logging.getLogger(__name__)

DEFAULT = "torch's choice"
WORTH_AUTOTUNING_FROM = 1 << 22  # scores in a graph; fewer take no longer than their launches
ROUNDS = 5

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_KNOWN_MODULES = ("torch.", "_operator.", "builtins.", "math.", "agspeed_oss.")


class _Operand(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Attention(NamedTuple):
    """One call, at the traced sizes."""

    arguments: tuple[tuple[str, Any], ...]
    scores: int
    is_dynamic: bool
    device: torch.device


def fastest_attention(module: GraphModule, autotuner: Autotuner) -> Context:
    """Returns the context in which to trace a Dynamo graph."""
    calls = _calls_in(module)
    devices = {call.device for call in calls}
    is_large = sum(call.scores for call in calls.elements()) >= WORTH_AUTOTUNING_FROM
    # `sdpa_kernel` leaves on only the back ends that the user names.
    is_open = {*attention_backends()} == {*SDPBackend.__members__.values()} - {SDPBackend.ERROR}
    if len(devices) != 1 or not (is_large and is_open):
        return contextlib.nullcontext()
    (device,) = devices
    ours = target_of(device).attention_backends(device, any(call.is_dynamic for call in calls))
    if not ours:
        return contextlib.nullcontext()
    allowed = attention_backends(with_priority=True)
    orders: dict[str, Callable[[], Context]] = {DEFAULT: contextlib.nullcontext}
    orders |= {
        name: partial(sdpa_kernel, [first, *allowed], set_priority=True) for name, first in ours.items()
    }
    measure = partial(_measure, calls, orders, autotuner)
    return orders[autotuner.choose("attention", [*calls.items(), allowed], device, orders, measure).winner]()


def _calls_in(module: GraphModule) -> Counter[_Attention]:
    """Returns none unless it can vouch for all, since the order holds for every one."""
    nodes = [*_torch.nodes_in(module)]
    found = [_described(node) for node in nodes if node.target is F.scaled_dot_product_attention]
    if not found or None in found or any(map(_may_hide_attention, nodes)):
        return Counter()
    return Counter(filter(None, found))


def _may_hide_attention(node: Node) -> bool:
    """Whether it may call attention, as a user's function may, or is the user's own `sdpa_kernel`."""
    if node.op != "call_function" or node.target is F.scaled_dot_product_attention:
        return node.op == "call_module"
    name = f"{getattr(node.target, '__module__', None)}.{getattr(node.target, '__name__', None)}"
    is_users_op = name.startswith("torch._ops.") and not name.startswith("torch._ops.aten.")
    return "attention" in name or is_users_op or not name.startswith(_KNOWN_MODULES)


def _described(node: Node) -> _Attention | None:
    """With dropout, each back end would draw another mask from the same generator."""
    given: Any = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
    examples: Any = map_arg(given, lambda source: source.meta.get("example_value"))
    result: Any = node.meta.get("example_value")
    tensors = {name: x for name, x in examples.items() if _torch.is_plain_example(x)}
    settings = {name: x for name, x in given.items() if name not in tensors}
    is_covered = (
        _torch.is_plain_example(result)
        and result.dtype in (torch.float16, torch.bfloat16)  # only one back end has fp32
        and all(isinstance(each, bool | int | float | None) for each in settings.values())
        and not settings.get("dropout_p")
        and tensors.keys() <= {*_PARAMETERS[:4]}
        and all(x.dim() for x in tensors.values())
    )
    if not is_covered:
        return None

    def operand(x: Tensor) -> _Operand:
        sizes, strides = (tuple(map(_torch.example_size_of, each)) for each in (x.shape, x.stride()))
        dtype = result.dtype if x.is_floating_point() else x.dtype  # as autocast would make it
        return _Operand(sizes, strides, dtype, x.requires_grad and result.requires_grad)

    operands = {name: operand(x) for name, x in tensors.items()}
    scores = torch.Size(operands["query"].sizes[:-1]).numel() * operands["key"].sizes[-2]
    is_dynamic = any(_torch.is_symbolic(n) for x in tensors.values() for n in (*x.shape, *x.stride()))
    return _Attention((*operands.items(), *settings.items()), scores, is_dynamic, result.device)


def _measure(
    calls: Counter[_Attention], orders: dict[str, Callable[[], Context]], autotuner: Autotuner
) -> Times:
    """Times forward and backward together. A candidate must give the default's values and strides."""
    totals = dict.fromkeys(orders, 0.0)
    for call, count in calls.items():
        with dry_run(call.device), _torch.autocast_disabled(), torch.enable_grad():
            seconds = _time_one(call, {name: orders[name] for name in totals}, autotuner)
        totals = {name: total + count * seconds[name] for name, total in totals.items() if name in seconds}
    return {name: totals.get(name) for name in orders}


def _time_one(
    call: _Attention, orders: dict[str, Callable[[], Context]], autotuner: Autotuner
) -> dict[str, float]:
    seconds: dict[str, float] = {}
    run = expected = None
    for name, order in orders.items():
        try:
            with order():
                run = run or _prepared(call)
                results = run()
                found = results[0].stride(), [*map(sample, results)]
                del results
                expected = expected or found
                if found[0] == expected[0] and all(map(_is_close, found[1], expected[1])):
                    seconds[name] = min(autotuner.clock(run, call.device) for _ in range(ROUNDS))
        except RuntimeError as error:
            log.debug("attention: dropped %s, which failed: %s", name, error)
            if name == DEFAULT:
                break
    return seconds


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return largest_error(found, expected) <= SLACK * torch.finfo(expected.dtype).eps


def _prepared(call: _Attention) -> Callable[[], Sequence[Tensor]]:
    """Returns a function that gives the result, and then the gradients."""
    generator, arguments = torch.Generator(call.device).manual_seed(0), dict(call.arguments)
    for name, x in call.arguments:
        if isinstance(x, _Operand):
            arguments[name] = tensor = made_up(x.sizes, x.strides, x.dtype, generator)
            if name == "attn_mask":
                _hide_rows(tensor)
            tensor.requires_grad_(x.requires_grad)
    leaves = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]
    upstream: list[Tensor] = []

    def run() -> Sequence[Tensor]:
        result = F.scaled_dot_product_attention(**arguments)
        if not upstream:
            upstream.append(made_up(result.shape, result.stride(), result.dtype, generator))
        return result.detach(), *(torch.autograd.grad(result, leaves, upstream) if leaves else ())

    return run


def _hide_rows(mask: Tensor) -> None:
    """Back ends may differ on a query that sees no key. A sample has elements of both these rows."""
    first, last = (mask[(end,) * (mask.dim() - 1)] for end in (0, -1))
    if mask.is_floating_point():
        last.fill_(torch.finfo(mask.dtype).min)
        first.fill_(-torch.inf)
    else:
        mask.fill_(True)
        first.fill_(False)
