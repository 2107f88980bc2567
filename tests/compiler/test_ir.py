"""Size polynomials, the index algebra of fusion, and the scheduler's refusals."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agspeed_oss._compiler.fuse.axes import Alignment, Split, fresh_numbers, invert
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import ZERO, Axis, Window, affine, row_major
from agspeed_oss._compiler.ir.kernel import Kernel, Partial, Store, canonical
from agspeed_oss._compiler.ir.sizes import Symbol, divide, exact_quotient, product, provably_at_most
from agspeed_oss._compiler.ir.values import Load, Parameter, Reduce, lift
from agspeed_oss._compiler.schedule import LONGEST_BANDED_ROW, MOST_VALUES, schedule

seeded = settings(derandomize=True, database=None, deadline=None)

A, B = Symbol("a", 5, 2).size, Symbol("b", 7, 0).size
monomials = st.lists(st.sampled_from([A, B]), max_size=2).map(product)
terms = st.lists(st.tuples(st.integers(-4, 4), monomials), max_size=3)
sizes = terms.map(lambda pairs: sum(n * m for n, m in pairs))
values = st.fixed_dictionaries({"a": st.integers(2, 9), "b": st.integers(0, 9)})


def evaluate(size, at):
    return eval(str(size), dict(at))


@seeded
@given(sizes, sizes, values)
def test_polynomials_compute_like_integers(p, q, at):
    assert evaluate(p * q - p + 3, at) == evaluate(p, at) * evaluate(q, at) - evaluate(p, at) + 3
    assert (p + q) * (p - q) == p * p - q * q  # one form for equal sizes


@seeded
@given(sizes, sizes.filter(lambda size: size != 0))
def test_division(p, q):
    quotient, remainder = divide(p, q)
    assert quotient * q + remainder == p
    assert exact_quotient(p * q, q) == p


@seeded
@given(sizes, sizes)
def test_an_order_that_is_proved_holds(p, q):
    if provably_at_most(p, q):
        for a, b in itertools.product([2, 3, 100], [0, 1, 100]):
            assert evaluate(p, {"a": a, "b": b}) <= evaluate(q, {"a": a, "b": b})


def test_proofs_use_minimums_and_never_hints():
    assert provably_at_most(2, A) and provably_at_most(2 * B, A * B)
    assert not provably_at_most(3, A) and not provably_at_most(A, B)
    assert not provably_at_most(0, Symbol("unbounded", 5, None).size)


def all_points(axes):
    return (dict(zip(axes, p, strict=True)) for p in itertools.product(*(range(a.extent) for a in axes)))


def address(index, point):
    return index.offset + sum(stride * point[axis] for axis, stride in index.terms)


@st.composite
def dense_indices(draw, factors, first_number):
    """An index over `prod(factors)` elements, whose axes are runs of the factors in some order."""
    extents = []
    for factor in draw(st.permutations(factors)):
        extents.append(extents.pop() * factor if extents and draw(st.booleans()) else factor)
    return row_major([Axis(first_number + n, extent) for n, extent in enumerate(extents)])


@st.composite
def stores_and_loads(draw, sliced):
    factors = draw(st.lists(st.sampled_from([2, 3, 4]), min_size=1, max_size=4))
    stored, loaded = draw(dense_indices(factors, 0)), draw(dense_indices(factors, 10))
    for axis, _ in loaded.terms if sliced else ():
        start, step = draw(st.integers(0, axis.extent - 1)), draw(st.integers(1, 2))
        piece = Axis(axis.number, draw(st.integers(1, math.ceil((axis.extent - start) / step))))
        loaded = loaded.substitute({axis: affine([(piece.index, step)] * (piece.extent > 1), start)})
    return stored, loaded


@seeded
@given(stores_and_loads(sliced=True))
def test_invert_finds_the_point_that_wrote_each_element(pair):
    (stored, loaded), numbers = pair, fresh_numbers()
    while isinstance(solution := invert(stored, loaded), Split):
        loaded = loaded.substitute(solution.substitution(numbers))
    for point in all_points(list(loaded.axes)) if solution else ():
        source = {axis: address(index, point) for axis, index in solution.items()}
        assert all(0 <= source[axis] < axis.extent for axis in source)
        assert address(stored, source) == address(loaded, point)


def test_invert_splits_a_flattened_axis_and_refuses_a_carry():
    rows, columns, flat, part = Axis(0, A), Axis(1, 6), Axis(2, 6 * A), Axis(3, 4)
    stored = row_major([rows, columns])
    assert invert(stored, flat.index) == Split(flat, A, 6)
    solution = {rows: affine([], 1), columns: affine([(part.index, 1)], 2)}
    assert invert(stored, affine([(part.index, 1)], 8)) == solution
    assert invert(stored, affine([(part.index, 1)], 9)) is None


@pytest.mark.parametrize("numbers", [(0, 1), (1, 0)])
def test_invert_does_not_trust_a_size_whose_example_is_one(numbers):
    """Both strides then have the same example, and the rows could pass for the less significant digit."""
    width = Symbol("width", 1, 1).size
    rows, columns, row, column = Axis(numbers[0], 3), Axis(numbers[1], width), Axis(2, 3), Axis(3, width)
    solution = {rows: row.index, columns: column.index}
    assert invert(row_major([rows, columns]), row_major([row, column])) == solution
    assert invert(row_major([rows, columns]), Axis(4, A).index) is None
    unrelated = Symbol("pitch", 1, 1).size
    assert invert(affine([(rows.index, unrelated), (columns.index, 1)]), Axis(4, A).index) is None


@seeded
@given(stores_and_loads(sliced=False))
def test_unify_makes_both_kernels_visit_each_element_once_and_together(pair):
    if alignment := Alignment({}).unify(*pair, fresh_numbers()):
        first, second = (index.substitute(alignment.substitution) for index in pair)
        assert first is second and first.axes == alignment.shared
        visited = sorted(address(first, point) for point in all_points(list(first.axes)))
        assert visited == list(range(pair[0].largest + 1))


def test_unify_regroups_but_refuses_shifts_parts_and_second_opinions():
    i, j, k, m, n = Axis(0, 4), Axis(1, 4), Axis(2, 16), Axis(3, 4), Axis(4, 4)
    stored = row_major([i, j])

    def unify(a, b, start=None):
        return (start or Alignment({})).unify(a, b, fresh_numbers())

    assert unify(stored, k.index).shared == {i, j}
    assert unify(stored, affine([(k.index, 1)], 1)) is None
    assert unify(stored, m.index) is None
    assert unify(stored, Window(k.index, 16).index) is None
    assert unify(stored, row_major([n, m]), unify(stored, row_major([m, n]))) is None  # x and x.T


ROW, COLUMN = Axis(0, 40), Axis(1, 50)


def load(*axes):
    return Load(DType.F32, row_major(axes), Parameter(0, DType.F32))


def total(value, *axes):
    return Reduce(DType.F32, value, "add", frozenset(axes))


def kernel(*stores):
    return Kernel(tuple(Store(Parameter(1 + n, DType.F32), *store) for n, store in enumerate(stores)))


def both_ways(column):
    x = load(ROW, column)
    return kernel(
        (ROW.index, total(x, column)), (column.index, x, Partial("add", frozenset([ROW]), 2, column.extent))
    )


X = load(ROW, COLUMN)


@pytest.mark.parametrize(
    ("refused", "reason"),
    [
        (kernel((ROW.index, total(X, COLUMN)), (COLUMN.index, total(X, ROW))), "different axes"),
        (kernel((X.index, X), (ROW.index, load(ROW))), "neither per element nor per row"),
        (
            kernel((ROW.index, total(X, COLUMN)), (ZERO, lift(1, DType.F32))),
            "neither per element nor per row",
        ),
        (
            kernel((COLUMN.index, total(X, ROW), Partial("add", frozenset([ROW]), 2, 50))),
            "both within rows and",
        ),
        (both_ways(Axis(1, LONGEST_BANDED_ROW + 1)), "too long"),
        (both_ways(Axis(1, A)), "too long"),
        (kernel(*((X.index, X * float(n)) for n in range(2, MOST_VALUES))), "too large"),
    ],
)
def test_the_scheduler_refuses(refused, reason):
    assert reason in schedule(refused).reason


def test_each_reduction_is_in_the_first_sweep_that_can_do_it():
    first, beside = total(X, COLUMN), total(X * X, COLUMN)
    second = total(X - first, COLUMN)
    plan = schedule(kernel((X.index, X * second), (ROW.index, beside)))
    found = [(set(sweep.reductions), len(sweep.stores)) for sweep in plan.sweeps]
    assert found == [({first, beside}, 0), ({second}, 0), (set(), 1)]
    assert (plan.family, schedule(both_ways(COLUMN)).family) == ("row", "row+column")


def test_canonical_form_merges_only_axes_that_every_index_nests():
    def extents(value):
        return [axis.extent for axis in canonical(kernel((X.index, value)).stores)[0].axes]

    assert extents(X) == [2000]
    assert extents(load(COLUMN, ROW)) == extents(X - total(X, COLUMN)) == [40, 50]
