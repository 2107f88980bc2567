"""Autocast and GradScaler, in the loops that people write."""

import copy
from functools import partial

import pytest
import torch
from harness import Net, assert_as_close_as_eager, block, check, kernel_names, run
from torch import nn

from agspeed_oss import optimize

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@HALVES
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_autocast_around_the_forward(dtype, cache_enabled):
    check(
        block(),
        torch.randn(8, 37),
        context=partial(torch.autocast, "cpu", dtype, cache_enabled=cache_enabled),
    )


@HALVES
def test_weights_do_not_go_stale_in_one_autocast_block(dtype):
    model, x = optimize(block(), backend="cpp", strict=True), torch.randn(8, 37)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)  # which bumps no version
    with torch.autocast("cpu", dtype):
        for _ in range(3):
            eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
            uncached = partial(torch.autocast, "cpu", dtype, cache_enabled=False)
            assert_as_close_as_eager(run(model, [x]), run(eager, [x], uncached), run(exact, [x.double()]))
            optimizer.step()
    assert kernel_names(model)


def test_a_layer_that_opts_out_has_fp32_gradients():
    def forward(net, x):
        with torch.autocast("cpu", enabled=False):
            precise = net.precise(x).tanh()
        return precise, net.rough(x).tanh()

    model = Net(forward, precise=nn.Linear(37, 37), rough=nn.Linear(37, 37))
    check(model, torch.randn(8, 37), context=partial(torch.autocast, "cpu", torch.bfloat16))


@pytest.mark.parametrize(("scale", "skipped"), [(2.0**8, False), (2.0**30, True)])
def test_an_overflow_in_backward_reaches_the_scaler(scale, skipped):
    model = Net(lambda net, x: (net.layer(x).tanh() / 1024).float().sum(), layer=nn.Linear(37, 37))
    optimize(model, backend="cpp", strict=True)
    scaler, before = torch.amp.GradScaler("cpu", scale), model.layer.weight.clone()
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(8, 37))
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    assert torch.equal(model.layer.weight, before) == skipped and kernel_names(model)
