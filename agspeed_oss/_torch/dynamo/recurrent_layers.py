"""Lets Dynamo capture nn.RNN, nn.GRU and nn.LSTM, each as one node.

Dynamo alone finds such a node's example values by unrolling it over time, which is slow and fixes the length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .fake_impls import register_fake_impl


def capture_recurrent_op(op: Any, fake_impl: Callable[..., Any]) -> None:
    """`fake_impl` gives the op's results without a loop, or None for a call that must run eagerly."""
    # Dynamo's own way out, with `allow_rnn` off, gives up the rest of the frame too.
    register_fake_impl(
        op, lambda _, *args, **kwargs: None if kwargs else fake_impl(*args), "A recurrent layer runs eagerly"
    )
