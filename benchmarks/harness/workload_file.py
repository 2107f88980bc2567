"""Reads a workload file and checks its form. `workloads/standard.py` is the example."""

import codecs
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from torch import Tensor, nn

from benchmarks.harness.errors import BenchmarkError

STANDARD = Path(__file__).parents[1] / "workloads" / "standard.py"

Loss = Callable[[Callable], Tensor]
Batch = Callable[[], Loss]
Built = tuple[nn.Module, Batch]
Workload = Callable[[int, str], Built]


def load(path: Path) -> dict[str, Workload]:
    """Returns the file's workloads by name."""
    listed = getattr(_execute(path), "WORKLOADS", None)
    if not isinstance(listed, list | tuple) or not listed:
        raise BenchmarkError(f"{path} must define WORKLOADS, a list of one or more functions (scale, device)")
    workloads: dict[str, Workload] = {}
    for index, workload in enumerate(listed):
        if not callable(workload) or not hasattr(workload, "__name__"):
            kind = type(workload).__name__
            raise BenchmarkError(f"{path}: WORKLOADS[{index}] must be a named function, not {kind}")
        name = workload.__name__
        try:
            inspect.signature(workload).bind(1, "cpu")
        except TypeError:
            raise BenchmarkError(f"{path}: {name} must take the arguments (scale, device)") from None
        if name in workloads:
            raise BenchmarkError(f"{path}: two workloads are named {name}")
        workloads[name] = workload
    return workloads


def select(path: Path, names: list[str]) -> dict[str, Workload]:
    """Returns the workloads of those names, or all if none is named."""
    known = load(path)
    if unknown := [name for name in names if name not in known]:
        raise BenchmarkError(f"no workload is named {', '.join(unknown)}; choose from {', '.join(known)}")
    return {name: known[name] for name in names or known}


def build(workload: Workload, scale: int, device: str, batches: int) -> tuple[nn.Module, list[Loss]]:
    """Returns the model, ready to train, and that many batches."""
    built = workload(scale, device)
    match built:
        case (nn.Module() as model, batch) if callable(batch) and not isinstance(batch, nn.Module):
            model = model.to(device).train()
        case _:
            raise BenchmarkError("it must return (model, batch): an nn.Module and a function")
    losses = [batch() for _ in range(batches)]
    if not all(map(callable, losses)):
        raise BenchmarkError("batch() must return a function from the model to its loss")
    return model, losses


def _execute(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise BenchmarkError(f"cannot read {path}: {error.strerror}") from None
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in source:
        raise BenchmarkError(f"{path} is UTF-16 or binary: save it as Python source in UTF-8")
    module = sys.modules["chosen_workloads"] = ModuleType("chosen_workloads")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))  # so that it can import the files beside it
    try:
        exec(compile(source, path, "exec"), vars(module))
    except SyntaxError as error:
        where = f"{error.filename or path}, line {error.lineno}" if error.lineno else path
        raise BenchmarkError(f"{where}: {error.msg}") from None
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise BenchmarkError(f"{where}: {type(error).__name__}: {error}") from None
    return module
