"""Times one training step, for the studies in which several copies of a model take turns."""

import time

import torch
from torch import nn

from benchmarks.harness.workload_file import Loss


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def step_seconds(model: nn.Module, optimizer: torch.optim.Optimizer, loss_of: Loss) -> float:
    start = time.perf_counter()
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start
