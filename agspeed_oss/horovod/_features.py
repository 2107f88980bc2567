"""Answers Horovod's queries about optional parts, and names a replacement for each part that is missing."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.distributed as dist


def gloo_built() -> bool:
    return dist.is_gloo_available()


def nccl_built() -> int:
    """Returns NCCL's version in its own encoding, or 0 if there is no GPU to use it on."""
    if not (dist.is_nccl_available() and torch.accelerator.is_available()):
        return 0
    major, minor, patch = torch.cuda.nccl.version()[:3]
    return int(major) * 10000 + int(minor) * 100 + int(patch)


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.backends.cuda.is_built() and not cuda_built()


def _never() -> bool:
    return False


gloo_enabled = gloo_built
# mpirun only starts the processes.
mpi_built = mpi_enabled = mpi_threads_supported = ccl_built = ddl_built = _never


def start_timeline(file_path: str, mark_cycles: bool = False) -> NoReturn:
    raise NotImplementedError("there is no timeline: use torch.profiler")


def stop_timeline() -> NoReturn:
    start_timeline("")


class _Elastic:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotImplementedError(
            f"hvd.elastic.{name}: elastic training is not supported. "
            "Use `torchrun --nnodes MIN:MAX --max-restarts N`, and resume from a checkpoint."
        )


elastic = _Elastic()
