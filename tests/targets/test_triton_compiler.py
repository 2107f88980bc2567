"""Triton's real compiler and launch path, with no GPU. Its interpreter is chosen at import, for a process."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_checks_that_need_the_real_compiler(tmp_path):
    checks = Path(__file__).with_name("triton_compiler_checks.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
