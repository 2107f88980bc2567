"""Compares the memory estimate by which `distribute` chooses a plan with the measured peak of a step.

torchrun --standalone --nproc-per-node 2 -m benchmarks.studies.estimate
"""

import argparse
import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import agspeed_oss
from agspeed_oss._parallel.memory import Estimate
from agspeed_oss._parallel.plan import Plan
from agspeed_oss._support.options import Options
from benchmarks.harness import workload_file
from benchmarks.harness.timing import step_seconds
from benchmarks.studies.memory import peak_bytes


def measured_peak(model: nn.Module, loss_of: workload_file.Loss) -> int:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    step = partial(step_seconds, model, optimizer, loss_of)
    for _ in range(2):  # DDP rebuilds its buckets in the second step
        step()
    moments = [x for state in optimizer.state.values() for x in state.values()]
    held: list[Tensor] = [*model.parameters(), *model.buffers(), *moments]
    if not isinstance(held[0], DTensor):
        held += model.parameters()  # DDP's buckets are as large
    return sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in held) + peak_bytes(step)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.studies.estimate", description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--plans", nargs="+", default=["data", "shard"], choices=["data", "shard"])
    args = parser.parse_args()

    dist.init_process_group("gloo")
    show = partial(print, flush=True) if dist.get_rank() == 0 else lambda _: None
    show("| | plan | estimate MB | measured MB | error |\n| --- | --- | ---: | ---: | ---: |")
    for name, workload in workload_file.select(workload_file.STANDARD, args.names).items():
        model, (loss_of,) = workload_file.build(workload, 1, "cpu", 1)
        estimate = Estimate(model, loss_of, torch.device("cpu"), Options.read())
        for degrees in ({plan: dist.get_world_size()} for plan in args.plans):
            expected = estimate.peak(plan := Plan(**degrees))
            found = measured_peak(agspeed_oss.distribute(copy.deepcopy(model), **degrees), loss_of)
            show(f"| {name} | {plan} | {expected >> 20} | {found >> 20} | {expected / found - 1:+.0%} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
