"""Scans fuse with their neighbours, and keep eager's order."""

import math

import pytest
import torch
from harness import check, launches, library_calls

pytestmark = pytest.mark.usefixtures("every_configuration")


def test_a_scan_shares_a_kernel_with_what_is_around_it(backend):
    def function(x):
        totals = x.detach().softmax(1).cumsum(1)
        return x * (totals - totals.mean(1, keepdim=True))

    report = check(function, torch.randn(5, 37), backend=backend)
    assert not library_calls(report) and launches(report)[0] == 1


def test_a_total_carries_on_from_tile_to_tile(backend):
    def function(x, mask):
        return x.cumsum(0), (1 + x.detach() / 9).cumprod(0), mask.cumsum(1)

    assert not library_calls(check(function, torch.randn(70, 19), torch.rand(2, 4100) < 0.5, backend=backend))


def test_infinities_and_nan_spread_as_in_eager(backend):
    x = torch.randn(4, 19)
    x[0, :3], x[1, 4:6], x[2, 17] = -math.inf, math.inf, math.nan
    check(lambda x: [x.detach().logcumsumexp(dim) for dim in (0, 1)], x, backend=backend)


def test_a_scan_keeps_its_order_through_a_transposed_producer():
    check(lambda x: (x.detach() * 2).t().reshape(3, 20).cumsum(1).sum(1) * x.sum(), torch.randn(5, 12))
