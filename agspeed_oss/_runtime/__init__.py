"""Runs a compiled program, and measures which of its equivalent forms is the fastest.

executor/     links a program, and runs it in C++
autotune/     picks each kernel's configuration and each GEMM's routine, and benchmarks a graph against eager
cuda_graphs/  captures a program in a CUDA graph, validates it, and replays it
dry_run       extra runs that leave no trace
agreement     whether two results differ only by rounding

A choice is made when it is first needed, before any result depends on it, and never changes. So a
checkpointed block recomputes what it computed, and a cold run gives the same bits as the next warm one.
"""

from .autotune.autotuner import Autotuner
from .executor.executable import Executable, Observer, Visit
from .executor.link import Linker

__all__ = ["Autotuner", "Executable", "Linker", "Observer", "Visit"]
