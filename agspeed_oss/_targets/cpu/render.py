"""Renders a plan as C++.

Every value is a vector. One that does not vary along the lane axis holds the same number in each lane,
so there is next to no scalar code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import Axis, Index, affine, points
from agspeed_oss._compiler.ir.kernel import Scatter, Store, is_contiguous
from agspeed_oss._compiler.ir.plan import Plan, Sweep
from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._compiler.ir.values import (
    COMPARISONS,
    Apply,
    Cast,
    Checked,
    Constant,
    Inside,
    Load,
    Position,
    Scan,
    Value,
    cost,
    identity,
)

from ..emitter import Emitter, sigmoids_exp
from .sharing import shareable

_ELEMENT = {
    DType.BOOL: "Bool",
    DType.BF16: "BFloat16",
    DType.F16: "Float16",
    **{dtype: f"Number<{dtype}, i32>" for dtype in (DType.U8, DType.I8, DType.I16)},
    **{dtype: f"Number<{dtype}>" for dtype in (DType.I32, DType.I64, DType.F32, DType.F64)},
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/"},
    **{"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_PREFIX = {"neg": "-", "not": "~"}

WORTH_CARRYING = 8  # instructions; a cheaper value is computed again in the next sweep
ROWS_AHEAD = 8  # by so many does a scatter prefetch


def render(plan: Plan) -> str:
    """Returns the kernel's source, as a template for `sharing.families`."""
    kernel = plan.kernel
    written = {store.parameter for store in kernel.stores}
    types = {p: f"{'const ' * (p not in written)}{_ELEMENT[p.dtype]}::Stored*" for p in kernel.parameters}
    restrict = "" if plan.overwrites else " __restrict"
    signature = ", ".join(f"{kind}{restrict} {parameter}" for parameter, kind in types.items())
    pointers = ", ".join(f"static_cast<{kind}>(pointers[{n}])" for n, kind in enumerate(types.values()))
    symbols = "".join(
        f"\n  const i64 {s.name} = settings.symbols[{n}];" for n, s in enumerate(kernel.symbols)
    )
    shared_out = plan.scatter.extent if plan.scatter else points(plan.rows)
    batches, rows = _spelled(points(plan.batch)), _spelled(shared_out)
    lanes = _spelled(plan.free_lane.extent if plan.free_lane else 1)
    chunks = _spelled(plan.chunks) if plan.chunks else "settings.chunks"
    body = "\n".join(f"  {line}" for line in _Renderer(plan).tasks())
    return f"""\
namespace ag {{

__attribute__((noinline)) static void ${{name}}_tasks(
    {signature},
    const Grid grid, i64 begin, i64 end, Failure* failure, const Settings& settings) {{{symbols}$numbers
{body}
}}

extern "C" Failure $name(void* const* pointers, const Settings& settings, char*) {{{symbols}$numbers
  const Grid grid{{{batches}, {rows}, {chunks}, {lanes}, settings.span}};
  Failure failure{{}};
  grid.run(settings.threaded, [&](i64 begin, i64 end) {{
    ${{name}}_tasks({pointers}, grid, begin, end, &failure, settings);
  }});
  return failure;
}}

}}  // namespace ag
"""


def _spelled(what: Size | Index) -> str:
    return shareable(what) if isinstance(what, int) else what.spelled(shareable)


def _scalar(dtype: DType) -> str:
    return "i32" if dtype is DType.BOOL else str(dtype.widened)


def _vector(dtype: DType) -> str:
    return f"{_scalar(dtype)}x"


def _literal(constant: Constant) -> str:
    number = constant.number
    if constant.dtype is DType.BOOL:
        return str(-number)
    if math.isnan(number):
        return '__builtin_nan("")'
    if math.isinf(number):
        return "-" * (number < 0) + "__builtin_inf()"
    return f"{number + 1} - 1" if number == -(2**63) and not constant.dtype.is_float else shareable(number)


class _Renderer(Emitter):
    INDENT = "  "
    QUOTIENT = "/"
    spelled = staticmethod(_spelled)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.carried = {value: self.fresh("carried") for value in self._worth_carrying()}
        self.filled: set[Value] = set()
        self.running: dict[Value, str] = {}  # each scan's total, in this sweep

    def assignment(self, name: str, expression: str) -> str:
        return f"const auto {name} = {expression};"

    def tasks(self) -> list[str]:
        plan = self.plan
        for value, row in self.carried.items():
            extents = {axis: _spelled(axis.extent) for axis in plan.reduced}
            vectors = (f"({n} + W - 1) / W" if axis is plan.lane else n for axis, n in extents.items())
            self.line(f"const Carried<{_vector(value.dtype)}> {row}(i64(1) * ({') * ('.join(vectors)}));")

        with self.nested("for (i64 task = begin; task < end; ++task) {", "}", plan.batch):
            self.line("const Grid::Tile tile = grid.tile(task);")
            self.unflatten("tile.batch", plan.batch)
            if plan.scatter:
                self._scatter(plan.closing[0], plan.scatter)
            else:
                self._tile()
        return self.scopes[0].lines

    def _tile(self) -> None:
        plan = self.plan
        if plan.partial_stores:
            with self._loops(plan.reduced), self._free_lane():
                for store in plan.partial_stores:
                    assert store.partial
                    self._write(store, self.name(identity(store.partial.combine, store.value.dtype)))
        with self._rows("tile.first_row", "tile.last_row"), self._free_lane():
            for sweep in plan.sweeps:
                self._sweep(sweep)
            for store in plan.closing if plan.overwrites else ():
                self.name(store.value)  # so that every load precedes every store
            for store in plan.closing:
                self._store(store)

    def _scatter(self, store: Store, scatter: Scatter) -> None:
        """A task clears the rows of the result that it owns, and then skips whatever goes to others."""
        plan, dtype, stride = self.plan, store.value.dtype, _spelled(scatter.stride)
        element, combine = _ELEMENT[dtype], scatter.combine
        corner = _spelled(affine((axis.index, store.index.stride(axis)) for axis in plan.batch))
        owned = f"tile.first_row * {stride}, tile.last_row * {stride}"
        start = self.name(identity(combine, dtype))
        self.line(f"fill<{element}>({store.parameter} + ({corner}), {owned}, {start});")
        is_by_rows = is_contiguous(store, plan.lane)
        ahead = partial(self._prefetch, store, scatter) if is_by_rows else None
        with self._rows("0", _spelled(points(plan.rows)), ahead):
            if plan.lane not in scatter.position.axes:
                self.line(f"if (!tile.owns({self.name(scatter.position)}[0])) continue;")
            with self._free_lane():
                position, value = map(self.name, store.operands)
                base, how = f"{store.parameter} + ({self._place(store.index)})", f"{element}, {combine}"
                if is_by_rows:
                    row = f"{base} + {stride} * i64({position}[0])"
                    self.line(f"accumulate<{how}>({row}, {self._lanes_of(store.index)}, {value});")
                else:
                    steps = f"{_spelled(store.index.stride(plan.lane))}, {position}, {stride}"
                    self.line(f"accumulate_each<{how}>(tile, {base}, {steps}, count, {value});")

    def _prefetch(self, store: Store, scatter: Scatter) -> None:
        """Prefetches a later row, since the processor cannot predict which task owns it."""
        lane, position = self.plan.lane, self.name(scatter.position)
        assert lane
        with self.nested(f"if (tile.owns({position}[0])) {{", "}"):
            self.line(f"const i64 {lane} = 0;")
            jump = f"{_spelled(scatter.stride)} * i64({position}[0])"
            rows = [f"{store.parameter} + {self._place(store.index)} + {jump}"]
            for load in self.plan.kernel.loads:
                if load.index.lookups and load.index.stride(lane) == 1 and is_contiguous(load, lane):
                    rows.append(f"{load.parameter} + {self._place(load.index)}")
            for row in rows:
                self.line(f"prefetch({row}, {_spelled(lane.extent)});")

    @contextmanager
    def _rows(self, first: str, last: str, ahead: Callable[[], None] | None = None) -> Iterator[None]:
        """Rows may be short, so their axes are counted up, which is far cheaper than dividing.

        `ahead` writes what to do for a row some time before its turn.
        """
        extents = "".join(f", {_spelled(axis.extent)}" for axis in self.plan.rows)
        self.line(f"Odometer row({first}{extents});")
        if ahead:
            self.line(f"Odometer later({first} + {ROWS_AHEAD}{extents});")
        with self.nested(f"for (i64 left = {last} - {first}; left > 0; --left, row.advance()) {{", "}"):
            if ahead:
                with self._row("later", f"if (left > {ROWS_AHEAD}) {{"):
                    ahead()
                    self.line("later.advance();")
            with self._row("row"):
                yield

    @contextmanager
    def _row(self, odometer: str, opening: str | None = None) -> Iterator[None]:
        with self.nested(opening, opening and "}", self.plan.rows):
            for place, axis in enumerate(self.plan.rows):
                self.line(self.assignment(str(axis), f"{odometer}.digits[{place}]"))
            yield

    @contextmanager
    def _lanes(self, axis: Axis, begin: object, end: object) -> Iterator[None]:
        body = f"[&](i64 {axis}, int count) AG_ALWAYS {{"
        with self.nested(f"for_lanes({begin}, {end}, {_spelled(axis.extent)}, {body}", "});", [axis]):
            yield

    @contextmanager
    def _free_lane(self) -> Iterator[None]:
        lane = self.plan.free_lane
        with self._lanes(lane, "tile.first_lane", "tile.last_lane") if lane else self.nested(None):
            yield

    @contextmanager
    def _loops(self, axes: tuple[Axis, ...]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                extent = _spelled(axis.extent)
                opening = f"for (i64 {axis} = 0; {axis} < {extent}; ++{axis}) {{"
                is_lane = axis is self.plan.lane
                loops.enter_context(
                    self._lanes(axis, 0, extent) if is_lane else self.nested(opening, "}", [axis])
                )
            yield

    def _sweep(self, sweep: Sweep) -> None:
        totals = {reduction: self.fresh("total") for reduction in sweep.reductions}
        for reduction, total in totals.items():
            start = self.name(identity(reduction.combine, reduction.dtype))
            self.line(f"Reduction<{_vector(reduction.dtype)}, {reduction.combine}> {total}{{{start}}};")
        computed, reused = self._work(sweep, self.filled)
        for scan in (scan for scan in sweep.scans if scan in computed):
            start, self.running[scan] = self.name(identity(scan.combine, scan.dtype)), self.fresh("total")
            kind = f"Scan<{_vector(scan.dtype)}, Running::{scan.combine}>"
            self.line(f"{kind} {self.running[scan]}{{{start}}};")
        kept = [value for value in computed if value in self.carried]
        self.filled.update(kept)
        slot = self.fresh("slot")
        if kept or reused:
            self.line(f"i64 {slot} = 0;")

        with self._loops(self.plan.reduced):
            for value in reused:
                self.define(value, f"{self.carried[value]}.vectors[{slot}]")
            for reduction, total in totals.items():
                count = "W" if self.plan.free_lane else "count"
                self.line(f"{total}.take({self.name(reduction.source)}, {count});")
            for store in sweep.stores:
                self._store(store)
            for value in kept:
                self.line(f"{self.carried[value]}.vectors[{slot}] = {self.name(value)};")
            if kept or reused:
                self.line(f"++{slot};")
        for reduction, total in totals.items():
            self.define(reduction, f"{total}.{'in_each_lane' if self.plan.free_lane else 'across_lanes'}()")

    def _work(self, sweep: Sweep, available: set[Value]) -> tuple[list[Value], list[Value]]:
        roots = [reduction.source for reduction in sweep.reductions] + [store.value for store in sweep.stores]
        return self._per_element(roots, available)

    def _per_element(self, roots: list[Value], available: set[Value]) -> tuple[list[Value], list[Value]]:
        """The values in a row that the roots need: those to compute, and those that are available."""
        seen: dict[Value, None] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value not in seen and not value.axes.isdisjoint(self.plan.reduced):
                seen[value] = None
                pending += () if value in available else value.operands
        return [v for v in seen if v not in available], [v for v in seen if v in available]

    def _worth_carrying(self) -> list[Value]:
        """The costly values that one sweep computes and a later one needs."""
        earlier: set[Value] = set()
        chosen: dict[Value, None] = {}
        for sweep in self.plan.sweeps:
            computed, needed_again = self._work(sweep, earlier)
            for value in needed_again:
                if cost(self._per_element([value], set(chosen))[0]) >= WORTH_CARRYING:
                    chosen[value] = None
            earlier.update(computed)
        return list(chosen)

    def _store(self, store: Store) -> None:
        source = store.value
        if isinstance(source, Cast) and source.source.dtype is source.dtype.widened:
            source = source.source  # storing rounds it anyway
        value = self.name(source)
        if store.partial:
            so_far = f"load<{_ELEMENT[store.value.dtype]}>({self._address(store)})"
            value = f"{store.partial.combine}({so_far}, {value})"
        self._write(store, value)

    def _write(self, store: Store, value: str) -> None:
        self.line(f"store<{_ELEMENT[store.parameter.dtype]}>({self._address(store)}, {value});")

    def _address(self, store: Store) -> str:
        chunk = f" + tile.chunk * {_spelled(store.partial.stride)}" if store.partial else ""
        return f"{store.parameter}{chunk} + ({_spelled(store.index)}), {self._lanes_of(store.index)}"

    def _place(self, index: Index, lane: str = "0") -> str:
        """Spells the index in one lane, without its windows."""
        terms = [_spelled(index.flat)]
        if lane != "0" and (step := index.stride(self.plan.lane)) != 0:
            terms.append(f"{_spelled(step)} * i64({lane})")
        terms += (f"{_spelled(s)} * i64({self.name(at)}[{lane}])" for at, s in index.lookups.items())
        return " + ".join(terms)

    def _lanes_of(self, index: Index) -> str:
        """The stride between lanes, and how many of them to touch."""
        return f"{_spelled(index.stride(self.plan.lane))}, count" if self.plan.lane in index.axes else "0, 1"

    def _windows(self, index: Index) -> list[str]:
        lane = self.plan.lane
        fields = ((w.position.flat, w.position.stride(lane), w.extent) for w in index.windows)
        return [f"Window{{{', '.join(map(_spelled, each))}}}" for each in fields]

    def expression(self, value: Value) -> str:
        if (exp := sigmoids_exp(value)) and exp not in self.carried:
            return f"one_plus_exp({self.name(*exp.operands)})"
        scalar, operands = _scalar(value.dtype), [*map(self.name, value.operands)]
        if self.plan.lane not in value.axes and (once := _in_one_lane(value, operands)):
            return f"splat<{scalar}>({once})"
        match value:
            case Constant():
                return f"splat<{scalar}>({_literal(value)})"
            case Position(index=index):
                steps = [(f"lane_numbers<{scalar}>()", index.stride(self.plan.lane))]
                steps += ((f"convert<{scalar}>({self.name(at)})", s) for at, s in index.lookups.items())
                rest = "".join(f" + {each} * {scalar}({_spelled(step)})" for each, step in steps if step != 0)
                return f"splat<{scalar}>({_spelled(index.flat)}){rest}"
            case Inside(index=index):
                return " & ".join(f"{window}.mask()" for window in self._windows(index))
            case Load():
                return self._load(value)
            case Scan():
                method = "in_each_lane" if self.plan.free_lane else "across_lanes"
                return f"{self.running[value]}.{method}({operands[0]})"
            case Cast(source=source):
                return _cast(operands[0], source.dtype, value.dtype)
            case Checked():
                count = "count" if self.plan.lane in value.axes else "1"
                number = self.plan.kernel.complaints.index(value.complaint) + 1
                return f"failure->unless({operands[1]}, {number}, {operands[0]}, {count})"
            case Apply(op="mul") if value.dtype.is_float:
                return f"rounded_product({', '.join(operands)})"
            case Apply(op=op) if op in COMPARISONS and value.operands[0].dtype.bits == 64:
                relation = f"[](auto a, auto b) AG_ALWAYS {{ return a {_INFIX[op]} b; }}"
                return f"compare({', '.join(operands)}, {relation})"
            case Apply(op=op) if op in _INFIX:
                text = f" {_INFIX[op]} ".join(operands)
                return f"convert<i32>({text})" if op in COMPARISONS else text
            case Apply(op=op) if op in _PREFIX:
                return _PREFIX[op] + operands[0]
            case Apply(op=op):
                return f"{'select' if op == 'where' else op}({', '.join(operands)})"
        raise AssertionError("a reduction is used before its sweep")

    def _load(self, load: Load) -> str:
        element, index = _ELEMENT[load.dtype], load.index
        if self.plan.lane in index.irregular_axes:
            return self._gather(load)
        if index.windows:
            count = "count" if self.plan.lane in index.axes else "W"
            lanes = f"{_spelled(index.stride(self.plan.lane))}, {count}"
            windows = ", ".join(self._windows(index))
            return f"load_inside<{element}>({load.parameter}, {self._place(index)}, {lanes}, {windows})"
        if self.plan.lane in index.axes:
            return f"load<{element}>({load.parameter} + ({self._place(index)}), {self._lanes_of(index)})"
        return f"load_one<{element}>({load.parameter} + ({self._place(index)}))"

    def _gather(self, load: Load) -> str:
        element, index, lane = _ELEMENT[load.dtype], load.index, self.plan.lane
        at, *others = (at for at in index.lookups if lane in at.axes)
        if others or index.lookups[at] != 1 or index.stride(lane) != 0 or index.windows:
            place = f"[&](int lane) AG_ALWAYS {{ return {self._place(index, 'lane')}; }}"
            arguments = [str(load.parameter), place, "count", *self._windows(index)]
            return f"gather<{element}>({', '.join(arguments)})"
        row = f"{load.parameter} + ({self._place(index)} - {self.name(at)}[0])"
        return f"gather_in_row<{element}>({row}, {self.name(at)}, count)"


def _in_one_lane(value: Value, operands: list[str]) -> str | None:
    """Spells as a scalar the arithmetic on an index that all lanes share, so that no vector is made of it."""
    if any(each.dtype.is_float or each.dtype is not each.dtype.widened for each in (value, *value.operands)):
        return None
    firsts = [f"{operand}[0]" for operand in operands]
    match value:
        case Cast(source=source) if DType.BOOL not in (source.dtype, value.dtype):
            return firsts[0]
        case Apply(op="where"):
            return "{} ? {} : {}".format(*firsts)
        case Apply(op=op) if op in _INFIX:
            text = f" {_INFIX[op]} ".join(firsts)
            return f"-({text})" if op in COMPARISONS else text
    return None


def _cast(operand: str, source: DType, target: DType) -> str:
    if target is DType.BOOL:
        return f"convert<i32>({operand} != 0)"
    if source is DType.BOOL:
        operand = f"-{operand}"
    if _scalar(source) != _scalar(target):
        operand = f"convert<{_scalar(target)}>({operand})"
    if target is DType.BF16:
        return f"BFloat16::round({operand})"
    return operand if target is target.widened else f"round_to<{_ELEMENT[target]}>({operand})"
