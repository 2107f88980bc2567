"""Checks that an arm's gradients are as close to fp32 as eager's own are. An arm that fails is void."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A correct arm scores about 1 or less.
LARGEST_ERROR = 4

# Below this many elements a gradient's norm varies too much from one dropout mask to the next.
_STABLE_NORM_ELEMENTS = 256

Gradients = Sequence[Tensor]  # one for each parameter


def error(found: Gradients, exact: Gradients, eager_runs: Sequence[Gradients]) -> float:
    """Returns the worst parameter's distance from `exact`, in units of eager's rounding and dropout noise.

    `exact` is eager in fp32, and `eager_runs` are two or more eager runs in the precision under test.
    A NaN gradient gives NaN. Dropout noise can hide a wrong gradient of a small parameter.
    """
    negligible = 1e-3 * torch.stack([g.norm() for g in exact]).mean() + torch.finfo(torch.float32).tiny
    errors = []
    for got, want, *eager in zip(found, exact, *eager_runs, strict=True):
        size, noise = want.norm(), max((e - want).norm() for e in eager)
        errors.append((got - want).norm() / (noise + 5e-3 * size + negligible))
        # Dropout noise hides a lost gradient's direction, but not its size.
        if want.numel() >= _STABLE_NORM_ELEMENTS:
            sizes = torch.stack([e.norm() for e in eager])
            errors.append((got.norm() - sizes.mean()).abs() / (sizes.std() + 0.1 * size + negligible))
    return torch.stack(errors).max().item()
