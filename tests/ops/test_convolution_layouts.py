"""A window that sees only padding can crash oneDNN in channels-last, so that call keeps eager's layout."""

import itertools

import pytest
import torch
from harness import check_calls
from torch import nn

from agspeed_oss._compiler.lower.layout import dense_strides, has_strides
from agspeed_oss._compiler.routine import CANDIDATES
from agspeed_oss._ops.convolution import _every_window_sees_a_pixel

aten = torch.ops.aten


def test_the_rule_misses_no_empty_window():
    for size, taps, padding, dilation in itertools.product(range(1, 8), range(1, 5), range(12), range(1, 6)):
        starts = range(-padding, size + padding - (taps - 1) * dilation)
        if not all(any(0 <= start + tap * dilation < size for tap in range(taps)) for start in starts):
            assert not _every_window_sees_a_pixel(size, taps, padding, dilation)


# Each has a layer, the shapes that it is called on, and whether it keeps eager's layout.
LAYERS = {
    "taps around one column": (lambda: nn.Conv2d(15, 3, (4, 2), (1, 2), (2, 3), (1, 2)), [(7, 1)], True),
    "padding wider than the window": (lambda: nn.Conv2d(15, 3, (2, 1), 2, (1, 4)), [(5, 4), (6, 7)], True),
    "one dimension": (lambda: nn.Conv1d(15, 3, 2, padding=2), [(5,)], True),
    "transposed": (lambda: nn.ConvTranspose2d(15, 3, 2, 2, 2), [(5, 4)], True),
    "atrous, wider than the image": (lambda: nn.Conv2d(15, 3, 3, 1, 6, 6), [(5, 4), (6, 7)], False),
    "causal": (lambda: nn.Conv1d(15, 3, 3, padding=8, dilation=4), [(5,)], False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_candidate_gets_the_layout_that_is_safe(name, monkeypatch):
    layer, shapes, keeps_layout = LAYERS[name]
    calls = []
    for op in aten.convolution.default, aten.convolution_backward.default:
        monkeypatch.setitem(CANDIDATES, (op, "cpu"), [lambda call, _: calls.append(call) or {}])
    check_calls(layer(), [[torch.randn(4, 15, *shape)] for shape in shapes])
    assert len(calls) == 2 * len(shapes)
    for call in calls:
        assert all(has_strides(view, dense_strides(view.sizes)) for view in call.operands) == keeps_layout
