"""Loads `csrc/`, the C++ that is built once: the executor, gradient rules, the pool, masks and the like."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future
from pathlib import Path

import torch

from agspeed_oss._support import toolchain, workers
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._support.errors import CompileError

from .build import build_library, library_name

__all__ = ["build_in_background", "library_name", "load"]

_log = logging.getLogger(__name__)
_INSTALL_DIRECTORY = Path(__file__).parent

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_is_loaded = False
_failure: str | None = None
_builds: dict[Cache, Future[Path]] = {}
os.register_at_fork(after_in_child=_builds.clear)  # the thread that would finish one is gone


def load(cache: Cache) -> None:
    """Makes `torch.ops.agspeed` available, compiling it into `cache` if no installed build suits.

    Raises CompileError with the cause. A failure is remembered, since a second attempt would spend as long
    on failing the same way.
    """
    global _is_loaded, _failure
    if _is_loaded:
        return
    with _lock:
        if not _is_loaded and _failure is None:
            try:
                _load_library(cache)
                _is_loaded = True
            except (CompileError, OSError) as error:
                # torch wraps the dynamic loader's message, which is the one that names the cause.
                _failure = str(error if isinstance(error, CompileError) else error.__cause__ or error)
    if _failure is not None:
        raise CompileError(f"the C++ extension is unavailable: {_failure}")


def build_in_background(cache: Cache) -> bool:
    """Starts the build, if one is needed. Returns whether `load` would now answer without waiting for it."""
    if _is_loaded or _failure or (_INSTALL_DIRECTORY / library_name()).is_file():
        return True
    try:
        key = _key()
    except CompileError:  # there is no compiler, as `load` will say
        return True
    if not (cache in _builds or cache.has_artifact(key, ".so")):
        _builds[cache] = workers.start(cache.artifact, key, ".so", _build)
    return cache not in _builds or _builds[cache].done()


def _key() -> str:
    return digest(library_name(), toolchain.identity())


def _load_library(cache: Cache) -> None:
    if (installed := _INSTALL_DIRECTORY / library_name()).is_file():
        try:
            torch.ops.load_library(installed)
            return
        except OSError as error:  # Built on a system with a newer C++ library, for instance.
            _log.info("the installed C++ extension does not load here: %s", error.__cause__ or error)
    torch.ops.load_library(cache.artifact(_key(), ".so", _build))


def _build(output: Path) -> None:
    _log.info("compiling the C++ extension for torch %s; this happens once", torch.__version__)
    build_library(output)
