"""A script for Horovod, in which only the import has changed, and one line optimizes the model.

torchrun --standalone --nproc-per-node 2 examples/horovod_api.py
mpirun -n 2 python examples/horovod_api.py
"""

import torch
from small_llama import LanguageModel, batch
from torch import nn

import agspeed_oss
import agspeed_oss.horovod as hvd  # was: import horovod.torch as hvd

BATCH, STEPS, LEARNING_RATE, MOST_NORM = 8, 20, 0.1, 1.0


def train(steps: int = STEPS) -> nn.Module:
    hvd.init()
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", hvd.local_rank()))

    torch.manual_seed(hvd.rank())
    model = agspeed_oss.optimize(LanguageModel().to(device))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for step in range(steps):
        optimizer.zero_grad()
        loss = model(*(part.chunk(hvd.size())[hvd.rank()].clone() for part in batch(step, BATCH, device)))
        loss.backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM)
        with optimizer.skip_synchronize():
            optimizer.step()
        if step % 5 == 0:
            mean_loss = hvd.allreduce(loss.detach(), name="loss")
            if hvd.rank() == 0:
                print(f"step {step}: loss {mean_loss.item():.3f}", flush=True)
    return model


if __name__ == "__main__":
    train()
