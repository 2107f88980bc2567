"""The check of each GPU kernel's first launch. Without a GPU it is turned on for Triton's interpreter."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import Net, as_module, assert_as_close_as_eager, device_for, run
from torch import nn

import agspeed_oss
from agspeed_oss._compiler import reference
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._support.errors import CompileError, FallbackWarning
from agspeed_oss._targets.gpu import render

DEVICE = device_for("triton")


@pytest.fixture(autouse=True)
def checked_on_this_device(monkeypatch):
    monkeypatch.setattr(TARGETS[DEVICE], "checks_first_launch", True)
    monkeypatch.setattr(reference, "SLICE_POINTS", 1000)


@pytest.fixture
def miscompile(monkeypatch):
    """Makes the renderer get one operation wrong."""
    return lambda op, template: monkeypatch.setitem(render._TEMPLATES, op, template)


def sine():
    return Net(lambda net, x: net.norm(x.sin()), norm=nn.LayerNorm(24)).to(DEVICE)


@pytest.mark.parametrize(
    ("op", "template"),
    [("sin", "libdevice.sin({}) * 1.01"), ("cos", "libdevice.cos({}) * 1.01"), ("sin", "tl.missing({})")],
    ids=["wrong forward", "wrong backward", "raises"],
)
def test_a_bad_kernel_warns_once_and_spoils_no_step(miscompile, op, template):
    miscompile(op, template)
    eager, x = sine(), torch.randn(70, 24, device=DEVICE)
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        steps = [run(ours, [x]) for _ in range(2)]

    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    for step in steps:
        assert_as_close_as_eager(step, run(eager, [x]), run(copy.deepcopy(eager).double(), [x.double()]))
    assert agspeed_oss.report(ours).to_dict()["kernels"] == []


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.1)])
def test_a_wrong_kernel_raises_under_strict(miscompile, dtype, factor):
    miscompile("sin", f"libdevice.sin({{}}) * {factor}")
    model = agspeed_oss.optimize(as_module(torch.sin), backend="triton", strict=True)
    with pytest.raises(CompileError, match=r"the kernel map_sin_\w+ disagreed with ATen"):
        model(torch.randn(300, dtype=dtype, device=DEVICE))


def test_a_fault_in_the_last_slice_alone_is_found(miscompile):
    miscompile("sin", "libdevice.sin(tl.minimum({}, 1.0))")
    x = torch.rand(20_500, device=DEVICE)
    x[-1] = 3
    with pytest.raises(CompileError, match="disagreed with ATen"):
        agspeed_oss.optimize(as_module(torch.sin), backend="triton", strict=True)(x)


@pytest.mark.parametrize("template", ["libdevice.sin({})", "libdevice.cos({})"], ids=["right", "wrong"])
@pytest.mark.filterwarnings("ignore:.*disagreed with ATen")
def test_a_kernel_that_overwrites_its_operand_writes_once(miscompile, template):
    miscompile("sin", template)
    model, x = agspeed_oss.optimize(as_module(torch.sin_), backend="triton"), torch.ones(3000, device=DEVICE)
    for _ in range(2):
        model(x)
    torch.testing.assert_close(x, torch.ones_like(x).sin().sin())
    assert bool(agspeed_oss.report(model).to_dict()["kernels"]) == ("sin" in template)


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        # The bias's gradient is zero but for rounding, so no relative tolerance would pass it.
        (
            lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.ReLU()),
            (6, 4, 7, 7),
            torch.bfloat16,
        ),
        (lambda: lambda x: (x - x.mean(1, keepdim=True)).sum(1), (50, 300), torch.float32),
        (lambda: nn.LayerNorm(40), (300, 40), torch.float32),
        (lambda: lambda x: (x * 3e4).log_softmax(1) + F.pad(x[:, 3:], (2, 1)), (40, 37), torch.float16),
    ],
    ids=["noise for a gradient", "cancellation", "columns in pieces", "overflow and padding"],
)
def test_rounding_raises_no_false_alarm(make, shape, dtype):
    model = agspeed_oss.optimize(as_module(make()).to(DEVICE, dtype), backend="triton", strict=True)
    run(model, [torch.randn(shape, dtype=dtype, device=DEVICE)])
    assert agspeed_oss.report(model).to_dict()["kernels"]
