"""Stores compiled libraries, traced graphs and autotuning results on disk.

The cache holds code that we load, so it trusts only a directory that no other user can write to, and
only files that match their checksum. Entries appear by an atomic rename: readers take no lock, and a
process killed at any point leaves nothing that the next one could mistake for an entry.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import os
import platform
import shutil
import stat
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .locks import held_if_possible

FORMAT_VERSION = 1
SIZE_LIMIT = 1 << 30

# Entries live in a subdirectory with this prefix, so eviction never meets a file of the user's.
_PREFIX = "agspeed-v"
# Below this much free space the disk counts as full: a linker needs room to work.
_MIN_FREE_BYTES = 16 << 20
# An entry this fresh may be between `artifact` and `dlopen` in another process, or still being built.
_GRACE_SECONDS = 600
_BLOCK_BYTES = 4096


def digest(*parts: object) -> str:
    """Returns a hex hash of the parts' `str`, which is the same in every process."""
    return checksum(json.dumps([str(part) for part in parts]).encode())


@functools.cache
def code_version() -> str:
    """Hashes our Python and C++, for the keys of whatever that code measured or derived."""
    package = Path(__file__).resolve().parents[1]
    # A wheel carries csrc inside the package; a checkout has it alongside.
    roots = [package] if (package / "_extension" / "csrc").is_dir() else [package, package.with_name("csrc")]
    sources = sorted(
        path for root in roots for kind in ("py", "cpp", "h") for path in root.rglob(f"*.{kind}")
    )
    return digest(*(checksum(path.read_bytes()) for path in sources if path.is_file()))


def default_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "agspeed_oss"


class StoredFile(NamedTuple):
    last_used: float
    size: int
    path: Path


def entries_in(directory: Path) -> list[StoredFile]:
    """Lists the cache's files, of any format version."""
    entries = []
    for path in directory.glob(f"{_PREFIX}*/*"):
        with contextlib.suppress(FileNotFoundError):  # Other processes evict too.
            status = path.lstat()
            entries.append(StoredFile(status.st_mtime, _footprint(status), path))
    return entries


def clear(directory: Path) -> None:
    """Whatever else the user keeps in the directory stays."""
    for entries in directory.glob(f"{_PREFIX}*"):
        if entries.name.removeprefix(_PREFIX).isdecimal():
            shutil.rmtree(entries)


class Cache:
    """It is a size-bounded directory of checked files, shared by any number of threads and processes."""

    _instances: ClassVar[dict[Path, Cache]] = {}

    def __init__(self, directory: Path, size_limit: int = SIZE_LIMIT) -> None:
        self.directory = directory
        self._size_limit = size_limit
        self._bytes_until_eviction = 0
        self.refusal: str | None = None  # why a temporary directory has taken the place of the user's
        self._turns = threading.local()
        self._leave_if_unusable()

    @classmethod
    def open(cls, directory: Path | None) -> Cache:
        """Returns the process's one cache for `directory`, or for the default directory."""
        path = Path(os.path.abspath(os.path.expanduser(directory or default_directory())))
        if path not in cls._instances:
            cls._instances.setdefault(path, cls(path))
        return cls._instances[path]

    def artifact(self, key: str, suffix: str, build: Callable[[Path], None]) -> Path:
        """Returns the intact file under `key`, which `build(path)` makes if there is none.

        `path` lies in a directory of its own, where `build` may keep scratch files.
        """
        directory = self.directory
        try:
            return self._find_or_build(key, suffix, build)
        except Exception:
            # A disk that fills up surfaces as a compiler error as often as an OSError.
            self._leave_if_unusable()
            if self.directory == directory:
                raise
        return self._find_or_build(key, suffix, build)

    def has_artifact(self, key: str, suffix: str) -> bool:
        return self._path(key, suffix).is_file()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Holds off this host's other processes that ask for a turn. A suspended one is not waited for."""
        with contextlib.ExitStack() as stack:
            if not getattr(self._turns, "is_held", False):
                with contextlib.suppress(OSError):
                    self._make_directories()
                    stack.enter_context(held_if_possible(self._path(platform.node(), ".turn")))
                stack.callback(setattr, self._turns, "is_held", False)
                self._turns.is_held = True
            yield

    def load(self, key: str) -> dict[str, Any] | None:
        body = self.read(key)
        return None if body is None else dict(json.loads(body))

    def store(self, key: str, record: dict[str, Any]) -> None:
        self.write(key, json.dumps(record).encode())

    def read(self, key: str) -> bytes | None:
        """Returns what is stored under `key`, or None if it is missing or damaged."""
        path = self._path(key, ".record")
        try:
            expected, _, body = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if expected != checksum(body).encode():
            return None
        _mark_used(path)
        return body

    def write(self, key: str, body: bytes) -> None:
        """Keeps `body` for later runs, if the disk allows. Losing it costs only a measurement or a trace."""
        try:
            with self._staged(self._path(key, ".record")) as staged:
                staged.write_bytes(checksum(body).encode() + b"\n" + body)
        except OSError:
            with contextlib.suppress(OSError):
                self._leave_if_unusable()

    @property
    def _entries(self) -> Path:
        return self.directory / f"{_PREFIX}{FORMAT_VERSION}"

    def _path(self, key: str, suffix: str) -> Path:
        return self._entries / (digest(key, suffix) + suffix)

    def _find_or_build(self, key: str, suffix: str, build: Callable[[Path], None]) -> Path:
        path = self._path(key, suffix)
        seal = path.with_name(path.name + ".sum")
        if not _is_intact(path, seal):
            self._make_directories()
            with held_if_possible(path.with_name(path.name + ".lock")):
                if not _is_intact(path, seal):
                    with self._staged(seal) as staged_seal, self._staged(path) as staged:
                        build(staged)
                        staged_seal.write_text(checksum(staged.read_bytes()))
        _mark_used(path)
        _mark_used(seal)
        return path

    @contextlib.contextmanager
    def _staged(self, path: Path) -> Iterator[Path]:
        """Yields a place to write; what is written there becomes `path` unless the block raises."""
        self._make_directories()
        with tempfile.TemporaryDirectory(prefix="staging-", dir=path.parent) as scratch:
            staged = Path(scratch, path.name)
            yield staged
            staged.chmod(0o600)
            self._bytes_until_eviction -= _footprint(staged.stat())
            staged.replace(path)
        # Listing the cache is slow, so it waits for the first write and then for a share of the limit.
        if self._bytes_until_eviction < 0:
            self._bytes_until_eviction = self._size_limit // 16
            self._evict()

    def _evict(self) -> None:
        """Deletes the least recently used entries, of any format version, until the rest fit."""
        entries = []
        with contextlib.suppress(OSError):
            entries = entries_in(self.directory)
        excess = sum(size for _, size, _ in entries) - self._size_limit
        for last_used, size, path in sorted(entries):
            if time.time() - last_used < _GRACE_SECONDS:
                break
            if path.name.startswith("staging-"):  # Left by a process that was killed.
                shutil.rmtree(path, ignore_errors=True)
            elif excess > 0:
                with contextlib.suppress(OSError):
                    path.unlink()
                excess -= size

    def _make_directories(self) -> None:
        """This runs before every write, because a user may clear the cache while we run."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._entries.mkdir(mode=0o700, exist_ok=True)

    def _objection(self) -> str | None:
        """Says why the directory cannot serve as the cache, if it cannot."""
        try:
            for path in (self.directory, self._entries):
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
                status = path.stat()
                if status.st_uid != os.geteuid():
                    return "it belongs to another user"
                if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                    return "other users can write to it (`chmod -R go-w` mends that)"
            volume = os.statvfs(self._entries)
            if volume.f_flag & getattr(os, "ST_NOEXEC", 0):
                return "its file system is mounted noexec"
            if volume.f_blocks and volume.f_bavail * volume.f_frsize < _MIN_FREE_BYTES:
                return "its disk is full"
            with tempfile.TemporaryFile(dir=self._entries, buffering=0) as probe:
                probe.write(bytes(_BLOCK_BYTES))
        except OSError as error:
            return f"it is not writable ({error.strerror})"
        return None

    def _leave_if_unusable(self) -> None:
        """Moves to a private temporary directory, at most once, if ours has a fault."""
        if self.refusal or (objection := self._objection()) is None:
            return
        refused = self.directory
        self.directory, self.refusal = _temporary_directory(), objection
        warnings.warn(
            f"agspeed_oss cannot use the cache directory {refused}: {objection}. Kernels and tuning results "
            "will not outlast this process; set AGSPEED_CACHE_DIR to a private directory to keep them.",
            stacklevel=2,
        )


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_intact(path: Path, seal: Path) -> bool:
    try:
        return seal.read_bytes() == checksum(path.read_bytes()).encode()
    except OSError:
        return False


def _mark_used(path: Path) -> None:
    # Eviction orders by modification time, since most volumes do not keep access times.
    with contextlib.suppress(OSError):
        os.utime(path)


def _footprint(status: os.stat_result) -> int:
    """Returns the space that a file takes, since a hundred bytes still fill a block."""
    return max(status.st_size, _BLOCK_BYTES)


def _temporary_directory() -> Path:
    path = Path(tempfile.mkdtemp(prefix="agspeed-"))
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child inherits this handler.
            shutil.rmtree(path, ignore_errors=True)

    return path
