"""Runs one part of the GPU check from a bare checkout, and ends it at a time limit. It installs nothing.

  kernels      the tests of Triton kernels' values and of the runtime; ARGS go to pytest
  transformer  times llama; ARGS go to `python -m benchmarks`, and may begin with other workloads
  convnet      the same for resnet18
  workloads    the same for whatever ARGS choose

PART.log and PART.json grow in the folder as results come. The exit status is 124 if the time ran out.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[2]
TIMED_OUT = 124  # as timeout(1) says it
GRACE_SECONDS = 15  # between the interrupt, at which pytest prints its failures, and the kill

TESTS = (
    "ops/test_kernels",
    "ops/test_experts",
    "ops/test_gpu_dropout",
    "targets/test_gpu_runtime",
    "runtime/test_first_run",
    "targets/test_triton_training",
    "targets/test_triton_tuning",
)
# The file and the workload. Each distinct layer costs binaries, and these models have few.
MODELS = {
    ("transformer", "cuda"): ("standard", "llama"),
    ("convnet", "cuda"): ("other", "resnet18"),
    ("transformer", "cpu"): ("tiny", "llama"),
    ("convnet", "cpu"): ("tiny", "efficientnet_b0"),
}
_SIZES = {
    "cuda": ["--scale=16", "--steps=31"],
    "cpu": ["--workloads=benchmarks/workloads/tiny.py", "--warmup=2", "--steps=2"],
}
_VARIABLES = {"cuda": {"TRITON_INTERPRET": "0"}, "cpu": {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}}


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.minutes * 60 > GRACE_SECONDS:
        parser.error(f"--minutes must allow more than {GRACE_SECONDS} seconds")
    stem = args.out.resolve() / args.part
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        for stale in (".json", ".png"):
            stem.with_suffix(stale).unlink(missing_ok=True)
        log = stem.with_suffix(".log").open("w")
    except OSError as error:
        parser.error(f"cannot write to {args.out}: {error.strerror}")

    commands = [
        ["-c", f"import torch, triton; torch.empty(1, device='{args.device}')"],
        # Beside the sources, every later process finds the extension, though its cache is empty.
        ["setup.py", "--quiet", "build_ext", "--inplace"],
        _tests(args.args) if args.part == "kernels" else _benchmark(args.part, args.device, stem, args.args),
    ]
    # The commands must end with us, and must not inherit a background job's deafness to interrupts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with log:
        return run_all(commands, _VARIABLES[args.device], log, args.minutes * 60)


def _tests(extra: list[str]) -> list[str]:
    files = [f"tests/{name}.py" for name in TESTS]
    workers = ["--numprocesses=auto", "--maxprocesses=8"]
    return [
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        *workers,
        "-k",
        "triton or not (test_kernels or test_experts)",
        *files,
        *extra,
    ]


def _benchmark(part: str, device: str, stem: Path, extra: list[str]) -> list[str]:
    command = ["-m", "benchmarks", f"--device={device}", f"--json={stem}.json", *_SIZES[device]]
    # Ours goes before the peers, whose compilation is then all that the limit can cut off.
    command += ["--arms", "agspeed", "inductor_graphs", "inductor", "inductor_autotune", "--one-by-one"]
    command += ["--precision=bf16", "--backend=triton"]
    has_choice = extra and (not extra[0].startswith("-") or any(a.startswith("--workloads") for a in extra))
    if (part, device) in MODELS and not has_choice:
        file, name = MODELS[part, device]
        command += [f"--workloads=benchmarks/workloads/{file}.py", name]
    return [*command, *extra]


def run_all(
    commands: Iterable[Sequence[str]], variables: Mapping[str, str], log: TextIO, seconds: float
) -> int:
    """Runs Python with each list of arguments, until one fails or the time is up. Returns the status."""
    start, status = time.monotonic(), 0
    for command in commands:
        _echo([f"[{time.monotonic() - start:.0f} s] python {' '.join(command)}\n"], log)
        if status := _run(command, variables, log, start + seconds - GRACE_SECONDS):
            break
    verdict = {0: "passed", TIMED_OUT: "FAILED: stopped at the time limit"}.get(status, "FAILED")
    _echo([f"[{time.monotonic() - start:.0f} s] {verdict}\n"], log)
    return status


def _run(command: Sequence[str], variables: Mapping[str, str], log: TextIO, deadline: float) -> int:
    process = subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        env={**os.environ, **variables, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # one signal then reaches its workers and compilers too
    )
    copier = threading.Thread(target=_echo, args=(process.stdout, log), daemon=True)
    copier.start()
    try:
        return process.wait(deadline - time.monotonic())
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
        _signal_group(process, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 2)
        return 128 + signal.SIGINT if isinstance(reason, KeyboardInterrupt) else TIMED_OUT
    finally:
        _signal_group(process, signal.SIGKILL)
        copier.join(1)


def _signal_group(leader: subprocess.Popen[str], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, number)


def _echo(lines: Iterable[str], log: TextIO) -> None:
    for line in lines:
        for file in (log, sys.stdout):
            print(line, end="", file=file, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu.check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--device", default="cuda", choices=_VARIABLES, help="cpu is a dry run, in Triton's interpreter")
    add("--out", type=Path, default=Path("build/gpu"), metavar="FOLDER", help="default: %(default)s")
    add("--minutes", type=float, default=8, help="the limit, building included (default: 8)")
    add("part", choices=["kernels", "transformer", "convnet", "workloads"])
    add("args", nargs=argparse.REMAINDER, metavar="ARGS")
    return parser


if __name__ == "__main__":
    sys.exit(main())
