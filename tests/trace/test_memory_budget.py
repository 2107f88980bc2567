"""`memory_budget`: fewer activations, and the same gradients and masks."""

import copy

import pytest
import torch
from harness import Net, assert_as_close_as_eager, block, kernel_names, run
from torch import nn

from agspeed_oss import optimize
from benchmarks.studies.memory import peak_bytes


def residual(net, x):
    for layer in net.layers:
        x = x + layer(x) * (torch.randint(5, (len(x), 1)) > 0)  # stochastic depth, drawn by ATen
    return x


def saved_bytes(model, x):
    storages = {}
    hooks = lambda t: storages.setdefault(t.data_ptr(), t), lambda t: t
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        model(x)
    return sum(tensor.nbytes for tensor in storages.values())


def test_a_budget_lowers_what_is_saved_and_the_peak_and_changes_no_mask():
    layers = nn.ModuleList(nn.Sequential(block(width=148), nn.Dropout(0.3)) for _ in range(8))
    plain, x = Net(residual, layers=layers), torch.randn(1024, 37)
    results, saved, peaks = {}, {}, {}
    for budget in (1, 0.5, 0):
        model = optimize(copy.deepcopy(plain), backend="cpp", strict=True, memory_budget=budget)
        torch.manual_seed(1)
        results[budget] = run(model, [x])
        saved[budget], peaks[budget] = saved_bytes(model, x), peak_bytes(lambda: run(model, [x]))  # noqa: B023
        assert kernel_names(model)
        torch.testing.assert_close(results[budget], results[1], rtol=1e-4, atol=1e-3)
    assert 0.35 < saved[0.5] / saved[1] < 0.6 and saved[0] / saved[1] < 0.2
    assert peaks[0] < 0.5 * peaks[1] and peaks[0.5] < 0.75 * peaks[1]


def test_state_that_forward_updates_is_recomputed_as_it_was():
    def forward(net, x):
        scaled = (net.layers(x) + net.scale).sin()
        net.scale.mul_(2)
        return net.more(scaled)

    stages = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()) for _ in range(2)]
    eager = Net(forward, layers=stages[0], more=stages[1], scale=nn.Buffer(torch.ones(12)))
    x = torch.randn(4, 8, 12, 12)
    ours, exact = optimize(copy.deepcopy(eager), strict=True, memory_budget=0), copy.deepcopy(eager).double()
    assert_as_close_as_eager(run(ours, [x]), run(eager, [x]), run(exact, [x.double()]))
    assert kernel_names(ours)


@pytest.mark.parametrize(
    ("budget", "error"),
    [(1.5, ValueError), (float("nan"), ValueError), ("half", TypeError), (True, TypeError)],
)
def test_a_wrong_budget(budget, error):
    with pytest.raises(error, match="a number from 0 to 1"):
        optimize(block(), memory_budget=budget)
