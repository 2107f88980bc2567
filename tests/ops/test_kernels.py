"""Generated kernels against fp64, on both renderers and in every configuration that autotuning may pick."""

import contextlib
import copy
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Net, as_module, check, check_calls, device_for, is_float, launches, lowered_as_for_a_gpu
from torch import nn

import agspeed_oss
from agspeed_oss._support import toolchain

pytestmark = pytest.mark.usefixtures("every_configuration")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CHANNELS_LAST = torch.channels_last


@dataclass
class Row:
    name: str
    function: Callable
    inputs: list  # a shape stands for random numbers
    launches: tuple[int, int]  # forward, backward
    family: str  # of at least one kernel
    on_a_gpu: tuple[int, int] | None = None  # its launches there, if they differ

    def assert_launched(self, report, backend):
        expected = self.on_a_gpu if backend == "triton" and self.on_a_gpu else self.launches
        assert launches(report) == expected, [(k["name"], k["direction"]) for k in report["kernels"]]
        assert any(kernel["name"].startswith(f"{self.family}_") for kernel in report["kernels"])

    def instantiate(self, dtype):
        model = copy.deepcopy(as_module(self.function))
        for tensor in filter(is_float, model.state_dict().values()):
            tensor.uniform_(0.5, 1.5)  # the default ones and zeros would hide a missing factor
        inputs = [torch.randn(x) if isinstance(x, tuple) else x() for x in self.inputs]
        return model.to(dtype), [x.to(dtype) if is_float(x) else x for x in inputs]


def image(*shape):
    return lambda: (torch.randn(shape) + 2).contiguous(memory_format=CHANNELS_LAST)


def labels(classes, *shape):
    return lambda: torch.randint(classes, shape)


def activations(x):
    smooth = F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), x.sigmoid(), x.tanh(), F.softplus(x)
    return *smooth, F.relu(x), F.relu6(x), F.leaky_relu(x), F.elu(x), F.hardswish(x), F.mish(x)


def rope(x, cos, sin):
    first, second = x.transpose(1, 2).chunk(2, -1)
    return x.transpose(1, 2) * cos.detach() + torch.cat([-second, first], -1) * sin.detach()


def interleaved_rope(x, cos, sin):
    return x * cos.detach() + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin.detach()


def assembled(x, y):
    padded = F.pad(torch.cat([x, y[:, 2:-1].sin()], 1), (3, -2, 1, 0), value=0.5)
    return torch.stack([padded, padded * padded], 1)


def hugging_face_rms_norm(net, x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return net.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def masked_softmax(scores):
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return (scores * 0.25).masked_fill(future, -math.inf).softmax(-1)


def cross_entropies(logits, target, weight):
    loss = partial(F.cross_entropy, logits, target, ignore_index=1)
    weighted = partial(loss, weight=weight.detach().abs())
    return loss(reduction="sum"), weighted(), weighted(reduction="none"), weighted(label_smoothing=0.1)


def side_by_side(**layers):
    return Net(lambda net, x: [layer(x) for layer in net.children()], **layers)


ROWS = [
    Row("activations", activations, [(7, 37)], (1, 1), "map"),
    Row("swiglu", lambda gate, up: F.silu(gate) * up, [(3, 7, 37), (3, 7, 37)], (1, 1), "map"),
    Row("rope", rope, [(2, 7, 3, 38), (7, 38), (7, 38)], (1, 1), "map"),
    Row("interleaved rope", interleaved_rope, [(2, 7, 38), (7, 38), (7, 38)], (1, 1), "map"),
    Row("pad, cat, slice and stack", assembled, [(5, 19), (5, 22)], (3, 2), "map"),
    Row("transpose", lambda x, y: y * x.mT, [(131, 67), (67, 131)], (1, 1), "map"),
    Row(  # eager does not save the bias, so a kernel copies it
        "bias and residual", lambda x, b, r: F.gelu(x + b) + r, [(67, 37), (37,), (67, 37)], (2, 2), "column"
    ),
    Row("masked softmax", masked_softmax, [(3, 19, 37)], (1, 1), "row"),
    Row("softmax over a middle axis", lambda x: x.log_softmax(1), [(3, 7, 37)], (1, 1), "row"),
    Row("cross-entropy", F.cross_entropy, [(19, 131), labels(131, 19)], (2, 1), "row"),
    Row("cross-entropy options", cross_entropies, [(19, 5), labels(5, 19), (5,)], (3, 2), "row"),
    Row("cross-entropy of images", F.cross_entropy, [(2, 5, 3, 7), labels(5, 2, 3, 7)], (2, 1), "row"),
    Row("long rows", lambda x: (x.mean(), x.amax(1)), [(2, 20_005)], (4, 3), "row"),
    Row("LayerNorm", nn.LayerNorm(37), [lambda: torch.randn(67, 37) + 30], (1, 2), "row_column"),
    Row("RMSNorm", nn.RMSNorm(37, eps=1e-6), [(3, 23, 37)], (1, 2), "row_column"),
    Row(
        "Hugging Face RMSNorm",
        Net(hugging_face_rms_norm, weight=nn.Parameter(torch.ones(37))),
        [(3, 23, 37)],
        (1, 2),
        "row_column",
    ),
    Row("BatchNorm", nn.Sequential(nn.BatchNorm2d(5), nn.ReLU()), [(3, 5, 7, 5)], (2, 1), "outer"),
    Row("BatchNorm, channels last", nn.BatchNorm2d(19), [image(3, 19, 7, 5)], (6, 3), "column", (4, 3)),
    Row("GroupNorm", nn.GroupNorm(3, 6), [(3, 6, 35)], (1, 2), "outer"),
    Row(
        "GroupNorm, channels last",
        # Versions of torch trace the output in different layouts, and its gradient follows.
        Net(lambda net, x: net.norm(x).contiguous(memory_format=CHANNELS_LAST), norm=nn.GroupNorm(3, 6)),
        [image(3, 6, 7, 5)],
        (6, 5),
        "column",
    ),
    Row("InstanceNorm", nn.InstanceNorm2d(5, affine=True), [(3, 5, 7, 5)], (1, 2), "row"),
    Row(
        "running statistics, in evaluation",
        side_by_side(batch=nn.BatchNorm2d(5), instance=nn.InstanceNorm2d(5, track_running_stats=True)).eval(),
        [image(3, 5, 7, 5)],
        (5, 3),
        "column",
    ),
]


def pytest_generate_tests(metafunc):
    """By default the types take turns, so that each row and each renderer meets more than one."""
    if "row" in metafunc.fixturenames:
        cases = [
            pytest.param(row, backend, dtype, id=f"{row.name}-{backend}-{name}")
            for turn, row in enumerate(ROWS)
            for shift, backend in enumerate(["cpp", "triton"])
            for place, (name, dtype) in enumerate(DTYPES.items())
            if metafunc.config.getoption("--exhaustive") or place == (turn + shift) % len(DTYPES)
        ]
        metafunc.parametrize(("row", "backend", "dtype"), cases)


def test_table(row, backend, dtype):
    model, inputs = row.instantiate(dtype)
    with lowered_as_for_a_gpu() if backend == "triton" else contextlib.nullcontext():
        row.assert_launched(check(model, *inputs, backend=backend), backend)


def test_dynamic_shapes(backend):
    def block(net, x, target):
        hidden = net.norm(x + net.bias)
        shifted = torch.cat([hidden[:, 1:], hidden[:, :1]], 1)
        scores = masked_softmax(shifted).flatten(0, 1)
        return F.cross_entropy(scores, target.flatten()), shifted.mean((0, 1))

    net = Net(block, norm=nn.LayerNorm(19), bias=nn.Parameter(torch.randn(19)))
    sizes = [(5, 13), (3, 4), (7, 33), (2, 3)]  # the chunks of the first outnumber the rows of the last
    calls = [(torch.randn(*size, 19), torch.randint(19, size)) for size in sizes]
    with torch._dynamo.config.patch(assume_static_by_default=False):
        assert len(check_calls(net, calls, backend=backend)["graphs"]) == 1


def test_dynamic_rows_and_channels(backend):
    def norms(x, scale):
        return F.batch_norm(x, None, None, scale, training=True), x.softmax(-1) * x.amax(1, keepdim=True)

    shapes = [(3, 5, 37), (2, 19, 4), (4, 3, 80)]
    calls = [(torch.randn(shape), torch.randn(shape[1])) for shape in shapes]
    with torch._dynamo.config.patch(assume_static_by_default=False):
        assert len(check_calls(norms, calls, backend=backend)["graphs"]) == 1


def test_nan_and_infinity_go_where_they_do_in_eager(backend):
    def function(x, y):
        extremes = x.amax(1), x.amin(0), x.maximum(y), x.minimum(y), x.relu(), x.clamp(-1, 1)
        results = *extremes, x.softmax(1), x.log_softmax(1), x.sum(1), x.exp(), x.tanh(), x.sigmoid(), x / y
        results += x.log(), x.sqrt(), x == y, x <= y, x.isnan(), x.bool()
        return [result.detach() for result in results]

    x = torch.randn(7, 19)
    x[0, 3] = x[1, 18] = math.nan
    x[2, 0], x[3, 17], x[4], x[5, :2] = math.inf, -math.inf, -math.inf, 0
    check(function, x, x.flip(0), backend=backend)


def test_casts_stay_roundings(backend):
    """An overflow in fp16 must reach GradScaler, even when no fp16 tensor is ever stored."""
    every_pattern = torch.arange(-(2**15), 2**15, dtype=torch.int16)

    def function(bf16, fp16, wide):
        narrowed = [wide.to(dtype) for dtype in (torch.bfloat16, torch.float16)]
        return bf16.float(), fp16.float(), *narrowed, *(x.float() * 2 for x in narrowed)

    narrow = [every_pattern.view(dtype) for dtype in (torch.bfloat16, torch.float16)]
    # Every value of each type, the midpoint above it, and the floats on either side of that midpoint.
    bits = [x.float().view(torch.int32) + tie for x, tie in zip(narrow, (1 << 15, 1 << 12), strict=True)]
    subnormal_ties = (torch.arange(-1024, 1024) + 0.5).mul(2**-24).view(torch.int32)
    ties = torch.cat([*bits, subnormal_ties])
    wide = torch.cat([*(x.float() for x in narrow), *((ties + n).view(torch.float32) for n in (-1, 0, 1))])
    inputs = [x.to(device_for(backend)) for x in (*narrow, wide)]
    ours = agspeed_oss.optimize(as_module(function), backend=backend, strict=True)
    torch.testing.assert_close(ours(*inputs), function(*inputs), rtol=0, atol=0, equal_nan=True)


def test_integers_wrap_and_promote_as_in_eager(backend):
    def function(small, signed, large, truth, scalar):
        wrapped = small + 200, small * small, -small, ~small, signed.abs(), signed - small, large * large
        with_scalar = small.maximum(scalar), small.clamp(min=scalar), small < scalar, small == -1
        counted = truth.sum(), truth + truth, truth.any(), (small * 3).amax(), small.sum(dtype=torch.int8)
        converted = large.int(), large.sign(), small / 3, truth.where(small > 9, signed)
        return *wrapped, *with_scalar, *counted, *converted

    small = torch.arange(256).to(torch.uint8)
    large = torch.randint(-(2**62), 2**62, (256,))
    check(function, small, small.to(torch.int8), large, large > 0, torch.tensor(300), backend=backend)


WITH_A_VECTOR = {
    "matrices by vectors": ((5, 37, 19), (5, 19, 1)),
    "vectors by matrices": ((5, 1, 67), (5, 67, 19)),
    "outer products": ((5, 37, 1), (5, 1, 19)),
    "dot products": ((67, 1, 37), (67, 37, 1)),
    "numbers": ((1, 1), (1, 1)),
}


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("shapes", WITH_A_VECTOR.values(), ids=WITH_A_VECTOR)
def test_a_gemm_with_a_vector_is_a_kernel(shapes, dtype):
    def function(a, b, transposed_a, transposed_b):
        return a @ b, transposed_a.mT @ transposed_b.mT, a[..., :1, :].expand_as(a) @ b

    a, b = (torch.randn(shape, dtype=dtype) for shape in shapes)
    report = check(function, a, b, a.mT.contiguous(), b.mT.contiguous(), cancels=True)
    assert not report["library_calls"]


def test_blas_keeps_one_matrix_by_a_vector_and_a_vector_with_gaps():
    def function(matrices, vectors):
        return matrices[0] @ vectors[0, :, :1].contiguous(), matrices @ vectors[..., :1]

    matrices, vectors = torch.randn(5, 37, 19), torch.randn(5, 19, 3)
    model = agspeed_oss.optimize(as_module(function), backend="cpp", strict=True)
    torch.testing.assert_close(model(matrices, vectors), function(matrices, vectors))
    calls = agspeed_oss.report(model).to_dict()["library_calls"]
    assert {call["op"] for call in calls} == {"aten.mm", "aten.bmm"}


def floats_of_every_size():
    whole_range = torch.arange(-(2**31), 2**31, 16_411).to(torch.int32).view(torch.float32)
    edges = torch.tensor([0.0, -0.0, math.inf, -math.inf, -1, 1, 88.72, 88.73, -87.4, -103.9, -104])
    return torch.cat([whole_range, torch.linspace(-20, 20, 100_001), edges])


ULPS = {"exp": 1.2, "expm1": 1.3, "log": 1, "log1p": 1.1, "tanh": 1.4, "erf": 1.3, "sin": 1.6, "cos": 1.6}


@pytest.mark.parametrize(
    ("compiler", "lanes"), [("c++", None), ("c++", 4), ("c++", 16), ("clang++", None)], ids=str
)
def test_one_cpp_source_serves_every_width_and_compiler(compiler, lanes, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    check(torch.neg, torch.ones(1, dtype=torch.int32))  # the extension is built with the usual compiler
    flags = toolchain.native_flags() + [f"-DAG_LANES={lanes}"] * bool(lanes)
    monkeypatch.setattr(toolchain, "native_flags", lambda: flags)
    monkeypatch.setenv("CXX", compiler)

    def function(x, half, table, target):
        rows = F.pad(table.mT, (2, 1)).softmax(-1).to(torch.bfloat16)
        rest = rows, table.double().sum(0), half.float() * 2 > 1, F.nll_loss(table, target)
        return [getattr(x, name)() for name in ULPS], rest

    x = floats_of_every_size()
    inputs = x, torch.randn(21).half(), torch.randn(37, 19), torch.randint(19, (37,))
    results, rest = agspeed_oss.optimize(as_module(function), backend="cpp", strict=True)(*inputs)
    torch.testing.assert_close(rest, function(*inputs)[1])
    for (name, bound), found in zip(ULPS.items(), results, strict=True):
        exact = getattr(x.double(), name)()
        rounded = exact.float()
        finite = rounded.isfinite()
        torch.testing.assert_close(found[~finite], rounded[~finite], equal_nan=True)
        ulp = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
        assert ((found - exact).abs() / ulp)[finite].max() <= bound, name
        assert torch.equal(found.signbit()[finite], rounded.signbit()[finite]), name


def test_one_plus_exp_has_the_same_bits_whether_or_not_it_is_fused():
    """Backward may compute a value again in another kernel, and then compare it with a saved maximum."""
    x = floats_of_every_size()
    sigmoid, exp = (
        agspeed_oss.optimize(as_module(f), backend="cpp", strict=True) for f in (torch.sigmoid, torch.exp)
    )
    torch.testing.assert_close(sigmoid(-x), 1 / (1 + exp(x)), rtol=0, atol=0, equal_nan=True)
    assert "one_plus_exp" in agspeed_oss.report(sigmoid).to_dict()["kernels"][0]["source"]


def test_gelu_and_its_slope_are_within_a_few_roundings_everywhere():
    def with_slope(function, x):
        result = function(x.requires_grad_())
        return result.detach(), *torch.autograd.grad(result, x, torch.ones_like(x))

    x = floats_of_every_size()
    found = with_slope(agspeed_oss.optimize(as_module(F.gelu), backend="cpp", strict=True), x.clone())
    exact = with_slope(F.gelu, x.double())
    for ours, truth, size in zip(found, exact, (x.abs().clamp(min=2**-126), 1), strict=True):
        torch.testing.assert_close(ours[~x.isfinite()], truth[~x.isfinite()].float(), equal_nan=True)
        assert ((ours - truth).abs() / size)[x.isfinite()].max() <= 2 * torch.finfo().eps
        assert not ours[x.isfinite() & (x < -15)].any()


def test_numbers_are_assigned(backend):
    def shifted(ids, x):
        right, y = ids.new_zeros(ids.shape), x * 2
        right[:, 1:], right[:, 0], y[1] = ids[:, :-1], 7, -0.5
        return right, y

    check(shifted, torch.randint(9, (3, 5)), torch.randn(3, 5).bfloat16(), backend=backend)


def test_layer_norm_keeps_fp32_statistics_for_fp32_weights():
    check(nn.LayerNorm(37), (torch.randn(19, 37) + 8).bfloat16())


def test_decomposed_results_have_eagers_layout():
    def function(net, x):
        return [y.view(-1) for y in (x.mT.log_softmax(-1), net.group(x.mT))]

    check(Net(function, group=nn.GroupNorm(2, 6)), torch.randn(3, 5, 6))


def test_an_output_may_overlap_itself():
    check(lambda x: x.sin().unfold(0, 3, 1)[1:], torch.randn(9), fallbacks=["aten.unfold_backward"])


def test_a_bad_label_raises_and_an_ignored_one_does_not(backend):
    loss = agspeed_oss.optimize(nn.CrossEntropyLoss(ignore_index=99), backend=backend, strict=True)
    logits = torch.randn(19, 5, requires_grad=True, device=device_for(backend))
    target = torch.full((19,), 99, device=logits.device)
    ignored = loss(logits, target)
    assert ignored.isnan() and not torch.autograd.grad(ignored, logits)[0].any()
    if logits.is_cuda:
        pytest.skip("on a GPU, as in eager, a bad label ends the process")
    for position, label in [(0, 5), (18, -1), (7, 2**32)]:
        # Triton's is a device assertion, as eager's is on a GPU, and cannot say which label it was.
        error, named = (IndexError, f" {label}") if backend == "cpp" else (Exception, "")
        with pytest.raises(error, match=f"Target{named} is out of bounds"):
            loss(logits, target.index_fill(0, torch.tensor(position), label))


@pytest.mark.parametrize(
    "target",
    [torch.zeros(2, 1, 4, dtype=torch.int64), torch.zeros(2, 3, 4, dtype=torch.int32)],
    ids=["shape", "type"],
)
def test_labels_that_eager_refuses_are_refused(target):
    loss = agspeed_oss.optimize(nn.NLLLoss(), backend="cpp")
    with pytest.raises(RuntimeError, match=r"size mismatch|batch sizes don't match|expected .*Long"):
        loss(torch.randn(2, 5, 3, 4, requires_grad=True), target)


def test_a_derived_size_of_one_is_broadcast():
    def forward(x):
        pairs = x.unflatten(1, (-1, 2))
        return pairs * pairs.mean(1)

    with torch._dynamo.config.patch(assume_static_by_default=False):
        check_calls(forward, [(torch.randn(rows, 2, 5),) for rows in (3, 4)], fallbacks=None)
