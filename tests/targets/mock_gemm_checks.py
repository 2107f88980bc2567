"""Run by test_mock_gpu.py. Fused GEMMs meet the real compiler and launcher. Launches stand for time."""

from unittest import mock

import pytest
import torch
from harness import kernel_names
from mock_gpu_checks import counted, launches_for_a_clock, libraries  # noqa: F401 (fixtures)
from torch import nn

import agspeed_oss
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._runtime.autotune import first_run, gemms
from agspeed_oss._targets.gpu import tiling


@pytest.fixture(autouse=True)
def one_tile_shape(monkeypatch):
    monkeypatch.setattr(tiling, "_EFFORTS", tiling._EFFORTS[:1])
    monkeypatch.setattr(tiling, "_GEMM_EFFORTS", tiling._GEMM_EFFORTS[:1])


@pytest.mark.parametrize(("cost_of_a_launch", "fused", "launches"), [(1.0, 2, 6), (0.0, 0, 8)])
def test_a_step_has_the_gemms_that_won(monkeypatch, cost_of_a_launch, fused, launches):
    def clock(function, _device):
        return 1 + cost_of_a_launch * counted(function)["launches"]

    monkeypatch.setattr(TARGETS["cuda"], "device_time", clock)
    monkeypatch.setattr(TARGETS["cuda"], "capturer", lambda _: None)
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64, bias=False))
    model = agspeed_oss.optimize(model.cuda().bfloat16(), backend="triton", strict=True)
    x = torch.empty(8192, 64, dtype=torch.bfloat16, device="cuda")

    def step():
        model.zero_grad()
        model(x).backward(x)

    step()
    assert sum(name.startswith("gemm") for name in kernel_names(model)) == fused
    counts = counted(step)
    assert (counts["launches"], counts["waits"]) == (launches, 0)


def test_a_step_with_fused_gemms_is_checked_once_and_then_replayed(monkeypatch):
    monkeypatch.setattr(gemms.GemmTuner, "choose", lambda _, fused: [*fused.offers])
    monkeypatch.setattr(first_run, "fault_in", checked := mock.Mock(wraps=first_run.fault_in))
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64, bias=False))
    model = agspeed_oss.optimize(model.cuda().bfloat16(), backend="triton", strict=True)
    x = torch.empty(8192, 64, dtype=torch.bfloat16, device="cuda")
    assert [counted(lambda: model(x).backward(x))["graph_launches"] for _ in range(3)][-1] == 2
    names = [call.args[0].name for call in checked.call_args_list]
    assert sorted(names) == sorted(kernel_names(model)) and any(name.startswith("gemm") for name in names)


def test_no_contest_comes_on_top_of_saved_activations(monkeypatch):
    held = {}

    def inputs(contest, stock=gemms._Contest.inputs):
        held[contest.name] = torch.cuda.memory_allocated()
        return stock(contest)

    monkeypatch.setattr(gemms._Contest, "inputs", inputs)
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64, bias=False))
    model = agspeed_oss.optimize(model.cuda().bfloat16(), backend="triton", strict=True)
    x = torch.empty(8192, 64, dtype=torch.bfloat16, device="cuda")
    y, before_backward = model(x), {*held}
    saving = torch.cuda.memory_allocated()
    y.backward(x)
    assert held.keys() == before_backward and len(held) == 2  # one in each direction
    assert max(held.values()) < saving - 8 * x.nbytes


def test_a_contest_that_does_not_fit_leaves_its_gemm_unfused_until_the_next_run(monkeypatch):
    """There is room for the operands, and then none for what the executor allocates."""
    outcomes = []

    def inputs_and_no_more(contest, stock=gemms._Contest.inputs):
        inputs = stock(contest)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        return inputs

    def measure(*args, stock=gemms.GemmTuner._measure):
        try:
            outcomes.append(stock(*args))
            return outcomes[-1]
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    monkeypatch.setattr(gemms._Contest, "inputs", inputs_and_no_more)
    monkeypatch.setattr(gemms.GemmTuner, "_measure", measure)
    for _ in range(2):
        outcomes.clear()
        model = nn.Sequential(nn.Linear(64, 512), nn.GELU()).cuda().bfloat16()
        model = agspeed_oss.optimize(model, backend="triton", strict=True)
        x, state = torch.empty(1 << 16, 64, dtype=torch.bfloat16, device="cuda"), torch.cuda.get_rng_state()
        model(x).sum().backward()
        assert outcomes and all(times == dict.fromkeys(gemms.CANDIDATES) for times in outcomes)
        assert kernel_names(model) and not any(name.startswith("gemm") for name in kernel_names(model))
        assert torch.equal(state, torch.cuda.get_rng_state())
