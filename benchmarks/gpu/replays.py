"""Counts what a steady forward and backward pass asks of a GPU with CUDA graphs on. These are not timings.

Each arm runs in its own process, on real `cuda` tensors over the mock of the runtime. Inductor is
`torch.compile(mode="reduce-overhead")`. Ours is `backend="auto"`, with launches for a clock. The
contest of each fused GEMM is held, and the fusion wins it.

`graphs` are launches of CUDA graphs, and `others` are all other launches, the copies and the loss included.
`MB copied` is read and written by the copies into and out of the graphs, and comes on top of `counts`.
`MB reserved` is what the allocator has in the end, and `peak` the most that it had, as when we ran eager to
time it. It fails unless ours takes two graph launches, at a peak no higher than the larger of the others'.
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import agspeed_oss
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._runtime.autotune import benchmark
from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.autotune.gemms import UNFUSED, GemmTuner
from agspeed_oss._targets.gpu import budget
from benchmarks.gpu import mock_gpu
from benchmarks.harness import selection, workload_file

STEPS, BATCHES = 8, 4
ARMS = ("eager", "Inductor", "ours")
# Its choices among tiles and paddings are timed on the GPU, and change no count.
INDUCTOR_OPTIONS = {"triton.autotune_pointwise": False, "shape_padding": False, "compile_threads": 1}


class Counts(NamedTuple):
    graphs: int
    others: int
    waits: int
    mb_copied: int
    mb_reserved: int
    mb_peak: int
    remarks: str


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.gpu.replays", __doc__)
    parser.add_argument("--no-inductor", action="store_true", help="skip its rows, which take minutes")
    parser.add_argument("--channels-last", action="store_true", help="lay models and images out so")
    args = parser.parse_args(argv)
    names, has_failed = selection.chosen(parser, args), False
    if not mock_gpu.IS_AVAILABLE:
        print("No counts with CUDA graphs on: the mock needs torch's CUDA 13 build")
        return 0
    print("| workload | precision | arm | graphs | others | waits | MB copied | MB reserved | peak | |")
    print("| --- | --- | --- |", *["---: |"] * 6, "--- |")
    with tempfile.TemporaryDirectory() as folder:
        # What is chosen on the mock must not reach a real GPU's runs.
        caches = dict.fromkeys(["AGSPEED_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], folder)
        os.environ.update(mock_gpu.build(folder), **caches, AGSPEED_BACKGROUND="0", AGSPEED_LOG="warning")
        for name in names:
            for precision in args.precision:
                found = {}
                for arm in (arm for arm in ARMS if not (args.no_inductor and arm == "Inductor")):
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                        found[arm] = process.submit(count, args, name, precision, arm).result()
                    print(
                        f"| {name} | {precision} | {arm} | {' | '.join(map(str, found[arm]))} |", flush=True
                    )
                ours = found.pop("ours")
                has_failed |= ours.graphs != 2 or ours.mb_peak > max(
                    other.mb_peak for other in found.values()
                )
    return int(has_failed)


def count(args: argparse.Namespace, name: str, precision: str, arm: str) -> Counts:
    warnings.simplefilter("ignore")
    _libraries = mock_gpu.replace_libraries()
    model, losses = workload_file.build(workload_file.load(args.workloads)[name], args.scale, "cuda", BATCHES)
    if args.channels_last:
        model = model.to(memory_format=torch.channels_last)
    call = {"eager": lambda model: model, "Inductor": _reduce_overhead, "ours": _optimize}[arm](model)
    counters, copied = [*map(mock_gpu.variable, ("graph_launches", "launches", "waits"))], []

    def copy(destinations: list[torch.Tensor], *rest: Any, stock: Any = torch._foreach_copy_) -> None:
        copied.extend(2 * tensor.nbytes for tensor in destinations)
        stock(destinations, *rest)

    def net(*inputs: Any, **named: Any) -> Any:
        return call(*map(_in_channels_last if args.channels_last else lambda x: x, inputs), **named)

    with mock.patch.object(torch, "_foreach_copy_", copy):
        for step in range(STEPS):
            copied.clear()
            for counter in counters:
                counter.value = 0
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = losses[step % BATCHES](net)
            loss.backward()
            model.zero_grad()
    graphs, others, waits = (counter.value for counter in counters)
    remarks = _why_not_replayed(model) if arm == "ours" else ""
    sizes = sum(copied), torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    return Counts(graphs, others, waits, *(size >> 20 for size in sizes), remarks)


def _reduce_overhead(model: nn.Module) -> Callable[..., Any]:
    return torch.compile(
        model, options=torch._inductor.list_mode_options("reduce-overhead") | INDUCTOR_OPTIONS
    )


def _optimize(model: nn.Module) -> Callable[..., Any]:
    counters = [*map(mock_gpu.variable, ("graph_launches", "launches"))]

    def launches_in(function: Callable[[], Any], _device: torch.device) -> float:
        before = sum(counter.value for counter in counters)
        function()
        return float(sum(counter.value for counter in counters) - before)

    def with_the_fusion_ahead(*args: Any, measure: Any = GemmTuner._measure) -> Times:
        return measure(*args) | {UNFUSED: math.inf}  # on the mock it would be a tie, which the library wins

    TARGETS["cuda"].wall_time, benchmark.LEAST_SECONDS = launches_in, 0
    GemmTuner._measure = with_the_fusion_ahead
    # A tile's shape changes no count.
    budget.configurations = lambda tilings, warp_size: [each.candidates(warp_size)[:1] for each in tilings]
    return agspeed_oss.optimize(model, strict=True)


def _in_channels_last(value: Any) -> Any:
    is_an_image = isinstance(value, torch.Tensor) and value.dim() == 4
    return value.contiguous(memory_format=torch.channels_last) if is_an_image else value


def _why_not_replayed(model: nn.Module) -> str:
    graphs = agspeed_oss.report(model).to_dict()["graphs"]
    return "; ".join(
        f"{graph['name']}: {graph['not_replayed_because'] or 'it runs eagerly'}"
        for graph in graphs
        if not graph["replayed"]
    )


if __name__ == "__main__":
    sys.exit(main())
