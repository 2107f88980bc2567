"""Backward reads only those inputs that eager's does, so the user may overwrite the others before it runs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import Net, kernel_names, ours_at_any_size
from torch import nn
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize
from agspeed_oss._frontend.autograd import kept_inputs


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


# A batch that is refilled through NumPy before a second derivative

LOSSES = {
    "saved": lambda x, weight: (x @ weight).tanh().sum(),
    "not saved": lambda x, weight: ((x - 0.5) @ weight).tanh().sum(),
}


def fill(array):
    array[:] = 0.5


def swap_two_elements(array):
    array[-1, [-3, -1]] = array[-1, [-1, -3]]


def after_a_refill(function, x, refill=fill, order=2):
    """Returns the name of the loss's node, and its derivatives up to that order."""
    x, weight = x.clone(), torch.eye(x.shape[1], 4, requires_grad=True)
    loss = function(x, weight)
    refill(x.numpy())
    (slope,) = torch.autograd.grad(loss, weight, create_graph=order == 2)
    return loss.grad_fn.name(), slope, order == 2 and torch.autograd.grad(slope.square().sum(), weight)


def assert_same_after_a_refill(ours, eager, x):
    """Returns the name of our node."""
    (name, *found), (_, *expected) = (after_a_refill(function, x) for function in (ours, eager))
    torch.testing.assert_close(found, expected)
    return name


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("is_native", [False, True])
def test_a_refilled_batch_gives_eagers_second_derivative(loss, is_native):
    ours, x = optimize(LOSSES[loss], backend="cpp", strict=True), torch.linspace(-1, 1, 12).view(3, 4)
    for _ in range(8 * is_native):
        after_a_refill(ours, x, order=1)
    name = assert_same_after_a_refill(ours, LOSSES[loss], x)
    assert name.endswith("agspeed::Compiled>" if is_native else "CompiledFunctionBackward")


@pytest.mark.parametrize("hooks", ["that keep the tensor", "that copy it", "of a checkpoint"])
def test_a_refilled_batch_under_hooks_on_saved_tensors(hooks):
    def hooked(function):
        def call(*inputs):
            if hooks == "of a checkpoint":
                return checkpoint(function, *inputs, use_reentrant=False)
            pack = torch.clone if hooks == "that copy it" else torch.detach
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return function(*inputs)

        return call

    ours, x = optimize(LOSSES["saved"], backend="cpp", strict=True), torch.linspace(-1, 1, 12).view(3, 4)
    assert assert_same_after_a_refill(hooked(ours), hooked(LOSSES["saved"]), x) == "CompiledFunctionBackward"


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("refill", [fill, swap_two_elements])
def test_a_refilled_batch_that_is_too_large_to_copy_is_an_error_and_then_copied(loss, refill, monkeypatch):
    monkeypatch.setattr(kept_inputs, "LEAST_ALLOWANCE", 0)
    ours, x = optimize(LOSSES[loss], backend="cpp", strict=True), torch.randn(21, 4099)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        after_a_refill(ours, x, refill)
    after_a_refill(ours, x, order=1)  # the call after a rerun is eager
    assert assert_same_after_a_refill(ours, LOSSES[loss], x) == "CompiledFunctionBackward"
