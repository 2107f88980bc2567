"""Runs a call's forward again in eager, for a backward pass that the compiled graph cannot serve."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from agspeed_oss import _torch
from agspeed_oss._compiler.target import TARGETS, private_draws, target_of
from agspeed_oss._ops.draws import is_a_draw
from agspeed_oss._runtime.kept_inputs import Keeper, Kept
from agspeed_oss._torch import engine


class CannotRerun(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"this backward pass needs the optimized model's forward to run again, but {cause}. "
            "Call agspeed_oss.restore(model) before that forward pass"
        )


class Rerun:
    """Positions count the graph's inputs, and then its outputs. Edges are the running node's."""

    def __init__(
        self, module: GraphModule, forward: GraphModule, keeper: Keeper, traced: _torch.TracedInputs
    ) -> None:
        """Call this in the state that the graph was captured in, which Dynamo guards."""
        self._keeper, self._written = keeper, traced.mutated
        self._differentiable = [position for position, is_so in enumerate(traced.require_grad) if is_so]
        self._run = _torch.node_by_node(module)
        self._casts = {
            kind: torch.get_autocast_dtype(kind) for kind in TARGETS if torch.is_autocast_enabled(kind)
        }
        self._grad_mode = torch.is_grad_enabled()
        self._attention = _torch.attention_backends()
        self._draws_in_attention = any(
            is_a_draw(node) and "_scaled_dot" in str((node.target, node.args[:1]))
            for node in forward.graph.nodes
        )

    def __call__(
        self,
        kept: Kept,
        edges: Mapping[int, int],
        parents: Mapping[int, int],
        outputs: Collection[int] | None,
    ) -> tuple[list[Any], list[Tensor]]:
        """The value at each position, and a tensor for each of `parents` and `edges` to differentiate by.

        Both map a position to an edge, which gives that tensor its history: an input's before the run, and a
        parent's once it has been computed.
        """
        inputs = self._keeper.inputs_of(kept, outputs)
        for position in self._differentiable:  # the graph may put a hook on what it makes of the others
            inputs[position] = inputs[position].detach().requires_grad_()
        for position, edge in edges.items():
            inputs[position] = engine.with_history_of_edge(inputs[position], edge)
        sources = {position: inputs[position] for position in edges}
        cuts: dict[int, Tensor] = {}

        def cut(position: int, tensor: Tensor) -> None:
            cuts[position] = engine.with_history_of_edge(tensor, parents[position])
            engine.adopt_history(tensor, cuts[position])

        def arguments() -> list[Any]:
            return [
                x.clone() if is_written else x for x, is_written in zip(inputs, self._written, strict=True)
            ]

        values = self._run(arguments, lambda: self._as_captured(kept), parents, cut)
        return values, [*map(cuts.__getitem__, parents), *sources.values()]

    @contextlib.contextmanager
    def _as_captured(self, kept: Kept) -> Iterator[None]:
        # Only the plain form has a second derivative, but on a GPU it drops other weights.
        is_plain = torch.is_grad_enabled() and not self._draws_in_attention
        with contextlib.ExitStack() as stack:
            stack.enter_context(sdpa_kernel([SDPBackend.MATH] if is_plain else self._attention))
            stack.enter_context(torch.set_grad_enabled(self._grad_mode))
            for kind in TARGETS:
                if kind in self._casts or torch.is_autocast_enabled(kind):
                    dtype = self._casts.get(kind)
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            if kept.generators_before:
                stack.enter_context(self._same_draws(kept))
            yield

    @contextlib.contextmanager
    def _same_draws(self, kept: Kept) -> Iterator[None]:
        with private_draws(kept.generators_before):
            for device, state in kept.generators_before.items():
                if state is None:
                    raise CannotRerun("its random numbers were drawn inside a CUDA graph")
                target_of(device).set_generator_state(device, state)
            yield
            ends: list[Any] = [*self._keeper.generator_states().values(), *kept.generators_after.values()]
            if not all(map(torch.equal, ends, ends[len(ends) // 2 :])):
                raise CannotRerun("another thread drew from its generator meanwhile")


def gradients_of(
    roots: Sequence[Any], upstream: Sequence[Tensor | None], sources: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """They have a history if the pass that is running builds one."""
    pairs = [
        (root, gradient)
        for root, gradient in zip(roots, upstream, strict=True)
        if gradient is not None and getattr(root, "requires_grad", False)
    ]
    if not (pairs and sources):
        return [None] * len(sources)
    roots, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(
        roots, sources, gradients, create_graph=torch.is_grad_enabled(), allow_unused=True
    )
