"""Joins the process group, and makes ranks fail together: one that raised alone would hang the others."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The first stage waits while all the others compile in turn, forward and backward. NCCL's is ten minutes.
TIMEOUT = datetime.timedelta(hours=2)


def join(model: object) -> torch.device:
    """Starts the process group, unless the user has. Returns this rank's device."""
    accelerator, host = torch.accelerator.current_accelerator(check_available=True), torch.device("cpu")
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise RuntimeError("distribute needs a job: start it with torchrun, or call init_process_group()")
        if accelerator:
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        # Offloaded gradients are clipped on the host, so it needs a back end too.
        backends = (
            f"{each.type}:{dist.get_default_backend_for_device(each)}" for each in (host, accelerator) if each
        )
        dist.init_process_group(",".join(backends), timeout=TIMEOUT)
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    if accelerator and weight is not None and weight.device.type == accelerator.type:
        torch.accelerator.set_device_index(weight.device)
        return weight.device
    if not accelerator or dist.get_default_backend_for_device(accelerator) not in dist.get_backend_config():
        return host
    if not torch.accelerator.current_device_index() and "LOCAL_RANK" in os.environ:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def from_every_rank(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises on all ranks if the block raises on any. The block must not communicate beyond its stage."""
    try:
        yield
    except Exception as error:
        from_every_rank((isinstance(error, ValueError), str(error)))
        raise
    for rank, failure in enumerate(from_every_rank(None)):
        if failure:
            is_misuse, message = failure
            raise (ValueError if is_misuse else RuntimeError)(f"on rank {rank}: {message}")


def require_alike(what: str, value: str) -> None:
    first, *others = from_every_rank(value)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"all ranks need the same {what}: rank 0 has {first}, and rank {rank} has {other}"
            )
