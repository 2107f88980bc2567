"""GEMMs with prologues and epilogues: their values in every tile shape, and the autotuner's choice."""

import contextlib
import copy
import math
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, check, check_calls, device_for, library_calls, lowered_as_for_a_gpu, run
from torch import nn

import agspeed_oss
from agspeed_oss._compiler.fuse import chunks, gemms, policy
from agspeed_oss._compiler.ir.program import Launch
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.loss_head import built_logits
from agspeed_oss._runtime.autotune.gemms import GemmTuner
from agspeed_oss._targets.gpu.gemm import GemmRenderer

DEVICE = device_for("triton")
BF16 = partial(torch.autocast, DEVICE, torch.bfloat16)


@pytest.fixture(autouse=True)
def offered_at_any_size(monkeypatch):
    monkeypatch.setattr(TARGETS[DEVICE], "fuses_gemms", True)
    monkeypatch.setattr(TARGETS[DEVICE], "checks_first_launch", True)
    monkeypatch.setattr(gemms, "LEAST_BYTES_SAVED", 1)
    monkeypatch.setattr(gemms, "LEAST_SHARE_SAVED", 0)
    with lowered_as_for_a_gpu():
        yield


@pytest.fixture
def all_fused(monkeypatch, every_configuration):
    monkeypatch.setattr(GemmTuner, "choose", lambda _, fused: fused.offers)


@pytest.fixture
def split_at_any_depth(monkeypatch):
    monkeypatch.setattr(chunks, "SHORTEST_DEPTH", 64)
    monkeypatch.setattr(chunks, "MOST_PARTS", 2)
    # The parts' bytes would outweigh what so small a fusion saves.
    monkeypatch.setattr(gemms, "LEAST_BYTES_SAVED", -math.inf)
    monkeypatch.setattr(gemms, "LEAST_SHARE_SAVED", -math.inf)


def fused(report, direction):
    """The source of each fused GEMM."""
    kernels = (k for k in report["kernels"] if k["direction"] == direction)
    return [kernel["source"] for kernel in kernels if kernel["name"].startswith("gemm")]


def dots(report, direction):
    return sorted(source.count("tl.dot(") for source in fused(report, direction))


def mlp(activation=nn.GELU):
    return nn.Sequential(nn.Linear(37, 150), activation(), nn.Linear(150, 21))


def gated():
    sizes = {"gate": (37, 70), "up": (37, 70), "down": (70, 37)}
    layers = {name: nn.Linear(*each, bias=False) for name, each in sizes.items()}
    return Net(lambda net, x: x + net.down(F.silu(net.gate(x)) * net.up(x)), **layers)


def normed():
    def forward(net, x):
        return net.second(net.last(x + net.first(net.norm(x))))

    layers = {"first": nn.Linear(37, 37), "second": nn.Linear(37, 19)}
    return Net(forward, norm=nn.LayerNorm(37), last=nn.LayerNorm(37), **layers)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_activation_and_its_gradient_with_the_bias_gradient(all_fused, dtype):
    context = partial(torch.autocast, DEVICE, dtype)
    report = check(mlp(), torch.randn(3, 91, 37), backend="triton", context=context)
    (forward,), backward = fused(report, "forward"), fused(report, "backward")
    assert "erf" in forward
    assert any("erf" in source and "chunk *" in source for source in backward)


def test_gemms_that_feed_one_kernel_share_it(all_fused):
    report = check(gated(), torch.randn(133, 37), backend="triton", context=BF16)
    assert (dots(report, "forward"), dots(report, "backward")[-1]) == ([1, 2], 2)


def test_a_residual_and_a_norm_and_their_gradients(all_fused):
    report = check(normed(), torch.randn(2, 75, 37), backend="triton", context=BF16)
    assert any("sqrt" in source for source in fused(report, "forward"))
    assert sum("tl.sum" in each and "chunk *" in each for each in fused(report, "backward")) == 2


def test_a_row_that_is_too_long_for_a_tile_is_not_normed_in_the_epilogue(all_fused):
    model = nn.Sequential(nn.Linear(20, 530), nn.LayerNorm(530))
    assert not fused(check(model, torch.randn(20, 20), backend="triton", context=BF16), "forward")


def test_three_projections_share_a_main_loop(all_fused):
    layers = {name: nn.Linear(37, 40) for name in "qkv"}
    model = Net(lambda net, x: (net.q(x), net.k(x), net.v(x)), **layers).bfloat16()
    report = check(model, torch.randn(70, 37).bfloat16(), backend="triton")
    (source,) = fused(report, "forward")
    assert (source.count("tl.dot("), source.count("for first_depth")) == (3, 1)
    assert 3 in dots(report, "backward")


@pytest.mark.parametrize("left", ["rows", "columns", "slice"])
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_operands_in_any_orientation(all_fused, left, right):
    def function(a, b, c):
        a = {"rows": a[:, :45], "columns": a.t()[:, :45], "slice": a[:, 3:48]}[left]
        return torch.tanh(torch.addmm(c, a, b if right == "rows" else b.t())).t() * 2

    inputs = (torch.randn(shape).bfloat16() / 4 for shape in [(67, 67), (45, 45), (67, 1)])
    assert dots(check(function, *inputs, backend="triton"), "forward") == [1]


def test_dynamic_sizes(all_fused, split_at_any_depth):
    model = nn.Sequential(normed(), nn.Linear(19, 37), mlp())
    calls = [(torch.randn(rows, 37),) for rows in (140, 131, 270, 3)]
    report = check_calls(model, calls, backend="triton", context=BF16)
    for direction in ("forward", "backward"):
        assert any(re.search(r"\bs\d+\b", source) for source in fused(report, direction))


def test_dropouts_mask_is_eagers(all_fused):
    eager = nn.Sequential(nn.Linear(37, 50), nn.Dropout(0.5), nn.Linear(50, 20)).to(DEVICE)
    ours, x = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton", strict=True), torch.randn(40, 37)
    results = []
    for model in (ours, eager):
        torch.manual_seed(3)
        results.append(run(model, [x.to(DEVICE)], BF16))
    for name, expected in results[1].items():
        assert (results[0][name] - expected).float().norm() < 0.02 * expected.float().norm(), name
    assert fused(agspeed_oss.report(ours).to_dict(), "backward")


def test_a_bias_gradient_is_summed_in_the_weights_gemm(all_fused, split_at_any_depth):
    report = check(nn.Linear(21, 37).bfloat16(), torch.randn(301, 21).bfloat16(), backend="triton")
    (source,) = fused(report, "backward")
    assert "chunk * length" in source and "first_column == 0" in source


def test_a_concatenation_is_a_prologue(all_fused, split_at_any_depth):
    def forward(net, x):
        return [part.cumsum(0) for part in net.linear(net.norm(x)).view(-1, 3, 24).unbind(1)]

    model = Net(forward, norm=nn.LayerNorm(24), linear=nn.Linear(24, 72)).bfloat16()
    report = check(model, torch.randn(150, 24).bfloat16(), backend="triton")
    assert [bool(re.search(r"tl.dot\(operand", source)) for source in fused(report, "backward")] == [True] * 2


def head(bias):
    def forward(net, x, labels):
        logits = net.linear(x)
        return F.cross_entropy(logits.float(), labels), logits.detach()

    return Net(forward, linear=nn.Linear(24, 601, bias=bias))


@pytest.mark.parametrize("bias", [False, True])
def test_the_loss_head(all_fused, split_at_any_depth, monkeypatch, bias):
    monkeypatch.setattr(built_logits, "CHUNK_BYTES", 50_000)
    monkeypatch.setattr(policy, "LAUNCH_BOUND_BYTES", 0)  # or such small chunks would share a kernel
    labels = torch.randint(601, (139,)).masked_fill(torch.rand(139) < 0.2, -100)
    report = check(head(bias), torch.randn(139, 24), labels, backend="triton", context=BF16)
    (forward,), backward = fused(report, "forward"), fused(report, "backward")
    assert "online_softmax_by_tiles" in forward
    assert len(backward) == 6 and all("exp" in source for source in backward), "two for each of three chunks"
    assert not library_calls(report) & {"mm", "addmm"}


def test_classes_that_are_masked_out_do_not_spoil_a_rows_statistics(all_fused):
    model = head(bias=True)
    with torch.no_grad():
        model.linear.bias[:300] = -torch.inf
    report = check(model, torch.randn(20, 24), torch.randint(300, 601, (20,)), backend="triton", context=BF16)
    assert fused(report, "forward")


def test_a_result_that_is_read_before_the_epilogue_is_not_moved(all_fused):
    def function(x, w):
        y = x @ w
        return torch.tanh(y) * torch.sort(y, 0).values[:1]

    inputs = (torch.randn(shape).bfloat16() for shape in [(30, 20), (20, 25)])
    with torch.no_grad():
        ours = agspeed_oss.optimize(Net(lambda _, *xs: function(*xs)), backend="triton", strict=True)
        x, w = (each.to(DEVICE) for each in inputs)
    torch.testing.assert_close(ours(x.requires_grad_(), w), function(x, w))
    assert not fused(agspeed_oss.report(ours).to_dict(), "forward")


def test_fp32_stays_with_the_library_which_follows_the_tf32_setting(all_fused):
    report = check(mlp(), torch.randn(40, 37), backend="triton")
    assert not fused(report, "forward") + fused(report, "backward")


class Scripted:
    """Trains a step under a clock by which a run with a fused GEMM takes that long, and any other 1."""

    def __init__(self, seconds, make=mlp, inputs=None):
        self.seconds, self.timed = seconds, 0
        self.model = agspeed_oss.optimize(make().to(DEVICE), backend="triton", strict=True)
        gpu = TARGETS["cuda"]
        with (
            mock.patch.object(TARGETS[DEVICE], "device_time", self.clock),
            mock.patch.object(GemmTuner, "_warmed_up", self.noting(GemmTuner._warmed_up)),
            mock.patch.object(gpu, "build", self.with_defaults(gpu.build)),
        ):
            run(self.model, [x.to(DEVICE) for x in inputs or [torch.randn(40, 37)]], BF16)
        self.report = agspeed_oss.report(self.model).to_dict()
        self.fused = len(fused(self.report, "forward") + fused(self.report, "backward"))

    def with_defaults(self, build):
        def built(*args):
            found = build(*args)
            for kernel in found:
                for name in [*kernel.configurations][1:]:
                    del kernel.configurations[name]
            return found

        return built

    def noting(self, warmed_up):
        def noted(tuner, program, inputs):
            warmed_up(tuner, program, inputs)
            is_fused = any(isinstance(inst, Launch) and inst.kernel.dots for inst in program.instructions)
            return lambda: self.seconds if is_fused else 1.0

        return noted

    def clock(self, function, _device):
        seconds = function()  # a contest's side tells its own time
        self.timed += seconds is not None
        return seconds or 1.0


@pytest.fixture
def fresh_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.99, False), (2.0, False)])
def test_the_faster_form_is_kept_and_remembered(fresh_cache, seconds, wins):
    first = Scripted(seconds)
    assert first.timed and bool(first.fused) == wins
    later = Scripted(1 / seconds)
    assert (later.timed, later.fused) == (0, first.fused)


def test_repeated_layers_share_a_contest(fresh_cache):
    def layers(count):
        return nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(37, 37), nn.GELU())))

    assert Scripted(0.5, partial(layers, 3)).timed
    assert Scripted(0.5, partial(layers, 5)).timed == 0


def test_nothing_is_fused_where_nothing_may_be_timed(fresh_cache):
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        scripted = Scripted(0.5)
    assert (scripted.timed, scripted.fused) == (0, 0)


def test_a_wrong_main_loop_loses_its_contest(fresh_cache, monkeypatch):
    source = GemmRenderer.source
    monkeypatch.setattr(GemmRenderer, "source", lambda *args: source(*args).replace("range(0,", "range(16,"))
    scripted = Scripted(0.5)
    assert scripted.fused == 0 and scripted.report["kernels"] and not scripted.report["fallbacks"]


def test_a_contest_neither_checks_its_made_up_labels_nor_draws_the_users_numbers(fresh_cache):
    def make():
        def forward(net, x, labels):
            logits = net.linear(x)
            return F.cross_entropy(logits.float(), labels - 1), logits.detach()

        torch.manual_seed(5)
        return Net(forward, linear=nn.Linear(24, 40))

    scripted = Scripted(0.5, make, [torch.randn(20, 24), torch.randint(1, 41, (20,))])
    after = torch.rand(3, device=DEVICE)
    assert any("checked(" in source for source in fused(scripted.report, "forward"))
    make()
    assert torch.equal(after, torch.rand(3, device=DEVICE))
