"""What the distributed examples share: joining a job under torchrun or mpirun, and a training loop."""

import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from small_llama import batch
from torch import Tensor, nn

BATCH, STEPS, LEARNING_RATE = 8, 20, 0.1

_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def join() -> torch.device:
    """Returns this rank's device."""
    for name, open_mpi_name in _OPEN_MPI_NAMES.items():
        if open_mpi_name in os.environ:
            os.environ.setdefault(name, os.environ[open_mpi_name])
    if "RANK" not in os.environ:
        raise SystemExit("start this with `torchrun --standalone --nproc-per-node 2`, or with `mpirun -n 2`")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # on several hosts, set it to rank 0's
    os.environ.setdefault("MASTER_PORT", "29500")
    cores = (os.cpu_count() or 1) // int(os.environ["LOCAL_WORLD_SIZE"])
    torch.set_num_threads(max(min(cores, torch.get_num_threads()), 1))

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the workers that died.
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return device


def whole_batch(step: int, device: torch.device) -> Sequence[Tensor]:
    return batch(step, BATCH, device)


def own_share(step: int, device: torch.device) -> list[Tensor]:
    """Returns this rank's part of the step's batch."""
    return [part.chunk(dist.get_world_size())[dist.get_rank()].clone() for part in whole_batch(step, device)]


def loop(
    model: nn.Module,
    batch_for: Callable[[int, torch.device], Sequence[Tensor]],
    device: torch.device,
    steps: int,
) -> nn.Module:
    """Trains the model. This loop is the same under every plan."""
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(steps):
        loss = model(*batch_for(step, device))
        loss.backward()
        update(optimizer, step, loss)
    return model


def update(optimizer: torch.optim.Optimizer, step: int, loss: Tensor | None) -> None:
    optimizer.step()
    optimizer.zero_grad()
    if loss is not None and dist.get_rank() == dist.get_world_size() - 1 and step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)


def run(train: Callable[[torch.device], nn.Module]) -> None:
    train(join())
    dist.barrier()
    dist.destroy_process_group()
