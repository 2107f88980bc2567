"""Python imports this as it starts. Once the process calls a module with gradients enabled, we take over.

It imports neither torch nor agspeed_oss until then, since a script may set variables that those read.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


def _await_training(torch: Any) -> None:
    def on_call(_module: Any, _inputs: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            hook.remove()
            importlib.import_module("agspeed_oss._run").activate()

    if importlib.util.find_spec("agspeed_oss"):  # a worker may run on another installation of Python
        hook = torch.nn.modules.module.register_module_forward_pre_hook(on_call)


class _AfterTorch:
    """This finder leaves the finding to the others, and adds a step to the loading of torch."""

    def find_spec(self, name: str, *where: Any) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_watch(module: Any) -> None:
                load(module)
                _await_training(module)

            spec.loader.exec_module = load_and_watch
        return spec


def _run_the_one_that_this_hides() -> None:
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterTorch())
_run_the_one_that_this_hides()
