"""Measures our cost where there is little to gain: a tiny model, a deep one, and dynamic shapes.

Each case runs in two processes: with an empty cache, and then with the cache that the first has left.
Eager and optimized copies take turns step by step.
"""

import copy
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
from torch import nn

import agspeed_oss
from benchmarks.harness.timing import adamw, step_seconds
from benchmarks.harness.workload_file import Built, Loss
from benchmarks.workloads import standard, tiny


def mlp() -> Built:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return standard.classifier(model, (32, 64), 10, "cpu")


def deep(layers: int) -> Built:
    return tiny.llama(16, "cpu", layers=layers)


def changing() -> Built:
    def batch() -> Loss:
        length = int(torch.randint(128, 256, ()))
        mask = (torch.arange(length) < torch.randint(length // 2, length, (8, 1))).long()
        ids, (start, end) = torch.randint(30000, (8, length)), torch.randint(length // 2, (2, 8))
        return lambda net: net(ids, attention_mask=mask, start_positions=start, end_positions=end).loss

    return standard.bert_qa(1, "cpu")[0], batch


class Run(NamedTuple):
    gain: float
    start_up: float
    graphs: int
    kernels: int


def compare(seed: int, steps: int, workload: Callable[..., Built], *settings: int) -> Run:
    torch.manual_seed(seed)
    model, batch = workload(*settings)
    models = copy.deepcopy(model), agspeed_oss.optimize(model, strict=True)
    sides = [(each, adamw(each)) for each in models]
    pairs = [[step_seconds(*side, loss_of) for side in sides] for loss_of in (batch() for _ in range(steps))]
    gain = statistics.median(eager / ours for eager, ours in pairs[steps // 4 :])
    start_up = sum(ours - eager / gain for eager, ours in pairs[1 : steps // 4]) + pairs[0][1]
    found = agspeed_oss.report(model).to_dict()
    kernels = len({kernel["name"] for kernel in found["kernels"]})
    return Run(gain, start_up, len(found["graphs"]), kernels)


CASES = {
    "3-layer MLP, batch 32": (2000, mlp),
    "small Llama, 2 layers": (20, deep, 2),
    "small Llama, 20 layers": (20, deep, 20),
    "bert_qa, a new length at every step": (20, changing),
}


def in_a_new_process(*arguments: Any) -> Run:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(compare, *arguments).result()


def main() -> None:
    print("| | over eager | cold start s | warm start s | compilations | distinct kernels |")
    print("| --- |" + " ---: |" * 5)
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as cache:
            os.environ["AGSPEED_CACHE_DIR"] = cache
            cold, warm = (in_a_new_process(seed, *case) for seed in (0, 1))
        print(
            f"| {name} | {cold.gain:.2f}x | {cold.start_up:.1f} | {warm.start_up:.1f} "
            f"| {cold.graphs}, then {warm.graphs} | {cold.kernels} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
