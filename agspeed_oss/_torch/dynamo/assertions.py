"""Keeps `assert lengths.max().item() <= limit` in the graph, as Dynamo does for an assertion on a tensor."""

from __future__ import annotations

import re
from typing import Any

import torch

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.compat.state import is_plain_example

from .rollback import is_an_accelerator

_COMPARED_AND_ASSERTED = re.compile(r"LOAD_(FAST|CONST) COMPARE_OP POP_JUMP\w*_IF_TRUE LOAD_ASSERTION_ERROR")


def compare_as_a_tensor(tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """A call handler that drops such an `item()`. Between integers, the comparison is the same without it."""
    fields = vars(fn.realize())
    if args or kwargs or fields.get("name") != "item" or (tensor := fields.get("obj")) is None:
        return None
    if not tx.output.is_root_tracer():  # a custom backward could not hand its frame back to Python
        return None
    following = tx.instructions[tx.instruction_pointer :][:4]
    if not (tensor.is_tensor() and _COMPARED_AND_ASSERTED.fullmatch(" ".join(i.opname for i in following))):
        return None
    load, example = following[0], example_of(tensor.as_proxy().node)
    other = load.argval if load.opname == "LOAD_CONST" else _number_in(tx.symbolic_locals.get(load.argval))
    is_an_integer = isinstance(other, torch.SymInt) or (type(other) is int and other.bit_length() < 64)
    # On an accelerator, a failed assertion in a graph would end the process.
    may_fail = is_plain_example(example) and not is_an_accelerator(example.device)
    return (
        tensor if is_an_integer and may_fail and example.dtype is torch.int64 and not example.dim() else None
    )


def _number_in(variable: Any) -> Any:
    fields = vars(variable.realize()) if variable is not None else {}
    return fields.get("sym_num", fields.get("value"))
