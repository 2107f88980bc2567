"""Decides whether two results of one computation differ by no more than rounding explains."""

import torch
from torch import Tensor

SLACK = 4  # a result may be this many times further from the expected one than rounding could take it
STRAY_INTEGERS = 1e-4  # the share that may differ, as a comparison of nearly equal floats can
SAMPLES = 8192  # of a result; whole copies would set the peak of memory


def agree(found: Tensor, expected: Tensor, blurred: Tensor | None = None, each: float | None = None) -> bool:
    """Whether the error is at most `SLACK` times that of rounding.

    `blurred` is the expected result under other rounding. Without it, a fixed tolerance applies. The error is
    a norm, unless `each` gives the rounding of every element, as a share of the largest one.
    """
    if each is not None:
        return largest_error(found, expected) <= SLACK * (largest_error(blurred, expected) + each)
    if not expected.is_floating_point():
        noise = 0 if blurred is None else SLACK * (blurred != expected).sum() + STRAY_INTEGERS * found.numel()
        return bool((found != expected).sum() <= noise)
    formats, compared = torch.finfo(expected.dtype), expected.isfinite()  # a loss scaler's steps may overflow
    if blurred is not None and not (compared := compared & blurred.isfinite()).all():
        compared &= found.isfinite()  # near the edge, either side may
    found, expected = (torch.where(compared, x, 0).double() for x in (found, expected))
    if blurred is None:
        rounding = max(2 * formats.eps, 1e-4 / SLACK) * expected.norm()
    else:
        rounding = formats.eps * (expected.abs() + formats.smallest_normal).norm() / 2
        rounding += (torch.where(compared, blurred, 0) - expected).norm()
    return bool((found - expected).norm() <= SLACK * rounding)


def in_their_own_precision(*results: Tensor) -> list[Tensor]:
    """Under autocast, a weight's fp32 gradient holds 16-bit values, and so it has their rounding."""
    for narrow in (torch.bfloat16, torch.float16) if results[0].dtype is torch.float32 else ():
        if all(each.to(narrow).float().allclose(each, 0, 0, equal_nan=True) for each in results):
            return [each.to(narrow) for each in results]
    return [*results]


def largest_error(found: Tensor | None, expected: Tensor | None) -> float:
    """Returns the largest difference, as a share of the largest element. Infinities and NaNs must match."""
    if found is None or expected is None or found.shape != expected.shape:
        return torch.inf
    if not expected.numel():
        return 0.0
    wide = torch.promote_types(expected.dtype, torch.float64)
    found, expected = found.to(wide), expected.to(wide)
    same = (found == expected) | (found.isnan() & expected.isnan())
    difference = (found - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max().item()
    return difference / (expected.abs().nan_to_num(0, 0).max().item() or 1)


def sample(result: Tensor, erase: bool = False) -> Tensor:
    """Returns evenly spread elements, the first and the last among them. `erase` zeroes them in `result`."""
    count = min(result.numel(), SAMPLES)
    positions = torch.arange(count, device=result.device) * (result.numel() - 1) // max(count - 1, 1)
    elements = result.take(positions)
    if erase and 0 not in result.stride():
        # Deterministic mode refuses `put_`.
        result[None][torch.unravel_index(positions, (1, *result.shape))] = 0
    return elements
