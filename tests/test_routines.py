"""The hand-written products, convolutions and attention, called directly and compared with fp64."""

import functools
import itertools
import math
import shutil

import pytest
import torch
from harness import check
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from agspeed_oss import _native, _ops, _toolchain
from agspeed_oss._backends import cpp
from agspeed_oss._cache import Cache
from agspeed_oss._errors import CompileError
from agspeed_oss._options import Options
from agspeed_oss._routines import attention, convolution, product
from agspeed_oss._routines.native import Library

aten = torch.ops.aten

# Element type, compiler, and lanes if they are not the processor's own.
BUILDS = [
    (torch.float32, "c++", None),
    (torch.bfloat16, "c++", None),
    (torch.float16, "c++", 4),
    (torch.bfloat16, "clang++", None),
]
EXAMPLES = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: "-".join(map(str, build)))
def build(request):
    dtype, compiler, lanes = request.param
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    cache = Cache.open(Options.read("cpp", True).cache_directory)
    _native.load(cache)
    flags = _toolchain.native_flags() + [f"-DAG_LANES={lanes}"] * bool(lanes)
    with pytest.MonkeyPatch.context() as patch:
        if compiler != "c++":  # else $CXX stands, which is how the sanitizer gets in
            patch.setenv("CXX", compiler)
        patch.setattr(_toolchain, "native_flags", lambda: flags)
        yield dtype, functools.cache(lambda source: Library(source, dtype, cache))


def among_nans(*shape, dtype):
    """Random numbers, with NaN before and after every row, so that reading too far shows."""
    padded = torch.full((*shape[:-1], shape[-1] + 3), math.nan, dtype=dtype)
    return padded[..., 1:-2].normal_()


def assert_rounded(found, exact, roundings=1):
    assert found.shape == exact.shape
    share = roundings * max(torch.finfo(found.dtype).eps, 4e-6)
    typical = exact.square().mean().sqrt().item()
    torch.testing.assert_close(found.double(), exact, rtol=share, atol=share * typical + 1e-6)


def check_product(build, batch, rows, columns, depth, transposed, biased):
    dtype, library = build
    a, b = (
        among_nans(*batch, *shape[::-1], dtype=dtype).mT if flip else among_nans(*batch, *shape, dtype=dtype)
        for shape, flip in zip([(rows, depth), (depth, columns)], transposed, strict=True)
    )
    bias = among_nans(columns, dtype=dtype) if biased and not batch else None
    exact = a.double() @ b.double() + (0 if bias is None else bias.double())
    assert_rounded(product.multiply(library("product"), a, b, bias), exact)


@EXAMPLES
@given(
    st.sampled_from([(), (3,)]),
    *[st.integers(1, 210)] * 3,
    st.tuples(st.booleans(), st.booleans()),
    st.booleans(),
)
def test_products(build, batch, rows, columns, depth, transposed, biased):
    check_product(build, batch, rows, columns, depth, transposed, biased)


@pytest.mark.parametrize("sizes", [(1601, 70, 1700), (20, 1100, 1201), (13, 21, 40_001)], ids=str)
def test_products_that_are_cut_into_blocks(build, sizes):
    for transposed in itertools.product([False, True], repeat=2):
        check_product(build, (), *sizes, transposed, biased=True)


def check_convolution(
    build, batch, sizes, taps, stride, padding, dilation, groups, channels, transposed, method="product"
):
    dtype, library = build
    inputs, outputs = channels
    shape = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    image, weight, bias = (
        torch.randn(each).to(dtype)
        for each in [(batch, groups * inputs, *sizes), (*shape, *taps), groups * outputs]
    )
    extra = [step - 1 if transposed else 0 for step in stride]
    geometry = stride, padding, dilation, transposed, extra, groups
    routines = library("depthwise" if convolution.is_depthwise(weight.shape, groups) else method)

    exact = aten.convolution(image.double(), weight.double(), bias.double(), *geometry)
    assert_rounded(convolution.convolution(routines, image, weight, bias, *geometry), exact)
    tensors, rest = (
        (torch.randn(exact.shape).to(dtype), image, weight),
        (None, *geometry, [True, True, False]),
    )
    exact = aten.convolution_backward(*(tensor.double() for tensor in tensors), *rest)
    for found, wanted in zip(
        convolution.convolution_backward(routines, *tensors, *rest)[:2], exact, strict=False
    ):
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
@given(st.data(), st.sampled_from([[], [1], [2], [3]]), st.booleans())
def test_winograd(build, data, slices, transposed):
    taps, ones = [*slices, 3, 3], [1] * (len(slices) + 2)
    sizes, padding = ([data.draw(st.integers(0, most)) for _ in taps] for most in (8, 3))
    sizes = [
        size + max(1, 2 * pad + 1 if transposed else 3 - 2 * pad)
        for size, pad in zip(sizes, padding, strict=True)
    ]
    channels = data.draw(st.tuples(*[st.sampled_from([8, 19, 64, 101])] * 2))
    check_convolution(build, 2, sizes, taps, ones, padding, ones, 1, channels, transposed, "winograd")


@pytest.mark.parametrize(("sizes", "channels"), [([61, 47], (9, 20)), ([9, 14], (270, 330))], ids=str)
def test_winograd_that_is_cut_into_blocks(build, sizes, channels):
    check_convolution(build, 3, sizes, [3, 3], [1, 1], [1, 1], [1, 1], 1, channels, False, "winograd")


def test_winograd_spreads_a_nan_no_further_than_the_filter_reaches(build):
    dtype, library = build
    image, weight = torch.randn(1, 8, 12, 12).to(dtype), torch.randn(8, 8, 3, 3).to(dtype)
    image[0, 2, 3, 4] = image[0, 5, 8, 9] = math.nan
    rest = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    found = convolution.convolution(library("winograd"), image, weight, *rest)
    assert torch.equal(found.isnan(), aten.convolution(image.double(), weight.double(), *rest).isnan())


def exact_attention(query, key, value, mask, seed, probability, causal, scale):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[3] ** -0.5) + (0 if mask is None else mask.double())
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).tril() == 0, -math.inf)
    weights = aten._safe_softmax(scores, -1)
    if seed is not None:
        weights = weights * _ops.seeded_mask(weights.detach(), seed, probability) / (1 - probability)
    return weights @ value


@EXAMPLES
@given(
    st.sampled_from([(1, 1), (2, 2), (4, 2)]),
    st.tuples(st.integers(1, 210), st.integers(1, 140)),
    st.tuples(*[st.sampled_from([1, 7, 32, 80])] * 2),
    st.sampled_from([None, "keys", "scores", "padding"]),
    st.sampled_from([0.0, 0.3]),
    st.booleans(),
    st.sampled_from([None, 0.1]),
)
def test_attention(build, heads, lengths, widths, masked, probability, causal, scale):
    dtype, library = build
    shapes = [
        (heads[0], lengths[0], widths[0]),
        (heads[1], lengths[1], widths[0]),
        (heads[1], lengths[1], widths[1]),
    ]
    inputs = [among_nans(2, *shape, dtype=dtype) for shape in shapes]
    mask_shapes = {"keys": (2, 1, 1, lengths[1]), "scores": lengths, "padding": (2, heads[0], *lengths)}
    mask = masked and among_nans(*mask_shapes[masked], dtype=dtype)
    if masked == "padding":  # each head and each query ends elsewhere
        ends = torch.rand(2, heads[0], 1, 1) * torch.rand(lengths[0], 1) * lengths[1]
        mask[torch.arange(lengths[1]) >= ends] = -math.inf
    if masked:
        mask[mask < -0.5] = mask[0] = -math.inf  # some rows see nothing
    seed = torch.tensor(0x1234_5678_9ABC_DEF0) if probability else None
    rest = mask, seed, probability, causal, scale

    leaves = [x.double().requires_grad_() for x in inputs]
    exact = exact_attention(*leaves, *rest)
    grad = among_nans(*exact.shape, dtype=dtype)
    exact = [exact.detach(), *torch.autograd.grad(exact, leaves, grad.double())]
    routines = library("attention")
    ways = [
        (
            attention.attention(routines, *inputs, *rest),
            *attention.attention_backward(routines, grad, *inputs, *rest),
        )
    ]
    if probability:
        ways.append((_ops.attention(*inputs, *rest), *_ops.attention_backward(grad, *inputs, *rest)))
    for results in ways:
        for found, wanted in zip(results, exact, strict=True):
            assert_rounded(found, wanted, roundings=8)


def test_either_flash_backward_follows_our_forward(build):
    dtype, library = build
    inputs = [torch.randn(2, 3, 50, 16).to(dtype) for _ in range(3)]
    found = attention.flash_attention(library("attention"), *inputs, 0.0, True)
    exact = aten._scaled_dot_product_flash_attention_for_cpu(*(x.double() for x in inputs), 0.0, True)
    assert_rounded(found[0], exact[0], roundings=4)
    assert_rounded(found[1], exact[1])


def test_a_routine_that_does_not_compile_costs_only_its_speed(monkeypatch, caplog):
    load = cpp.load

    def load_kernels_only(code, *rest):
        if "product_scratch" in code:
            raise CompileError("the compiler was killed")
        return load(code, *rest)

    monkeypatch.setattr(cpp, "load", load_kernels_only)
    found = check(torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh()), torch.randn(129, 128))
    assert found["kernels"] and "our product routine is left out" in caplog.text
    assert not any("ours" in choice["candidates"] for choice in found["tuning"]["choices"])
