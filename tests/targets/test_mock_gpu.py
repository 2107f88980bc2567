"""Real `cuda` tensors over a mock of the runtime, which a process must have from its start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import mock_gpu

HERE = Path(__file__).parent


@pytest.mark.skipif(not mock_gpu.IS_AVAILABLE, reason="needs torch's CUDA 13 build")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the mock would meet a real driver")
@pytest.mark.parametrize("checks", sorted(path.name for path in HERE.glob("mock_*_checks.py")))
def test_the_checks_that_need_a_mock_gpu(checks, tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | os.environ | mock_gpu.build(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / checks]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
