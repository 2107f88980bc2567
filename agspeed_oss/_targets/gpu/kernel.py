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
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.routine import Sizes
from agspeed_oss._support.cache import Cache, digest

from .render import HEADER, render
from .tiling import Config, Tiling

ALIGNMENT = 16  # of pointers in bytes and of sizes in elements, as in `triton.jit`
BUFFER_REACH = 2**31 - 1  # bytes, as in `triton.jit`
NARROW_REACH = 2**30  # half of int32's range is left for the masked positions past the end of a tile

_POINTERS = {DType.BOOL: "*u1", DType.F16: "*fp16", DType.F32: "*fp32", DType.F64: "*fp64"}


class Assumptions(NamedTuple):
    """What a binary takes for granted about its arguments."""

    aligned: tuple[bool, ...]  # for each pointer, then each size
    narrow: bool  # 32-bit indices suffice
    vast: tuple[int, ...] = ()  # on AMD, the pointers whose storage is beyond a buffer instruction's reach


class TritonKernel:
    def __init__(self, name: str, plan: Plan, cache: Cache) -> None:
        self.name = name
        self.tiling = Tiling.of(plan)
        self.source = render(name, self.tiling)
        self.function = _load(name, f"{HEADER}\n\n{self.source}", cache)
        self.pointers = len(plan.kernel.parameters)
        self.example_sizes = tuple(symbol.hint for symbol in plan.kernel.symbols)

    def programs(self, config: Config, sizes: Sequence[int]) -> int:
        return self.tiling.programs(config, self._at(sizes))

    def assumptions(self, sizes: Sequence[int]) -> Assumptions:
        """Returns what holds at these sizes, if every pointer is aligned."""
        reach = map(self._at(sizes), self.tiling.reach)
        aligned = (True,) * self.pointers + tuple(size % ALIGNMENT == 0 for size in sizes)
        return Assumptions(aligned, narrow=max(map(abs, reach)) <= NARROW_REACH)

    def constants(self, config: Config, assumptions: Assumptions) -> dict[str, Any]:
        index = tl.int32 if assumptions.narrow else tl.int64
        return {"ROWS": config.rows, "COLUMNS": config.columns, "INDEX": index}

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
            for position, aligned in enumerate(assumptions.aligned)
            if aligned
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
        return Sizes(dict(zip(self.tiling.plan.kernel.symbols, sizes, strict=True)))


def _load(name: str, text: str, cache: Cache) -> Any:
    """Returns the `triton.jit` function. Triton reads its text back from a file, so the cache holds one."""

    def write(path: Path) -> None:
        path.write_text(text)

    module = types.ModuleType(name)
    exec(compile(text, cache.artifact(digest(text), ".py", write), "exec"), vars(module))
    return getattr(module, name)
