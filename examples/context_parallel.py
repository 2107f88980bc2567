"""A split sequence: `torchrun --standalone --nproc-per-node 2 examples/context_parallel.py`."""

import job
import torch
import torch.distributed as dist
from small_llama import seeded_model
from torch import nn

import agspeed_oss


def train(device: torch.device, steps: int = job.STEPS) -> nn.Module:
    model = agspeed_oss.distribute(seeded_model(device), context=dist.get_world_size())
    return job.loop(model, job.whole_batch, device, steps)


if __name__ == "__main__":
    job.run(train)
