"""Under `torch.use_deterministic_algorithms(True)`, a fixed rule picks routines, and nothing is timed."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, check, run
from torch import nn

from agspeed_oss import optimize
from agspeed_oss._compiler.routine import BoundRoutine
from agspeed_oss._compiler.target import TARGETS, Target
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._runtime.autotune.autotuner import likely_winner
from agspeed_oss._runtime.autotune.site import AutotuneSite


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    with mock.patch.object(Target, "wall_time", side_effect=AssertionError("something was timed")):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def winners():
    """Gives a function that returns the candidates that have been picked so far, by op."""
    with mock.patch.object(AutotuneSite, "prepare", autospec=True, side_effect=AutotuneSite.prepare) as spy:
        sites = (call.args[0] for call in spy.call_args_list)
        yield lambda: {(site.name.partition("(")[0], site._winner) for site in sites if not site.is_kernel}


def images_to_classes():
    def forward(net, x):
        return net.head(net.strided(F.silu(net.square(x))).flatten(1))

    square, strided = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 8, 3, stride=2)
    return Net(forward, square=square, strided=strided, head=nn.Linear(392, 24)), torch.randn(4, 16, 16, 16)


@pytest.mark.parametrize("warn_only", [False, True])
def test_our_routines_run(warn_only, winners):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    model, x = images_to_classes()
    assert len(check(model, x)["graphs"]) == 1
    convolutions = ("aten.convolution", "aten.convolution_backward")
    assert winners() == {
        *((op, routine) for op in convolutions for routine in ("winograd", "ours")),
        *((op, "ours") for op in ("aten.addmm", "aten.mm")),
    }


def test_two_runs_give_the_same_bits():
    model, x = images_to_classes()
    first, second = (run(optimize(copy.deepcopy(model), strict=True), [x]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "fault",
    [lambda tensors: tensors[-1].fill_(1), lambda _: None, lambda _: 1 / 0],
    ids=["wrong", "idle", "raises"],
)
def test_a_faulty_routine_gives_way_to_the_default(fault, winners, monkeypatch):
    monkeypatch.setattr(gemm, "_describe", lambda *_: lambda _sizes: BoundRoutine(fault))
    check(torch.mm, torch.randn(200, 64), torch.randn(64, 200))
    assert winners() == {("aten.mm", "blas")}


@pytest.mark.parametrize(("is_native", "winner"), [(False, "ours"), (True, "aten")])
def test_a_16_bit_type_stays_with_a_library_that_has_routines_for_it(is_native, winner, monkeypatch):
    monkeypatch.setattr(f"{type(TARGETS['cpu']).__module__}.cpu_computes_natively", lambda _: is_native)
    assert likely_winner(["aten", "ours"], torch.ones(1, dtype=torch.bfloat16)) == winner
    assert likely_winner(["aten", "ours"], torch.ones(1)) == "ours"


def test_empty_tensors_hold_what_torch_promises():
    dtypes = torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool
    check(lambda x: [x.new_empty(3, dtype=dtype) for dtype in dtypes], torch.ones(2))
