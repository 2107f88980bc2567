"""The rewrites for CPUs, and whole models: that they compute what eager does, and with which libraries."""

import copy
import json
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, check, check_calls, launches, library_calls, ours_at_any_size, run
from torch import nn
from torch.autograd import forward_ad

from agspeed_oss import optimize, report
from agspeed_oss._compiler.ir.index import points
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.loss_head import built_logits, unbuilt_logits
from agspeed_oss._ops.loss_head import cpu as loss_routine
from agspeed_oss._ops.pooling.op import max_pool
from agspeed_oss._passes.order import decompositions
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._torch.aot.tracing import stock_decompositions
from benchmarks.workloads import tiny

AUTOCAST = partial(torch.autocast, "cpu", torch.bfloat16)
PRECISIONS = pytest.mark.parametrize("context", [torch.enable_grad, AUTOCAST], ids=["fp32", "bf16"])

POOLS = {
    "halving": ((2, 5, 8, 12), 2, 2, 0),
    "overlapping": ((2, 19, 9, 11), 3, 2, 1),
    "leaving a margin": ((2, 3, 11, 7), (2, 3), (3, 1), (0, 1)),
    "in three dimensions": ((2, 3, 4, 5, 6), 2, 2, 1),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", POOLS)
def test_max_pooling_breaks_ties_as_eager_does(name, channels_last):
    shape, *geometry = POOLS[name]
    picks = torch.multinomial(torch.tensor([4.0, 4, 4, 9, 1]), 5000, True)
    x = torch.tensor([0, 1, 2, -torch.inf, torch.nan])[picks][: torch.Size(shape).numel()].view(shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    if channels_last and len(shape) == 5:  # there, eager gives a window of -inf the index of a pixel outside
        x = x.clamp(min=-1)
    pool = (nn.MaxPool2d if len(shape) == 4 else nn.MaxPool3d)(*geometry)
    assert library_calls(check(pool, x)) == set()

    listed = [[each] * (len(shape) - 2) if isinstance(each, int) else each for each in geometry]
    in_aten = Net(lambda _, x: max_pool(x, *listed)[0])
    torch.testing.assert_close(run(in_aten, [x]), run(pool, [x]), equal_nan=True)


@pytest.mark.parametrize(
    ("image", "window", "gradient"),
    [([[9, 0, 0]] + [[0, 0, 0]] * 2, 2, [1] + [0] * 8), ([[0, 1, 2, 3, 4]], (1, 2), [0, 1, 0, 1, 0])],
    ids=["to one pixel", "with a margin"],
)
def test_pixels_in_no_window_get_no_gradient(image, window, gradient):
    x = torch.tensor([[image]], dtype=torch.float32, requires_grad=True)
    pool = optimize(lambda x: F.max_pool2d(x, window).sum(), backend="cpp", strict=True)
    pool(x).backward()
    assert x.grad.flatten().tolist() == gradient and library_calls(report(pool).to_dict()) == set()


@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
@pytest.mark.parametrize("resize", [F.interpolate, F.upsample_nearest])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_nearest_pixels_are_eagers_in_every_type(resize, dtype):
    model = optimize(lambda x: resize(x + 0, scale_factor=1.3), backend="cpp", strict=True)
    assert model(torch.tensor([[[[1, 2]]]], dtype=dtype)).flatten().tolist() == [1, 2]
    assert library_calls(report(model).to_dict()) == {"agspeed_graph.resample"}


def test_torch_has_every_decomposition_that_we_ask_for(caplog):
    assert len(decompositions.__wrapped__()) > 50 and not caplog.records
    assert stock_decompositions(["convolution"]) == {} and "no rule for convolution" in caplog.text


def test_interpolation_stays_in_channels_last_behind_a_cat(tmp_path):
    """ATen would transpose a slice of the channels, and has nothing to do where the size stays."""

    def forward(net, x):
        levels = [F.interpolate(level, 8, mode="bilinear") for level in (net.fine(x), net.coarse(x))]
        return net.head(torch.cat(levels, 1))

    layers = {"fine": nn.Conv2d(3, 32, 1), "coarse": nn.Conv2d(3, 32, 2, 2), "head": nn.Conv2d(64, 4, 1)}
    check(model := Net(forward, **layers), x := torch.randn(2, 3, 8, 8))
    optimize(model, backend="cpp", strict=True)(x).sum().backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x).sum().backward()
    profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))  # torch 2.11 has strides only here
    events = json.loads(trace.read_text())["traceEvents"]
    calls = [event["args"] for event in events if event["name"] == "agspeed_graph::resample_backward"]
    assert {tuple(call["Input Strides"][0]) for call in calls} == {(2048, 1, 256, 32)}
    assert {call["Concrete Inputs"][1] for call in calls} == {"[4, 4]"}


@PRECISIONS
def test_a_u_net_stays_in_kernels(context):
    def forward(net, x):
        wide = F.leaky_relu(net.norm(net.down(x)))
        narrow = F.interpolate(F.max_pool3d(wide, 2), scale_factor=2)
        return net.up(torch.cat([narrow, wide], 1))

    layers = {"down": nn.Conv3d(2, 8, 3, padding=1, bias=False), "up": nn.Conv3d(16, 3, 1)}
    model = Net(forward, norm=nn.InstanceNorm3d(8, affine=True), **layers)
    found = check(model, torch.randn(2, 2, 8, 6, 10), context=context)
    assert library_calls(found) == {"convolution", "convolution_backward"}


RESAMPLINGS = [
    {"scale_factor": 3},
    {"size": 7, "mode": "nearest-exact"},
    {"scale_factor": (1.7, 0.6), "mode": "bilinear"},
    {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True},
    {"size": (4, 13), "mode": "bilinear", "align_corners": True},
    {"scale_factor": 2, "mode": "bicubic"},
]


@pytest.mark.parametrize("context", [pytest.param(torch.enable_grad, marks=pytest.mark.slow), AUTOCAST])
def test_only_nearest_interpolation_is_a_call_in_either_layout(context):
    def forward(net, x):
        images = [F.interpolate(image, **how) for image in (x, net.conv(x)) for how in RESAMPLINGS]
        volume = F.interpolate(net.conv(x)[..., None], scale_factor=2, mode="trilinear")
        return [each.view(2, -1) for each in (*images, volume, F.interpolate(x[..., 0], 5, mode="linear"))]

    calls = [(torch.randn(2, 3, rows, 9),) for rows in (6, 8, 11)]
    found = check_calls(Net(forward, conv=nn.Conv2d(3, 10, 1)), calls, context=context)
    ours = {"agspeed_graph.resample", "agspeed_graph.resample_backward"}
    assert library_calls(found) == {"convolution", "convolution_backward", *ours}


@PRECISIONS
def test_group_norm_in_channels_last_reduces_along_the_channels(context):
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 2, 1))
    with mock.patch.object(TARGETS["cpu"], "build", wraps=TARGETS["cpu"].build) as build:
        check(model, torch.randn(2, 3, 12, 11) + 30, context=context)
    plans = [plan for call in build.call_args_list for plan in call.args[0].values()]
    assert {plan.lane.extent for plan in plans if points(plan.kernel.axes) == 2 * 32 * 12 * 11} == {32}


def test_nearest_pixels_are_eagers_where_the_layout_would_change_them():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Upsample(scale_factor=1.01))
    x = torch.randn(2, 3, 80, 80)
    ours = run(optimize(copy.deepcopy(model), backend="cpp", strict=True), [x])
    torch.testing.assert_close(ours, run(model, [x]), rtol=1e-3, atol=1e-3)


def test_forward_mode_gets_no_op_of_ours():
    def forward(_, x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            halves = F.interpolate(dual, size=4, mode="bilinear") + F.max_pool2d(dual, 2)
            return forward_ad.unpack_dual(halves).tangent

    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    torch.testing.assert_close(optimize(Net(forward), backend="cpp")(x), forward(None, x))


def test_a_view_that_aten_takes_gets_the_strides_that_were_traced():
    def forward(net, x):
        return net.conv(x[: x.shape[0] // 2]).flatten(1).sin()

    with mock.patch.object(autotuner, "winner", lambda times: [*times][-1]):  # ours, which is channels-last
        calls = [(torch.randn(size, 1, 10_000),) for size in (6, 2)]
        check_calls(Net(forward, conv=nn.Conv1d(1, 64, 10, 5)), calls, fallbacks=None)


def test_max_pooling_has_eagers_layout():
    check(lambda x: F.max_pool2d(x.permute(0, 3, 2, 1), 2).view(2, -1), torch.randn(2, 6, 8, 3))


def test_a_convolution_whose_weight_changes_size_stays_with_aten():
    sizes = [(16, 100), (15, 120), (14, 1200)]
    calls = [(torch.randn(2, groups, 1500), torch.randn(groups, 1, taps)) for groups, taps in sizes]
    check_calls(lambda x, weight: F.conv1d(x, weight, groups=x.shape[1]), calls)


@pytest.mark.parametrize(("stride", "sites"), [(1, 2), (2, 0)])
def test_winograd_is_a_candidate_for_plain_3x3_convolutions(stride, sites):
    found = check(nn.Conv2d(16, 24, 3, stride, padding=1), torch.randn(4, 16, 24, 23))
    times = [dict(zip(c["candidates"], c["times"], strict=True)) for c in found["tuning"]["choices"]]
    assert sum(each.get("winograd") is not None for each in times) == sites


def test_many_pieces_are_joined():
    pieces = [torch.randn(2, n, 3, 4).contiguous(memory_format=torch.channels_last) for n in range(1, 8)]
    check(lambda *pieces: torch.cat([piece.sin() for piece in pieces[::-1]], 1).cos(), *pieces)


def test_attention_with_dropout_is_one_op_whose_backward_uses_its_mask():
    def forward(_, q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible, dropout_p=0.25, enable_gqa=True)

    model, visible = optimize(Net(forward), backend="cpp", strict=True), torch.rand(2, 1, 70, 64) > 0.3
    q, k = torch.randn(2, 4, 70, 32, requires_grad=True), torch.randn(2, 2, 64, 32, requires_grad=True)
    v = torch.eye(64).repeat(2, 2, 1, 1).requires_grad_()  # so that the result shows the weights
    out, grad = model(q, k, v, visible), torch.randn(2, 4, 70, 64)
    assert 0.23 < (out == 0)[visible.expand_as(out)].float().mean() < 0.27 and out.is_contiguous()

    scores = (q @ k.repeat_interleave(2, 1).mT / 32**0.5).masked_fill(~visible, -torch.inf)
    expected = (scores.softmax(-1) * (out != 0) / 0.75) @ v.repeat_interleave(2, 1)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, (q, k, v), grad)) for x in (out, expected)))
    ours = {f"agspeed_graph.{op}" for op in ("attention", "attention_backward", "bernoulli_mask")}
    assert library_calls(report(model).to_dict()) == ours


@PRECISIONS
def test_attention_with_a_learned_bias_or_two_widths_gets_our_op(context):
    def forward(q, k, v, for_each_head, for_each_key):
        biased = [F.scaled_dot_product_attention(q, k, v, bias) for bias in (for_each_head, for_each_key)]
        return biased, F.scaled_dot_product_attention(q, k, v[..., :5])

    shapes = (2, 3, 19, 8), (2, 3, 23, 8), (2, 3, 23, 8), (1, 3, 19, 23), (1, 23)
    with ours_at_any_size():
        found = check(forward, *map(torch.randn, shapes), context=context)
    assert library_calls(found) == {"agspeed_graph.attention", "agspeed_graph.attention_backward"}


@PRECISIONS
def test_multi_head_attention_gets_our_op(context):
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=1e-12, batch_first=True)  # which drops nothing
    assert "agspeed_graph.attention" in library_calls(check(layer, torch.randn(3, 17, 32), context=context))


@PRECISIONS
@pytest.mark.parametrize("returns_logits", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_loss_head_is_chunked(context, returns_logits, monkeypatch):
    def forward(net, x, labels):
        logits = net.head(x)
        loss = F.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), ignore_index=7)
        return (loss, logits) if returns_logits else loss

    monkeypatch.setattr(built_logits, "CHUNK_BYTES", 8 << 10)
    calls = [(torch.randn(3, rows, 16), torch.randint(20, (3, rows)) * 7) for rows in (9, 11, 12)]
    found = check_calls(Net(forward, head=nn.Linear(16, 1001)), calls, context=context)
    assert {call["op"]: call["calls"] for call in found["library_calls"]}["aten.mm"] >= 2 * 2 * 6


@pytest.fixture
def small_heads_are_joined(monkeypatch):
    monkeypatch.setattr(unbuilt_logits, "WORTH_JOINING_FROM", 0)
    monkeypatch.setattr(loss_routine, "FEWEST_ROWS", 4)
    monkeypatch.setattr(loss_routine, "BLOCK_ELEMENTS", 16 * 300)


def next_token_loss(net, x, labels, **how):
    logits = net.head(x.tanh())[:, :-1].float()
    labels = labels[:, 1:].flatten()
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels, ignore_index=7, **how)


@pytest.mark.usefixtures("small_heads_are_joined")
@pytest.mark.parametrize(
    ("context", "classes", "reduction", "frozen"),
    [
        (torch.enable_grad, 1001, "mean", False),
        (AUTOCAST, 1001, "sum", False),
        (torch.enable_grad, 40, "mean", True),
    ],
    ids=["fp32", "bf16", "small and frozen"],
)
def test_logits_that_only_the_loss_reads_are_never_built(context, classes, reduction, frozen):
    head = nn.Linear(16, classes, bias=not frozen).requires_grad_(not frozen)
    calls = [(torch.randn(3, rows, 16), torch.randint(4, (3, rows)) * 7) for rows in (29, 31)]
    calls.append((calls[1][0], torch.full((3, 31), 7)))
    model = Net(partial(next_token_loss, reduction=reduction), head=head)
    assert library_calls(check_calls(model, calls, context=context)) == {"agspeed_graph.loss_head"}


@pytest.mark.usefixtures("small_heads_are_joined")
def test_a_joined_head_checks_its_labels():
    model = optimize(Net(next_token_loss, head=nn.Linear(16, 1001)), backend="cpp", strict=True)
    with pytest.raises(IndexError, match="Target 1001 is out of bounds"):
        model(torch.randn(3, 9, 16), torch.full((3, 9), 1001))


@pytest.mark.usefixtures("small_heads_are_joined")
def test_heads_that_only_look_alike_are_left_alone():
    def forward(net, x, labels):
        written, returned = x * 1, net.head(x + 1)
        stale = F.linear(written, net.head.weight.detach())
        written += 1
        return (
            F.cross_entropy(stale, labels),
            F.cross_entropy(returned, labels),
            returned,
            F.cross_entropy(net.head(x + 2)[:, :5], labels),
            F.cross_entropy(net.head(x - 1)[:, :12, ...], labels),
            F.cross_entropy(F.linear(x, net.head.weight, x[0, :1]), labels),
            F.cross_entropy(net.head(x + 3).view(-1, 6), labels.repeat(2)),
            F.cross_entropy(net.head(x + 4), labels, label_smoothing=0.1),
            F.cross_entropy(net.head(x + 5), labels, reduction="none"),
        )

    found = check(Net(forward, head=nn.Linear(16, 12)), torch.randn(9, 16), torch.randint(5, (9,)))
    assert library_calls(found) == {"mm", "addmm"}


def test_a_loss_saves_no_tensor_as_large_as_the_logits_but_those():
    model = Net(
        lambda net, x, labels: (F.cross_entropy(logits := net.head(x), labels), logits),
        head=nn.Linear(8, 500),
    )
    loss, logits = optimize(model, backend="cpp", strict=True)(torch.randn(40, 8), torch.randint(500, (40,)))
    large = [saved for saved in loss.grad_fn.node.saved_tensors if saved.numel() >= logits.numel()]
    assert [saved.data_ptr() for saved in large] == [logits.data_ptr()]


def test_cse_computes_equal_values_once_but_keeps_results_apart():
    found = check(
        lambda x, w: ((x @ w).sin() + (x @ w).cos(), x * 1, x * 1.0), torch.randn(5, 5), torch.randn(5, 5)
    )
    # The two uses have gradients of their own.
    assert [(call["op"], call["calls"]) for call in found["library_calls"]] == [("aten.mm", 1 + 4)]
    twice = optimize(Net(lambda _, x: (x.sin(), x.sin())), backend="cpp")
    first, second = twice(torch.randn(5, requires_grad=True))
    assert first.data_ptr() != second.data_ptr()


def test_a_library_call_on_constants_runs_at_compile_time():
    assert library_calls(check(lambda x: x * torch.arange(9).remainder(4), torch.randn(9))) == set()


def trained(workload, context, **changes):
    model, batch = workload(1, "cpu", **changes)
    loss, eager = batch(), copy.deepcopy(model)
    for net in (optimize(model, backend="cpp", strict=True), eager):
        with context():
            value = loss(net)
        value.backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in net.parameters()]) for net in (model, eager))
    assert (ours - theirs).norm() < (5e-2 if context is AUTOCAST else 1e-5) * theirs.norm()
    found = report(model).to_dict()
    assert (found["fallbacks"], found["graph_breaks"]) == ([], [])
    return found


ATTENTION = {"_scaled_dot_product_flash_attention_for_cpu" + suffix for suffix in ("", "_backward")}


@PRECISIONS
@pytest.mark.parametrize(
    ("workload", "left"),
    [
        (tiny.llama, {"mm", *ATTENTION}),
        (tiny.efficientnet_b0, {"mm", "addmm", "convolution", "convolution_backward"}),
    ],
)
def test_what_a_model_leaves_to_libraries(workload, left, context):
    assert library_calls(trained(workload, context)) == left


def test_more_layers_bring_no_more_kernels():
    shallow, deep = (trained(tiny.llama, torch.enable_grad, layers=layers) for layers in (2, 4))
    assert len(shallow["kernels"]) == len(deep["kernels"]) and sum(launches(shallow)) < sum(launches(deep))


def test_a_relu_that_is_only_pooled_is_not_saved():
    layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    check(layers, x := torch.randn(2, 3, 12, 12))
    output = optimize(layers, backend="cpp", strict=True)(x)
    assert [saved.shape for saved in output.grad_fn.saved_tensors].count((2, 8, 12, 12)) == 1
