"""Reads and checks `optimize`'s arguments and our environment variables."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path

BACKENDS = ("auto", "cpp", "triton")
_SWITCH = {
    "": False,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
}
_LEVELS = {name.lower(): getattr(logging, name) for name in ("DEBUG", "INFO", "WARNING", "ERROR")}


@dataclass(frozen=True)
class Options:
    backend: str
    strict: bool
    memory_budget: float
    disabled: bool
    cache_directory: Path | None
    log_level: int | None
    background: bool
    fusion_limit: int | None = None  # for developers: see `_compiler.fuse.fuse`

    @property
    def may_prefer_eager(self) -> bool:
        """A chosen back end must run its kernels, and eager would not keep to a memory budget."""
        return self.backend == "auto" and self.memory_budget == 1

    @property
    def builds_in_background(self) -> bool:
        """`strict` must raise in the first step."""
        return self.background and self.may_prefer_eager and not self.strict

    @staticmethod
    def read(backend: str = "auto", strict: bool = False, memory_budget: float = 1.0) -> Options:
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {strict!r}")
        if isinstance(memory_budget, bool) or not isinstance(memory_budget, int | float):
            raise TypeError(f"memory_budget must be a number from 0 to 1, not {memory_budget!r}")
        if not 0 <= memory_budget <= 1:
            raise ValueError(f"memory_budget must be a number from 0 to 1, not {memory_budget!r}")
        directory = os.environ.get("AGSPEED_CACHE_DIR")
        return Options(
            backend,
            strict,
            float(memory_budget),
            disabled=_SWITCH[_setting("AGSPEED_DISABLE", list(_SWITCH))],
            cache_directory=Path(directory).expanduser() if directory else None,
            log_level=_log_level(_setting("AGSPEED_LOG", [*_LEVELS, *_SWITCH])),
            background=_SWITCH[_setting("AGSPEED_BACKGROUND", list(_SWITCH)) or "on"],
        )


def _setting(name: str, valid: list[str]) -> str:
    value = os.environ.get(name, "")
    if value.strip().lower() not in valid:
        raise ValueError(f"{name} must be one of {', '.join(filter(None, valid))}, not {value!r}")
    return value.strip().lower()


def _log_level(setting: str) -> int | None:
    if setting in _SWITCH:
        return None if not setting else logging.INFO if _SWITCH[setting] else logging.WARNING
    return int(_LEVELS[setting])
