"""Runs one arm (eager, torch.compile or agspeed_oss) in a process of its own, with empty caches.

No arm then gains from another's allocator state or compiled kernels, and each has its own peak memory.
"""

import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from benchmarks.harness.errors import ArmError, BenchmarkError
from benchmarks.harness.settings import Settings
from benchmarks.harness.trainer import Trainer

T = TypeVar("T")

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "AGSPEED_CACHE_DIR")
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
_EXIT_PATIENCE_S = 10


class Arm:
    def __init__(self, arm: str, name: str, precision: str, settings: Settings, cache: Path) -> None:
        variables = dict.fromkeys(_CACHE_VARIABLES, str(cache))
        if arm.endswith("_malloc"):
            variables |= _KEEP_FREED_MEMORY
        context = multiprocessing.get_context("spawn")
        self._pipe, far = context.Pipe()
        self._process = context.Process(target=_serve, args=(far, arm, name, precision, settings))
        with mock.patch.dict(os.environ, variables):  # glibc reads its own before Python starts
            self._process.start()
        far.close()

    def call(self, method: Callable[..., T], *args: Any) -> T:
        """Calls a method of Trainer in the arm's process."""
        time.sleep(0.02)  # lets the previous arm's OpenMP threads stop spinning
        try:
            self._pipe.send((method, args))
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise ArmError(f"its process ended with exit code {self._process.exitcode}") from None
        if isinstance(answer, ArmError):
            raise answer
        return answer

    def close(self) -> None:
        self._pipe.close()  # an idle arm sees this and exits cleanly
        self._process.join(_EXIT_PATIENCE_S)
        self._process.terminate()
        self._process.join()


def _serve(pipe: Connection, arm: str, name: str, precision: str, settings: Settings) -> None:
    warnings.filterwarnings("ignore")
    trainer = None
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            # Built on the first call, so that a failure to build has a caller to go to.
            trainer = trainer or Trainer(arm, name, precision, settings)
            pipe.send(method(trainer, *args))
        except BenchmarkError as error:
            pipe.send(ArmError(str(error)))
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            pipe.send(ArmError(f"{type(error).__name__}: {first_line}"))
