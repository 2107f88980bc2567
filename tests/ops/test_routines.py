"""The hand-written routines, called directly and compared with torch's ops in a wider type."""

import ctypes
import functools
import itertools
import math
import shutil
from unittest import mock

import pytest
import torch
from harness import check
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from torch.utils._pytree import tree_leaves, tree_map_only

from agspeed_oss import _extension
from agspeed_oss._compiler.ir.program import Buffer, Call
from agspeed_oss._compiler.lower.layout import DTYPES, channels_last
from agspeed_oss._compiler.routine import Sizes
from agspeed_oss._ops.attention import cpu as attention
from agspeed_oss._ops.convolution import cpu as convolution
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._ops.recurrent import cpu as recurrent
from agspeed_oss._ops.recurrent.loops import CELLS
from agspeed_oss._ops.recurrent.op import recurrence, recurrence_backward
from agspeed_oss._support import toolchain
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.options import Options
from agspeed_oss._targets.cpu import binaries, kernels, routines

aten = torch.ops.aten

# Element type, compiler, and lanes if they are not the processor's own.
BUILDS = [
    (torch.float32, "c++", None),
    (torch.bfloat16, "c++", None),
    (torch.float16, "c++", 4),
    (torch.bfloat16, "clang++", None),
]
EXAMPLES = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", autouse=True)
def the_same_examples_in_any_order():
    """Hypothesis also tries the constants in our source, of whichever modules earlier tests have imported."""
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        yield


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: "-".join(map(str, build)))
def build(request):
    dtype, compiler, lanes = request.param
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    cache = Cache.open(Options.read("cpp", True).cache_directory)
    _extension.load(cache)
    flags = toolchain.native_flags() + [f"-DAG_LANES={lanes}"] * bool(lanes)
    with pytest.MonkeyPatch.context() as patch:
        if compiler != "c++":  # else $CXX stands, which is how the sanitizer gets in
            patch.setenv("CXX", compiler)
        patch.setattr(toolchain, "native_flags", lambda: flags)
        yield dtype, functools.cache(lambda source: source.compile(DTYPES[dtype], cache))


def among_nans(*shape, dtype):
    """Random numbers, with NaN before and after every row, so that reading too far shows."""
    padded = torch.full((*shape[:-1], shape[-1] + 3), math.nan, dtype=dtype)
    return padded[..., 1:-2].normal_()


def by_routine(describe, binary, op, results, *args, **kwargs):
    """Fills the results, as the routine would for a call to the op."""

    def buffer(x):
        return Buffer(DTYPES[x.dtype], x.device, tuple(x.shape), x.stride())

    views = tree_map_only(torch.Tensor, lambda x: buffer(x).whole, (args, kwargs))
    call = Call(op, *views, tree_map_only(torch.Tensor, buffer, results), origin=None)
    tensors = [x for x in tree_leaves([args, kwargs, results]) if torch.is_tensor(x)]
    describe(binary, call)(Sizes({})).run(tensors)
    return results


def in_channels_last(x, dtype):
    return torch.empty_strided(x.shape, channels_last(x.shape), dtype=dtype).copy_(x)


def unwritten(like, dtype):
    return torch.full_like(like, math.nan, dtype=dtype)


def assert_rounded(found, exact, roundings=1):
    assert found.shape == exact.shape
    share = roundings * max(torch.finfo(found.dtype).eps, 4e-6)
    typical = exact.square().mean().sqrt().item()
    torch.testing.assert_close(found.double(), exact, rtol=share, atol=share * typical + 1e-6)


def check_gemm(build, batch, rows, columns, depth, transposed, biased):
    dtype, binary = build
    a, b = (
        among_nans(*batch, *shape[::-1], dtype=dtype).mT if flip else among_nans(*batch, *shape, dtype=dtype)
        for shape, flip in zip([(rows, depth), (depth, columns)], transposed, strict=True)
    )
    bias = among_nans(columns, dtype=dtype) if biased and not batch else None
    exact = a.double() @ b.double() + (0 if bias is None else bias.double())
    assert_rounded(gemm.multiply(binary(gemm.SOURCE), a, b, bias), exact)


@EXAMPLES
@given(
    st.sampled_from([(), (3,)]),
    *[st.integers(1, 210)] * 3,
    st.tuples(st.booleans(), st.booleans()),
    st.booleans(),
)
def test_gemms(build, batch, rows, columns, depth, transposed, biased):
    check_gemm(build, batch, rows, columns, depth, transposed, biased)


# With whole vectors of columns, fp32 sums are kept in the result itself, but for the last rows.
@pytest.mark.parametrize(
    "sizes", [(1601, 70, 1700), (20, 1100, 1201), (13, 21, 40_001), (601, 560, 900)], ids=str
)
def test_gemms_that_are_cut_into_blocks(build, sizes):
    for transposed in itertools.product([False, True], repeat=2):
        check_gemm(build, (), *sizes, transposed, biased=True)


def with_zero_rows(matrix, pattern):
    rows = torch.arange(len(matrix))
    dead = {
        "padding": rows % 50 >= rows // 50 * 7 % 50,
        "scattered": torch.rand(len(rows)) < 0.6,
        "all but one": rows != 5,
        "all": rows >= 0,
    }[pattern]
    matrix[dead] = 0
    return matrix


def by_sparse_gemm(binary, a, b, *bias, threads=3):
    op, out = (
        aten.addmm.default if bias else aten.mm.default,
        torch.full((len(a), b.shape[1]), 7.0, dtype=a.dtype),
    )
    with (
        mock.patch.object(gemm, "skips_zeros", lambda _: True),
        mock.patch("torch.get_num_threads", lambda: threads),
    ):
        return by_routine(gemm._describe, binary(gemm.SOURCE), op, out, *bias, a, b)


@settings(EXAMPLES, max_examples=20)
@given(
    st.sampled_from([401, 1000, 3333]),
    *[st.sampled_from([77, 128, 601])] * 2,
    st.sampled_from(["padding", "scattered", "all but one", "all"]),
    st.sampled_from([1, 3, 64]),
    st.booleans(),
)
def test_gemms_on_rows_of_zeros(build, rows, inputs, outputs, pattern, threads, transposed):
    dtype, binary = build
    grad = with_zero_rows(among_nans(rows, outputs, dtype=dtype), pattern)
    x, bias = among_nans(rows, inputs, dtype=dtype), among_nans(inputs, dtype=dtype)
    weight = (
        among_nans(inputs, outputs, dtype=dtype).t()
        if transposed
        else among_nans(outputs, inputs, dtype=dtype)
    )
    for added in ([], [bias]):
        with mock.patch("torch.get_num_threads", lambda: threads):
            dense = gemm.multiply(binary(gemm.SOURCE), grad, weight, *added)
        assert torch.equal(by_sparse_gemm(binary, grad, weight, *added, threads=threads), dense)
    for a, b in [(grad.t(), x), (x.t(), grad)]:
        assert_rounded(by_sparse_gemm(binary, a, b, threads=threads), a.double() @ b.double())


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("place", ["grad", "input", "weight"])
def test_an_overflow_spreads_through_rows_of_zeros(build, place, poison):
    dtype, binary = build
    grad = with_zero_rows(torch.randn(600, 70).to(dtype), "padding")
    x, weight = torch.randn(600, 90).to(dtype), torch.randn(70, 90).to(dtype)
    {"grad": grad, "input": x, "weight": weight}[place][49, -1] = poison
    assert not grad[49, :-1].any()
    spread = []
    for a, b in [(grad, weight), (grad.t(), x), (x.t(), grad)]:
        found, exact = by_sparse_gemm(binary, a, b), a.double() @ b.double()
        assert torch.equal(found.isfinite(), exact.isfinite())
        spread.append(not exact.isfinite().all())
    assert any(spread)


def test_rows_of_zeros_are_left_out(build):
    """Only the last bits can show it: 0 + -0 is 0, and a shorter sum is cut into other blocks."""
    dtype, binary = build
    grad, x = with_zero_rows(torch.randn(6000, 64).to(dtype), "padding"), torch.randn(6000, 64).to(dtype)
    found = by_sparse_gemm(binary, grad, x[:64], torch.full((64,), -0.0, dtype=dtype))
    assert found[~grad.any(1)].signbit().all()
    if dtype is torch.float32:
        dense = gemm.multiply(binary(gemm.SOURCE), grad.t(), x)
        assert not torch.equal(by_sparse_gemm(binary, grad.t(), x, threads=torch.get_num_threads()), dense)


def check_convolution(
    build, batch, sizes, taps, stride, padding, dilation, groups, channels, transposed, source=gemm.SOURCE
):
    dtype, binary = build
    inputs, outputs = channels
    shape = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (batch, groups * inputs, *sizes), (*shape, *taps), groups * outputs
    image, weight, bias = (torch.randn(each).to(dtype) for each in shapes)
    extra = [step - 1 if transposed else 0 for step in stride]
    geometry = stride, padding, dilation, transposed, extra, groups
    source = convolution.DEPTHWISE if convolution.is_depthwise(weight.shape, groups) else source
    routine = convolution.describe, binary(source)
    image, weight = (in_channels_last(x, dtype) for x in (image, weight))

    exact = aten.convolution(image.double(), weight.double(), bias.double(), *geometry)
    grad = in_channels_last(torch.randn(exact.shape), dtype)
    found = unwritten(grad, dtype)
    by_routine(*routine, aten.convolution.default, found, image, weight, bias, *geometry)
    assert_rounded(found, exact)

    tensors, rest = (grad, image, weight), (None, *geometry, [True, True, False])
    exact = aten.convolution_backward(*(tensor.double() for tensor in tensors), *rest)
    results = unwritten(image, dtype), unwritten(weight, dtype), None
    by_routine(*routine, aten.convolution_backward.default, results, *tensors, *rest)
    for found, wanted in zip(results[:2], exact, strict=False):
        assert_rounded(found, wanted)


@EXAMPLES
@given(st.data(), st.integers(1, 3), st.booleans(), st.booleans())
def test_convolutions(build, data, rank, depthwise, transposed):
    def each(least, most):
        return data.draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    sizes, taps, stride, padding, dilation = each(1, 9), each(1, 4), each(1, 3), each(0, 2), each(1, 2)
    for size, count, step, pad, spread in zip(sizes, taps, stride, padding, dilation, strict=True):
        shrinkage = spread * (count - 1) - 2 * pad
        assume((size - 1) * step + shrinkage >= 0 if transposed else size > shrinkage)
    groups = data.draw(st.sampled_from([5, 24, 113, 300] if depthwise else [1, 1, 3]))
    channels = (1, 1) if depthwise else data.draw(st.tuples(*[st.sampled_from([1, 3, 16, 37])] * 2))
    check_convolution(build, 2, sizes, taps, stride, padding, dilation, groups, channels, transposed)


@pytest.mark.parametrize(("groups", "channels"), [(1, (201, 70)), (40, (1, 1))], ids=["dense", "depthwise"])
def test_convolutions_that_are_cut_into_blocks(build, groups, channels):
    check_convolution(build, 3, [29, 31], [3, 3], [1, 1], [1, 1], [1, 1], groups, channels, False)


@settings(EXAMPLES, max_examples=25)
@given(st.data(), st.sampled_from([[], [1], [3], [3]]), st.booleans())
def test_winograd(build, data, slices, transposed):
    taps, ones = [*slices, 3, 3], [1] * (len(slices) + 2)
    sizes, padding = ([data.draw(st.integers(0, most)) for _ in taps] for most in (8, 3))
    smallest = (max(1, 2 * pad + 1 if transposed else 3 - 2 * pad) for pad in padding)
    sizes = [size + least for size, least in zip(sizes, smallest, strict=True)]
    channels = data.draw(st.tuples(*[st.sampled_from([8, 19, 64, 101])] * 2))
    geometry = taps, ones, padding, ones
    check_convolution(build, 2, sizes, *geometry, 1, channels, transposed, convolution.WINOGRAD)


@pytest.mark.parametrize(("sizes", "channels"), [([61, 47], (9, 20)), ([9, 14], (270, 330))], ids=str)
def test_winograd_that_is_cut_into_blocks(build, sizes, channels):
    geometry = [3, 3], [1, 1], [1, 1], [1, 1]
    check_convolution(build, 3, sizes, *geometry, 1, channels, False, convolution.WINOGRAD)


def test_winograd_spreads_a_nan_no_further_than_the_filter_reaches(build):
    dtype, binary = build
    image, weight = (in_channels_last(torch.randn(shape), dtype) for shape in [(1, 8, 12, 12), (8, 8, 3, 3)])
    image[0, 2, 3, 4] = image[0, 5, 8, 9] = math.nan
    rest = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    routine = convolution.describe, binary(convolution.WINOGRAD)
    found = by_routine(*routine, aten.convolution.default, torch.zeros_like(image), image, weight, *rest)
    assert torch.equal(found.isnan(), aten.convolution(image.double(), weight.double(), *rest).isnan())


def exact_attention(query, key, value, mask, kept, probability, causal, scale):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[3] ** -0.5) + (0 if mask is None else mask.double())
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).tril() == 0, -math.inf)
    weights = aten._safe_softmax(scores, -1)
    if kept is not None:
        weights = weights * kept / (1 - probability)
    return weights @ value


@EXAMPLES
@given(
    st.sampled_from([(1, 1), (2, 2), (4, 2)]),
    st.tuples(st.integers(1, 210), st.integers(1, 200)),
    st.tuples(*[st.sampled_from([1, 7, 32, 80])] * 2),
    st.sampled_from([None, "keys", "scores", "padding", "window"]),
    st.sampled_from([0.0, 0.3]),
    st.booleans(),
    st.sampled_from([None, 0.1]),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([None, "padding", "scattered", "all but one", "all"]),
)
def test_attention(build, heads, lengths, widths, masked, probability, causal, scale, threads, idle):
    dtype, binary = build
    shapes = [(heads[0], lengths[0], widths[0]), *((heads[1], lengths[1], width) for width in widths)]
    inputs = [among_nans(2, *shape, dtype=dtype) for shape in shapes]
    mask_shapes = {"keys": (2, 1, 1, lengths[1]), "scores": lengths, "padding": (2, heads[0], *lengths)}
    mask = masked and among_nans(*mask_shapes.get(masked, lengths), dtype=dtype)
    if masked == "window":  # it moves backwards too, and off the keys
        centres = torch.linspace(0, 2 * lengths[1], lengths[0]).sub(1.2 * lengths[1]).abs()
        mask[(torch.arange(lengths[1]) - centres[:, None]).abs() > 9] = -math.inf
    if masked == "padding":  # each head and each query ends elsewhere
        ends = torch.rand(2, heads[0], 1, 1) * torch.rand(lengths[0], 1) * lengths[1]
        mask[torch.arange(lengths[1]) >= ends] = -math.inf
    if masked:
        mask[mask < -0.5] = mask[0] = -math.inf  # some rows see nothing
    kept = torch.rand(2, heads[0], *lengths) > probability if probability else None
    rest = mask, kept, probability, causal, scale

    scores = (2, heads[0], *lengths)
    leaves = [x.double().requires_grad_() for x in [*inputs, *([mask.expand(scores)] if masked else [])]]
    exact = exact_attention(*leaves[:3], masked and leaves[3], *rest[1:])
    grad = among_nans(*exact.shape, dtype=dtype)
    if idle:
        with_zero_rows(grad.movedim(2, 0), idle)
    exact = [exact.detach(), *torch.autograd.grad(exact, leaves, grad.double())]
    routine = attention.describe, binary(attention.SOURCE)
    results = [unwritten(x.contiguous(), dtype) for x in exact]
    for_backward = grad, *inputs, *rest, bool(masked)
    with mock.patch("torch.get_num_threads", lambda: threads):
        by_routine(*routine, attention.attention, results[0], *inputs, *rest)
        by_routine(*routine, attention.attention_backward, [*results[1:], None][:4], *for_backward)
    in_aten = attention.attention(*inputs, *rest), *attention.attention_backward(*for_backward)
    for candidate in results, in_aten[: len(exact)]:
        for found, wanted in zip(candidate, exact, strict=True):
            assert_rounded(found, wanted, roundings=8)


@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "mask"])
def test_an_overflow_spreads_through_idle_queries(build, place):
    dtype, binary = build
    inputs = [torch.randn(1, 1, 40, size).to(dtype) for size in (16, 16, 16, 40)]
    inputs[place][0, 0, 35, 3] = math.inf
    grad = torch.zeros(1, 1, 40, 16, dtype=dtype)
    arguments = grad, *inputs, None, 0.0, False, None, False
    expected = attention.attention_backward(*arguments)[:3]
    results = [*(torch.ones_like(grad) for _ in expected), None]
    by_routine(
        attention.describe, binary(attention.SOURCE), attention.attention_backward, results, *arguments
    )
    assert not expected[1].isfinite().all() and not results[1].isfinite().all()


def test_either_flash_backward_follows_our_forward(build):
    dtype, binary = build
    inputs = [torch.randn(2, 3, 50, 16).to(dtype) for _ in range(3)]
    exact = attention.flash(*(x.double() for x in inputs), 0.0, True)
    results = unwritten(exact[0], dtype), unwritten(exact[1], torch.float32)
    routine = attention.describe, binary(attention.SOURCE)
    found = by_routine(*routine, attention.flash, results, *inputs, 0.0, True, attn_mask=None, scale=None)
    assert_rounded(found[0], exact[0], roundings=4)
    assert_rounded(found[1], exact[1])


@pytest.mark.parametrize(("side", "taps", "groups"), [(1, 1, 1), (1, 3, 1), (2, 3, 48)])
def test_a_tiny_convolution_gets_our_routine(our_routines_win, side, taps, groups):
    layer = torch.nn.Conv2d(48, 48, taps, padding=taps // 2, groups=groups)
    choices = check(layer, torch.randn(4, 48, side, side))["tuning"]["choices"]
    choices = [choice for choice in choices if choice["name"].startswith("aten.convolution")]
    assert [(choice["winner"], None in choice["times"]) for choice in choices] == [("ours", False)] * 2


def test_a_routine_that_does_not_compile_costs_only_its_speed(monkeypatch, caplog):
    load = binaries.load

    def load_kernels_only(code, *rest):
        if "gemm_scratch" in code:
            raise CompileError("the compiler was killed")
        return load(code, *rest)

    monkeypatch.setattr(routines, "_builds", {})
    monkeypatch.setattr(binaries, "load", load_kernels_only)
    found = check(torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh()), torch.randn(129, 128))
    assert found["kernels"] and "our gemm routine is left out" in caplog.text
    assert not any("ours" in choice["candidates"] for choice in found["tuning"]["choices"])


def test_a_structure_that_differs_from_its_namesake_does_not_compile():
    class Settings(ctypes.Structure):
        _fields_ = (*binaries.integers("span", "chunks", "threaded"), *kernels.Settings._fields_[3:])

    with pytest.raises(CompileError, match="Python has another ag::Settings"):
        binaries.load("", [Settings], Cache.open(None))


@EXAMPLES
@given(st.data())
def test_recurrence(build, data):
    dtype, compiled = build
    cell, reverse = data.draw(st.sampled_from([*CELLS])), data.draw(st.booleans())
    forms = ["split", "shares steps", *["whole"] * 2 * (dtype is torch.float32)]
    form = data.draw(st.sampled_from(forms))
    units, features, projected = (data.draw(st.sampled_from([1, 5, 16, 33, 70])) for _ in range(3))
    projects = cell == "lstm" and form != "whole" and data.draw(st.booleans())
    counts = sorted(data.draw(st.lists(st.integers(1, 40), min_size=1, max_size=4)), reverse=True)
    batch_sizes = torch.tensor(counts) if data.draw(st.booleans()) else None
    rows = len(counts) * counts[0] if batch_sizes is None else sum(counts)
    gates, width = CELLS[cell].gates * units, projected if projects else units

    def numbers(*shape, present=True, scale=1.0):
        return (torch.randn(shape) * scale).to(dtype) if present else None

    def states():
        return numbers(counts[0], width), numbers(counts[0], units, present=cell == "lstm")

    def compared(op, *args):
        wide = op(*tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, args))
        results = tree_map_only(torch.Tensor, lambda x: unwritten(x, dtype), wide)
        describe = functools.partial(recurrent.describe, shares_steps=form == "shares steps")
        with (
            mock.patch.object(recurrent, "WORTH_A_HAND_OFF", 1),
            mock.patch("torch.get_num_threads", lambda: 3),
        ):
            by_routine(describe, compiled(recurrent.SOURCE), op, results, *args)
        for found, exact in zip(results, wide, strict=True):
            if exact is not None:
                assert_rounded(found, exact.double(), roundings=4)
        return results

    inputs = numbers(rows, features if form == "whole" else gates)
    weight, bias = numbers(gates, width, scale=width**-0.5), numbers(CELLS[cell].sums * units)
    input_weight = numbers(gates, features, present=form == "whole", scale=features**-0.5)
    rest = numbers(width, units, present=projects, scale=units**-0.5), batch_sizes, cell, reverse
    _, previous, kept, *_ = compared(recurrence, inputs, *states(), weight, bias, input_weight, *rest)
    grad = numbers(rows, width, present=data.draw(st.booleans()))
    whole = inputs if form == "whole" else None, input_weight if data.draw(st.booleans()) else None
    compared(recurrence_backward, kept, previous, grad, *states(), weight, *whole, *rest)
