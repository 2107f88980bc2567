"""What ATen refuses is refused in a compiled graph too, in the same words."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import as_module, check
from torch import nn

import agspeed_oss

SHARES = torch.linspace(0, 1, 6).view(2, 3)
LABELS, LABEL_SETS = torch.tensor([2, 0]), torch.tensor([[1, -1, 2], [0, 2, -1]])

# Each has a function, arguments that it takes, and then arguments that it refuses.
CHECKED = {
    "binary_cross_entropy": (
        F.binary_cross_entropy,
        (SHARES, SHARES.flip(0)),
        (SHARES, SHARES * 255),
        (SHARES, SHARES - 0.1),
        (SHARES + 0.1, SHARES),
        (SHARES * math.nan, SHARES),
        (SHARES, SHARES.double()),
    ),
    "multi_margin_loss": (F.multi_margin_loss, (SHARES, LABELS), (SHARES, LABELS + 1), (SHARES, LABELS - 1)),
    "multilabel_margin_loss": (
        F.multilabel_margin_loss,
        (SHARES, LABEL_SETS),
        (SHARES, LABEL_SETS - 1),
        (SHARES, torch.tensor([[1, -1, 3], [0, 2, -1]])),
    ),
    "integer division": (lambda a, b: a // b + a % b, (LABELS, LABELS + 1), (LABELS, LABELS)),
}


def assert_refused_alike(eager, ours, *arguments):
    with pytest.raises(RuntimeError) as expected:
        eager(*arguments)
    with pytest.raises(RuntimeError) as found:
        ours(*arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("name", CHECKED)
def test_bad_values_are_refused(name):
    function, good, *bad = CHECKED[name]
    ours = agspeed_oss.optimize(as_module(function), backend="cpp", strict=True)
    for first, second in bad:
        assert_refused_alike(function, ours, first.clone().requires_grad_(first.is_floating_point()), second)
    torch.testing.assert_close(ours(*good), function(*good))
    assert agspeed_oss.report(ours).to_dict()["kernels"]


BAD_NUMBERS = {
    "masked_fill": lambda x: x.masked_fill(x > 0.5, -1e9),
    "clamp": lambda x: x.clamp(max=1e9),
    "index_fill": lambda x: x.index_fill(1, LABELS, 1e9),
    "scatter": lambda x: x.scatter(1, LABELS[:, None], 1e9),
    "fill": lambda x: torch.full_like(x, 1e9) * x,
    "pad": lambda x: F.pad(x, (1, 1), value=-1e9),
    "bytes": lambda x: x.byte().masked_fill(x > 0.5, 256),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, x * 2, beta=-1.0),
}


@pytest.mark.parametrize("name", BAD_NUMBERS)
def test_bad_numbers_are_refused(name):
    ours = agspeed_oss.optimize(as_module(BAD_NUMBERS[name]), backend="cpp", strict=True)
    assert_refused_alike(BAD_NUMBERS[name], ours, SHARES.half())


def test_the_extremes_of_a_dtype_fit_it():
    def function(x):
        return x.masked_fill(x > 0.5, torch.finfo(x.dtype).min).masked_fill(x < 0.1, -math.inf)

    check(function, SHARES)


def test_a_step_learns_nothing_from_a_bad_target_although_it_drops_the_loss():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(target):
        optimizer.zero_grad()
        F.binary_cross_entropy(model(SHARES).sigmoid(), target).backward()
        optimizer.step()

    ours = agspeed_oss.optimize(step, backend="cpp", strict=True)
    for _ in range(4):
        ours(SHARES * 1)
    assert {kernel["direction"] for kernel in agspeed_oss.report(ours).to_dict()["kernels"]} == {"step"}
    before = model.weight.clone()
    assert_refused_alike(step, ours, SHARES * 255)
    assert torch.equal(model.weight, before)


def test_a_margin_loss_of_one_sample_has_no_dimensions():
    def function(scores, label, labels):
        one = F.multi_margin_loss(scores, label, reduction="none")
        several = F.multilabel_margin_loss(scores, labels, reduction="none")
        return one, several, scores * (one.dim() + several.dim() + 1)

    check(function, torch.randn(3), LABELS[0], LABEL_SETS[1], fallbacks=None)
