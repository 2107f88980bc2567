"""Where AOTAutograd's node has nothing to add, a call runs the two programs without it."""

import copy
from unittest import mock

import pytest
import torch
from harness import Net, block, check, check_calls, kernel_names
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from agspeed_oss import optimize
from agspeed_oss._torch.aot.bare_node import BareNode


@pytest.fixture
def bare():
    """Returns a function that counts the bare forward and backward passes so far."""
    calls = {"forward": 0, "backward": 0}

    def counting(name, stock):
        def call(*args):
            calls[name] += 1
            return stock(*args)

        return call

    with mock.patch.multiple(BareNode, **{name: counting(name, getattr(BareNode, name)) for name in calls}):
        yield lambda: tuple(calls.values())


def twins(model):
    return optimize(copy.deepcopy(model), backend="cpp", strict=True), model


def test_statistics_and_dropout_need_no_more_than_a_bare_node(bare):
    model = nn.Sequential(block(), nn.BatchNorm1d(37), nn.Dropout(0.5))
    ours, eager = twins(model)
    for each in ours, eager:
        torch.manual_seed(0)
        each(torch.randn(8, 37)).sin().sum().backward()
    states = ((each.state_dict(), [p.grad for p in each.parameters()]) for each in (ours, eager))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert bare() == (1, 1) and kernel_names(ours)


def test_dynamic_sizes_reach_backward(bare):
    check_calls(lambda x: x.tanh().mean(0), [[torch.randn(rows, 5)] for rows in (4, 6, 7)])
    assert bare() == (3, 3)


def test_a_result_that_is_an_alias_is_left_to_torchs_node(bare):
    check(lambda x: (x.tanh(), x[1:]), torch.randn(4, 5))
    assert bare() == (0, 0)


def test_a_view_may_be_written_to_and_a_constant_has_no_history(bare):
    def forward(net, x):
        return net.layers(x).view(-1), x.sin(), x.argmax()

    models, x = twins(Net(forward, layers=block())), torch.randn(8, 37)
    for model in models:
        view, *constants = model(x)
        assert not any(constant.requires_grad for constant in constants)
        view.mul_(3).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in models), rtol=1e-4, atol=1e-4)
    assert bare() == (1, 1)


def test_torch_still_unwraps_the_gradient_from_a_collective(bare):
    ours, x, gradient = optimize(nn.Tanh(), backend="cpp", strict=True), torch.randn(8), torch.randn(8)
    (found,) = torch.autograd.grad(ours(x.requires_grad_()), x, AsyncCollectiveTensor(gradient))
    torch.testing.assert_close(found, gradient * (1 - x.tanh().square()))
    assert bare() == (1, 0)


def test_a_pass_that_has_become_deterministic_is_still_refused(bare):
    loss = optimize(block(), backend="cpp", strict=True)(torch.randn(8, 37)).sum()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="use_deterministic_algorithms"):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert bare() == (1, 0)
