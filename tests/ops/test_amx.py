"""The GEMM and attention on AMX. Where the processor has no tiles, their instructions are plain C++."""

import dataclasses
import functools
import itertools
import math
import platform
import subprocess
from unittest import mock

import pytest
import test_routines
import torch
from harness import check
from hypothesis import given, settings
from hypothesis import strategies as st
from test_routines import EXAMPLES, by_sparse_gemm, check_convolution, check_gemm, with_zero_rows
from torch import nn

from agspeed_oss import _extension
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.lower.layout import DTYPES
from agspeed_oss._ops.attention import cpu as attention
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._support import toolchain, workers
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.options import Options
from agspeed_oss._torch.compat import cpu_library


def runnable(source):
    emulation = () if cpu_library.can_use_amx() else ("-DAG_EMULATED_AMX", "-DAG_LANES=16")
    return dataclasses.replace(source, flags=source.flags + emulation)


ON_TILES, AMX, ATTENTION = gemm.ON_AMX, runnable(gemm.ON_AMX), runnable(attention.ON_AMX)
FEW = settings(EXAMPLES, max_examples=25)
BOTH_WAYS = [*itertools.product([False, True], repeat=2)]

the_same_examples_in_any_order = test_routines.the_same_examples_in_any_order


def cache():
    return Cache.open(Options.read("cpp", True).cache_directory)


@functools.cache
def built(dtype, source=AMX):
    """Stands in for `test_routines.build`, with AMX in the place of our other routine."""
    _extension.load(cache())
    binary = source.compile(DTYPES[dtype], cache())
    return dtype, lambda _: binary


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def build(request):
    return built(request.param)


@FEW
@given(st.sampled_from([(), (3,)]), *[st.integers(1, 150)] * 3, st.sampled_from(BOTH_WAYS), st.booleans())
def test_gemms(build, batch, rows, columns, depth, transposed, biased):
    check_gemm(build, batch, rows, columns, depth, transposed, biased)


@pytest.mark.parametrize("sizes", [(301, 70, 700), (20, 600, 601), (13, 21, 9001)], ids=str)
def test_gemms_that_are_cut_into_blocks(build, sizes):
    for transposed, threads in zip(BOTH_WAYS, (1, 2, 5, 64), strict=True):
        with mock.patch("torch.get_num_threads", lambda threads=threads: threads):
            check_gemm(build, (), *sizes, transposed, biased=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("groups", "channels", "stride"), [(1, (37, 40), 1), (3, (3, 16), 2), (1, (90, 5), 1)]
)
def test_convolutions(build, groups, channels, stride, transposed):
    check_convolution(build, 2, [9, 11], [3, 2], [stride, 1], [1, 0], [1, 2], groups, channels, transposed)


@pytest.mark.parametrize("pattern", ["padding", "all"])
def test_rows_of_zeros(build, pattern):
    dtype, binary = build
    grad = with_zero_rows(torch.randn(700, 77).to(dtype), pattern)
    x, weight = torch.randn(700, 50).to(dtype), torch.randn(77, 50).to(dtype)
    assert torch.equal(by_sparse_gemm(binary, grad, weight), gemm.multiply(binary(AMX), grad, weight))
    test_routines.assert_rounded(by_sparse_gemm(binary, grad.t(), x), grad.double().t() @ x.double())


@pytest.mark.parametrize(
    "case",
    [
        ((2, 2), (197, 197), (64, 64), None, 0.0, False, None, 1, None),
        ((4, 2), (70, 130), (32, 80), "padding", 0.3, False, 0.1, 3, "padding"),
        ((1, 1), (210, 200), (7, 1), "window", 0.0, True, None, 64, "scattered"),
        ((2, 2), (1, 33), (80, 7), "keys", 0.3, False, None, 3, None),
        ((1, 1), (47, 1), (1, 32), "scores", 0.0, True, None, 1, "all but one"),
    ],
    ids=str,
)
def test_attention(case):
    test_routines.test_attention.hypothesis.inner_test(built(torch.bfloat16, ATTENTION), *case)


def in_fp32(a, b):
    return gemm.multiply(built(torch.float32)[1](AMX), a, b)


def by_vectors(a, b):
    return gemm.multiply(gemm.SOURCE.compile(DType.F32, cache()), a, b)


OPERANDS = {
    "normal": torch.randn,
    "positive": torch.rand,
    "of many sizes": lambda *shape: torch.randn(shape) * (6 * torch.randn(shape)).exp2(),
}


@pytest.mark.parametrize("depth", [4, 64, 3000])
@pytest.mark.parametrize("draw", OPERANDS.values(), ids=OPERANDS)
def test_fp32_is_within_twice_eagers_error(draw, depth):
    a, b = draw(64, depth), draw(depth, 64)
    exact, found = a.double() @ b.double(), in_fp32(a, b)
    assert (found - exact).norm() <= 2 * (a @ b - exact).norm()
    assert not torch.equal(found, by_vectors(a, b)), "the tiles did not compute it"


@pytest.mark.parametrize("transposed", BOTH_WAYS, ids=str)
@pytest.mark.parametrize(
    ("row", "column"),
    [(math.inf, 1), (1, math.nan), (3e38, 1e-3), (1e-40, 1e18), (1e-36, 1), (1, 1e-36), (1e-19, 1e-18)],
)
def test_fp32_numbers_that_cannot_be_split(row, column, transposed):
    a, b = torch.rand(40, 50), torch.rand(50, 40)
    a[37] *= row
    b[:, 35] *= column
    a, b = (x.t().contiguous().t() if flip else x for x, flip in zip((a, b), transposed, strict=True))
    exact = (a.double() @ b.double()).float()
    torch.testing.assert_close(in_fp32(a, b), exact, rtol=1e-6, atol=1e-43, equal_nan=True)


def test_a_model_trains_on_it(monkeypatch):
    monkeypatch.setattr(gemm, "ON_AMX", AMX)
    monkeypatch.setattr(cpu_library, "can_use_amx", lambda: True)
    monkeypatch.setattr("agspeed_oss._runtime.autotune.autotuner.winner", lambda times: [*times][-1])
    model = nn.Sequential(nn.Conv2d(16, 32, 2), nn.Flatten(), nn.Tanh(), nn.Linear(2048, 100))
    choices = check(model, torch.randn(9, 16, 9, 9))["tuning"]["choices"]
    calls = [choice for choice in choices if choice["name"].startswith("aten.")]
    assert [(call["winner"], None in call["times"]) for call in calls] == [("ours on AMX", False)] * 5


def products_in(source, dtype, monkeypatch):
    assert not workers.are_busy(patience=600)  # an earlier test's build must not meet these patches
    monkeypatch.setattr(toolchain, "native_flags", lambda: ["-march=sapphirerapids"])
    monkeypatch.setattr("agspeed_oss._targets.cpu.binaries._opened", lambda library: library)
    listing = subprocess.check_output(["objdump", "-d", "-Mintel", source.compile(dtype, cache()).loaded])
    return {line.split()[-1] for line in listing.decode().splitlines() if "tdpbf16ps" in line}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")
@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
def test_it_assembles_for_a_processor_with_tiles(dtype, monkeypatch):
    products = products_in(ON_TILES, dtype, monkeypatch)
    assert products == {"tmm0,tmm4,tmm6", "tmm1,tmm4,tmm7", "tmm2,tmm5,tmm6", "tmm3,tmm5,tmm7"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")
def test_attention_assembles_too(monkeypatch):
    assert {each[:9] for each in products_in(attention.ON_AMX, DType.BF16, monkeypatch)} == {
        f"tmm{n},tmm4" for n in range(4)
    }
