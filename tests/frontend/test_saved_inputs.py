"""Backward reads only those inputs that eager's does, so the user may overwrite the others before it runs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import Net, kernel_names, ours_at_any_size
from torch import nn

from agspeed_oss import optimize


def assert_same_gradients(eager, step):
    ours, found = optimize(copy.deepcopy(eager), backend="cpp", strict=True), []
    for model in ours, eager:
        torch.manual_seed(0)
        step(model)
        found.append(([parameter.grad for parameter in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert kernel_names(ours)


WRITES = {
    "NumPy": lambda x: x.detach().numpy().fill(3),
    "data": lambda x: x.data.fill_(3),
    "in place": lambda x: x.detach().fill_(3),
    "other data": lambda x: setattr(x, "data", torch.full_like(x, 3)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_batch_and_a_bias_that_eager_does_not_save(write):
    def step(model):
        loss = model(x := torch.randn(40, 30)).sum()
        WRITES[write](x), WRITES[write](model.bias)
        loss.backward()

    parts = {name: nn.Parameter(torch.randn(30)) for name in ("gain", "bias")}
    assert_same_gradients(Net(lambda net, x: ((x - 0.5) * net.gain + net.bias).sin(), **parts), step)


def test_weights_that_get_other_data():
    """Eager saves a view of a linear layer's weight, and a convolution's weight itself."""

    def step(model):
        loss = model(torch.randn(2, 3, 9, requires_grad=True)).square().sum()
        for layer in model[1], model[3]:
            layer.weight.data = layer.weight.data.sign()
        loss.backward()

    assert_same_gradients(
        nn.Sequential(nn.Linear(9, 9), nn.Conv1d(3, 4, 2), nn.Tanh(), nn.Linear(8, 2)), step
    )


def test_an_attention_mask_that_is_reused():
    def step(model):
        loss = model(torch.randn(2, 2, 9, 8), mask := torch.randn(2, 1, 9, 9)).sin().sum()
        mask.zero_()
        loss.backward()

    def forward(net, x, mask):
        return F.scaled_dot_product_attention(net.layer(x), x, x, mask, dropout_p=0.2)

    with ours_at_any_size():
        assert_same_gradients(Net(forward, layer=nn.Linear(8, 8)), step)


@pytest.mark.parametrize("write", [lambda x, w: F.silu(x, inplace=True) * w, torch.Tensor.mul_])
def test_a_write_to_an_activation_after_a_graph_break(write):
    def forward(net, x):
        hidden = net.layer(x)
        torch._dynamo.graph_break()
        return write(hidden, net.layer.bias).sin()

    assert_same_gradients(
        Net(forward, layer=nn.Linear(8, 8)), lambda net: net(torch.randn(4, 8)).sum().backward()
    )


def test_statistics_that_move_after_a_frozen_call():
    def step(model):
        x = torch.randn(4, 3, 6, 6)
        (model.eval()(x).square().sum() + model.train()(x + 1).square().sum()).backward()

    assert_same_gradients(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=0.5), nn.SiLU()), step)


def test_a_saved_batch_that_is_refilled_before_a_second_derivative_gives_eagers_result():
    def gradients(function):
        x, weight = torch.linspace(-1, 1, 12).view(3, 4), torch.eye(4, requires_grad=True)
        loss = function(x, weight)
        x.numpy()[:] = 0.5
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), weight)

    def loss_of(x, weight):
        return (x @ weight).tanh().sum()

    torch.testing.assert_close(gradients(optimize(loss_of, backend="cpp", strict=True)), gradients(loss_of))
