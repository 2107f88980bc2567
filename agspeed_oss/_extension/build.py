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
# Most of the time goes into torch's headers, so the sources that share those are compiled as one unit.
_UNITS = {
    ("native_calls.cpp", "gradient_rules.cpp", "history.cpp"): (),
    ("executor.cpp", "pool.cpp", "generator.cpp", "bernoulli.cpp"): (),
    ("twister.cpp",): ("-O3",),
}
# No run path: torch has loaded these by the time that we are loaded, wherever it is installed.
_LINK_FLAGS = ("-lc10", "-ltorch_cpu", "-pthread")


def library_name() -> str:
    """The library's file name, which changes with anything that would make a build unsafe to load."""
    sources = [path.read_bytes() for path in _source_files()]
    target = (torch.__version__, torch.version.git_version, platform.system(), platform.machine())
    return f"libagspeed-{digest(*target, _COMPILE_FLAGS, _UNITS, _LINK_FLAGS, *sources)}.so"


def build_library(output: Path) -> None:
    """Compiles the units, side by side, and links them into `output`."""
    flags = [*_COMPILE_FLAGS, "-isystem", str(_TORCH / "include"), "-iquote", str(_source_files()[0].parent)]
    with (
        tempfile.TemporaryDirectory(dir=output.parent, ignore_cleanup_errors=True) as scratch,
        workers.pool() as threads,
    ):

        def compile_unit(sources: tuple[str, ...]) -> Path:
            unit = Path(scratch, f"unit_of_{sources[0]}")
            unit.write_text("".join(f'#include "{source}"\n' for source in sources))
            toolchain.compile_object(unit, unit.with_suffix(".o"), [*flags, *_UNITS[sources]])
            return unit.with_suffix(".o")

        linked = Path(scratch, output.name)
        objects = list(threads.map(compile_unit, _UNITS))
        toolchain.compile_library(objects, linked, [f"-L{_TORCH / 'lib'}", *_LINK_FLAGS])
        linked.replace(output)


def _source_files() -> list[Path]:
    # A wheel carries the sources inside this package; a checkout has them at its root.
    for directory in (_PACKAGE / "csrc", _PACKAGE.parents[1] / "csrc"):
        if files := sorted([*directory.glob("*.cpp"), *directory.glob("*.h")]):
            return files
    raise CompileError(f"the C++ sources are missing from {_PACKAGE / 'csrc'}: reinstall agspeed_oss")
