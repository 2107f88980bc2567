"""Marks the place in a backward graph where the whole gradient of one of forward's results is known."""

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.site import Site, lowers

from .registry import define

# The gradient as it is. `result` counts as `_trace/results.py` does.
gradient_of_result = define(
    "gradient_of_result(Tensor gradient, int result) -> Tensor",
    lambda gradient, _: gradient.clone(),
    lambda gradient, _: torch.empty_like(gradient),
)


@lowers(gradient_of_result)
def _lower_mark(_site: Site, gradient: View, _result: int) -> View:
    return gradient
