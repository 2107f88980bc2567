"""Guards `for start in range(0, size, chunk)` on its number of chunks. Dynamo would fix the dynamic size."""

from __future__ import annotations

from typing import Any

import torch

from .translator import function_of


def guard_on_trip_count(tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """A call handler. The range that it gives has another `stop`, so it must go straight into a loop."""
    if len(args) != 3 or kwargs or function_of(fn) is not range or tx.next_instruction.opname != "GET_ITER":
        return None
    from torch._dynamo.variables import ConstantVariable
    from torch.fx.experimental.symbolic_shapes import guard_int

    start, stop, step = (each.realize() for each in args)
    start, step = (each.value if isinstance(each, ConstantVariable) else None for each in (start, step))
    size = vars(stop).get("sym_num")
    if not (type(start) is type(step) is int and step > 1 and isinstance(size, torch.SymInt)):
        return None
    if not size.node.has_hint():  # it depends on data
        return None
    trips = guard_int((size - start + step - 1) // step)
    return fn.call_function(tx, [*map(ConstantVariable.create, (start, start + trips * step, step))], {})
