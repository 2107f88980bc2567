"""Builds `csrc/` into a shared library, for setup.py at install time or for `load` on first use."""

from __future__ import annotations

import logging
import platform
import tempfile
from pathlib import Path

import torch

from agspeed_oss._support import toolchain, workers
from agspeed_oss._support.cache import digest
from agspeed_oss._support.errors import CompileError

_log = logging.getLogger(__name__)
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
# These save a third of the time. They rely on details of torch's headers, so a unit that fails with them is
# compiled again without.
_SHORTCUTS = (
    "-DAT_PER_OPERATOR_HEADERS",  # as in torch's own build, or its headers declare all of ATen's functions
    "-D_X86INTRIN_H_INCLUDED",  # a clock includes every vector intrinsic, for the one below
    "-D__rdtsc=__builtin_ia32_rdtsc",
    "-DAG_LEAN_NODES",  # see lean_node.h
)
# GCC need not analyse pointers in code that mostly calls torch, nor collect its garbage so often.
_GCC_SHORTCUTS = (
    "-fno-tree-pta",
    "-fno-ipa-modref",
    "-fno-inline-functions-called-once",
    "--param=ggc-min-heapsize=262144",
    "--param=ggc-min-expand=200",
)
# Most of the time goes into torch's headers, so the sources that share those are compiled as one unit. Only
# the first needs autograd's, and both take about as long.
_UNITS = (
    ("native_calls.cpp", "gradient_rules.cpp", "history.cpp", "hooks.cpp", "generator.cpp"),
    ("executor.cpp", "pool.cpp", "bernoulli.cpp", "philox.cpp", "onednn.cpp"),
)
_VECTORIZED = ("twister.cpp",)
# No run path: torch has loaded these by the time that we are loaded, wherever it is installed.
_LINK_FLAGS = ("-lc10", "-ltorch_cpu", "-ldl", "-pthread")


def library_name() -> str:
    """The library's file name, which changes with anything that would make a build unsafe to load."""
    sources = [path.read_bytes() for path in _source_files()]
    target = (torch.__version__, torch.version.git_version, platform.system(), platform.machine())
    recipe = (_COMPILE_FLAGS, _SHORTCUTS, _GCC_SHORTCUTS, _UNITS, _VECTORIZED, _LINK_FLAGS)
    return f"libagspeed-{digest(*target, *recipe, *sources)}.so"


def build_library(output: Path) -> None:
    """Compiles the units, side by side, and links them into `output`."""
    flags = [*_COMPILE_FLAGS, "-isystem", str(_TORCH / "include"), "-iquote", str(_source_files()[0].parent)]
    shortcuts = _SHORTCUTS if "clang" in toolchain.identity() else _SHORTCUTS + _GCC_SHORTCUTS
    with (
        tempfile.TemporaryDirectory(dir=output.parent, ignore_cleanup_errors=True) as scratch,
        workers.pool() as threads,
    ):

        def compile_unit(sources: tuple[str, ...]) -> Path:
            unit = Path(scratch, f"unit_of_{sources[0]}")
            unit.write_text("".join(f'#include "{source}"\n' for source in sources))
            built = unit.with_suffix(".o")
            if sources is _VECTORIZED:
                toolchain.compile_object(unit, built, [*flags, "-O3"])
                return built
            try:
                toolchain.compile_object(unit, built, [*flags, *shortcuts])
            except CompileError as error:
                _log.debug("%s is compiled again without shortcuts: %s", unit.name, error)
                toolchain.compile_object(unit, built, flags)
            return built

        linked = Path(scratch, output.name)
        objects = list(threads.map(compile_unit, (*_UNITS, _VECTORIZED)))
        toolchain.compile_library(objects, linked, [f"-L{_TORCH / 'lib'}", *_LINK_FLAGS])
        linked.replace(output)


def _source_files() -> list[Path]:
    # A wheel carries the sources inside this package; a checkout has them at its root.
    for directory in (_PACKAGE / "csrc", _PACKAGE.parents[1] / "csrc"):
        if files := sorted([*directory.glob("*.cpp"), *directory.glob("*.h")]):
            return files
    raise CompileError(f"the C++ sources are missing from {_PACKAGE / 'csrc'}: reinstall agspeed_oss")
