"""Breaks the graph at a hook on an activation, so that Python registers it.

An older Dynamo puts the hook on an identity op, where `autograd.grad` by that activation misses it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agspeed_oss._torch.patches import Patch

from .node_watch import break_graph


def _in_python(stock: Callable[..., Any]) -> Callable[..., Any]:
    def register_hook(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not tensor.source:
            break_graph("A hook on an activation, in this version of torch")
        return stock(tensor, *args, **kwargs)

    return register_hook


REGISTERED_IN_PYTHON = Patch(
    "hooks on activations",
    loss="the gradient by an activation may miss a hook that forward has put on it",
    wraps={"torch._dynamo.variables.tensor:TensorVariable._method_register_hook(self, tx)": _in_python},
    before=(2, 14),
)
