"""Sharded optimizer state: `torchrun --standalone --nproc-per-node 2 examples/zero.py`."""

import job
import torch
import torch.distributed as dist
from small_llama import seeded_model
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import agspeed_oss


def train(device: torch.device, steps: int = job.STEPS) -> nn.Module:
    model = agspeed_oss.distribute(seeded_model(device), data=dist.get_world_size())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=job.LEARNING_RATE)
    for step in range(steps):
        loss = model(*job.own_share(step, device))
        loss.backward()
        job.update(optimizer, step, loss)
    return model


if __name__ == "__main__":
    job.run(train)
