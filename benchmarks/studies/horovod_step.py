"""Times a step under `hvd.DistributedOptimizer` against one under DDP, on two gloo ranks of one thread.

Each process holds a copy of the model for each, and they take turns step by step.
"""

import argparse
import copy
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import agspeed_oss
import agspeed_oss.horovod as hvd
from benchmarks.harness import workload_file
from benchmarks.harness.selection import positive
from benchmarks.harness.timing import adamw, step_seconds

RANKS = 2
WARM_UP = 3  # DDP rebuilds its buckets in the second step


def compare(workload: workload_file.Workload, steps: int, optimize: bool) -> tuple[list[float], list[float]]:
    """Returns the seconds of each step under DDP, and under Horovod's API."""
    model, (loss_of,) = workload_file.build(workload, 1, "cpu", 1)
    hvd.broadcast_parameters(model.state_dict(), 0)
    models = [copy.deepcopy(model), model]
    if optimize:
        models = [agspeed_oss.optimize(model, strict=True) for model in models]
    models[0] = torch.nn.parallel.DistributedDataParallel(models[0])
    optimizers = [adamw(model) for model in models]
    optimizers[1] = hvd.DistributedOptimizer(optimizers[1], models[1].named_parameters())

    times: list[list[float]] = [[], []]
    for step in range(WARM_UP + steps):
        for arm in (0, 1) if step % 2 else (1, 0):
            dist.barrier()
            times[arm].append(step_seconds(models[arm], optimizers[arm], loss_of))
    return times[0][WARM_UP:], times[1][WARM_UP:]


def run(rank: int, folder: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=RANKS)
    hvd.init()
    for name, workload in workload_file.select(args.workloads, args.names).items():
        ddp, ours = compare(workload, args.steps, args.optimize)
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, ddp, strict=True))
        cells = [f"{statistics.median(seconds) * 1e3:.1f}" for seconds in (ddp, ours)]
        if rank == 0:
            print(f"| {name} | {' | '.join(cells)} | {ratio:.2f} | {low:.2f} to {high:.2f} |", flush=True)
    hvd.shutdown()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.horovod_step", description=__doc__)
    parser.add_argument("names", nargs="*", default=["mnist", "llama"])
    parser.add_argument("--workloads", type=Path, default=workload_file.STANDARD)
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--optimize", action="store_true", help="pass both models to agspeed_oss.optimize")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("quartiles need two steps")

    print("| workload | DDP ms | hvd ms | hvd / DDP, step by step | its quartiles |")
    print("| --- |" + " ---: |" * 4, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, args), RANKS)


if __name__ == "__main__":
    main()
