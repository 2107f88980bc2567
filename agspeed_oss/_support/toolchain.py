"""Finds and runs this machine's C++ compiler."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from . import workers
from .errors import CompileError

_USUAL_COMPILERS = ("c++", "g++", "clang++")
_TIMEOUT_SECONDS = 900
_MAX_DIAGNOSTIC_CHARS = 4000
# The fields of /proc/cpuinfo that name the model and its features, on x86 and on Arm.
_CPUINFO_FIELDS = ("model name", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")

# A data loader's worker that was forked meanwhile would inherit the compiler's pipes, and hold them open.
_spawning = threading.RLock()
os.register_at_fork(
    before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release
)


def compiler() -> tuple[str, ...]:
    """Returns the compiler's command: `$CXX`, which may be several words, or the first usual one."""
    return _find_compiler(os.environ.get("CXX", "").strip(), os.environ.get("PATH"))


def identity() -> str:
    """Returns the compiler's command and version, for cache keys."""
    return _identify(compiler())


@functools.cache
def processor() -> str:
    """Returns the CPU's model and feature flags, for the keys of code that suits only this machine."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()}"
    fields = {
        name.strip(): value.strip() for name, _, value in (x.partition(":") for x in first_core.split("\n"))
    }
    return " ".join([platform.machine(), *(fields[name] for name in _CPUINFO_FIELDS if name in fields)])


def native_flags() -> list[str]:
    """Returns the flags that let the compiler use every instruction that this processor has."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return ["-march=native" if is_x86 else "-mcpu=native"]


def compile_object(source: Path, output: Path, flags: Sequence[str]) -> None:
    """Compiles one source file to an object file that `compile_library` can link."""
    _run([*compiler(), "-c", "-fPIC", str(source), *flags, "-o", str(output)])


def compile_library(sources: Sequence[Path], output: Path, flags: Sequence[str]) -> None:
    """Compiles and links source or object files into a shared library."""
    # Flags follow the sources, because a linker drops a library that nothing before it needs.
    _run([*compiler(), "-shared", "-fPIC", *map(str, sources), *flags, "-o", str(output)])
    if not output.is_file():
        raise CompileError(
            f"the C++ compiler `{shlex.join(compiler())}` reported success but wrote no library"
        )


@functools.cache
def _find_compiler(requested: str, search_path: str | None) -> tuple[str, ...]:
    if not requested:
        for name in _USUAL_COMPILERS:
            if program := shutil.which(name, path=search_path):
                return (program,)
        raise CompileError(
            f"no C++ compiler found (tried {', '.join(_USUAL_COMPILERS)}): install g++ or clang++, or set CXX"
        )
    if program := shutil.which(requested, path=search_path):  # A path may hold spaces.
        return (program,)
    name, *arguments = requested.split()
    if program := shutil.which(name, path=search_path):
        return (program, *arguments)
    raise CompileError(f"CXX names the C++ compiler {requested!r}, but there is no such program")


@functools.cache
def _identify(command: tuple[str, ...]) -> str:
    version = _run([*command, "--version"]).partition("\n")[0]
    return f"{shlex.join(command)}: {version}"


def _run(command: Sequence[str]) -> str:
    try:
        with _spawning:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
    except OSError as error:
        raise CompileError(f"the C++ compiler {command[0]} could not be run: {error}") from error
    with process:
        try:
            output = _output_of(process)
        finally:
            process.kill()
    if output is None:
        raise CompileError(f"the C++ compiler {command[0]} did not finish in {_TIMEOUT_SECONDS} s")
    if status := process.returncode:
        # The first errors are the cause; the rest follow from them.
        diagnostics = output[:_MAX_DIAGNOSTIC_CHARS].rstrip()
        raise CompileError(
            f"the C++ compiler failed with status {status}\n$ {shlex.join(command)}\n{diagnostics}"
        )
    return output


def _output_of(process: subprocess.Popen[str]) -> str | None:
    """Returns None if the process takes too long. It counts polls, so time spent suspended is free."""
    for _ in range(round(_TIMEOUT_SECONDS / workers.POLL_SECONDS)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=workers.POLL_SECONDS)[0]
        workers.give_up_at_exit()
    return None
