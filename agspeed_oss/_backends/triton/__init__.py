"""Triton for NVIDIA and AMD GPUs. Triton itself is imported only when a kernel is built.

tiling     a plan as two-dimensional tiles, and the tile shapes to try
render     its source; `device` holds the functions that the source calls
kernel     its binaries, one for each tile shape and set of assumptions
launch     picks the binary that suits the arguments, and calls it
builder    compiles a program's kernels, and drops the candidates that fail
assembly   reads a binary for spills and narrow accesses, with no GPU
"""

import importlib.metadata
import importlib.util
import re
from collections.abc import Collection, Mapping

import torch

from ..._cache import Cache
from ..._errors import CompileError
from ..._ir.plan import Plan
from ..built import BuiltKernel

__all__ = ["build", "install_command"]


def build(plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> list[BuiltKernel]:
    if importlib.util.find_spec("triton") is None:
        raise CompileError(f"Triton is not installed: run {install_command()}")
    from . import builder

    return builder.build(plans, cache, devices)


def install_command() -> str:
    """How to get the Triton that suits this torch. Its name and version differ from build to build."""
    try:
        requirements = importlib.metadata.requires("torch") or []
    except importlib.metadata.PackageNotFoundError:  # a source tree
        requirements = []
    pinned = (line.partition(";")[0].strip() for line in requirements if re.match(r"[\w-]*triton", line))
    wanted = next(pinned, "triton-rocm" if torch.version.hip else "triton")
    on_pypi = re.fullmatch(r"triton(?![\w-])[^+]*", wanted)  # a vendor's build or a nightly one is not
    return f"`pip install '{wanted}'`" + ("" if on_pypi else " with the index that torch came from")
