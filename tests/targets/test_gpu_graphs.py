"""A GPU's graphs hold other ops than a CPU's. These tests see them on fake CUDA tensors, with no GPU."""

from unittest import mock

import pytest
import torch
from harness import Net
from torch import nn
from torch._prims.rng_prims import run_and_save_rng_state
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from agspeed_oss import optimize, report
from agspeed_oss._compiler.fuse import fuse
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Call, Launch, View, leaves
from agspeed_oss._compiler.lower import SymbolTable, lower
from agspeed_oss._compiler.routine import candidates_for
from agspeed_oss._passes.order import decompositions
from benchmarks.gpu.counts import Count, count
from benchmarks.gpu.fake_step import FakeStep
from benchmarks.workloads import standard, tiny

aten = torch.ops.aten


def calls(programs):
    return [
        instruction
        for program in programs
        for instruction in program.instructions
        if isinstance(instruction, Call)
    ]


def fallbacks(programs):
    return {call.origin.op for call in calls(programs) if call.fallback_reason}


def test_forward_graphs_under_cuda_autocast(workload):
    programs = FakeStep.of(workload, 1, "bf16", "cuda").run_compiled()
    assert any(
        isinstance(instruction, Launch) for program in programs for instruction in program.instructions
    )
    assert fallbacks(programs) <= {"aten.max_pool2d_with_indices"}
    assert not any(
        candidates_for(call, cache=None).keys() - {"aten", "channels last", "channels first"}
        or "cpu" in call.origin.op
        for call in calls(programs)
    )
    gemms = [call for call in calls(programs) if call.origin.op.endswith(("addmm", ".mm", "convolution"))]
    assert {leaf.dtype for call in gemms for leaf in leaves(call.args) if isinstance(leaf, View)} == {
        DType.BF16
    }


def pytest_generate_tests(metafunc):
    if "workload" in metafunc.fixturenames:
        sample = [standard.mnist, *tiny.WORKLOADS]
        metafunc.parametrize(
            "workload", standard.WORKLOADS if metafunc.config.getoption("--exhaustive") else sample
        )


def test_cuda_autocast_keeps_its_own_dtypes():
    """It runs norms and softmax in fp32, where a CPU's autocast leaves them in bf16."""

    def workload(_scale, device):
        return standard.classifier(nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), (4, 8), 8, device)

    def output_dtype(device):
        return FakeStep.of(workload, 1, "bf16", device).run_compiled()[0].outputs[0].dtype

    assert (output_dtype("cuda"), output_dtype("cpu")) == (DType.F32, DType.BF16)


def test_fp32_convolutions_keep_their_layout_on_a_gpu():
    programs = FakeStep.of(standard.mnist, 1, "fp32", "cuda").run_compiled()
    images = [call.results for call in calls(programs) if call.origin.op == "aten.convolution"]
    assert [image.strides[-1] for image in images] == [1, 1]


def cudnn(grad, x, vector):
    reserve = x.new_empty(0, dtype=torch.uint8)
    return aten.cudnn_batch_norm_backward(x, grad, vector, vector, vector, vector, vector, 1e-5, reserve)


def miopen(grad, x, vector):
    return aten.miopen_batch_norm_backward(x, grad, vector, vector, vector, vector, vector, 1e-5)


def dropout(grad, x, _vector):
    return [aten.native_dropout_backward(grad, x > 0, 2.0)]


def rms_norm(grad, x, vector):
    rstd = x[..., :1].float()
    return aten._fused_rms_norm_backward(grad, x, [16], rstd, vector.to(x.dtype), [True, True])


@pytest.mark.parametrize(
    ("backward", "dtypes"),
    [
        (cudnn, [DType.BF16, DType.F32, DType.F32]),
        (miopen, [DType.BF16, DType.F32, DType.F32]),
        (dropout, [DType.BF16]),
        (rms_norm, [DType.BF16, DType.BF16]),
    ],
)
def test_the_backward_of_a_gpu_op_becomes_kernels(backward, dtypes):
    with FakeTensorMode():
        grad, x = (torch.empty(8, 16, 16, 16, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        vector = torch.empty(16, device="cuda")
    module = make_fx(backward, decompositions(), tracing_mode="fake")(grad, x, vector)
    module.graph.eliminate_dead_code()
    program = fuse(lower(module, SymbolTable())[0])
    assert calls([program]) == []
    assert [output.dtype for output in program.outputs] == dtypes


def test_counts_of_a_step_that_can_be_counted_by_hand():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1000), requires_grad=False)

        def forward(self, x):
            return (x * self.weight).sin().view(10, 100)

    def batch():
        x = torch.empty(1000)
        return lambda net: net(x).sum()

    eager, ours, fused = count(FakeStep.of(lambda *_: (Scale(), batch), 1, "fp32"))
    assert eager == Count(3, 4 * (3000 + 2000 + 1001))
    assert ours == fused == Count(2, 4 * (3000 + 1001))


def test_miopens_batch_norm_moves_its_statistics_once():
    """The op hides its writes, so a benchmark would repeat them. Here it has a body for CPUs."""

    def forward(net, x):
        norm = net.norm
        statistics = norm.running_mean, norm.running_var
        return torch.miopen_batch_norm(x, norm.weight, norm.bias, *statistics, True, 0.1, 1e-5)[0].relu()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("miopen_batch_norm", aten.native_batch_norm.default, "CPU")
        model = optimize(Net(forward, norm=nn.BatchNorm2d(3)), strict=True)
        model(torch.full((4, 3, 5, 5), 5.0))
    assert model.norm.running_mean.tolist() == [0.5] * 3
    assert "miopen" not in str(report(model))


def test_an_op_that_hides_its_writes_is_refused():
    module = make_fx(lambda x, mean: torch.batch_norm_update_stats(x, mean, mean + 1, 0.1))
    with pytest.raises(RuntimeError, match=r"batch_norm_update_stats.* writes to its argument"):
        lower(module(torch.ones(4, 3), torch.zeros(3)), SymbolTable())


def test_a_replayed_rng_op_uses_the_generator_of_its_own_gpu():
    graph = torch.fx.Graph()
    draw = graph.call_function(run_and_save_rng_state, (aten.rand.default, [4]), {"device": "cuda:1"})
    with FakeTensorMode():
        draw.meta["val"] = torch.empty(16, dtype=torch.uint8), torch.empty(4, device="cuda:1")
    graph.output([])
    (call,) = calls([lower(torch.fx.GraphModule({}, graph), SymbolTable())[0]])
    with mock.patch.object(torch.cuda, "device") as made_current:
        call.target(aten.rand.default, [4], device=torch.device("cpu"))
    made_current.assert_called_once_with(torch.device("cuda", 1))


def test_interpolation_on_a_gpu_is_atens():
    def workload(_scale, device):
        layers = nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=1.3), nn.Flatten()
        return standard.classifier(nn.Sequential(*layers), (2, 3, 2, 2), 16, device)

    programs = FakeStep.of(workload, 1, "bf16", "cuda").run_compiled()
    (resampled,) = [call.results for call in calls(programs) if call.origin.op == "agspeed_graph.resample"]
    assert resampled.dtype is DType.F32  # as under CUDA's autocast
