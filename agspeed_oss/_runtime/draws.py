"""The random numbers of a compiled forward, for an eager run of the same graph that must draw the same."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.target import TARGETS, private_draws, target_of
from agspeed_oss._ops.draws import FROM_SEEDS
from agspeed_oss._ops.dropout import RANDOM, dropout_from, seeds

aten = torch.ops.aten


class OtherDraws(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "a second derivative needs the random numbers of the forward pass, and this graph's cannot be "
            "repeated. Call agspeed_oss.restore(model) before the forward pass that is differentiated twice"
        )


def draws_in(forward: GraphModule) -> list[Node]:
    """The nodes that hold what it draws, in order."""
    return [node for node in forward.graph.nodes if _random_op(node)]


def returning_draws(forward: GraphModule) -> GraphModule:
    """A copy with these as its last outputs."""
    module = _torch.module_of(forward, copy.deepcopy(forward.graph))
    output = module.graph.output_node()
    output.args = ((*output.args[0], *draws_in(module)),)  # type: ignore[misc]
    return module


class Draws:
    def __init__(self, forward: GraphModule) -> None:
        self.nodes = draws_in(forward)
        # Attention and RReLU have several results, which `draws_in` leaves out.
        ops = (node.target for node in forward.graph.nodes)
        self._has_random_ops = any(
            RANDOM in getattr(op, "tags", ()) or _torch.replays_draws(op) for op in ops
        )
        self._may_draw = self._has_random_ops or _torch.has_opaque_ops(forward)
        values = (node.meta.get("val") for node in forward.graph.nodes)
        self._devices = {v.device for v in values if isinstance(v, Tensor) and v.device.type in TARGETS}

    @contextlib.contextmanager
    def repeated(self, values: Sequence[Tensor]) -> Iterator[None]:
        """Within this block, eager's random ops give these values of `nodes`. No generator moves."""
        if not self._may_draw:
            yield
            return
        with private_draws(self._devices):
            before = self._generator_states()
            with self._given_out(values) if self._has_random_ops else contextlib.nullcontext():
                yield
            if not all(map(torch.equal, before, self._generator_states())):  # a custom op has drawn
                raise OtherDraws

    def _generator_states(self) -> list[Tensor]:
        return [target_of(device).generator_state(device) for device in self._devices]

    @contextlib.contextmanager
    def _given_out(self, values: Sequence[Tensor]) -> Iterator[None]:
        drawn = [(_random_op(node), value) for node, value in zip(self.nodes, values, strict=True)]
        seeds_on = {value.device: deque(value) for op, value in drawn if op is seeds}
        others = deque((op, value) for op, value in drawn if op is not seeds)

        def next_seed(like: Tensor) -> Tensor:
            if not seeds_on.get(like.device):
                raise OtherDraws
            return seeds_on[like.device].popleft()

        def draw(op: Any, *args: Any, **kwargs: Any) -> Any:
            if op is aten.native_dropout.default:
                x, probability, train = args
                if train is False or not 0 < probability < 1:
                    with private_draws(self._devices):
                        return op(*args)
                return dropout_from(next_seed(x), x, probability)
            if (
                op in FROM_SEEDS
                and (ours := FROM_SEEDS[op](next_seed, *args, **kwargs)) is not NotImplemented
            ):
                return ours
            with private_draws(self._devices):
                result = op(*args, **kwargs)
            traced, value = others.popleft() if others else (None, None)
            if (
                value is None
                or _family(traced) != _family(op)
                or value.shape != getattr(result, "shape", None)
            ):
                raise OtherDraws
            return result.copy_(value)

        with _torch.draws_made_by(draw):
            yield
        if others or any(seeds_on.values()):
            raise OtherDraws


def _random_op(node: Node) -> Any:
    """None unless the node is a random op's only result."""
    op: Any = node.target
    if op is operator.getitem and _torch.replays_draws((maker := node.all_input_nodes[0]).target):
        # In a checkpoint. The other result is the generator's state.
        op = maker.args[0] if node.args[1] == 1 else None
    return op if RANDOM in getattr(op, "tags", ()) and isinstance(node.meta.get("val"), Tensor) else None


def _family(op: Any) -> str:
    """Tracing makes `normal_functional` of `normal_`."""
    return op.overloadpacket.__name__.removesuffix("_functional").strip("_")
