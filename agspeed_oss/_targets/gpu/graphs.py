"""Captures a CUDA graph. `_runtime/cuda_graphs/manager.py` decides what to capture, and when to replay."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.target import GraphCapturer, Layout, ResultPool
from agspeed_oss._support import collector
from agspeed_oss._torch.compat.cuda_graphs import (
    allocating_to,
    drop_blas_workspaces,
    hold_pool,
    stop_allocating_to,
)
from agspeed_oss._torch.dynamo.utils import summary

log = logging.getLogger(__name__)

_CAPTURING = threading.Lock()


@cache
def capturer(device: torch.device) -> Graphs | None:
    # Only torch's own allocator keeps a pool's free blocks where they are.
    if torch.cuda.is_current_stream_capturing() or torch.cuda.get_allocator_backend() != "native":
        return None
    graphs, generator = Graphs(device), torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    try:
        generator.graphsafe_set_state(generator.clone_state())  # a failure may leave it in capture mode
        graphs.capture_tiny_graph()
        graphs.result_pool()([])
    except (RuntimeError, AttributeError, TypeError) as error:
        log.debug("%s cannot capture CUDA graphs: %s", device, summary(error))
        return None
    finally:
        generator.graphsafe_set_state(state)
    return graphs


class Graphs(GraphCapturer):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A pool's memory is reused only on the stream that first had it, so all captures share one.
        self._stream = torch.cuda.Stream(device)
        self._user_captures = False

    def capture_state(self) -> Hashable | None:
        if torch.cuda.is_current_stream_capturing():
            self._user_captures = True
            return None
        cudnn: Any = torch.backends.cudnn
        precisions = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
        algorithms = cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
        return torch.cuda.current_stream(self._device).cuda_stream, precisions, algorithms

    def obstacle(self) -> str | None:
        if self._user_captures:
            return (
                "you capture CUDA graphs yourself, and they may rely on the workspaces that a capture drops"
            )
        # Nothing else can use a graph's pool, so a step that is not replayed needs as much again.
        within_reach = torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)
        if 2 * torch.cuda.max_memory_reserved(self._device) > within_reach:
            return "the process has reserved more than half of the GPU's memory"
        return None

    def result_pool(self) -> ResultPool:
        return _ResultPool(self._device)

    def capture(
        self, function: Callable[[], Any], beside: Any, least_bytes: int
    ) -> tuple[torch.cuda.CUDAGraph, Any]:
        def in_a_new_pool() -> Any:
            # Blocks merge only within a segment, so one large segment wastes far less than many small ones.
            if torch.cuda.memory_stats(self._device)["max_split_size"] not in range(1, least_bytes + 1):
                torch.UntypedStorage(least_bytes, device=self._device)
            return function()

        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # the pool takes the place of what plain runs have cached
        try:
            with _own_blas_workspace():
                if beside:
                    return self._capture(function, beside.pool())
                return self._capture(in_a_new_pool, torch.cuda.graph_pool_handle())
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self.capture_tiny_graph()  # in older versions of torch, only that frees the generator
            raise

    def capture_tiny_graph(self) -> None:
        self._capture(lambda: torch.zeros(1, device=self._device), torch.cuda.graph_pool_handle())

    def _capture(self, function: Callable[[], Any], pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
        """It avoids `torch.cuda.graph`, which would stay on its stream if the capture failed."""
        # Garbage may hold a graph, and destroying that would spoil the capture.
        with _CAPTURING, collector.paused(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")  # data loaders and NCCL go on
                try:
                    results = function()
                finally:
                    graph.capture_end()
            except BaseException:
                graph.reset()
                stop_allocating_to(pool, self._device)
                raise
        return graph, results


class _ResultPool:
    """Its tensors come from torch's allocator, which therefore honours `record_stream` and `resize_`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        weakref.finalize(self, hold_pool(self._pool, device)).atexit = False

    def __call__(self, layouts: Sequence[Layout]) -> list[Tensor]:
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._allocate(layouts)
        torch.cuda.empty_cache()  # older versions of torch do not try that while they allocate to a pool
        return self._allocate(layouts)

    def _allocate(self, layouts: Sequence[Layout]) -> list[Tensor]:
        with allocating_to(self._pool, self._device):
            return [layout.empty(self._device) for layout in layouts]


@contextlib.contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """cuBLAS keeps one for each stream, so a graph would use one that lies in another graph's pool."""
    drop_blas_workspaces()
    try:
        yield
    finally:
        drop_blas_workspaces()
