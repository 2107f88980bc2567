"""Lets AOTAutograd trace a graph in a later call than the one in which Dynamo captured it.

By then Dynamo has built the graph's guards. So this is for graphs without symbols, whose trace adds none.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from agspeed_oss._torch.compat.graphs import example_of, nodes_in
from agspeed_oss._torch.compat.state import is_plain_tensor, watcher
from agspeed_oss._torch.compat.symbols import is_symbolic
from agspeed_oss._torch.dynamo import generators, needless_work, switches
from agspeed_oss._torch.dynamo.dynamic_floats import float_carriers
from agspeed_oss._torch.patches import Patch

_LATER = Patch(
    "tracing in a later call",
    loss="one of the first steps takes twice as long",
    needs=(
        "torch._C:_PreserveDispatchKeyGuard",
        "torch._dynamo.variables.torch_function:torch_function_mode_stack_state_mgr.stack",
        "torch._functorch.config:fake_tensor_allow_unsafe_data_ptr_access",
        "torch._guards:TracingContext(fake_mode)",
        "torch._guards:tracing(context)",
        "torch.fx._lazy_graph_module:_use_lazy_graph_module(should_use)",
        "torch.fx.experimental.symbolic_shapes:ShapeEnvSettings",
    ),
)
_IS_COMPILING = Patch(
    "`is_compiling` in a later call",
    loss="a function under `allow_in_graph` may be traced as it runs in eager",
    needs=("torch.compiler:_compile_session_context",),
    since=(2, 14),
)


class Postponed:
    """It stands for the context in which Dynamo calls a back end."""

    def __init__(self, shape_settings: dict[str, Any]) -> None:
        self._shape_settings = shape_settings

    @staticmethod
    def of(module: GraphModule, inputs: Sequence[Any]) -> Postponed | None:
        """Call this in the back end. It returns None if the graph must be traced there."""
        context = torch._guards.TracingContext.try_get()
        environment = getattr(context and context.fake_mode, "shape_env", None)
        if _LATER.obstacle or environment is None:
            return None
        can_wait = (
            all(map(is_plain_tensor, inputs))
            and not (any(map(_has_symbols, nodes_in(module))) or float_carriers(module.graph))
            and switches.can_be_undone(module)  # tracing runs them
            and torch.is_grad_enabled()
            and not (watcher() or _function_modes())
        )
        return Postponed(dataclasses.asdict(environment.settings)) if can_wait else None

    @contextlib.contextmanager
    def resumed(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """The inputs are those of the present call, which have passed the guards."""
        from torch.fx._lazy_graph_module import _use_lazy_graph_module
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(**self._shape_settings))
        with contextlib.ExitStack() as stack:
            for context in (
                torch._C._PreserveDispatchKeyGuard(),
                _disable_current_modes(),
                _use_lazy_graph_module(True),
                generators.never_rewound_by_tracing(in_dynamo=False),
                needless_work.NODES.applied(),
                torch._guards.tracing(torch._guards.TracingContext(mode)),
            ):
                stack.enter_context(context)
            if _IS_COMPILING.is_needed and not _IS_COMPILING.obstacle:
                stack.enter_context(torch.compiler._compile_session_context())
            # The mode remembers these while they live. AOTAutograd would make each size dynamic.
            _examples = [mode.from_tensor(tensor, static_shapes=True) for tensor in inputs]
            yield


def _has_symbols(node: Node) -> bool:
    examples = tree_leaves(example_of(node))
    return any(is_symbolic(x) or getattr(x, "_has_symbolic_sizes_strides", False) for x in examples)


def _function_modes() -> list[Any]:
    """Dynamo has put them aside while it traces."""
    return torch._dynamo.variables.torch_function.torch_function_mode_stack_state_mgr.stack
