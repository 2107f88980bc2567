"""Ops that our passes put into traced graphs.

Kernels and routines implement them. The ATen versions here are for a graph that runs without those.
"""

from .attention import attention, attention_backward
from .dropout import drop_threshold, fresh_seed, scramble, seeded_mask, seeds
from .labels import checked_labels, label_error
from .loss_head import loss_divisor, loss_head
from .pooling import max_pool, max_pool_backward, tap_radix
from .resampling import RESAMPLERS, resample, resample_backward

__all__ = [
    "RESAMPLERS",
    "attention",
    "attention_backward",
    "checked_labels",
    "drop_threshold",
    "fresh_seed",
    "label_error",
    "loss_divisor",
    "loss_head",
    "max_pool",
    "max_pool_backward",
    "resample",
    "resample_backward",
    "scramble",
    "seeded_mask",
    "seeds",
    "tap_radix",
]
