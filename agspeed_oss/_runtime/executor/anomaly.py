"""Under `detect_anomaly`, finds the line whose backward first produced a NaN.

Autograd sees a whole graph as one function, and a fused kernel spans many lines. So once a NaN is out, the
backward graph runs again, one ATen op at a time.
"""

from __future__ import annotations

import linecache
from typing import Any

import torch

from agspeed_oss._compiler.ir.program import Instruction, Variable, leaves, source_lines, variables_in

from .executable import Executable, Visit


def is_wanted() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def holds_nan(results: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and bool(leaf.isnan().any()) for leaf in leaves(results))


def explain(unfused: Executable, inputs: list[Any]) -> str:
    origins: dict[Variable, tuple[Instruction, str]] = {}

    def follow(visit: Visit) -> Any:
        results = visit.run()
        if holds_nan(results):
            inherited = (origins[variable] for variable in visit.instruction.reads if variable in origins)
            origin = next(inherited, (visit.instruction, visit.name))
            origins.update(dict.fromkeys(visit.instruction.writes, origin))
        return results

    unfused(inputs, follow)
    # A NaN that is masked on its way out does not count.
    for variable in variables_in(unfused.program.outputs):
        if variable in origins:
            instruction, op = origins[variable]
            places = "".join(map(_quoted, source_lines([instruction])))
            return f"Backward returned nan values, first in {op}. Its forward call was:{places or ' unknown'}"
    return "Backward returned nan values with fused kernels, but not without: try agspeed_oss.verify"


def _quoted(place: str) -> str:
    file, _, line = place.rpartition(":")
    return f'\n  File "{file}", line {line}\n    {linecache.getline(file, int(line)).strip()}'
