"""A GPU's dropout draws ATen's numbers in generated kernels. Without a GPU, ATen's is simulated."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, device_for, library_calls, lowered_as_for_a_gpu, run
from torch import nn

import agspeed_oss
from agspeed_oss._compiler.fuse import gemms
from agspeed_oss._compiler.philox import random_bits
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.dropout import gpu
from agspeed_oss._ops.registry import define
from agspeed_oss._passes.order import decompositions
from agspeed_oss._runtime.autotune.gemms import GemmTuner

DEVICE = device_for("triton")
THREADS = 3  # so few that each takes many turns

# From cuRAND's own `curand_init` and `curand_uniform4`, in the loop of ATen's kernel with three threads.
MASKS = {
    (-5, 2**34 - 4, 8, 0.3): "1111111101110001010111100001101001110011111111110101110101000011",
    (67280421310721, 12, 4, 0.5): "1000100100100111100001111101010111010101000101011100001100001001",
}


def mask_of(seed, offset, count, vector, probability):
    bits = random_bits(torch.tensor(seed), torch.tensor(offset), torch.arange(count), THREADS, vector)
    return bits.float() / 2**32 + 2**-33 < 1 - probability


@pytest.mark.parametrize(("draw", "expected"), MASKS.items())
def test_the_reference_draws_curands_numbers(draw, expected):
    seed, offset, vector, probability = draw
    assert mask_of(seed, offset, 64, vector, probability).tolist() == [bit == "1" for bit in expected]


@pytest.mark.parametrize("keeping", [0.9, 0.5, 1 - 1e-12, 0.01, 1e-9])
def test_the_limit_parts_the_bits_where_a_comparison_of_floats_does(keeping):
    limit = gpu._limit(gpu._in_fp32(keeping))
    uniforms = torch.tensor([limit - 1, limit]).float() / 2**32 + 2**-33
    assert (uniforms < keeping).tolist() == [True, False]


def reserve(*_, **__):
    """The CPU's generator picks the offset, so dry runs fork it. The counter carries past 32 bits."""
    return torch.tensor(-5), 2**34 - 4 * torch.randint(1, 8, ())


RESERVE = define(
    "cpu_philox_state(SymInt n, int threads, int unroll, *, Device device) -> (Tensor, Tensor)",
    reserve,
    gpu._fake_state,
)


def simulated_dropout(x, probability, _train):
    in_memory = mask_of(*map(int, reserve()), x.numel(), 16 // x.element_size(), probability)
    mask = in_memory.as_strided(x.shape, x.stride())
    return (x.float() * mask * (1 / (1 - probability))).to(x.dtype), mask


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Its value is the dropout that eager would call."""
    if DEVICE == "cpu":
        monkeypatch.delitem(decompositions(), torch.ops.aten.native_dropout.default)
        monkeypatch.setattr(gpu, "grid_of", lambda *_: gpu.Grid(THREADS, 4))
        monkeypatch.setattr(gpu, "philox_state", RESERVE)
    with lowered_as_for_a_gpu():
        yield simulated_dropout if DEVICE == "cpu" else torch.native_dropout


def drop(x, probability=0.3):
    return torch.native_dropout(x, probability, True)[0]


CASES = {
    "alone": (lambda _, x: drop(x * 2), [(5, 24)]),
    "twice": (lambda _, x: drop(drop(x * 2) + 1, 0.9), [(5, 24)]),
    "before a norm": (lambda net, x: net.norm(drop(x * 2) + x), [(7, 24)]),
    "rows of no whole runs": (lambda _, x: drop(x * 2).softmax(1), [(8, 7)]),
    "short rows": (lambda _, x: drop(x * 2).softmax(1), [(12, 2)]),
    "transposed": (lambda _, x: drop((x * 2).mT).softmax(1), [(16, 24)]),
    "summed down its columns": (lambda _, x: drop(x * 2).sum(0), [(72, 24)]),
    "a slice": (lambda _, x: drop((x * 2)[1:]), [(5, 24)]),
    "dynamic sizes": (lambda net, x: net.norm(drop(x * 2)), [(5, 24), (7, 24), (9, 24)]),
    "after a change of layout": (lambda net, x: drop(net.conv(x).relu()), [(2, 8, 4, 4)]),
}


@pytest.mark.usefixtures("every_configuration")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_kernels_drop_the_elements_that_aten_does(as_on_a_gpu, case, dtype):
    forward, shapes = CASES[case]
    eager = Net(forward, norm=nn.LayerNorm(24), conv=nn.Conv2d(8, 8, 1)).to(DEVICE, dtype)
    model = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton", strict=True)
    for shape in shapes:
        inputs = [torch.rand(shape, dtype=dtype, device=DEVICE) + 1]
        with torch.random.fork_rng(), mock.patch.object(torch, "native_dropout", as_on_a_gpu):
            expected = run(eager, inputs)
        tolerance = 16 * torch.finfo(dtype).eps
        torch.testing.assert_close(run(model, inputs), expected, rtol=tolerance, atol=tolerance)
    assert "native_dropout" not in library_calls(agspeed_oss.report(model).to_dict())


@pytest.mark.usefixtures("every_configuration")
def test_the_epilogue_of_a_gemm_drops_them_too(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(TARGETS[DEVICE], "fuses_gemms", True)
    monkeypatch.setattr(gemms, "LEAST_BYTES_SAVED", 1)
    monkeypatch.setattr(GemmTuner, "choose", lambda _, fused: fused.offers)
    eager = Net(lambda net, x: drop(net.linear(x)), linear=nn.Linear(24, 40)).to(DEVICE, torch.bfloat16)
    model = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton", strict=True)
    x = torch.randn(70, 24).to(DEVICE, torch.bfloat16)
    with torch.random.fork_rng(), mock.patch.object(torch, "native_dropout", as_on_a_gpu):
        expected = eager(x)
    torch.testing.assert_close(model(x), expected, rtol=2**-6, atol=2**-7)
    (kernel,) = agspeed_oss.report(model).to_dict()["kernels"]
    assert "tl.dot(" in kernel["source"] and "bernoulli(" in kernel["source"]


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    "operand",
    [
        lambda x: x,
        lambda x: x.view(-1),
        lambda x: (x * 2).view(-1)[1:9],
        lambda x: (x * 2)[:, ::2],
        lambda x: x[:3, :3] * 2,
        lambda x: x.double(),
    ],
    ids=["an input", "an input's view", "unaligned", "with gaps", "no whole vectors", "fp64"],
)
def test_an_operand_that_aten_may_draw_for_in_another_order_is_left_to_it(operand):
    model = agspeed_oss.optimize(Net(lambda _, x: drop(operand(x)) + 1), backend="triton", strict=True)
    run(model, [torch.ones(4, 16, device=DEVICE)])
    assert "native_dropout" in library_calls(agspeed_oss.report(model).to_dict())


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_large_masks_are_eagers_in_plain_runs_and_in_replays(dtype):
    def forward(net, x):
        first = F.dropout(x * net.norm.weight, 0.1)
        return first, torch.rand_like(x), F.dropout(first.mT * 2, 0.5)

    eager = Net(forward, norm=nn.LayerNorm(1024)).to("cuda", dtype)
    model = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton", strict=True)
    x = torch.ones(4096, 1024, dtype=dtype, device="cuda")
    for _ in range(5):
        with torch.random.fork_rng():
            expected, end = run(eager, [x]), torch.cuda.get_rng_state()
        found = run(model, [x])
        assert all(found[name].equal(expected[name]) for name in expected if name.startswith("output"))
        assert torch.cuda.get_rng_state().equal(end)
    assert "native_dropout" not in library_calls(agspeed_oss.report(model).to_dict())
