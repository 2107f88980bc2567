"""`verify`: what it returns, what it leaves alone, and what it says about a wrong kernel."""

import copy
import inspect
import random

import pytest
import torch
from harness import Net, block, kernel_names
from torch import nn

from agspeed_oss import optimize, verify
from agspeed_oss._compiler.routine import CANDIDATES, in_python
from agspeed_oss._frontend import graph
from agspeed_oss._targets.cpu import binaries


def stateful():
    return nn.Sequential(
        nn.Linear(37, 37), nn.BatchNorm1d(37), nn.Dropout(0.5), nn.ReLU(inplace=True), block()
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_a_right_model_passes_and_nothing_of_it_changes(autocast):
    model, x = optimize(stateful(), backend="cpp", strict=True), torch.randn(16, 37, requires_grad=True)
    model[0].weight.grad = gradient = torch.ones(37, 37)
    stepped = []
    model[0].bias.register_post_accumulate_grad_hook(stepped.append)
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state()])
    with torch.autocast("cpu", enabled=autocast):
        errors = verify(model, x)

    assert errors.keys() == {"output", "gradient of input 0"} | {
        f"gradient of {n}" for n, _ in model.named_parameters()
    }
    assert (
        errors["output"] < (0.05 if autocast else 1e-5) and max(errors.values()) > 0 and kernel_names(model)
    )
    torch.testing.assert_close([model.state_dict(), x, torch.get_rng_state()], before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient and gradient.eq(1).all() and model[0].bias.grad is x.grad is None
    assert all(part.training for part in model.modules()) and not stepped


def test_a_function_with_parameters_of_its_own():
    layers = block()
    errors = verify(
        optimize(lambda x, *, scale: (layers(x) * scale).square().mean(), backend="cpp"),
        torch.randn(8, 37),
        scale=2,
    )
    assert (
        len(errors) == 7 and max(errors.values()) < 1e-5 and all(p.grad is None for p in layers.parameters())
    )


def test_the_modules_of_a_function_keep_their_state_and_attributes():
    def counting(net, x):
        net.calls += 1
        return net.layers(x).sigmoid()

    model, targets = Net(counting, layers=stateful(), calls=0), torch.ones(16, 37)
    before = copy.deepcopy(model.state_dict())
    loss = optimize(lambda x, y: nn.functional.binary_cross_entropy(model(x), y), backend="cpp", strict=True)
    assert verify(loss, torch.randn(16, 37), targets)["output"] < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls == 0 and model.training


def test_a_model_that_draws_is_compared_as_it_is():
    model = optimize(
        lambda x: nn.functional.dropout(x.sin()) * random.uniform(1, 2), backend="cpp", strict=True
    )
    state = random.getstate()
    assert verify(model, torch.randn(99, requires_grad=True))["gradient of input 0"] < 1e-5
    assert random.getstate() == state and kernel_names(model)


def test_a_short_batch_is_verified_on_kernels(monkeypatch):
    monkeypatch.setattr(graph.Graph, "is_slower", lambda *_: False)
    model = optimize(block(), strict=True)
    model(torch.randn(8, 37))
    assert 0 < verify(model, torch.randn(3, 37))["output"] < 1e-5


def wavy(net, x):
    hidden = net.first(x)
    waves = hidden.sin()
    return net.second(waves)


@pytest.mark.parametrize(
    ("right", "wrong"), [("sin(", "tanh("), ("cos(", "sin(")], ids=["forward", "backward"]
)
def test_a_wrong_kernel_is_named_with_its_source_line(right, wrong, monkeypatch):
    load = binaries.load
    monkeypatch.setattr(
        binaries, "load", lambda code, *rest: load(code.replace(f" {right}", f" {wrong}"), *rest)
    )
    model = optimize(Net(wavy, first=nn.Linear(37, 37), second=nn.Linear(37, 5)), backend="cpp", strict=True)
    line = inspect.getsourcelines(wavy)[1] + 2
    with pytest.raises(
        RuntimeError, match=rf"the kernel \w+_{right[:3]}\w+ disagreed with ATen.*test_verify.py:{line}"
    ):
        verify(model, torch.randn(8, 37))


def test_a_wrong_library_call_is_caught_too(monkeypatch):
    def slightly_off(call, _cache):
        return {"off": in_python(call, lambda a, b: a @ b * 1.01)}

    monkeypatch.setitem(CANDIDATES, (torch.ops.aten.mm.default, "cpu"), [slightly_off])
    with pytest.raises(
        RuntimeError, match=r"(?s)every kernel agrees.*gradient of 1.weight is off by 0.0[12]"
    ):
        verify(optimize(block(width=512), backend="cpp", strict=True), torch.randn(64, 37))
