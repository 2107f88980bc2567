"""Reads this process's place in a distributed job from its launcher's variables."""

from __future__ import annotations

import os

import torch

# Set by torchrun, Open MPI, MPICH and Slurm.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_first() -> bool:
    if is_distributed():
        return torch.distributed.get_rank() == 0
    return _number(_RANK, default=0) == 0


def own_cores() -> int:
    """Returns how many compilers this process may run at once."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(min(allowed, cores // max(_number(_RANKS_ON_HOST, default=1), 1)), 1)


def _number(names: tuple[str, ...], default: int) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)
