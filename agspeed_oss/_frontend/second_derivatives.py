"""A backward with `create_graph=True`: forward runs again in eager, and that is differentiated."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from agspeed_oss import _torch
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.registry import correction_for
from agspeed_oss._runtime import draws
from agspeed_oss._runtime.kept_inputs import Keeping, Kept, NotKept
from agspeed_oss._support.record import GraphRecord

from .programs import Programs
from .session import Session

# If fewer than one call in so many is differentiated twice, the others repay its second forward.
RARE_FROM = 8
LONGEST_EAGER_STRETCH = 256  # calls


class SecondDerivatives:
    def __init__(
        self,
        session: Session,
        record: GraphRecord,
        module: GraphModule,
        inputs: Sequence[Any],
        programs: Programs,
    ) -> None:
        """Call this in the autocast state that the graph was captured in, which Dynamo guards."""
        self._session, self._record, self._programs = session, record, programs
        # To meet the random ops that tracing met, the rerun goes through torch's decompositions too.
        corrections = {node: found for node in _torch.nodes_in(module) if (found := correction_for(node))}
        self._rerun = _torch.as_in_eager(module, recomputes=False, targets=corrections)
        self._casts = {
            kind: torch.get_autocast_dtype(kind) for kind in TARGETS if torch.is_autocast_enabled(kind)
        }
        self._grad_mode = torch.is_grad_enabled()
        self._attends = any("attention" in str(node.target) for node in _torch.nodes_in(module))
        self._eager_until = self._eager_stretch = 0
        self._keeping: Keeping | None = None
        if programs.backward_module is None:
            return
        traced, forward = programs.inputs, programs.forward_module
        self._draws = draws.Draws(forward)
        if traced.are_plain and len(traced.mutated) == len(inputs):
            self._keeping = Keeping(forward, programs.visible_outputs or 0, inputs, traced.mutated)
            programs.drawn = self._draws.nodes if self._keeping.affords_draws else []
        _torch.differentiate_with_history(traced, self._forward, self._backward)

    def are_due(self) -> bool:
        """Whether the call that has just been counted is better left to eager."""
        if self._record.calls > self._eager_until or self._session.observer:
            return False
        # A call that is run again, as by a checkpoint, must take the same route both times.
        if _torch.saved_tensor_hooks_are_active() or _torch.backward_is_running():
            return False
        self._record.calls_left_to_eager += 1
        return True

    def _leave_calls_to_eager(self) -> None:
        """Nothing shows how eager's calls are differentiated, so ours are tried again, ever more seldom."""
        if (calls := self._record.calls) > self._eager_until:
            is_rare = calls > self._eager_until + RARE_FROM or not self._eager_stretch
            self._eager_stretch = 1 if is_rare else min(2 * self._eager_stretch, LONGEST_EAGER_STRETCH)
            self._eager_until = calls + self._eager_stretch

    def _forward(self, context: Any, inputs: Sequence[Any], own: Callable[..., Any]) -> tuple[Any, Any]:
        if (keeping := self._keeping) is None:
            return own(context, *inputs), ()
        # Until its first backward, nothing shows how the graph will be differentiated.
        spares_memory = self._programs.backward_has_run and not self._record.reruns
        kept = keeping.before_forward(inputs, spares_memory)
        outputs = own(context, *inputs)
        keeping.after_forward(kept, context.to_save)
        kept.draws = self._programs.take_draws()
        return outputs, kept

    def _backward(self, context: Any, kept: Kept, gradients: Sequence[Any]) -> list[Tensor | None]:
        self._record.reruns += 1
        self._leave_calls_to_eager()
        if self._keeping is None:
            raise NotKept("inputs that overlap, change their shape or are tensor subclasses")
        if len(kept.draws) != len(self._draws.nodes):
            raise NotKept("many random numbers")
        traced = self._programs.inputs
        # Through a view, each gradient is this graph's own share, and the input's hooks do not fire for it.
        inputs = [
            x.view_as(x) if is_wanted else x
            for x, is_wanted in zip(
                self._keeping.inputs_of(kept, context.saved_tensors), context.needs_input_grad, strict=True
            )
        ]
        scratch = [
            x.clone() if is_written else x for x, is_written in zip(inputs, traced.mutated, strict=True)
        ]
        with self._as_captured(kept):
            outputs = traced.outputs_of_node(scratch, self._rerun(*scratch))
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if gradient is not None and getattr(output, "requires_grad", False)
        ]
        wanted = [x for x, is_wanted in zip(inputs, context.needs_input_grad, strict=True) if is_wanted]
        roots, upstream = ([pair[side] for pair in pairs] for side in (0, 1))
        found = iter(
            torch.autograd.grad(roots, wanted, upstream, create_graph=True, allow_unused=True)
            if pairs
            else ()
        )
        return [next(found, None) if is_wanted else None for is_wanted in context.needs_input_grad]

    @contextlib.contextmanager
    def _as_captured(self, kept: Kept) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad_mode))
            for kind in TARGETS:
                if kind in self._casts or torch.is_autocast_enabled(kind):
                    dtype = self._casts.get(kind)
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            if self._attends:  # no other has a second derivative
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(self._draws.repeated(kept.draws))
            yield
