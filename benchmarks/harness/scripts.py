"""Runs a script of examples/ as a user would, eagerly or optimized, from a cold cache."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.widening import widen_gemms

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: list[float]
    log: str


def run_example(name: str, optimized: bool, **flags: object) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "steps.json")
        arguments = [f"--{flag}={value}" for flag, value in (flags | {"json": result}).items()]
        is_widened = flags.get("precision") == "bf16" and not optimized
        prefix = ["-m", "benchmarks.harness.scripts"] if is_widened else []
        settings = {"AGSPEED_CACHE_DIR": folder, "AGSPEED_DISABLE": str(int(not optimized))}
        settings["AGSPEED_BACKGROUND"] = "0"  # or the first steps would be eager's
        done = subprocess.run(
            [sys.executable, *prefix, EXAMPLES / f"{name}.py", *arguments],
            cwd=EXAMPLES.parent,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise BenchmarkError(f"{name} failed:\n{done.stderr[-3000:]}")
        return Run(**json.loads(result.read_text()), log=done.stderr)


if __name__ == "__main__":
    widen_gemms()
    sys.path.insert(0, str(EXAMPLES))
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
