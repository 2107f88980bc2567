"""The transformations that make one kernel out of two. They check correctness, never profit."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import lru_cache

from ..ir.index import ZERO, Axis, Index, affine, points
from ..ir.kernel import Kernel, Store, canonical
from ..ir.program import Buffer, Launch, Variable
from ..ir.values import Checked, Load, Parameter, Rewrite, Value
from ..schedule import Refusal, schedule
from .axes import Alignment, Split, Substitution, fresh_numbers, invert

# A kernel, and for each of its parameters a position in the joint list of both launches' buffers.
Outcome = tuple[Kernel, tuple[int, ...]] | Refusal


def inline(producer: Launch, consumer: Launch) -> Launch | Refusal:
    """Makes the consumer compute the producer's one elementwise result wherever it loaded it."""
    return _on_launches(_inline, producer, consumer)


def merge(first: Launch, second: Launch) -> Launch | Refusal:
    """Returns one kernel with the stores of both. The second may read what the first writes."""
    return _on_launches(_merge, first, second)


def keep_only(launch: Launch, needed: Collection[Variable]) -> Launch | None:
    """Removes the stores that nothing reads."""
    wanted = tuple(buffer in needed for buffer in launch.writes)
    if all(wanted) or not any(wanted):
        return launch if any(wanted) else None
    kernel, positions = _keep_only(launch.kernel, wanted)
    return Launch(kernel, tuple(launch.buffers[position] for position in positions), launch.origins)


def reading_back(launch: Launch, result: Buffer) -> Launch | None:
    """If its only other store sums the result's columns, returns a kernel that does so from memory."""
    stores = dict(zip(launch.writes, launch.kernel.stores, strict=True))
    stored = stores.pop(result)
    sums = stores.popitem()[1] if len(stores) == 1 else None
    if not (sums and sums.partial and sums.value is stored.value.to(sums.value.dtype)):
        return None
    load = Load(result.dtype, stored.index, stored.parameter)
    kernel, positions = canonical([replace(sums, value=load.to(sums.value.dtype))])
    return Launch(kernel, tuple(launch.buffers[position] for position in positions), launch.origins)


def without_checks(launch: Launch) -> Launch:
    """Leaves out the bounds checks. No access depends on one, since a lookup confines its own position."""
    if not launch.kernel.checks:
        return launch
    kernel, positions = canonical(store.rewritten(_Unchecked({})) for store in launch.kernel.stores)
    return Launch(kernel, tuple(launch.buffers[position] for position in positions), launch.origins)


class _Unchecked(Rewrite):
    def __call__(self, value: Value) -> Value:
        return self(value.label) if isinstance(value, Checked) else super().__call__(value)


@lru_cache(maxsize=4096)
def _keep_only(kernel: Kernel, wanted: tuple[bool, ...]) -> tuple[Kernel, tuple[int, ...]]:
    return canonical(store for store, keep in zip(kernel.stores, wanted, strict=True) if keep)


def _on_launches(
    transform: Callable[[Kernel, Kernel, tuple[int, ...]], Outcome], first: Launch, second: Launch
) -> Launch | Refusal:
    if first.buffers[0].device != second.buffers[0].device:
        return Refusal("the kernels run on different devices")
    joint: list[Buffer] = list(dict.fromkeys(first.buffers + second.buffers))
    outcome = transform(first.kernel, second.kernel, tuple(map(joint.index, second.buffers)))
    if isinstance(outcome, Refusal):
        return outcome
    kernel, positions = outcome
    return Launch(kernel, tuple(joint[position] for position in positions), first.origins | second.origins)


def _rewritten(kernel: Kernel, rewrite: Rewrite) -> Kernel:
    return Kernel(tuple(store.rewritten(rewrite) for store in kernel.stores))


def _rebound(kernel: Kernel, positions: tuple[int, ...], axes: dict[Axis, Index]) -> Kernel:
    """Renumbers the kernel's parameters as in the joint list."""
    joint = {old: Parameter(positions[old.number], old.dtype) for old in kernel.parameters}
    rewrite = Rewrite(axes, lambda load: Load(load.dtype, load.index, joint[load.parameter]))
    return Kernel(tuple(store.rewritten(rewrite, joint[store.parameter]) for store in kernel.stores))


def _scheduled(stores: Iterable[Store]) -> Outcome:
    kernel, positions = canonical(stores)
    plan = schedule(kernel)
    return plan if isinstance(plan, Refusal) else (kernel, positions)


@lru_cache(maxsize=16384)
def _inline(producer: Kernel, consumer: Kernel, positions: tuple[int, ...]) -> Outcome:
    (store,) = producer.stores
    consumer, numbers = _rebound(consumer, positions, {}), fresh_numbers()
    while True:
        loads = [load for load in consumer.loads if load.parameter is store.parameter]
        solutions = [invert(store.index, load.index) for load in loads]
        split = next((solution for solution in solutions if isinstance(solution, Split)), None)
        if split is None:
            break
        consumer = _rewritten(consumer, Rewrite(split.substitution(numbers)))

    recomputed: dict[Value, Value] = {}
    for load, solution in zip(loads, solutions, strict=True):
        if not isinstance(solution, dict):
            return Refusal("the consumer's index is not affine in the producer's axes")
        if not all(_visits_all(check.axes, solution) for check in producer.checks):
            return Refusal("a bounds check would not see exactly the indices of its tensor")
        guards = (window.position for index in producer.indices for window in index.windows)
        if any(solution[axis].lookups for guard in guards for axis in guard.axes):
            return Refusal("a window would move with the data")
        recomputed[load] = Rewrite(solution)(store.value)
    rewrite = Rewrite({}, lambda load: recomputed.get(load, load))
    fused = _rewritten(consumer, rewrite)
    if any(rewrite(position) not in fused.values for load in loads for position in load.index.lookups):
        return Refusal("the producer is the same wherever it is looked up, so a bounds check would be lost")
    return _scheduled(fused.stores)


def _visits_all(axes: frozenset[Axis], solution: Substitution) -> bool:
    """Whether the consumer reaches each point of these axes of the producer, and no other."""
    reached = [solution[axis] for axis in axes]
    return points(affine((at, 1) for at in reached).axes) == points(axes) and all(
        at is at.flat and (at.offset, at.largest) == (0, axis.extent - 1)
        for axis, at in zip(axes, reached, strict=True)
    )


@lru_cache(maxsize=16384)
def _merge(first: Kernel, second: Kernel, positions: tuple[int, ...]) -> Outcome:
    numbers = fresh_numbers()
    second = _rebound(second, positions, {a: Axis(next(numbers), a.extent).index for a in second.axes})
    written = {store.parameter: store for store in first.stores}

    # A point of the second kernel may read only what the same point of the first has written.
    alignment = Alignment({})
    for load in second.loads:
        if store := written.get(load.parameter):
            if store.accumulation:
                return Refusal("a column reduction or a scatter is incomplete until its kernel ends")
            extended = alignment.unify(store.index, load.index, numbers)
            if extended is None:
                return Refusal("the consumer reads elements that other iterations write")
            alignment = extended
    # Any pairing of the other axes is correct. Prefer one under which common inputs are read once.
    for ours in sorted(first.loads, key=lambda load: -len(load.axes)):
        for theirs in second.loads:
            if ours.parameter is theirs.parameter:
                alignment = alignment.unify(ours.index, theirs.index, numbers) or alignment
    left = [alignment.unshared([a for a in each.axes if a not in each.depth]) for each in (first, second)]
    if ZERO not in left:
        extended = alignment.unify(left[0], left[1], numbers)
        if extended is None:
            return Refusal("the kernels loop over different shapes")
        alignment = extended

    first = _rewritten(first, Rewrite(alignment.substitution))
    fresh = {store.parameter: store.value for store in first.stores}
    second = _rewritten(second, Rewrite(alignment.substitution, lambda load: fresh.get(load.parameter, load)))
    return _scheduled(first.stores + second.stores)
