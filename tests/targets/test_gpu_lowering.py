"""What lowering does for a GPU. Values are checked on CPU tensors, mostly with the quicker C++ kernels."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import (
    Net,
    check,
    check_calls,
    launches,
    library_calls,
    lowered_as_for_a_gpu,
    ours_at_any_size,
    run,
)
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from agspeed_oss import optimize, report
from agspeed_oss._compiler.fuse import fuse
from agspeed_oss._compiler.ir.program import Launch
from agspeed_oss._compiler.lower import SymbolTable, lower
from agspeed_oss._compiler.schedule import schedule
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.loss_head import built_logits, gpu
from agspeed_oss._passes.order import decompositions
from agspeed_oss._targets.gpu.tiling import BUSY_PROGRAMS, Tiling

autocast = partial(torch.autocast, "cpu")


@pytest.fixture(autouse=True)
def as_for_a_gpu():
    with lowered_as_for_a_gpu():
        yield


def steps_on_a_gpu(function, *shapes):
    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda" if shape else "cpu") for shape in shapes]
    graph = make_fx(lambda *x: [function(*x)], decompositions(), tracing_mode="fake")(*inputs)
    return fuse(lower(graph, SymbolTable())[0]).instructions


def test_convolution_norm_and_activation_take_three_kernels_each_way():
    layers = [(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*(layer for group in layers for layer in group), nn.Conv2d(8, 2, 1, bias=False))
    x = torch.randn(8, 8, 16, 16).bfloat16().contiguous(memory_format=torch.channels_last)
    assert launches(check_calls(model, [[x], [x]], context=autocast)) == (9, 9)


@pytest.mark.parametrize(
    ("shape", "dims"), [((4096, 24), [0]), ((4, 3, 96, 96), [0, 2, 3]), ((8, 61, 61, 4), [0, 1, 2])], ids=str
)
def test_statistics_in_one_pass_survive_a_large_mean_and_an_outlier(shape, dims):
    x = torch.randn(shape) + 1000
    x.view(-1)[0] = 1e5
    ours = optimize(lambda x: torch.var_mean(x, dims), backend="cpp", strict=True)
    for got, exact in zip(ours(x), torch.var_mean(x.double(), dims), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=1e-5, atol=0)
    found = report(ours).to_dict()
    passes = [
        kernel["source"].count("for_lanes") for kernel in found["kernels"] if kernel["direction"] == "forward"
    ]
    assert len(passes) == 2 and passes[0] == 1


@pytest.mark.parametrize(
    "shape", [(8, 3, 512, 512), (6_000_011,), (2, 3_000_017), (3, 1, 2048, 1024)], ids=str
)
def test_a_whole_reduction_fills_a_gpu(shape):
    first, *_ = steps_on_a_gpu(F.mse_loss, shape, shape)
    tiling = Tiling.of(schedule(first.kernel))
    assert tiling.programs(tiling.configs()[0]) >= BUSY_PROGRAMS * 0.8


@pytest.mark.parametrize("shape", [(50_021,), (2, 40_009), (3, 7, 2003)], ids=str)
def test_pieces_that_overhang(shape):
    check(lambda x: (x.sin().sum(), (-x.exp()).amax(-1), x.log_softmax(-1)), torch.randn(shape))


def test_a_scalar_on_the_host_splits_no_kernel(monkeypatch):
    monkeypatch.setattr(TARGETS["cpu"], "is_host", True)  # here it stands for no GPU
    instructions = steps_on_a_gpu(lambda x, scale: (x.sin() * scale).cos() + scale, (64, 64), ())
    assert [isinstance(instruction, Launch) for instruction in instructions] == [False, True]


def test_a_convolutions_bias_joins_the_activation():
    found = check(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), torch.randn(2, 3, 9, 9))
    assert any(kernel["ops"][-2:] == ["aten.convolution", "aten.relu"] for kernel in found["kernels"])


def test_cross_entropy_reads_long_rows_once():
    x, labels = torch.randn(4, 5000) * 9, torch.tensor([4999, -100, 0, 77])
    x[0, :4500] = x[1, 7] = -torch.inf
    found = check(F.cross_entropy, x, labels, backend="triton")
    (source,) = (
        k["source"]
        for k in found["kernels"]
        if k["direction"] == "forward" and "5000, COLUMNS" in k["source"]
    )
    assert source.count("for first_column") == 1 and "online_softmax" in source


@pytest.mark.parametrize("context", [torch.enable_grad, autocast], ids=["fp32", "bf16"])
@pytest.mark.parametrize("returns_logits", [False, True])
def test_the_loss_head_works_in_chunks(context, returns_logits, monkeypatch):
    def forward(net, x, labels):
        loss = F.cross_entropy((logits := net.head(x)).float(), labels)
        return (loss, logits.detach()) if returns_logits else loss

    monkeypatch.setattr(gpu, "CHUNK_BYTES", 8 << 10)
    monkeypatch.setattr(built_logits, "CHUNK_BYTES", 4 << 10)
    calls = [(torch.randn(rows, 16), torch.randint(-1, 301, (rows,))) for rows in (37, 50)]
    calls = [(x, labels.masked_fill(labels < 30, -100)) for x, labels in calls]
    with ours_at_any_size():
        found = check_calls(Net(forward, head=nn.Linear(16, 301)), calls, context=context)
    assert (
        library_calls(found) <= {"mm", "addmm", "cat"}
        and sum(c["calls"] for c in found["library_calls"]) > 12
    )


def test_a_loss_head_with_every_label_ignored():
    eager = Net(lambda net, x, labels: F.cross_entropy(net.head(x), labels), head=nn.Linear(16, 70))
    inputs = torch.randn(8, 16), torch.full((8,), -100)
    with ours_at_any_size():
        found = run(optimize(copy.deepcopy(eager), backend="cpp", strict=True), inputs)
    torch.testing.assert_close(found, run(eager, inputs), equal_nan=True)
