"""Checks an installation. Each check says what it found, or what is wrong and how to mend it."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import nn

from agspeed_oss import _extension
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend.optimize import optimize
from agspeed_oss._support import toolchain
from agspeed_oss._support.cache import Cache, default_directory
from agspeed_oss._support.options import Options
from agspeed_oss._torch.patches import PATCHES, torch_version

from .report import report
from .verify import verify

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


class _Caution(Exception):
    """It is worth knowing, but is no failure. Each argument is a line."""


def examine() -> bool:
    """Prints a line for each check, and says whether all passed."""
    tested = "pip install 'torch>={}.{},<{}.{}'".format(*OLDEST_TORCH, NEWEST_TORCH[0], NEWEST_TORCH[1] + 1)
    compiler = "install g++ or clang++ with C++20, or set CXX to one"
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("versions", _versions, tested),
        ("patches to torch", _patches, f"upgrade agspeed_oss, or {tested}"),
        ("settings", _settings, "correct or unset the variable"),
        *((f"{target.title}s", target.describe, target.remedy()) for target in TARGETS.values()),
        ("cache", _cache, "set AGSPEED_CACHE_DIR to a private directory with free space"),
        ("compiler", toolchain.identity, compiler),
        ("gradient library", _gradient_library, compiler),
        *(
            (f"{target.title} kernel", partial(_kernel, target.backend, kind), target.remedy())
            for kind, target in TARGETS.items()
            if target.is_present()
        ),
    ]
    passed = True
    for name, check, remedy in checks:
        try:
            print(f"ok       {name}: {check()}", flush=True)
        except _Caution as caution:
            lines = (f"warning  {name}: {line}\n" for line in caution.args)
            print(*lines, f"         remedy: {remedy}", sep="", flush=True)
        except Exception as error:
            print(f"PROBLEM  {name}: {error}\n         remedy: {remedy}", flush=True)
            passed = False
    return passed


def _version_of(*packages: str) -> str | None:
    for package in packages:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _versions() -> str:
    if torch_version() < OLDEST_TORCH:
        raise RuntimeError(f"torch {torch.__version__} is older than any that we support")
    found = (
        f"agspeed_oss {_version_of('agspeed_oss') or 'from source'}, Python {platform.python_version()}, "
        f"torch {torch.__version__}"
    )
    if torch_version() > NEWEST_TORCH:
        raise _Caution(f"{found}, which is newer than any that we tested")
    return found


def _patches() -> str:
    if skipped := [patch for patch in PATCHES if patch.obstacle]:
        raise _Caution(*(f"'{p.name}' is skipped, because {p.obstacle}. So {p.loss}." for p in skipped))
    return f"all {sum(patch.is_needed for patch in PATCHES)} fit"


def _settings() -> str:
    if Options.read().disabled:
        raise RuntimeError("AGSPEED_DISABLE is set, so optimize() does nothing")
    return ", ".join(f"{k}={v}" for k, v in os.environ.items() if k.startswith("AGSPEED_")) or "the defaults"


def _cache() -> str:
    directory = Options.read().cache_directory or default_directory()
    if refusal := Cache.open(directory).refusal:
        raise RuntimeError(f"{directory} cannot be used: {refusal}")
    return str(directory)


def _gradient_library() -> str:
    _extension.load(Cache.open(Options.read().cache_directory))
    return "loaded"


def _kernel(backend: str, device: str) -> str:
    layers = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.LayerNorm(32)).to(device)
    with mock.patch.dict(os.environ, AGSPEED_LOG="warning"):
        model = optimize(layers, backend=backend, strict=True)
    error = max(verify(model, torch.randn(16, 32, device=device)).values())
    if not (kernels := report(model).to_dict()["kernels"]):
        raise RuntimeError("no kernel ran")
    return f"{len(kernels)} kernels ran, and differ from eager by {error:.0e}"
