"""Builds a mock of the CUDA runtime, over which a process that preloads it has real `cuda` tensors."""

import importlib.util
import subprocess
from pathlib import Path

import torch

IS_AVAILABLE = (torch.version.cuda or "").startswith("13.")  # it is built on that version's headers


def build(folder: str | Path) -> dict[str, str]:
    """Compiles the mock, and returns the environment variables that put it in place."""
    packages, library = Path(torch.__file__).parents[1], Path(folder, "libcuda.so.1")
    triton = Path(importlib.util.find_spec("triton").origin).parent
    headers = packages / "nvidia/cu13/include", triton / "backends/nvidia/include"
    flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{library.name}", *(f"-I{each}" for each in headers)]
    subprocess.run(["cc", *flags, Path(__file__).with_name("mock_cuda.c"), "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder), "TRITON_INTERPRET": "0"}
