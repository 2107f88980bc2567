"""The part of packaging that pyproject.toml cannot express: shipping and building csrc/.

A build suits one version of torch, and pip's isolated environment has another or none. So the sources
always ship, the library is built here only when torch can be imported, and `agspeed_oss._extension` compiles
on first use whenever the two do not match.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
EXTENSION = Path("agspeed_oss", "_extension")


def import_build_recipe():
    """Imports the recipe under an empty parent package, so that the whole compiler is not imported too."""
    package = sys.modules["agspeed_oss"] = types.ModuleType("agspeed_oss")
    package.__path__ = [str(ROOT / "agspeed_oss")]
    return importlib.import_module("agspeed_oss._extension.build")


class ShipSources(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_tree("csrc", str(self.build_lib / EXTENSION / "csrc"))


class BuildLibrary(build_ext):
    def run(self):
        directory = (ROOT if self.inplace or self.editable_mode else Path(self.build_lib)) / EXTENSION
        directory.mkdir(parents=True, exist_ok=True)
        try:
            recipe = import_build_recipe()
            library = directory / recipe.library_name()
            if not library.exists():
                recipe.build_library(library)
        except (ImportError, OSError, RuntimeError) as error:
            self.warn(f"the C++ extension will be compiled on first use instead: {error}")
            return
        for stale in set(directory.glob("libagspeed-*.so")) - {library}:
            stale.unlink()


class BinaryWithTorch(Distribution):
    def has_ext_modules(self):
        return importlib.util.find_spec("torch") is not None


setup(distclass=BinaryWithTorch, cmdclass={"build_py": ShipSources, "build_ext": BuildLibrary})
