"""Lets Dynamo capture nn.RNN, nn.GRU and nn.LSTM, each as one node.

By itself it finds such a node's example values by unrolling it over time, which is slow and fixes the length.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from agspeed_oss._torch.patches import Patch

from . import fake_impls


def capture_recurrent_op(op: Any, stand_in: Callable[..., Any]) -> None:
    """`stand_in` gives the op's results without a loop, or None for a call that must run eagerly."""
    # Dynamo's own way out, with `allow_rnn` off, gives up the rest of the frame too.
    fake_impls.register_fake_impl(
        op, lambda _, *args, **kwargs: None if kwargs else stand_in(*args), "A recurrent layer runs eagerly"
    )


def _knowing_packed_batches(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A layer reads the number of packed sequences from a tensor. It becomes a guarded size."""
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GetItemSource
    from torch._dynamo.variables import VariableTracker

    def wrap_fx_proxy_cls(target_cls: Any, tx: Any, proxy: Any, *more: Any, **named: Any) -> Any:
        node = proxy.node
        is_in_a_layer = getattr(tx, "f_globals", None) is vars(torch.nn.modules.rnn)
        if is_in_a_layer and node.target is operator.getitem and node.args[1] == 0:
            sizes = tx.symbolic_locals.get("batch_sizes")
            if (
                sizes is not None
                and sizes.source
                and node.args[0].meta.get("example_value") is _example(sizes)
            ):
                node.graph.erase_node(node)
                first = GetItemSource(CallFunctionNoArgsSource(AttrSource(sizes.source, "tolist")), 0)
                count = eval(first.name, {"L": tx.output.local_scope, "G": tx.output.global_scope})
                return VariableTracker.build(tx, count, first).realize()
        return stock(target_cls, tx, proxy, *more, **named)

    return wrap_fx_proxy_cls


def _example(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"] if variable.is_tensor() else variable


CAPTURED = Patch(
    "recurrent layers",
    loss="an LSTM, GRU or RNN runs eagerly, and the code around it may too",
    wraps={
        "torch._dynamo.variables.builder:wrap_fx_proxy_cls(target_cls, tx, proxy)": _knowing_packed_batches,
    },
    settings={"torch._dynamo.config:allow_rnn": True},
    needs=(
        "torch._dynamo.exc:unimplemented(gb_type, context, explanation, hints)",
        "torch._dynamo.source:AttrSource(base, member)",
        "torch._dynamo.source:CallFunctionNoArgsSource(base)",
        "torch._dynamo.source:GetItemSource(base, index)",
        "torch._dynamo.variables:VariableTracker.build(tx, value, source)",
    ),
    builds_on=fake_impls.ASKED_FIRST,
)
