"""Run by test_mock_gpu.py. Fused GEMMs meet the real compiler and launcher. Launches stand for time."""

import pytest
import torch
from harness import kernel_names
from mock_gpu_checks import counted, libraries  # noqa: F401 (a fixture)
from torch import nn

import agspeed_oss
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._targets.gpu import tiling


@pytest.fixture(autouse=True)
def one_tile_shape_and_a_new_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(tiling, "_EFFORTS", tiling._EFFORTS[:1])
    monkeypatch.setattr(tiling, "_GEMM_EFFORTS", tiling._GEMM_EFFORTS[:1])
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))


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
