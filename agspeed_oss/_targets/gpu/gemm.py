"""Renders a GEMM's main loops. Prologues and epilogues are rendered as any other kernel's values are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from agspeed_oss._compiler.ir.index import Axis, in_order, points
from agspeed_oss._compiler.ir.plan import band_of
from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._compiler.ir.values import Combine, Dot, Load, Value

from .render import Renderer
from .tiling import Tiling

GROUP = 8  # tiles of rows that take their columns together, so that both operands stay in L2


class GemmRenderer(Renderer):
    CONSTANTS = ("ROWS", "COLUMNS", "DEPTH", "INDEX")
    # The accumulators need the registers, so each tile is combined before it joins a running total.
    ONLINE_SOFTMAX = "online_softmax_by_tiles"
    TOTALS = ("[1, COLUMNS]", "[ROWS, 1]")
    # Nor may the epilogue's addresses be hoisted to where they would wait through every main loop.
    DOWN_A_CHUNK = "tl.range(chunk * height, last_row, ROWS, disable_licm=True)"

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling)
        along_the_depth = (
            store for store in self.plan.partial_stores if store.value.axes & self.plan.kernel.depth
        )
        self._sums = {store: self.fresh("total") for store in along_the_depth}

    def _term(self, along: int, value: Value, combine: Combine) -> str:
        return self._combined(along, value, combine)

    def _pick_columns(self) -> None:
        plan = self.plan
        is_banded = plan.chunks and not plan.splits_depth
        self.line(f"bands = {plan.chunks if is_banded else f'({self.tiling.rows} + ROWS - 1) // ROWS'}")
        if plan.splits_depth:
            self.line("chunk = task // (bands * blocks)")
            self.line("task = task % (bands * blocks)")
        self.line(f"first_band = task // ({GROUP} * blocks) * {GROUP}")
        self.line(f"grouped = tl.minimum(bands - first_band, {GROUP})")
        self.line(f"within = task % ({GROUP} * blocks)")
        self.line("first_column = within // grouped * COLUMNS")
        self.line("task = first_band + within % grouped")

    def _chunk_length(self, whole: Size) -> str:
        band = band_of(self.plan.kernel)
        return f"({super()._chunk_length(whole)} + {band - 1}) // {band} * {band}"

    def _chunk(self) -> None:
        if not self.plan.splits_depth:
            return super()._chunk()
        with self._rows("task * ROWS", self.tiling.rows, loop=None):
            for store in self.plan.partial_stores:
                assert store.partial
                place = f"{store.parameter} + chunk * {store.partial.stride} + {self._position(store.index)}"
                if total := self._sums.get(store):  # each tile of columns has found the same
                    value, mask = f"tl.sum({total}, 1, keep_dims=True)", "(first_column == 0)"
                else:
                    value, mask = self.name(store.value), "column_exists"
                self.line(f"tl.store({place}, {value}, row_exists & {mask})")

    @contextmanager
    def _rows(self, first: str, end: object, loop: str | None) -> Iterator[None]:
        with super()._rows(first, end, loop):
            self._main_loops()
            yield

    @contextmanager
    def _columns(self, first: str, loop: str | None) -> Iterator[None]:
        with super()._columns(first, loop):
            self._main_loops()
            yield

    def _main_loops(self) -> None:
        """They come first in a tile, so that nothing of the epilogue waits in registers meanwhile."""
        dots = self.plan.kernel.dots
        if dots[0].axes <= self.scopes[-1].bound:
            for over in dict.fromkeys(dot.over for dot in dots):
                self._main_loop([dot for dot in dots if dot.over == over], in_order(over))

    def _main_loop(self, dots: Sequence[Dot], depth: Sequence[Axis]) -> None:
        first, last = "0", str(points(depth))
        if self.plan.splits_depth:
            self.line(f"length = {self._chunk_length(points(depth))}")
            first, last = "chunk * length", f"tl.minimum((chunk + 1) * length, {last})"
        totals = [self.define(dot, "tl.zeros([ROWS, COLUMNS], tl.float32)") for dot in dots]
        for store, total in self._sums.items():
            self.line(f"{total} = tl.zeros([ROWS, DEPTH], {store.parameter}.dtype.element_ty)")
        with self.nested(f"for first_depth in range({first}, {last}, DEPTH):"):
            with self._depth(depth, "[None, :]"):
                lefts = [self._zero_past_the_end(dot.left) for dot in dots]
                for store, total in self._sums.items():
                    self.line(f"{total} += {self._zero_past_the_end(store.value)}")
            with self._depth(depth, "[:, None]"):
                rights = [self._zero_past_the_end(dot.right) for dot in dots]
            for total, left, right in zip(totals, lefts, rights, strict=True):
                self.line(f"{total} = tl.dot({left}, {right}, {total})")

    @contextmanager
    def _depth(self, depth: Sequence[Axis], lying: str) -> Iterator[None]:
        """The depth lies along a left operand and down a right one, so each side has a scope of its own."""
        with self.nested(None, binds=depth):
            self.line(f"depth = first_depth + tl.arange(0, DEPTH){lying}.to(INDEX)")
            self.line(f"depth_exists = depth < {points(depth)}")
            self.unflatten("depth", depth)
            yield

    def _zero_past_the_end(self, value: Value) -> str:
        if isinstance(value, Load):
            return self.name(value)
        name, computed = self.fresh("operand"), self.name(value)
        self.line(f"{name} = tl.where(depth_exists, {computed}, tl.zeros_like({computed}))")
        return name

    def _exists(self, axes: Iterable[Axis]) -> list[str]:
        return super()._exists(axes) + ["depth_exists"] * (not self.plan.kernel.depth.isdisjoint(axes))
