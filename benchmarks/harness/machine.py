"""Names the hardware and software that a measurement was taken on."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

_PACKAGES = ("agspeed_oss", "triton", "timm", "transformers")


def describe(device: str) -> dict[str, str]:
    cpu = f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    found = {
        "hardware": f"{torch.cuda.get_device_name()} with {cpu}" if device == "cuda" else cpu,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return platform.processor() or platform.machine()
