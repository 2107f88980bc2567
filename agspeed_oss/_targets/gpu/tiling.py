"""Maps a loop nest onto Triton's two-dimensional tiles, and lists the tile shapes to autotune."""

from __future__ import annotations

from dataclasses import dataclass, replace

from agspeed_oss._compiler.fuse.chunks import NARROW_TILE, TILE_ROWS, WIDE_TILE
from agspeed_oss._compiler.ir.formulas import Formula, apply, ceil_divide, value_of
from agspeed_oss._compiler.ir.index import Axis, points
from agspeed_oss._compiler.ir.kernel import footprint
from agspeed_oss._compiler.ir.plan import Plan, band_of
from agspeed_oss._compiler.ir.sizes import Size, hint, provably_at_most
from agspeed_oss._compiler.ir.values import Apply, Load
from agspeed_oss._compiler.schedule import WIDEST_GEMM_TILE

LONGEST_RESIDENT_ROW = 4096
LONGEST_RESIDENT_STRIDED_ROW = 32  # its tile must also be wide, to read whole cache lines
VECTOR_BITS = 128  # the widest access that one thread can make
LINE = 64  # elements: a run this long fills a 128-byte cache line even in 16 bits
MOST_WARPS = 16  # a block has at most 1024 threads, and AMD's warps have 64
BUSY_PROGRAMS = 608  # two for each compute unit of an MI300X; an H100 has 132
WORTH_TUNING_FROM_BYTES = 1 << 20  # below this a kernel takes as long as its launch, whatever the tile

# Warps in a program, and vectors for each thread. The default is first.
_EFFORTS = ((4, 1), (4, 2), (8, 2), (2, 1))
# For a GEMM: warps in a program, and the accumulators that they share. The default is first.
_GEMM_EFFORTS = ((8, 8192), (8, 16384), (4, 8192))
_WIDE_GEMM_EFFORTS = ((8, 32768),)  # where a tile must be wide, the others leave it few rows
# For each thread. AMD gives a warp no less than 32x32, and with too many warps each repeats the others' work.
LEAST_ACCUMULATORS = 16
LEAST_GEMM_WARPS = 4  # Hopper's tensor cores take a group of four
SHORTEST_DOT = 16  # `tl.dot` takes no shorter side
STAGE_ELEMENTS = 16384  # of the operands in one step, so that three steps fit the shared memory of any GPU


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    warps: int
    depth: int | None = None  # of one step of a GEMM's main loop

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns} | ({"DEPTH": self.depth} if self.depth else {})

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.constants.values()))}, {self.warps} warps"


@dataclass(frozen=True)
class Tiling:
    """The tile's columns run through the reduced axes, or if there are none, along the lane."""

    plan: Plan
    row_axes: tuple[Axis, ...]
    column_axes: tuple[Axis, ...]
    resident: bool  # a whole reduced row fits in one tile, so that its sweeps need no loops

    @staticmethod
    def of(plan: Plan) -> Tiling:
        if plan.columns:
            resident = bool(plan.reduced) and provably_at_most(points(plan.reduced), WIDEST_GEMM_TILE)
            return GemmTiling(plan, plan.rows, plan.columns, resident)
        lane = (plan.free_lane,) if plan.free_lane else ()
        if plan.scatter:  # atomics need nothing kept apart
            return Tiling(replace(plan, batch=()), plan.batch + plan.rows, lane, resident=False)
        if not plan.reduced:
            return Tiling(plan, plan.rows, lane, resident=False)
        longest = LONGEST_RESIDENT_STRIDED_ROW if lane else LONGEST_RESIDENT_ROW
        resident = bool(plan.chunks) or provably_at_most(points(plan.reduced), longest)
        return Tiling(plan, plan.rows + lane, plan.reduced, resident)

    @property
    def rows(self) -> Size:
        return points(self.row_axes)

    @property
    def columns(self) -> Size:
        return points(self.column_axes)

    @property
    def reach(self) -> list[Size]:
        """Between them, these bound every integer that the kernel forms to find an element."""
        kernel = self.plan.kernel
        sizes = [points(axis for axis in kernel.axes if axis not in kernel.depth)]
        sizes += [*(points(dot.over) for dot in kernel.dots), *(symbol.size for symbol in kernel.symbols)]
        sizes += [size for index in kernel.indices for size in (index.flat.offset, index.flat.largest)]
        sizes += [index.largest for index in kernel.indices if index.lookups]
        sizes += [s.index.largest + s.scatter.extent * s.scatter.stride for s in kernel.stores if s.scatter]
        sizes += [store.partial.chunks * store.partial.stride for store in kernel.stores if store.partial]
        return list(dict.fromkeys(sizes))

    def grid(self, config: Config) -> Formula:
        """Returns the number of programs. The grid has one dimension, since the other two end at 65535."""
        plan = self.plan
        row_tiles = plan.chunks or ceil_divide(self.rows, config.rows)
        if plan.splits_depth:
            row_tiles = apply("mul", row_tiles, ceil_divide(self.rows, config.rows))
        column_tiles = 1 if plan.reduced else ceil_divide(self.columns, config.columns)
        return apply("mul", points(plan.batch), row_tiles, column_tiles)

    def programs(self, config: Config) -> int:
        """Returns the grid's size at the traced sizes."""
        return value_of(self.grid(config), hint)

    def configs(self, warp_size: int = 32) -> list[Config]:
        """Returns the search space, the default first."""
        found = []
        for warps, vectors in _EFFORTS:
            per_thread = vectors * self._vector
            rows, columns = self._tile(warps * warp_size * per_thread)
            needed = rows * columns // (warp_size * per_thread)
            found.append(Config(rows, columns, min(max(needed, 1), MOST_WARPS)))
        return list(dict.fromkeys(found))

    def candidates(self, warp_size: int) -> list[Config]:
        """Returns the configurations that repay compiling and timing."""
        kernel, configs = self.plan.kernel, self.configs(warp_size)
        return configs if kernel.symbols or kernel.traffic >= WORTH_TUNING_FROM_BYTES else configs[:1]

    @property
    def _vector(self) -> int:
        """How many elements a thread needs for each of its contiguous accesses to be of full width."""
        along = (a for a in self.plan.kernel.accesses if a.index.stride(self.plan.lane) == 1)
        if self.plan.scatter:  # atomics move one element each, so neighbours belong in neighbouring threads
            return 1
        # `sin` and `cos` need so many registers that eight at a time spill.
        has_angles = any(isinstance(v, Apply) and v.op in ("sin", "cos") for v in self.plan.kernel.values)
        return VECTOR_BITS // min([32 if has_angles else 16, *(a.parameter.dtype.bits for a in along)])

    @property
    def _transposes(self) -> bool:
        """Whether much of the traffic is contiguous down the tile, not along it."""
        kernel, down = self.plan.kernel, self.row_axes[-1] if self.row_axes else None
        crossing = (a for a in kernel.accesses if a.index.stride(down) == 1)
        return 8 * sum(footprint(a) for a in crossing if a.index.stride(self.plan.lane) != 0) > kernel.traffic

    def _tile(self, elements: int) -> tuple[int, int]:
        """Returns rows and columns that hold about that many elements, unless a whole row must fit."""
        plan = self.plan
        rows = _power_of_two(hint(self.rows) // (plan.chunks or 1))
        columns = _power_of_two(hint(self.columns))
        if self.resident:
            width = columns
        elif plan.reduced and plan.free_lane:
            # The rows lie along memory. Where they are few, short runs make more programs.
            run = min(max(_power_of_two(hint(self.rows) // BUSY_PROGRAMS), self._vector), LINE, rows)
            return run, min(columns, 2 * elements // run)
        elif plan.reduced:
            width = min(columns, 2 * elements)  # twice the warps, since a program has far to go
        elif plan.chunks or self._transposes:
            width = min(columns, max(LINE, elements // rows))
        else:
            width, length = min(columns, elements), hint(self.columns)
            while width > max(LINE, elements // rows) and -length % width > length // 8:
                width //= 2  # a row's last tile would be mostly idle
        return min(rows, max(elements // width, 1)), width


class GemmTiling(Tiling):
    """A tile is a block of the result, which stays in registers from its main loops through its epilogue."""

    def configs(self, warp_size: int = 32) -> list[Config]:
        efforts = _GEMM_EFFORTS + (_WIDE_GEMM_EFFORTS if self.resident or self._has_prologue else ())
        return list(dict.fromkeys(self._config(*effort, warp_size) for effort in efforts))

    def candidates(self, warp_size: int) -> list[Config]:
        return self.configs(warp_size)

    @property
    def _has_prologue(self) -> bool:
        return not all(isinstance(dot.left, Load) for dot in self.plan.kernel.dots)

    def _config(self, warps: int, accumulators: int, warp_size: int) -> Config:
        kernel, dots = self.plan.kernel, self.plan.kernel.dots
        most_rows, most_columns, most_depth = (
            max(_power_of_two(hint(size)), SHORTEST_DOT)
            for size in (self.rows, self.columns, max((points(dot.over) for dot in dots), key=hint))
        )
        # A reduction keeps its operands in registers too, and so does each further GEMM.
        elements = accumulators // (2 if self.resident or len(dots) > 1 else 1)
        if self.resident:
            columns = most_columns
        else:  # each tile of columns repeats the prologue
            columns = min(
                most_columns, WIDE_TILE if self._has_prologue else max(elements // TILE_ROWS, NARROW_TILE)
            )
        tallest = band_of(kernel) if self.plan.chunks else TILE_ROWS
        rows = min(max(elements // columns, SHORTEST_DOT), most_rows, tallest)
        sharing = max(sum(dot.over == other.over for other in dots) for dot in dots)
        depth = _power_of_two(STAGE_ELEMENTS // (rows + sharing * columns) + 1) // 2
        warps = min(warps, max(rows * columns // (LEAST_ACCUMULATORS * warp_size), LEAST_GEMM_WARPS))
        return Config(rows, columns, warps, min(max(depth, SHORTEST_DOT), most_depth, 64))


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
