"""Loads a rendered kernel into Triton, and compiles it to binaries.

We say what a binary may assume instead of leaving that to `triton.jit`, which needs a GPU and live tensors.
So the binaries that are inspected ahead of time are the ones that run.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.formulas import Formula, value_of
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.values import Constant, identity
from agspeed_oss._compiler.routine import Sizes
from agspeed_oss._support.cache import Cache, digest

from .gemm import GemmRenderer
from .render import HEADER, Renderer
from .tiling import Config, Tiling

ALIGNMENT = 16  # of pointers in bytes and of sizes in elements, as in `triton.jit`
BUFFER_REACH = 2**31 - 1  # bytes, as in `triton.jit`
NARROW_REACH = 2**30  # half of int32's range is left for the masked positions past the end of a tile

_POINTERS = {DType.BOOL: "*u1", DType.F16: "*fp16", DType.F32: "*fp32", DType.F64: "*fp64"}


class Assumptions(NamedTuple):
    """What a binary takes for granted about its arguments, which are its pointers and then its sizes."""

    narrow: bool  # 32-bit indices suffice
    unaligned: tuple[int, ...] = ()  # all other arguments are aligned
    vast: tuple[int, ...] = ()  # on AMD, the pointers whose storage is beyond a buffer instruction's reach


class TritonKernel:
    """It takes a pointer for each operand and result, then the values of `symbols`, then `constants`."""

    def __init__(self, name: str, plan: Plan, cache: Cache) -> None:
        self.name = name
        self.tiling = Tiling.of(plan)
        self.source = (GemmRenderer if plan.columns else Renderer)(self.tiling).source(name)
        self.function = _load(name, f"{HEADER}\n\n{self.source}", cache)
        self.pointers, self.symbols = len(plan.kernel.parameters), plan.kernel.symbols
        self.example_sizes = tuple(symbol.hint for symbol in self.symbols)
        self.reach = self.tiling.reach
        # The launch fills a scatter's result, since no program could tell when all others have done so.
        start = plan.scatter and identity(plan.scatter.combine, plan.closing[0].value.dtype)
        self.initial = start.number if isinstance(start, Constant) else None

    def grid(self, config: Config) -> Formula:
        return self.tiling.grid(config)

    def programs(self, config: Config, sizes: Sequence[int]) -> int:
        return value_of(self.grid(config), self._at(sizes))

    def assumptions(self, sizes: Sequence[int]) -> Assumptions:
        """Returns what holds at these sizes, if every pointer is aligned."""
        unaligned = tuple(n for n, size in enumerate(sizes, self.pointers) if size % ALIGNMENT)
        return Assumptions(max(map(abs, self._at(sizes)(self.reach))) <= NARROW_REACH, unaligned)

    def constants(self, config: Config, assumptions: Assumptions) -> dict[str, Any]:
        index = tl.int32 if assumptions.narrow else tl.int64
        return {**config.constants, "INDEX": index}

    def fix_cache_key(self) -> None:
        """Python 3.11's parser can fail on two threads at once, and Triton would then keep a wrong key."""
        _ = self.function.cache_key

    def compile(self, config: Config, assumptions: Assumptions, target: GPUTarget) -> Any:
        """Compiles a binary, which needs no GPU. Triton keeps it in its own cache on disk."""
        kernel, constants = self.tiling.plan.kernel, self.constants(config, assumptions)
        signature = {str(p): _POINTERS.get(p.dtype, f"*{p.dtype}") for p in kernel.parameters}
        signature |= {symbol.name: "i32" if assumptions.narrow else "i64" for symbol in kernel.symbols}
        signature |= dict.fromkeys(constants, "constexpr")
        attributes = {
            (position,): [["tt.divisibility", ALIGNMENT]]
            for position in range(self.pointers + len(self.symbols))
            if position not in assumptions.unaligned
        }
        if target.backend == "hip" and triton.knobs.amd.use_buffer_ops:
            for position in set(range(self.pointers)).difference(assumptions.vast):
                attributes.setdefault((position,), []).append(["tt.pointer_range", 32])
        options = {
            "num_warps": config.warps,
            "enable_fp_fusion": False,  # with it, `x * s - max(x * s)` would not be 0 at the maximum
            "enable_reflect_ftz": False,  # NVIDIA's libdevice would flush denormals, which ATen keeps
            "debug": bool(kernel.checks),  # keeps device_assert
            "sanitize_overflow": False,  # integers wrap around, as ATen's do
        }
        return triton.compile(ASTSource(self.function, signature, constants, attributes), target, options)

    def _at(self, sizes: Sequence[int]) -> Sizes:
        return Sizes(dict(zip(self.symbols, sizes, strict=True)))


def _load(name: str, text: str, cache: Cache) -> Any:
    """Returns the `triton.jit` function. Triton reads its text back from a file, so the cache holds one."""

    def write(path: Path) -> None:
        path.write_text(text)

    module = types.ModuleType(name)
    exec(compile(text, cache.artifact(digest(text), ".py", write), "exec"), vars(module))
    return getattr(module, name)
