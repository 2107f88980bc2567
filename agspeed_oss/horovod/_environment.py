"""Reads the environment variables that the job's launcher and the user have set."""

from __future__ import annotations

import functools
import os
from datetime import timedelta

import torch.distributed as dist

# The job's rank and size, and the host's, under torchrun, Open MPI, MPICH and srun.
_NAMES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


def setting(name: str) -> int | None:
    if not (text := os.environ.get(name, "")):
        return None
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def timeout() -> timedelta:
    return timedelta(seconds=setting("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS") or 30 * 60)


def local_rank() -> int | None:
    names = _launchers_names()
    return setting(names[2]) if names else None


@functools.cache  # rank 0 may host it, and must not close it on ranks that are already starting again
def store() -> tuple[dist.Store, int, int]:
    """Returns the rendezvous store, this rank, and the world size, which is 1 without a launcher."""
    if (names := _launchers_names()) is None:
        if "HOROVOD_RANK" in os.environ:
            raise RuntimeError("horovodrun is not supported: start this with torchrun or mpirun")
        return dist.HashStore(), 0, 1
    rank, size = (int(os.environ[name]) for name in names[:2])
    if "MASTER_ADDR" not in os.environ and os.environ.get(names[3]) != str(size):
        raise RuntimeError("set MASTER_ADDR to the host of rank 0, as in `mpirun -x MASTER_ADDR=host ...`")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    shared, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout()))
    # torchrun's store outlives a restart, and still holds the addresses of the workers that died.
    return dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared), rank, size


def _launchers_names() -> tuple[str, ...] | None:
    return next((names for names in _NAMES if names[0] in os.environ and names[1] in os.environ), None)
