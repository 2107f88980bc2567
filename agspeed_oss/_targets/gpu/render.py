"""Renders a plan as a Triton kernel. Every value is a tile that broadcasts to [ROWS, COLUMNS]."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import Axis, Index
from agspeed_oss._compiler.ir.kernel import Scatter, Store
from agspeed_oss._compiler.ir.plan import Sweep
from agspeed_oss._compiler.ir.sizes import Size, exact_quotient
from agspeed_oss._compiler.ir.values import (
    Apply,
    Bernoulli,
    Cast,
    Checked,
    Combine,
    Complaint,
    Constant,
    Inside,
    Load,
    Position,
    Reduce,
    Scan,
    Value,
    identity,
)
from agspeed_oss._compiler.online import with_online_sums

from ..emitter import Emitter, sigmoids_exp
from .tiling import Tiling

HEADER = """\
import triton
import triton.language as tl

from agspeed_oss._targets.gpu.device import *
"""

_TYPES = {
    DType.BOOL: "tl.int1",
    **{DType.U8: "tl.uint8", DType.I8: "tl.int8", DType.I16: "tl.int16"},
    **{DType.I32: "tl.int32", DType.I64: "tl.int64"},
    **{DType.F16: "tl.float16", DType.BF16: "tl.bfloat16", DType.F32: "tl.float32", DType.F64: "tl.float64"},
}
_TEMPLATES = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}"},
    "neg": "{} * -1",  # Triton's own negation is 0 - x, which loses the sign of zero
    "rint": "libdevice.nearbyint({})",  # AMD's libdevice has no rint in Triton 3.6
    **{"fast_exp": "libdevice.exp({})", "fast_erf": "libdevice.erf({})"},
    **{"abs": "tl.abs({})", "where": "tl.where({}, {}, {})"},
    **{"maximum": "maximum({}, {})", "minimum": "minimum({}, {})", "logaddexp": "logaddexp({}, {})"},
}
# In fp32, the plain forms of these two are approximations.
_ROUNDED_EXACTLY = {"div": ("tl.div_rn({}, {})", "{} / {}"), "sqrt": ("tl.sqrt_rn({})", "tl.sqrt({})")}
_POWERS_OF_TWO = {2.0**exponent for exponent in range(-126, 127)}  # whose reciprocals fp32 holds in full
_COMBINE_TILE = {
    "add": "tl.sum({}, {}, keep_dims=True)",
    "maximum": "combine_max({}, {})",
    "minimum": "combine_min({}, {})",
}


class Renderer(Emitter):
    INDENT = "    "
    QUOTIENT = "//"
    CONSTANTS: tuple[str, ...] = ("ROWS", "COLUMNS", "INDEX")
    ONLINE_SOFTMAX = "online_softmax"
    DOWN_A_CHUNK = "range(chunk * height, last_row, ROWS)"
    TOTALS = ("[ROWS, COLUMNS]", "[ROWS, COLUMNS]")  # the shape of a running total along each dimension

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling.plan)
        self.tiling = tiling

    def assignment(self, name: str, expression: str) -> str:
        return f"{name} = {expression}"

    def source(self, name: str) -> str:
        """Returns `name(pointers..., symbols..., constants...)`. The constant INDEX is an integer type."""
        kernel = self.plan.kernel
        parameters = [*map(str, kernel.parameters), *(symbol.name for symbol in kernel.symbols)]
        signature = ", ".join([*parameters, *(f"{constant}: tl.constexpr" for constant in self.CONSTANTS)])
        body = "\n".join(self.INDENT + line for line in self._body())
        return f"@triton.jit\ndef {name}({signature}):\n{body}\n"

    def _body(self) -> list[str]:
        plan, tiling = self.plan, self.tiling
        self.line("origin = tl.zeros([1, 1], INDEX)")
        for symbol in plan.kernel.symbols:  # the interpreter passes each in as few bits as fit
            self.line(f"{symbol.name} = {symbol.name} + tl.zeros([], INDEX)")
        self.line("task = tl.program_id(0).to(INDEX)")
        if not plan.reduced:
            self.line(f"blocks = ({tiling.columns} + COLUMNS - 1) // COLUMNS")
            self._pick_columns()

        if plan.reduced and not tiling.resident:
            self._rows_once()
        else:
            with self._columns("0" if plan.reduced else "first_column", loop=None):
                self._chunk() if plan.chunks else self._rows_once()
        return self.scopes[0].lines

    def _pick_columns(self) -> None:
        """Takes the tile's columns out of `task`, which is left to tell its rows."""
        self.line("first_column = task % blocks * COLUMNS")
        self.line("task = task // blocks")

    @contextmanager
    def _columns(self, first: str, loop: str | None) -> Iterator[None]:
        with self.nested(loop, binds=self.tiling.column_axes):
            self.line(f"column = {first} + tl.arange(0, COLUMNS)[None, :].to(INDEX)")
            self.line(f"column_exists = column < {self.tiling.columns}")
            self.unflatten("column", self.tiling.column_axes)
            yield

    @contextmanager
    def _rows(self, first: str, end: object, loop: str | None) -> Iterator[None]:
        with self.nested(loop, binds=self.tiling.row_axes):
            self.line(f"row = {first} + tl.arange(0, ROWS)[:, None].to(INDEX)")
            self.line(f"row_exists = row < {end}")
            self.unflatten("row", self.tiling.row_axes)
            yield

    def _rows_once(self) -> None:
        with self._rows("task * ROWS", self.tiling.rows, loop=None):
            self._row_work({})

    def _chunk(self) -> None:
        """One program walks down a chunk of rows, and keeps the partial results in registers."""
        plan = self.plan
        with self.nested(None, binds=plan.batch):
            self.line(f"chunk = task % {plan.chunks}")
            self.unflatten(f"task // {plan.chunks}", plan.batch)
            self.line(f"height = {self._chunk_length(self.tiling.rows)}")
            self.line(f"last_row = tl.minimum((chunk + 1) * height, {self.tiling.rows})")
            combines = {store: store.partial.combine for store in plan.partial_stores if store.partial}
            totals = {s: self._accumulator(combine, s.value.dtype, 0) for s, combine in combines.items()}
            with self._rows("first_row", "last_row", f"for first_row in {self.DOWN_A_CHUNK}:"):
                self._row_work(totals)
            for store, total in totals.items():
                assert store.partial
                place = f"chunk * {store.partial.stride} + {self._position(store.index)}"
                combined = _COMBINE_TILE[store.partial.combine].format(total, 0)
                self.line(f"tl.store({store.parameter} + {place}, {combined}, column_exists)")

    def _chunk_length(self, whole: Size) -> str:
        return f"({whole} + {self.plan.chunks} - 1) // {self.plan.chunks}"

    def _row_work(self, totals: dict[Store, str]) -> None:
        if self.tiling.resident:
            for sweep in self.plan.sweeps:
                self._resident_sweep(sweep, totals)
        else:
            for sweep, online in with_online_sums(self.plan.sweeps):
                self._looped_sweep(sweep, online)
        if self.plan.overwrites:  # several warps may load the element that one of them stores
            for store in self.plan.closing:
                self.name(store.value)
            self.line("tl.debug_barrier()")
        for store in self.plan.closing:
            self._store(store, totals)

    def _resident_sweep(self, sweep: Sweep, totals: dict[Store, str]) -> None:
        for reduction in sweep.reductions:
            self.define(reduction, self._combined(1, reduction.source, reduction.combine))
        for store in sweep.stores:
            self._store(store, totals)

    def _looped_sweep(self, sweep: Sweep, online: dict[Reduce, Reduce]) -> None:
        totals = {r: self._accumulator(r.combine, r.dtype, 1) for r in sweep.reductions}
        sums = {maximum: self._accumulator("add", maximum.dtype, 1) for maximum in online}
        carries = {scan: self.fresh("carry") for scan in sweep.scans}
        for scan, carry in carries.items():
            start = self.name(identity(scan.combine, scan.dtype))
            self.line(f"{carry} = tl.broadcast_to({start}, [ROWS, 1])")
        with self._columns("first_column", f"for first_column in range(0, {self.tiling.columns}, COLUMNS):"):
            for scan, carry in carries.items():
                in_tile = self.expression(scan)
                so_far = self.define(scan, _TEMPLATES[scan.combine].format(carry, in_tile))
                self.line(f"{carry} = last_column({so_far})")
            for reduction, total in totals.items():
                if reduction in online:
                    both, x = f"{total}, {sums[reduction]}", self._masked(1, reduction.source, "maximum")
                    self.line(f"{both} = {self.ONLINE_SOFTMAX}({both}, {x})")
                else:
                    self._accumulate(total, 1, reduction.source, reduction.combine)
            for store in sweep.stores:
                self._store(store, {})
        for reduction, total in totals.items():
            largest = self.define(reduction, _COMBINE_TILE[reduction.combine].format(total, 1))
            if reduction in online:
                rescaled = f"{sums[reduction]} * libdevice.exp({total} - {largest})"
                self.define(online[reduction], _COMBINE_TILE["add"].format(rescaled, 1))

    def _accumulator(self, combine: Combine, dtype: DType, along: int) -> str:
        name, start = self.fresh("total"), self.name(identity(combine, dtype))
        self.line(f"{name} = tl.broadcast_to({start}, {self.TOTALS[along]})")
        return name

    def _accumulate(self, total: str, along: int, value: Value, combine: Combine) -> None:
        self.line(f"{total} = {_TEMPLATES[combine].format(total, self._term(along, value, combine))}")

    def _term(self, along: int, value: Value, combine: Combine) -> str:
        """What a tile adds to a running total."""
        return self._masked(along, value, combine)

    def _combined(self, along: int, value: Value, combine: Combine) -> str:
        return _COMBINE_TILE[combine].format(self._masked(along, value, combine), along)

    def _masked(self, along: int, value: Value, combine: Combine) -> str:
        exists = ("row_exists", "column_exists")[along]
        return f"tl.where({exists}, {self.name(value)}, {self.name(identity(combine, value.dtype))})"

    def _store(self, store: Store, totals: dict[Store, str]) -> None:
        if store.partial:
            self._accumulate(totals[store], 0, store.value, store.partial.combine)
        elif store.scatter:
            self._scatter(store, store.scatter)
        else:
            pointer = f"{store.parameter} + {self._position(store.index)}"
            mask = " & ".join(self._exists(store.axes)) or None
            self.line(f"tl.store({pointer}, {self.name(store.value)}, {mask})")

    def _scatter(self, store: Store, scatter: Scatter) -> None:
        position, value = map(self.name, store.operands)
        if scatter.combine != "add" and store.value.dtype.is_float:
            value = f"with_nans_signed({value}, {scatter.combine == 'minimum'})"
        place = f"{self._position(store.index)} + {position}.to(INDEX) * {scatter.stride}"
        pointer = f"{store.parameter} + tl.broadcast_to({place}, [ROWS, COLUMNS])"
        mask = f"row_exists & column_exists & ({position} >= 0) & ({position} < {scatter.extent})"
        self.line(f'tl.atomic_{scatter.combine[:3]}({pointer}, {value}, {mask}, sem="relaxed")')

    def _position(self, index: Index) -> str:
        looked_up = "".join(f" + {self.name(at)}.to(INDEX) * {step}" for at, step in index.lookups.items())
        return f"(origin + {index.flat}{looked_up})"

    def _exists(self, axes: Iterable[Axis]) -> list[str]:
        dimensions = {"row_exists": self.tiling.row_axes, "column_exists": self.tiling.column_axes}
        return [mask for mask, along in dimensions.items() if not set(along).isdisjoint(axes)]

    def _inside(self, index: Index) -> list[str]:
        positions = ((self._position(window.position), window.extent) for window in index.windows)
        return [f"({position} >= 0) & ({position} < {extent})" for position, extent in positions]

    def _runs_of_four(self, position: Value) -> int | None:
        """Returns the tile's dimension along which the positions come in aligned runs of four, if any."""
        if not isinstance(position, Position) or position.index.lookups:
            return None
        index = position.index.flat
        rows = () if self.plan.chunks else self.tiling.row_axes  # a chunk may begin at any row
        for dim, axes in enumerate((rows, self.tiling.column_axes)):
            if axes and index.stride(axes[-1]) == 1:
                steps = [
                    index.offset,
                    axes[-1].extent,
                    *(n for axis, n in index.terms if axis is not axes[-1]),
                ]
                return dim if all(exact_quotient(step, 4) is not None for step in steps) else None
        return None

    def expression(self, value: Value) -> str:
        if isinstance(value, Apply) and value.op == "div" and (exp := sigmoids_exp(value.operands[1])):
            # The hardware's approximations are off by a few units in the last place.
            return f"{self.name(value.operands[0])} / (1 + tl.exp({self.name(*exp.operands)}))"
        dtype, operands = _TYPES[value.dtype], [*map(self.name, value.operands)]
        match value:
            case Constant():
                return _constant(value)
            case Position(index=index):
                return f"{self._position(index)}.to({dtype})"
            case Inside(index=index):
                return " & ".join(self._inside(index))
            case Load(index=index):
                mask = " & ".join(self._exists(index.axes) + self._inside(index))
                return f"tl.load({value.parameter} + {self._position(index)}{f', {mask}, 0' if mask else ''})"
            case Scan(combine=combine):
                return f"running(tl.broadcast_to({operands[0]}, [ROWS, COLUMNS]), {combine!r})"
            case Cast(source=source):
                return _cast(operands[0], source.dtype, value.dtype)
            case Bernoulli():
                constants = value.threads, value.vector, value.limit, self._runs_of_four(value.position)
                return f"bernoulli({', '.join([*operands, *map(str, constants)])})"
            case Checked():
                excused = "".join(f" | ~{mask}" for mask in self._exists(value.axes))
                return f"checked({operands[0]}, {operands[1]}{excused}, {_in_general(value.complaint)!r})"
            case Apply(DType.F32, "div", (_, Constant() as divisor)) if divisor.number in _POWERS_OF_TWO:
                # The bits are the same. An exact division calls a subroutine, which may spill registers.
                return f"{operands[0]} * {1 / divisor.number!r}"
            case Apply(op=op) if op in _ROUNDED_EXACTLY:
                return _ROUNDED_EXACTLY[op][value.dtype is DType.F64].format(*operands)
            case Apply(op=op):
                return _TEMPLATES.get(op, f"libdevice.{op}({', '.join(operands)})").format(*operands)
        raise AssertionError("a reduction is used before its sweep")


def _in_general(complaint: Complaint) -> str:
    """A device assertion cannot name the index."""
    return complaint.about("", complaint.size).replace("  ", " ")


def _constant(constant: Constant) -> str:
    number, dtype = constant.number, _TYPES[constant.dtype]
    if constant.dtype.is_float and number == 0 and math.copysign(1, number) < 0:
        return f"tl.zeros([1, 1], {dtype}) * -1"
    return f"tl.full([1, 1], {repr(number) if math.isfinite(number) else f'float({str(number)!r})'}, {dtype})"


def _cast(operand: str, source: DType, target: DType) -> str:
    """Narrow types convert only to and from their widened ones, as they do in C++."""
    steps = dict.fromkeys([source, source.widened, target.widened, target])
    for step in list(steps)[1:]:
        operand = f"({operand} != 0)" if step is DType.BOOL else f"{operand}.to({_TYPES[step]})"
    return operand
