"""Compiles a kernel for a GPU that need not be present, and reads the assembly for what would slow it."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from agspeed_oss._compiler.ir.index import Index
from agspeed_oss._compiler.ir.sizes import Size, exact_quotient
from agspeed_oss._compiler.ir.values import Parameter

from .kernel import TritonKernel
from .render import HEADER
from .tiling import VECTOR_BITS, Config

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

_FILE = re.compile(r'\.file\s+(\d+)\s.*"([^"\n]+)"')
_PLACE = re.compile(r"\.loc\s+(\d+)\s+(\d+)")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_PTX_ACCESS = re.compile(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_AMD_ACCESS = re.compile(r"\b(?:global|buffer|flat)_(?:load|store)_[su]?(byte|short|dword)(?:x(\d))?")
_TENSOR_CORES = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|v_mfma_)")
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32}


def faults(kernel: TritonKernel, config: Config, target: GPUTarget) -> list[str]:
    """Returns the spills, idle tensor cores and needlessly narrow accesses, at the traced sizes."""
    binary = kernel.compile(config, kernel.assumptions(kernel.example_sizes), target)
    widths = access_widths(kernel, binary)
    found = [
        f"{parameter} moves {widths[str(parameter)]} bits at a time"
        for parameter in streamed(kernel, config, target)
        if widths[str(parameter)] < VECTOR_BITS
    ]
    if kernel.tiling.plan.columns and not _TENSOR_CORES.search(_text_of(binary)):
        found.append("it multiplies without tensor cores")
    if spilled := spilled_bytes(binary):
        found.append(f"each thread spills {spilled} bytes")
    return found


def streamed(kernel: TritonKernel, config: Config, target: GPUTarget) -> list[Parameter]:
    """Returns the buffers that are contiguous and aligned along the lane, with a vector for every thread."""
    tiling, lane = kernel.tiling, kernel.tiling.plan.lane
    # A GEMM's elements go to the threads that its tensor cores want them in.
    if lane is None or tiling.plan.scatter or tiling.plan.columns:
        return []
    run = config.columns if lane in tiling.column_axes else config.rows

    def is_vector(index: Index, bits: int) -> bool:
        length = VECTOR_BITS // bits
        rows = 1 if index.axes.isdisjoint(tiling.row_axes) else config.rows
        columns = 1 if index.axes.isdisjoint(tiling.column_axes) else config.columns
        sizes: list[Size] = [run, lane.extent, *index.lookups.values()]
        for form in index, *(window.position for window in index.windows):
            if form.stride(lane):
                sizes += [form.flat.offset, *(step for axis, step in form.flat.terms if axis is not lane)]
        sizes += [window.extent for window in index.windows if window.position.stride(lane)]
        return (
            index.stride(lane) == 1
            and lane not in index.irregular_axes
            and rows * columns >= length * config.warps * target.warp_size
            and all(exact_quotient(size, length) is not None for size in sizes)
        )

    accesses = tiling.plan.kernel.accesses
    ruled_out = {store.parameter for store in tiling.plan.partial_stores}  # one row for a whole program
    ruled_out |= {a.parameter for a in accesses if not is_vector(a.index, a.parameter.dtype.bits)}
    return [parameter for parameter in tiling.plan.kernel.parameters if parameter not in ruled_out]


def access_widths(kernel: TritonKernel, binary: Any) -> dict[str, int]:
    """Returns the bits of the narrowest access to each buffer. Line numbers say which one it touches."""
    text = _text_of(binary)
    source = dict(enumerate(f"{HEADER}\n\n{kernel.source}".splitlines(), start=1))
    file_name = Path(kernel.function.fn.__code__.co_filename).name
    ours = {number for number, path in _FILE.findall(text) if Path(path).name == file_name}
    # Inside inline assembly, the numbers count that assembly's own lines.
    text = _INLINE_ASSEMBLY.sub(lambda block: _PLACE.sub("", block[0]), text)
    widths, buffer = defaultdict(list), None
    for instruction in text.splitlines():
        if (place := _PLACE.search(instruction)) and place[1] in ours:
            line = source.get(int(place[2]), "")  # an assertion keeps its number from another file
            access = re.search(r"tl\.(?:load|store)\((\w+)", line)
            buffer = access[1] if access else None
        elif bits := _bits_moved(instruction):
            widths[buffer].append(bits)
    # LLVM drops the line of an instruction that it hoists. A buffer left with none may be any of those.
    names = map(str, kernel.tiling.plan.kernel.parameters)
    return {name: min(widths[name] or widths[None], default=0) for name in names}


def _text_of(binary: Any) -> str:
    return binary.asm["ptx" if binary.metadata.target.backend == "cuda" else "amdgcn"]


def _bits_moved(instruction: str) -> int:
    if match := _PTX_ACCESS.search(instruction):
        return int(match[1] or 1) * int(match[2])
    if match := _AMD_ACCESS.search(instruction):
        return _AMD_BITS[match[1]] * int(match[2] or 1)
    return 0


def spilled_bytes(binary: Any) -> int:
    if binary.metadata.target.backend == "hip":
        (registers,) = re.findall(r"\.vgpr_spill_count:\s+(\d+)", binary.asm["amdgcn"])
        return 4 * int(registers)
    with tempfile.TemporaryDirectory() as folder:

        def run(tool: Any, *args: str) -> str:
            return subprocess.check_output(
                [tool.path, *args], cwd=folder, stderr=subprocess.STDOUT, text=True
            )

        Path(folder, "kernel.cubin").write_bytes(binary.asm["cubin"])
        if "STACK:0 " in run(triton.knobs.nvidia.cuobjdump, "-res-usage", "kernel.cubin"):
            return 0
        # `sin` has an array on the stack too. Only the assembler can tell that from a spill.
        Path(folder, "kernel.ptx").write_text(binary.asm["ptx"])
        (architecture,) = re.findall(r"^\.target (\w+)", binary.asm["ptx"], re.MULTILINE)
        log = run(
            get_ptxas(binary.metadata.target.arch),
            "-v",
            "--fmad=false",
            f"-arch={architecture}",
            "kernel.ptx",
        )
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)))
