"""Batches many small kernels into one launch, through ATen's `foreach` ops.

Under autocast, every weight is cast on its way in and every gradient on its way out. Every BatchNorm adds one
to a counter. None of these has a neighbour to fuse with.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import (
    Call,
    Instruction,
    Launch,
    Origin,
    Program,
    View,
    origins_of,
    variables_in,
)
from agspeed_oss._compiler.ir.sizes import hint, product
from agspeed_oss._compiler.ir.values import Apply, Cast, Constant, Load, Value
from agspeed_oss._compiler.routine import BoundRoutine, Candidates, Sizes, filling, register_candidates
from agspeed_oss._support.cache import Cache

FEWEST = 3  # in a batch
MOST_BYTES = 64 << 20  # that a batch of casts writes; it holds all of its tensors at once


def batch_launches(program: Program, kind: str) -> Program:
    launches = [s for s in program.instructions if isinstance(s, Launch) and s.buffers[0].device.type == kind]
    simple = [launch for launch in launches if len(launch.reads) == len(launch.writes) == 1]
    inputs, outputs = set(program.inputs), set(variables_in(program.outputs))
    read = {variable for inst in program.instructions for variable in inst.reads}
    casts = [launch for launch in simple if _is_cast(launch) and launch.writes[0] not in program.overwrites]
    unwritten = inputs - set(program.overwrites.values())

    batched: dict[Instruction, list[Instruction]] = {}  # what takes each instruction's place
    for batch in _batches([cast for cast in casts if cast.reads[0] in unwritten]):
        batched |= {cast: [_casting(batch)] if cast is batch[0] else [] for cast in batch}
    last = (cast for cast in casts if cast.reads[0] not in inputs and cast.writes[0] in outputs - read)
    for batch in _batches(list(last)):
        batched |= {cast: [_casting(batch)] if cast is batch[-1] else [] for cast in batch}

    counters = defaultdict[Hashable, list[Launch]](list)
    for launch in simple:
        counter = launch.reads[0]
        if program.overwrites.get(launch.writes[0]) is counter and (increment := _increment(launch)):
            counters[increment, counter.dtype, counter.device].append(launch)
    counting = [batch for batch in counters.values() if len(batch) >= FEWEST]
    batched |= {launch: [] for batch in counting for launch in batch}
    counted = {launch.writes[0] for batch in counting for launch in batch}

    instructions = [each for inst in program.instructions for each in batched.get(inst, [inst])]
    overwrites = {new: old for new, old in program.overwrites.items() if new not in counted}
    return replace(program, instructions=[*instructions, *map(_counting, counting)], overwrites=overwrites)


def _uncast(value: Value) -> Value:
    return _uncast(value.source) if isinstance(value, Cast) else value


def _is_cast(launch: Launch) -> bool:
    """Whether it casts a whole dense tensor between fp32 and a 16-bit float, and moves no element."""
    (store,), (source,), (result,) = launch.kernel.stores, launch.reads, launch.writes
    load, elements = _uncast(store.value), product(result.sizes)
    return (
        isinstance(load, Load)
        and store.value is load.to(result.dtype)
        and load.index is store.index
        and not store.partial
        and source.dtype.is_float
        and result.dtype.is_float
        and sorted([source.dtype.bits, result.dtype.bits]) == [16, 32]
        and elements == result.whole.span == source.whole.span
    )


def _increment(launch: Launch) -> float | None:
    value = launch.kernel.stores[0].value
    is_sum = isinstance(value, Apply) and value.op == "add" and isinstance(value.operands[0], Load)
    if not is_sum or launch.kernel.axes:
        return None
    return value.operands[1].number if isinstance(value.operands[1], Constant) else None


def _batches(casts: list[Launch]) -> Iterator[list[Launch]]:
    alike = defaultdict[Hashable, list[list[Launch]]](lambda: [[]])
    sizes = defaultdict[Hashable, int](int)
    for cast in casts:
        source, result = cast.buffers
        key = source.dtype, result.dtype, result.device
        size = hint(result.whole.span) * result.dtype.bits // 8
        if size <= MOST_BYTES:
            if sizes[key] + size > MOST_BYTES:
                alike[key].append([])
                sizes[key] = 0
            alike[key][-1].append(cast)
            sizes[key] += size
    return (batch for batches in alike.values() for batch in batches if len(batch) >= FEWEST)


def _origin(batch: list[Launch], op: str) -> Origin:
    return replace(origins_of(batch)[0], op=op)


def _casting(batch: list[Launch]) -> Call:
    results = [cast.writes[0] for cast in batch]
    sources = [View(cast.reads[0], cast.writes[0].sizes, cast.writes[0].strides, 0) for cast in batch]
    return Call(cast_all, (sources,), {}, results, _origin(batch, "aten._foreach_copy_"))


def _counting(batch: list[Launch]) -> Call:
    arguments = [launch.reads[0].whole for launch in batch], _increment(batch[0])
    origin = _origin(batch, "aten._foreach_add_")
    return Call(torch.ops.aten._foreach_add_.Scalar, arguments, {}, None, origin, writes_to_inputs=True)


def cast_all(sources: Sequence[Tensor], out: Any) -> None:
    torch._foreach_copy_(out, sources)  # type: ignore[arg-type]


@register_candidates(cast_all, on="cuda")
def _into_the_results(call: Call, _cache: Cache) -> Candidates:
    def bind(sizes: Sizes) -> BoundRoutine:
        thunk = torch.classes.agspeed_executor.Thunk.copying()
        return replace(filling(call, cast_all)(sizes), thunk=thunk, serves_any_sizes=True)

    return {"aten": bind}
