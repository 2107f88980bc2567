"""Chooses the simplest parallel plan that fits in memory.

It looks only at plans in which each rank gets its own part of the batch, since the loop is written already.
"""

from __future__ import annotations

import os
import socket

import torch
import torch.distributed as dist
from torch import nn

from agspeed_oss._compiler.target import target_of
from agspeed_oss._support import logs
from agspeed_oss._support.options import Options

from . import world
from .analysis.profile import ModelCall
from .memory import Estimate
from .plan import Plan

USABLE_SHARE = 0.8  # the estimate may be a fifth too low


def choose(
    model: nn.Module,
    call: ModelCall | None,
    memory: int | None,
    offload: bool,
    device: torch.device,
    options: Options,
) -> Plan:
    hosts = world.from_every_rank(socket.gethostname())
    with world.failing_together():
        estimate = Estimate(model, call, device, options)
        limit = memory or int(USABLE_SHARE * _capacity(device, hosts.count(socket.gethostname())))
        plans = _simplest_first(dist.get_world_size(), offload, target_of(device).is_host)
        peaks = [estimate.peak(plan) for plan in plans]
    # Ranks may have other examples or other devices, and must still choose alike.
    limit = min(world.from_every_rank(limit))
    peaks = [*map(max, zip(*world.from_every_rank(peaks), strict=True))]
    needs = []
    for plan, peak in zip(plans, peaks, strict=True):
        needs.append(f"{plan} needs {_in_units(peak)}")
        if peak <= limit:
            unknown = "" if call else ". That is without activations: pass example= to count them"
            logs.announce(f"chose {plan}: each rank has {_in_units(limit)}, and {', '.join(needs)}{unknown}")
            return plan
    raise ValueError(
        f"no plan fits in {_in_units(limit)} a rank: {', '.join(needs)}. Use a smaller batch, or give the "
        "degrees yourself, with a memory_budget or with tensor, context or pipeline"
    )


def _simplest_first(ranks: int, offload: bool, is_host: bool) -> list[Plan]:
    plans = [Plan(ranks // n, n, offload=offload) for n in range(1, ranks + 1) if ranks % n == 0]
    return plans if offload or is_host else [*plans, Plan(shard=ranks, offload=True)]


def _capacity(device: torch.device, ranks_on_host: int) -> int:
    if target_of(device).is_host:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks_on_host
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def _in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.4g} MB"
