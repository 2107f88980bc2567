"""The CPU target, which generates threaded, vectorised C++.

render    a plan as C++, on `vector.h`, `math.h`, `threads.h` and `kernel.h`
sharing   one function for kernels that differ only in their numbers
kernels   builds them, and says how each may be cut into tasks
routines  builds the C++ that op families write by hand
binaries  the compiler's flags, and the one signature of all that we call
caches    the sizes of a core's caches
memory    the pool, and what fresh pages cost
rng       a generator for one thread
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.target import BuiltKernel, Context, Target, register
from agspeed_oss._support import toolchain
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.compat.cpu_library import cpu_computes_natively

from . import kernels, memory, rng

FEWEST_ROWS, FEWEST_CHUNKS = 4, 64  # even on one thread, since a sum in pieces is more precise


class Cpu(Target):
    kind, title, backend = "cpu", "CPU", "cpp"
    channels_last_dtypes = (DType.F16, DType.BF16, DType.F32)
    is_host = True
    scatters_in_order = True
    checks_first_launch = False
    long_step_seconds = 0.02

    @property
    def busy_rows(self) -> int:
        return max(torch.get_num_threads(), FEWEST_ROWS)

    @property
    def busy_chunks(self) -> int:
        return kernels.round_up(FEWEST_CHUNKS, torch.get_num_threads())

    def build(
        self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]
    ) -> list[BuiltKernel]:
        if others := {device.type for device in devices} - {self.kind}:
            raise CompileError(f'backend="cpp" cannot run on {min(others)} tensors: use "auto" or "triton"')
        return kernels.build(plans, cache)

    def precompile(self, plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> None:
        kernels.precompile(plans, cache)

    def remedy(self) -> str:
        return "mend the problems above, or run `cache clear`"

    def is_present(self) -> bool:
        return True

    def describe(self) -> str:
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"

    def hardware(self, device: torch.device) -> str:
        return toolchain.processor()

    def current_device(self) -> torch.device:
        return torch.device("cpu")

    def pools(self, size: int) -> bool:
        return size >= memory.POOLED_FROM_BYTES

    def lend_pool(self, lends: bool) -> None:
        torch.ops.agspeed.pool_serves_aten.default(lends)

    def page_fault_seconds(self, results: Sequence[Tensor | None]) -> float:
        return memory.page_fault_seconds(results)

    def release_spare_memory(self) -> None:
        memory.release_spare_memory()

    def zeros_for_reading(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return memory.unbacked_zeros(count, dtype)

    def favours_our_routines(self, dtype: torch.dtype) -> bool:
        """On a 16-bit type that it has routines for, oneDNN may use matrix units, which ours do not."""
        return dtype is torch.float32 or not cpu_computes_natively(dtype)

    def synchronize(self, device: torch.device) -> None:
        pass

    def generator_state(self, device: torch.device) -> Tensor:
        return torch.get_rng_state()

    def set_generator_state(self, device: torch.device, state: Tensor) -> None:
        torch.set_rng_state(state)

    def forked_rng(self, devices: Collection[torch.device]) -> Context:
        return rng.forked_rng()  # a GPU's ops may draw here too


register(Cpu())
