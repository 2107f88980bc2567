"""Times the host's share of a forward and backward pass on a GPU, with CUDA graphs off. It needs no GPU.

Over the mock of the CUDA runtime a launch takes no time, so what is left is Python, autograd, the allocator
and the launcher. A real driver adds a few microseconds to each launch. Calls into cuDNN and fused attention
go to a stand-in in Python, the same for all arms. Inductor has its static launcher. The arms take turns in
one process, and each figure is a median. It fails if ours is behind Inductor's.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import agspeed_oss
from benchmarks.gpu import mock_gpu
from benchmarks.harness import selection, workload_file

WARM_UP, STEPS = 10, 100
# Its choices among tiles and paddings are timed on the GPU, and change no host time.
INDUCTOR_OPTIONS = {
    **{"use_static_cuda_launcher": True, "strict_static_cuda_launcher": True},
    **{"triton.autotune_pointwise": False, "shape_padding": False, "compile_threads": 1},
}
ARMS = {
    "eager": lambda model: model,
    "Inductor": lambda model: torch.compile(model, options=INDUCTOR_OPTIONS),
    "ours": lambda model: agspeed_oss.optimize(model, backend="triton", strict=True),
}


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.gpu.host_time", __doc__, scale=1)
    args = parser.parse_args(argv)
    names, is_behind = selection.chosen(parser, args), False
    if not mock_gpu.IS_AVAILABLE:
        parser.error("the mock needs torch's CUDA 13 build")
    print("| workload | precision |", *(f"{arm} {what} |" for what in ("launches", "ms") for arm in ARMS))
    print("| --- | --- |", *["---: |"] * 2 * len(ARMS))
    with tempfile.TemporaryDirectory() as folder:
        # What is chosen on the mock must not reach a real GPU's runs.
        caches = dict.fromkeys(["AGSPEED_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], folder)
        os.environ.update(mock_gpu.build(folder), **caches, AGSPEED_BACKGROUND="0", AGSPEED_LOG="warning")
        for name in names:
            for precision in args.precision:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    launches, ms = process.submit(
                        measure, args.workloads, name, args.scale, precision
                    ).result()
                figures = [*map(str, launches.values()), *(f"{each:.2f}" for each in ms.values())]
                print(f"| {name} | {precision} | {' | '.join(figures)} |", flush=True)
                is_behind |= ms["ours"] > ms["Inductor"]
    return int(is_behind)


def measure(path: Path, name: str, scale: int, precision: str) -> tuple[dict[str, int], dict[str, float]]:
    """Returns each arm's launches, and its milliseconds on all threads."""
    warnings.simplefilter("ignore")
    _libraries = mock_gpu.replace_libraries()
    mock_gpu.variable("capture_is_unsupported").value = 1
    counter, workload = mock_gpu.variable("launches"), workload_file.load(path)[name]
    built = {arm: workload_file.build(workload, scale, "cuda", batches=1) for arm in ARMS}
    models: dict[str, Any] = {arm: prepare(built[arm][0]) for arm, prepare in ARMS.items()}
    launches, seconds = {}, {arm: list[float]() for arm in ARMS}
    for _ in range(WARM_UP + STEPS):
        for arm, model in models.items():
            (loss_of,), counter.value, began = built[arm][1], 0, time.process_time()
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = loss_of(model)
            loss.backward()
            seconds[arm].append(time.process_time() - began)
            launches[arm] = counter.value
            model.zero_grad()
    return launches, {arm: 1e3 * statistics.median(each[WARM_UP:]) for arm, each in seconds.items()}


if __name__ == "__main__":
    sys.exit(main())
