"""Spreads one process set's large all-reduces over several process groups, as many as are fastest."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

COUNTS = (1, 2, 4)
LARGE_BYTES = 4 << 20
_SAMPLE_BYTES, _TRIALS = 2 << 20, 3
_LEAST_GAIN = 1.1

log = logging.getLogger("agspeed_oss")


class Streams:
    """Picks the group for each transfer. Every rank must make the same calls, in the same order."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], count: int | None) -> None:
        self.groups = groups
        self._fixed_count = count
        self._counts: dict[str, int] = {}  # by kind of device
        self._turn = 0

    @property
    def first(self) -> dist.ProcessGroup:
        return self.groups[0]

    def next_for(self, tensor: Tensor) -> dist.ProcessGroup:
        if tensor.nbytes < LARGE_BYTES or len(self.groups) == 1:
            return self.first
        if (kind := tensor.device.type) not in self._counts:
            self._counts[kind] = self._fixed_count or self._fastest_count(tensor.device)
        self._turn += 1
        return self.groups[self._turn % self._counts[kind]]

    def _fastest_count(self, device: torch.device) -> int:
        samples = torch.zeros(len(self.groups), _SAMPLE_BYTES // 4, dtype=torch.float32, device=device)
        trials = [[self._seconds(samples, count) for count in COUNTS] for _ in range(_TRIALS)]
        slowest_ranks = torch.tensor(trials, dtype=torch.float32, device=device)
        dist.all_reduce(slowest_ranks, dist.ReduceOp.MAX, self.first)
        seconds = dict(zip(COUNTS, slowest_ranks.amin(0).tolist(), strict=True))
        best = COUNTS[0]
        for count in COUNTS[1:]:
            if seconds[count] * _LEAST_GAIN < seconds[best]:
                best = count
        log.debug("all-reduces on %s use %d streams; seconds by count: %s", device.type, best, seconds)
        return best

    def _seconds(self, samples: Tensor, count: int) -> float:
        start = time.perf_counter()
        groups = (self.groups[n % count] for n in range(len(samples)))
        works = [dist.all_reduce(row, group=g, async_op=True) for row, g in zip(samples, groups, strict=True)]
        for work in works:
            work.wait()
        samples[0, 0].item()  # a GPU has only queued the work
        return time.perf_counter() - start
