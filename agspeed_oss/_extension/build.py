"""Builds `csrc/` into a shared library, for setup.py at install time or for `load` on first use."""

from __future__ import annotations

import platform
import tempfile
from pathlib import Path

import torch

from agspeed_oss._support import toolchain, workers
from agspeed_oss._support.cache import digest
from agspeed_oss._support.errors import CompileError

_PACKAGE = Path(__file__).resolve().parent
_TORCH = Path(torch.__file__).parent

# No -march=native: an installed build must run on any machine that shares the environment.
_COMPILE_FLAGS = (
    "-std=c++20",
    "-O1",
    "-DNDEBUG",
    "-fvisibility=hidden",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_VECTORISED = {"bernoulli.cpp": ("-O3",)}  # the others are mostly torch's headers, which -O3 is slow on
# No run path: torch has loaded these by the time that we are loaded, wherever it is installed.
_LINK_FLAGS = ("-lc10", "-ltorch_cpu", "-pthread")


def library_name() -> str:
    """The library's file name, which changes with anything that would make a build unsafe to load."""
    sources = [path.read_bytes() for path in _source_files()]
    target = (torch.__version__, torch.version.git_version, platform.system(), platform.machine())
    return f"libagspeed-{digest(*target, _COMPILE_FLAGS, _VECTORISED, _LINK_FLAGS, *sources)}.so"


def build_library(output: Path) -> None:
    """Compiles the sources, side by side, and links them into `output`."""
    sources = [path for path in _source_files() if path.suffix == ".cpp"]
    flags = [*_COMPILE_FLAGS, "-isystem", str(_TORCH / "include")]
    with (
        tempfile.TemporaryDirectory(dir=output.parent, ignore_cleanup_errors=True) as scratch,
        workers.pool() as threads,
    ):

        def compile_source(source: Path) -> Path:
            object_file = Path(scratch, f"{source.stem}.o")
            toolchain.compile_object(source, object_file, [*flags, *_VECTORISED.get(source.name, ())])
            return object_file

        linked = Path(scratch, output.name)
        objects = list(threads.map(compile_source, sources))
        toolchain.compile_library(objects, linked, [f"-L{_TORCH / 'lib'}", *_LINK_FLAGS])
        linked.replace(output)


def _source_files() -> list[Path]:
    # A wheel carries the sources inside this package; a checkout has them at its root.
    for directory in (_PACKAGE / "csrc", _PACKAGE.parents[1] / "csrc"):
        if files := sorted([*directory.glob("*.cpp"), *directory.glob("*.h")]):
            return files
    raise CompileError(f"the C++ sources are missing from {_PACKAGE / 'csrc'}: reinstall agspeed_oss")
