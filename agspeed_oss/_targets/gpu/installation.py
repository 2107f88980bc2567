"""Finds which Triton is installed, and which one this torch asks for."""

import importlib.metadata
import re

import torch

_PACKAGES = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


def triton_version() -> str | None:
    found = (each for name in _PACKAGES for each in importlib.metadata.distributions(name=name))
    return next((distribution.version for distribution in found), None)


def install_command() -> str:
    """Says how to get the Triton that suits this torch. Its name and version differ between builds."""
    try:
        requirements = importlib.metadata.requires("torch") or []
    except importlib.metadata.PackageNotFoundError:  # a source tree
        requirements = []
    pinned = (line.partition(";")[0].strip() for line in requirements if re.match(r"[\w-]*triton", line))
    wanted = next(pinned, "triton-rocm" if torch.version.hip else "triton")
    on_pypi = re.fullmatch(r"triton(?![\w-])[^+]*", wanted)  # a vendor's build or a nightly one is not
    return f"`pip install '{wanted}'`" + ("" if on_pypi else " with the index that torch came from")
