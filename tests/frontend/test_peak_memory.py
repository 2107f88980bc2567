"""Memory that one phase of a run is done with does not lie idle beneath the next phase's."""

import gc
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import Net, block, compiled_calls, resident_bytes, run
from torch import nn

from agspeed_oss import _extension, optimize
from agspeed_oss._frontend import background
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.routes import Reason, Route

MB = 1 << 20
STEP_BYTES = 64 * MB

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="counts on Linux and its malloc")


@pytest.fixture(autouse=True)
def empty_pool_and_ours_wins(monkeypatch):
    _extension.load(Cache.open(None))
    gc.collect()
    torch.ops.agspeed.pool_trim()
    monkeypatch.setattr(autotuner, "winner", lambda times: next(iter(times)))


def step_on_malloc():
    """Returns a few blocks from among the freed ones, which keep malloc from shrinking by itself."""
    return [bytearray(b"x") * (64 << 10) for _ in range(STEP_BYTES >> 16)][::64]


def step_on_the_pool():
    torch.ops.agspeed.pooled_empty([STEP_BYTES], [1], torch.uint8).fill_(1)


def growth_in(function):
    before = resident_bytes()
    function()
    return resident_bytes() - before


def test_the_pool_grows_into_what_malloc_gives_back():
    kept = step_on_malloc()
    assert growth_in(step_on_the_pool) < STEP_BYTES / 4
    assert all(each.count(b"x") == len(each) for each in kept)


def test_a_steady_step_leaves_malloc_its_memory():
    step_on_the_pool()
    _kept = step_on_malloc()
    assert abs(growth_in(step_on_the_pool)) < STEP_BYTES / 4


def test_the_pool_makes_room_for_a_short_batch_and_for_no_other():
    model = optimize(block())
    for _ in range(3):
        run(model, [torch.randn(8, 37)])
    step_on_the_pool()
    assert growth_in(lambda: run(model, [torch.randn(8, 37)])) > -STEP_BYTES / 4
    assert growth_in(lambda: run(model, [torch.randn(5, 37)])) < -STEP_BYTES / 2
    assert record_of(model).decisions[Route.EAGER, Reason.SHORT_BATCH] == 1


def forward(model):
    return model


def whole_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize(("what", "has_time"), [(forward, True), (forward, False), (whole_step, True)])
def test_the_pool_makes_room_for_the_eager_calls_of_a_build(what, has_time, monkeypatch, tmp_path):
    monkeypatch.delenv("AGSPEED_BACKGROUND")
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(background, "has_time", lambda _: has_time)  # without it, backward is not yet derived
    monkeypatch.setattr(background, "compilers_are_busy", lambda *_: True)
    function, x = optimize(what(block())), torch.randn(8, 37)
    for _ in range(4):
        function(x)
    step_on_the_pool()
    assert growth_in(lambda: function(x)) < -STEP_BYTES / 2
    assert not compiled_calls(function)


def test_a_trace_that_is_stopped_leaves_no_garbage():
    def sets_up(net, x):
        for _ in range(100):
            x = net.layer(x).tanh()
        if net.scale is None:
            net.scale = 2
        return x * net.scale

    def garbage_bytes():
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            gc.collect()
            return sum(map(sys.getsizeof, gc.garbage))
        finally:
            gc.set_debug(0)
            gc.garbage.clear()

    model = optimize(Net(sets_up, layer=nn.Linear(4, 4), scale=None), backend="cpp", strict=True)
    gc.collect()
    model(torch.randn(2, 4))
    assert garbage_bytes() < MB / 10
    assert record_of(model).decisions[Route.EAGER, Reason.SETS_UP] == 1


def test_a_cold_start_imports_neither_inductors_ir_nor_its_scheduler():
    """They would hold 5 MB for good."""
    code = """
import sys, torch, agspeed_oss
model = agspeed_oss.optimize(torch.nn.LayerNorm(8), backend="cpp", strict=True)
model(torch.randn(4, 8)).sum().backward()
assert agspeed_oss.report(model).to_dict()["kernels"]
assert not {"torch._inductor.ir", "torch._inductor.scheduler"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
