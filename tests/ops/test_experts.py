"""Grouped GEMMs, and the layers that route tokens through them."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from harness import assert_as_close_as_eager, check, check_calls, device_for, library_calls, run
from torch.testing import assert_close

from agspeed_oss import optimize, report
from agspeed_oss._ops.experts.op import grouped_gemm, grouped_outer_gemm

pytestmark = pytest.mark.usefixtures("our_routines_win")


def ends_of(*counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


def grouped(a, b, ends):
    """Torch's op has no fp64, which the harness compares with."""
    if a.dtype is not torch.float64:
        return F.grouped_mm(a, b, offs=ends)
    groups = list(enumerate(slice(*pair) for pair in pairwise([0, *ends.tolist()])))
    if b.dim() == 3:
        return torch.cat([a[group] @ b[number] for number, group in groups])
    if a.dim() == 3:
        return torch.cat([a[number] @ b[:, group] for number, group in groups], 1)
    return torch.stack([a[:, group] @ b[group] for _, group in groups])


def assert_ran_ours(facts):
    assert library_calls(facts) == {"agspeed_graph.grouped_gemm", "agspeed_graph.grouped_outer_gemm"}
    choices = [choice for choice in facts["tuning"]["choices"] if "grouped" in choice["name"]]
    assert all(choice["winner"] == "ours" and None not in choice["times"] for choice in choices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_uneven_and_empty_groups(dtype, is_transposed):
    """The largest group is cut along its rows, the columns and, for the matrices' gradient, the depth."""
    counts = [(0, 1, 7, 0, 592), (600, 0, 0, 0, 0), (120, 121, 119, 3, 237)]
    matrices = torch.randn(5, *((536, 40) if is_transposed else (40, 536))).to(dtype)
    calls = [(torch.randn(600, 40).to(dtype), matrices, ends_of(*each)) for each in counts]
    facts = check_calls(lambda x, w, ends: grouped(x, w.mT if is_transposed else w, ends), calls)
    assert len(facts["graphs"]) == 1
    assert_ran_ours(facts)


@pytest.mark.parametrize("shapes", [((8, 24), (24, 12)), ((3, 8, 12), (12, 24))], ids=["depth", "columns"])
def test_groups_along_other_dimensions(shapes):
    assert_ran_ours(check(grouped, *map(torch.randn, shapes), ends_of(8, 0, 16)))


def test_the_number_of_rows_may_be_dynamic():
    calls = [(torch.randn(n, 8), torch.randn(2, 8, 12), ends_of(3, n - 3)) for n in (5, 9, 700, 3)]
    assert len(check_calls(grouped, calls)["graphs"]) == 2


def test_autocast_leaves_it_in_fp32_as_in_eager():
    inputs = torch.randn(9, 8), torch.randn(2, 8, 8), ends_of(4, 5)
    check(grouped, *inputs, context=lambda: torch.autocast("cpu"))


def test_odd_offsets():
    ours = optimize(grouped, backend="cpp", strict=True)
    x, w = torch.randn(9, 8, requires_grad=True), torch.randn(2, 8, 4)
    short = ours(x, w, ends_of(2, 3))
    assert_close(short, torch.cat([x[:2] @ w[0], x[2:5] @ w[1], torch.zeros(4, 4)]))
    assert not torch.autograd.grad(short.sum(), x)[0][5:].any()
    assert_close(ours(x, w, ends_of(2, 30)), grouped(x, w, ends_of(2, 30)))
    for counts, culprit in ((-1, 5), 0), ((5, -1), 1):
        with pytest.raises(RuntimeError, match=f"must not be negative or decrease, but offset {culprit}"):
            ours(x, w, ends_of(*counts))


def test_the_experts_of_transformers():
    """In fp32, transformers shows a tracer an op of its own."""
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")

    def block(implementation):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_local_experts": 16}
        config = mixtral.MixtralConfig(**sizes, experts_implementation=implementation)
        made = mixtral.MixtralSparseMoeBlock(config)
        for parameter in made.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        return made

    ours, x = optimize(block("grouped_mm"), backend="cpp", strict=True), torch.randn(2, 5, 16)
    found = run(ours, [x])
    assert_as_close_as_eager(found, run(block("grouped_mm"), [x]), run(block("eager").double(), [x.double()]))
    facts = report(ours).to_dict()
    assert len(facts["graphs"]) == 1 and "agspeed_graph.grouped_outer_gemm" in library_calls(facts)
    assert found["gradient of experts.down_proj"].is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("counts", [(0, 1, 70, 0, 79), (150, 0, 0), (64, 64, 1), (3, 400), (0,)])
def test_the_triton_kernels(counts, dtype):
    """Groups may be empty, fill their tiles, leave rows over, or run past the last row."""
    kernels, device = pytest.importorskip("agspeed_oss._targets.gpu.grouped"), device_for("triton")
    rows, right = (torch.randn(150, width, device=device).to(dtype) for width in (40, 70))
    matrices, ends = torch.randn(len(counts), 70, 40, device=device).to(dtype).mT, ends_of(*counts).to(device)
    for kernel, op, other in (
        (kernels.gemm, grouped_gemm, matrices),
        (kernels.outer_gemm, grouped_outer_gemm, right),
    ):
        expected = op(rows, other, ends)
        kernel(rows, other, ends, out=(found := torch.full_like(expected, torch.nan)))
        truth = op(rows.double(), other.double(), ends)
        assert_as_close_as_eager(*({"output": result} for result in (found, expected, truth)))
