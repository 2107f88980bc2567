"""The GPU target: Triton kernels for NVIDIA and AMD. Triton is imported only when a kernel is built.

tiling        a plan as two-dimensional tiles, and the tile shapes to try
render        its source; `device` holds the functions that the source calls
gemm          the main loop of a GEMM, within that source
grouped       hand-written kernels for the grouped GEMMs of experts
kernel        its binaries, one for each tile shape and set of assumptions
launch        describes a launch to the executor, which picks the binary that suits the arguments
driver        the driver's functions, and the loading of a binary
budget        which kernels are worth autotuning
builder       compiles a program's kernels, and drops the candidates that fail
interpreter   patches Triton's interpreter to behave as a GPU does
assembly      reads a binary for spills and narrow accesses, with no GPU
batching      many casts, or many counters, in one launch
clock         timing with CUDA events
graphs        the capture of a CUDA graph
installation  which Triton suits this torch
"""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.program import Program
from agspeed_oss._compiler.target import BuiltKernel, Context, GraphCapturer, Stopwatch, Target, register
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError

from . import batching, clock, graphs
from .installation import install_command, triton_version


class Gpu(Target):
    kind, title, backend = "cuda", "GPU", "triton"  # ROCm's too
    busy_rows, busy_chunks = 256, 1024
    channels_last_dtypes = (DType.F16, DType.BF16)  # those of tensor cores
    is_host = False
    scatters_in_order = False
    checks_first_launch = True  # the kernel may never have met this GPU
    fuses_gemms = True
    benchmarks_in_turns = True

    def build(
        self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]
    ) -> list[BuiltKernel]:
        if importlib.util.find_spec("triton") is None:
            raise CompileError(f"Triton is not installed: {self.remedy()}")
        from . import builder

        return builder.build(plans, cache, devices)

    def precompile(self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> None:
        if importlib.util.find_spec("triton") is not None:
            from . import builder

            builder.precompile(plans, cache, devices)

    def batch_launches(self, program: Program) -> Program:
        return batching.batch_launches(program, self.kind)

    def remedy(self) -> str:
        return f"run {install_command()}"

    def is_present(self) -> bool:
        return torch.cuda.is_available()

    def describe(self) -> str:
        gpus, version = [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))], triton_version()
        if gpus and not version:
            raise RuntimeError("there is a GPU, but no Triton to build its kernels")
        return f"{', '.join(gpus) or 'no GPU'}, Triton {version or 'absent (only GPUs need it)'}"

    def hardware(self, device: torch.device) -> str:
        gpu = torch.cuda.get_device_properties(device)  # a process may be given only part of it
        return f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"

    def current_device(self) -> torch.device | None:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None

    def made_current(self, device: torch.device) -> Context:
        return torch.cuda.device(device)

    def own_memory(self, device: torch.device) -> int:
        return int(torch.cuda.get_device_properties(device).total_memory)

    def release_spare_memory(self) -> None:
        torch.cuda.empty_cache()

    def attention_backends(self, device: torch.device, is_dynamic: bool) -> dict[str, Any]:
        # Torch sets its own order in the first choice of a process, and would overwrite ours.
        query = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        torch.ops.aten._fused_sdp_choice(query, query, query)
        found = {"flash": SDPBackend.FLASH_ATTENTION, "memory-efficient": SDPBackend.EFFICIENT_ATTENTION}
        # cuDNN builds a plan for each new shape, which a timing at one shape would not show.
        return found if is_dynamic else found | {"cuDNN": SDPBackend.CUDNN_ATTENTION}

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def device_time(self, function: Callable[[], Any], device: torch.device) -> float:
        return clock.device_time(function, device)

    def stopwatch(self, device: torch.device) -> Stopwatch:
        return clock.stopwatch(device)

    def fence(self, device: torch.device) -> Callable[[], bool]:
        return clock.fence(device)

    def capturer(self, device: torch.device) -> GraphCapturer | None:
        return graphs.capturer(device)

    def generator_state(self, device: torch.device) -> Tensor | None:
        is_capturing = torch.cuda.is_current_stream_capturing()
        return None if is_capturing else _generator_of(device).get_state()

    def set_generator_state(self, device: torch.device, state: Tensor) -> None:
        _set_state(device, state, seeds_rnns=_reset_rnn_state(device))

    @contextlib.contextmanager
    def forked_rng(self, devices: Collection[torch.device]) -> Iterator[None]:
        """A GPU's dropout takes no generator, so the process's is saved and restored."""
        with contextlib.ExitStack() as stack:
            for device in devices:
                state = torch.cuda.get_rng_state(device)
                stack.callback(_set_state, device, state, seeds_rnns=_reset_rnn_state(device))
                _set_state(device, state, seeds_rnns=True)  # so that an RNN drops alike in two forks
            yield


def _set_state(device: torch.device, state: Tensor, *, seeds_rnns: bool) -> None:
    """After torch's setter, cuDNN's next RNN draws a seed for its dropout, which shifts all later numbers."""
    torch.cuda.set_rng_state(state, device)
    if not seeds_rnns:
        _reset_rnn_state(device)


def _reset_rnn_state(device: torch.device) -> bool:
    """Returns whether cuDNN's next RNN would have drawn a seed. Now it will not."""
    ask = getattr(torch.ops.agspeed, "reset_rnn_state", None)  # the extension may have failed to build
    return ask is None or bool(ask(device))


@cache
def _generator_of(device: torch.device) -> torch.Generator:
    """A call with dropout asks twice, and `get_rng_state` spends most of its time on finding this."""
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


register(Gpu())
