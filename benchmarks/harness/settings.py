"""Lists the arms, and holds the settings of one run of the benchmark."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.levers import LEVERS

INDUCTOR_MODES = {"inductor_graphs": "reduce-overhead", "inductor_autotune": "max-autotune"}
PEERS = ("eager_malloc", "inductor", "inductor_malloc", *INDUCTOR_MODES)
ARMS = ("eager", *PEERS, "agspeed", "agspeed_warm", *LEVERS)
# These start from the cache that another arm has filled, if that one runs before them.
WARM_AFTER = {"inductor_malloc": "inductor", "agspeed_warm": "agspeed"}
PRECISIONS = ("fp32", "bf16")


@dataclass(frozen=True)
class Settings:
    workloads: Path
    arms: tuple[str, ...]  # eager comes first: the others are checked against it
    device: str
    scale: int
    warmup: int
    steps: int
    backend: str  # of our arms
    one_by_one: bool  # each arm ends before the next begins
