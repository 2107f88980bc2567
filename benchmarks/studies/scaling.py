"""Measures how much of our speed-up survives DDP: one process of one thread, against two such gloo ranks.

Each process holds an eager and an optimized copy of the model, and they take turns step by step.
"""

import argparse
import copy
import os
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import agspeed_oss
from benchmarks.harness import workload_file
from benchmarks.harness.selection import positive
from benchmarks.harness.timing import adamw, step_seconds

WARM_UP = 3  # DDP rebuilds its buckets in the second step


def train(rank: int, ranks: int, name: str, steps: int, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["AGSPEED_CACHE_DIR"] = folder
    model, (loss_of,) = workload_file.build(workload_file.load(workload_file.STANDARD)[name], 1, "cpu", 1)
    models = [copy.deepcopy(model), agspeed_oss.optimize(model, strict=True)]
    if ranks > 1:
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=ranks)
        models = [torch.nn.parallel.DistributedDataParallel(model) for model in models]
    optimizers = [adamw(model) for model in models]

    times: list[list[float]] = [[], []]
    for _ in range(WARM_UP + steps):
        for model, optimizer, seconds in zip(models, optimizers, times, strict=True):
            if ranks > 1:
                dist.barrier()
            seconds.append(step_seconds(model, optimizer, loss_of))
    if rank == 0:
        torch.save([statistics.median(seconds[WARM_UP:]) for seconds in times], Path(folder, "times"))
    if ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.scaling", description=__doc__)
    parser.add_argument("names", nargs="*", default=["bert_qa", "resnet50"])
    parser.add_argument("--steps", type=positive, default=7)
    args = parser.parse_args()

    print("| workload | alone: eager ms | ours | speed-up | 2 ranks: eager ms | ours | speed-up | kept |")
    print("| --- |" + " ---: |" * 7)
    for name in workload_file.select(workload_file.STANDARD, args.names):
        cells, gains = [], []
        with tempfile.TemporaryDirectory() as folder:
            for ranks in (1, 2):
                torch.multiprocessing.spawn(train, (ranks, name, args.steps, folder), ranks)
                eager, ours = torch.load(Path(folder, "times"))
                gains.append(eager / ours)
                cells += [f"{eager * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{eager / ours:.2f}x"]
        print(f"| {name} | {' | '.join(cells)} | {gains[1] / gains[0]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
