"""Running, watching and tuning a program.

link           builds a program's kernels, and gives each step that has several ways a `slot`
encoding       the program as `csrc/program.h` reads it
executable     runs it in the executor, and does the steps that come back to Python
autograd_node  a small graph's two programs as one node of autograd's graph, in C++
kept_inputs    what a call keeps in case its forward must run again
replays        when a program is replayed in one launch, as a CUDA graph
recording      who owns the memory of a replay
audition       a recording, compared with plain runs and raced against them
tuner          remembers choices
race           a whole graph against eager
first_run      a kernel's launch, compared with ATen
anomaly        the source line of a NaN in backward

A choice is made when it is first needed, before any result depends on it, and never changes. So a
checkpointed block recomputes what it computed, and a cold run gives the same bits as the next warm one.
"""

from .autotune.autotuner import Autotuner
from .executor.executable import Executable, Observer, Visit
from .executor.link import Linker

__all__ = ["Autotuner", "Executable", "Linker", "Observer", "Visit"]
