"""Tensors that share memory in eager do so with us, and no others do."""

import copy
from functools import partial

import pytest
import torch
from harness import Net, check_calls, kernel_names
from torch import nn

from agspeed_oss import optimize, report, verify

compiled = partial(optimize, backend="cpp", strict=True)


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a + b,
        lambda a, b: (a.view(3, 2) + b.view(3, 2)).flatten(),
        lambda a, b: (a.view(3, 2) + b.view(2, 3).flatten().view(3, 2)).flatten(),
        lambda a, b: torch.cat([a[:0], a]) + b,
    ],
    ids=["sum", "views", "other views", "concatenation"],
)
def test_equal_gradients_accumulate_apart(combine):
    a, b = (nn.Parameter(torch.ones(6)) for _ in range(2))
    model = compiled(Net(lambda net, x: x * combine(net.a, net.b), a=a, b=b))
    for _ in range(2):
        model(torch.ones(6)).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [2] * 6 and kernel_names(model)


def test_gradients_that_overlap_in_part_accumulate_apart():
    a, b, c = (nn.Parameter(torch.ones(size)) for size in (2, 4, 6))
    model = compiled(Net(lambda net, x: x * (torch.cat([net.a, net.b]) + net.c), a=a, b=b, c=c))
    for _ in range(2):
        model(torch.ones(6)).sum().backward()
    assert torch.cat([a.grad, b.grad, c.grad]).tolist() == [2] * 12 and kernel_names(model)


def test_the_callers_gradient_is_not_kept():
    a, b = (nn.Parameter(torch.ones(6)) for _ in range(2))
    model, upstream = compiled(Net(lambda net, x: x.sin() + net.a + net.b, a=a, b=b)), torch.ones(6)
    for _ in range(2):
        model(torch.ones(6)).backward(upstream)
    assert upstream.tolist() == [1] * 6 and a.grad.tolist() == b.grad.tolist() == [2] * 6


def doubling(net, written, read):
    return (written.mul_(2) + read) * net.weight


@pytest.mark.parametrize(
    "windows",
    [[(0, 3), (1, 3), (2, 0), (0, 3)], [(0, 8), (0, 3), (0, 8)], [(0, None), (0, 3), (3, None)]],
    ids=["moving", "apart at first", "another tensor at first"],
)
def test_a_written_input_shows_in_one_that_overlaps_it(windows):
    eager = Net(doubling, weight=nn.Parameter(torch.randn(5)))
    ours = compiled(copy.deepcopy(eager))
    for written, read in windows:
        results = []
        for model in ours, eager:
            base = torch.arange(14.0)
            other = base[:5].clone() if read is None else base[read : read + 5]
            output = model(base[written : written + 5], other)
            results.append((output, base, torch.autograd.grad(output.sum(), model.weight)))
        torch.testing.assert_close(*results)
        assert "Compiled" in results[0][0].grad_fn.name()


@pytest.mark.parametrize("start", [0, 1])
def test_a_view_of_an_input_that_overlaps_a_written_one(start):
    def function(whole, part):
        return whole.add_(1).sin(), part[0], part.t()[1:], part

    ours, results = compiled(function), []
    for each in ours, function:
        base = torch.arange(24.0).view(6, 4).clone()
        results.append((outputs := each(base[start:], base[2:]), base, [x.storage_offset() for x in outputs]))
    torch.testing.assert_close(*results)
    assert kernel_names(ours)


def test_overlaps_that_never_settle_reach_the_recompile_limit():
    model, base = optimize(Net(doubling, weight=nn.Parameter(torch.ones(20))), backend="cpp"), torch.ones(40)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(UserWarning, match="overlap"):
        outputs = [model(base.fill_(1)[:20], base[n : n + 20]).sum().item() for n in range(1, 5)]
    assert outputs == [79, 78, 77, 76] and len(report(model).to_dict()["graphs"]) == 2


@pytest.mark.parametrize(
    ("op", "scatter"),
    [
        ("select_scatter", lambda windows: windows.select_scatter(windows.sum(0), 0, 1)),
        ("slice_scatter", lambda windows: windows.slice_scatter(windows[:1] * 3, 0, 1, 2)),
    ],
)
def test_a_scatter_into_overlapping_windows_shows_in_each(op, scatter):
    def function(x):
        return scatter(x.sin().unfold(0, 2, 1)) * 2

    x = torch.randn(6, 4)
    torch.testing.assert_close((ours := compiled(function))(x), function(x))
    assert [fallback["op"] for fallback in report(ours).to_dict()["fallbacks"]] == [f"aten.{op}"]


def averaging(net, x):
    net.a.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return x * net.a.clone()


def swapping(net, x):
    old = net.a.clone()
    net.a.copy_(net.b + 1)
    net.b.copy_(old.flip(0) + x.detach().sum(0))
    return x * old


def shifting(net, x):
    net.a[1:] = net.a[:-1] * 2
    net.b.add_(net.b.sum())
    return x + net.a


def read_before_the_write(net, x):
    y = (x * (net.a + 1)).sin() * (net.a - 1)
    net.a.add_(1)
    return y


def read_after_the_write(net, x):
    old = net.a * 1
    net.a.copy_(x.detach().amax(0))
    return x * (old @ x.detach().t()).abs().sum()


@pytest.mark.parametrize(
    "forward", [averaging, swapping, shifting, read_before_the_write, read_after_the_write]
)
def test_buffers_are_written_inside_the_graph(forward, backend):
    model = Net(forward)
    for name in "ab":
        model.register_buffer(name, torch.randn(300))
    calls = [[torch.randn(40, 300)] for _ in range(3)]
    check_calls(model, calls, backend=backend, fallbacks=None)


def test_a_write_inside_the_graph_counts_as_one_and_is_not_repeated_by_verify():
    model = compiled(nn.BatchNorm1d(4))
    pending = model.num_batches_tracked * torch.ones(4, requires_grad=True)
    model(x := torch.ones(3, 4))
    verify(model, x)
    assert model.running_mean.tolist() == pytest.approx([0.1] * 4) and model.num_batches_tracked == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.sum().backward()


def test_a_view_of_an_input_that_overlaps_a_written_one_is_returned():
    def shifted(whole, part, weight):
        return whole.add_(1) * weight, part[0]

    def results(function):
        base, weight = torch.arange(12.0).view(4, 3), torch.ones(3, requires_grad=True)
        product, row = function(base, base[2:], weight)
        return product, row, base, torch.autograd.grad(product.sum(), weight)

    torch.testing.assert_close(results(optimize(shifted, backend="cpp", strict=True)), results(shifted))
