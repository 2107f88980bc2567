"""Data parallelism, with a checkpoint to restart from.

torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/ddp.py --checkpoint run.pt
mpirun -n 2 python examples/ddp.py
"""

import argparse
from functools import partial
from pathlib import Path

import job
import torch
import torch.distributed as dist
from small_llama import seeded_model
from torch import nn

import agspeed_oss


def train(device: torch.device, steps: int = job.STEPS, checkpoint: Path | None = None) -> nn.Module:
    model = agspeed_oss.distribute(seeded_model(device), data=dist.get_world_size())
    optimizer = torch.optim.SGD(model.parameters(), job.LEARNING_RATE)
    first_step = 0
    if checkpoint and checkpoint.exists():
        first_step, weights, optimizer_state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(optimizer_state)
        print(f"rank {dist.get_rank()} resumes at step {first_step}", flush=True)

    for step in range(first_step, steps):
        loss = model(*job.own_share(step, device))
        loss.backward()
        job.update(optimizer, step, loss)
        if checkpoint and dist.get_rank() == 0:
            unfinished = checkpoint.with_suffix(".part")  # a kill must not leave half a checkpoint
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), unfinished)
            unfinished.replace(checkpoint)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=job.STEPS)
    parser.add_argument("--checkpoint", type=Path, help="saved after each step, and resumed if it exists")
    job.run(partial(train, **vars(parser.parse_args())))
