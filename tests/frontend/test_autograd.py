"""What scripts do with a model's autograd graph, and with the model between steps."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Net, assert_trains_like_eager, block, check, compiled_calls, kernel_names
from torch import nn
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize

compiled = partial(optimize, backend="cpp", strict=True)


def twins(model):
    return compiled(copy.deepcopy(model)), model


def assert_same_gradients(ours, eager):
    torch.testing.assert_close(
        *([p.grad for p in model.parameters()] for model in (ours, eager)), rtol=1e-4, atol=1e-5
    )
    assert kernel_names(ours)


def test_an_unused_head_gets_no_gradient():
    models, x = twins(Net(lambda net, x: (net.a(x), net.b(x)), a=block(), b=block())), torch.randn(8, 37)
    for used in (0, 1, 0):
        for model in models:
            model.zero_grad()
            model(x)[used].square().sum().backward()
        assert_same_gradients(*models)


def test_backward_twice_and_two_pending_forwards():
    models, (x, y) = twins(block()), torch.randn(2, 8, 37)
    for model in models:
        first, second = model(x).square().sum(), model(y).square().sum()
        first.backward(retain_graph=True)
        (first + second).backward()
    assert_same_gradients(*models)


def test_a_write_through_a_view_reaches_the_caller():
    def forward(net, x, log):
        hidden = net.layers(x)
        hidden[:, :9].mul_(3)
        log[:, 1].add_(hidden.detach().sum(-1))
        return hidden.tanh()

    models, x, logs = twins(Net(forward, layers=block())), torch.randn(8, 37), torch.ones(2, 8, 3)
    for model, log in zip(models, logs, strict=True):
        model(x, log).sum().backward()
    torch.testing.assert_close(*logs)
    assert_same_gradients(*models)


def test_a_detached_output_leaves_its_twin_differentiable():
    check(lambda x, w: ((y := x @ w)[0], y.detach()), torch.randn(4, 5), torch.randn(5, 6))


def test_a_backward_that_writes_to_a_buffer_is_left_to_eager():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.save_for_backward(count)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(1)
            return grad * 2, None

    x, count = torch.randn(5, requires_grad=True), torch.zeros(1)
    with pytest.warns(UserWarning, match="runs eagerly"):
        optimize(Net(lambda _, *inputs: Counting.apply(*inputs)), backend="cpp")(x, count).sum().backward()
    assert count.item() == 1 and x.grad.tolist() == [2] * 5


def test_hooks_and_unfreezing_after_the_first_step():
    models, x = twins(block()), torch.randn(8, 37)
    changes = [
        lambda model: model[1].requires_grad_(False),
        lambda model: model[1].requires_grad_(True),
        lambda model: model[1].register_forward_hook(lambda _module, _args, out: out / 2),
    ]
    for change in changes:
        for model in models:
            change(model)
            model.zero_grad()
            model(x).square().sum().backward()
        assert_same_gradients(*models)


def test_running_statistics_move_once_a_step_whatever_tuning_does():
    model = nn.Sequential(nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.SiLU())
    assert_trains_like_eager(model, lambda _: torch.randn(3, 3, 5, 5) + 1, backend="auto")


def test_an_empty_batch():
    check(block(), torch.randn(0, 37), fallbacks=None)


@pytest.mark.parametrize("inside", [True, False], ids=["inside the model", "around it"])
def test_a_checkpoint_recomputes_the_same_dropout_mask(inside):
    def dropped(x):
        return F.dropout(x.exp(), 0.5).square()

    recomputed = partial(checkpoint, use_reentrant=False)
    model = compiled(Net(lambda _, x: recomputed(dropped, x) if inside else dropped(x)))
    x = torch.randn(64, 37, requires_grad=True)
    out = model(x) if inside else recomputed(model, x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * out)
    assert 0.4 < (out == 0).float().mean() < 0.6 and kernel_names(model)


@pytest.mark.parametrize(
    "draw",
    [lambda x: torch.rand(x.shape), torch.randn_like, lambda x: x.new_empty(len(x), 1).exponential_()],
    ids=["rand", "randn_like", "exponential"],
)
def test_a_checkpoint_repeats_its_draws(draw):
    model = compiled(
        Net(lambda _, x: checkpoint(lambda x: (x.exp() * draw(x)).square(), x, use_reentrant=False))
    )
    x = torch.randn(64, 37, requires_grad=True)
    for _ in range(2):
        out = model(x)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * out)
    assert out.any() and kernel_names(model)


def test_restoring_the_generator_repeats_the_masks():
    model, x = compiled(nn.Dropout(0.5)), torch.ones(999, requires_grad=True)
    model(x)
    state, expected = torch.get_rng_state(), model(x)
    assert not torch.equal(model(x), expected)
    torch.set_rng_state(state)
    assert torch.equal(compiled(nn.Dropout(0.5))(x), expected)


@pytest.mark.parametrize("has_branches", [False, True])
def test_no_dynamic_size_is_read_from_a_gradients_strides(has_branches):
    def pooled(x, w, v):
        return F.avg_pool1d(x[None] * w, 3, 2)[0] + 1, v.tanh() if has_branches else (x * w * 2).sum()

    ours = compiled(pooled)
    for length in (20, 26, 31):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((length + 1, length), (), (5,))]
        gradient = torch.randn((length - 1) // 2, length + 1).t()
        found = (torch.autograd.grad(each(*inputs)[0], inputs[:2], gradient) for each in (ours, pooled))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert kernel_names(ours)


@pytest.mark.parametrize("has_branches", [False, True])
def test_a_library_call_gets_a_gradient_with_the_strides_that_it_was_traced_with(has_branches):
    """This one reads its gradient as if it were contiguous, and the trace has no `contiguous` left."""

    def normalized(v, g, other):
        return torch._weight_norm(v, g, 0), other.tanh() if has_branches else None

    ours = compiled(normalized)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4, 6), (4, 1), (5,))]
    for gradient in [torch.randn(6, 4).t(), torch.randn(4, 6)[:, :1].expand(4, 6)] * 4:  # then it is native
        found = (torch.autograd.grad(each(*inputs)[0], inputs[:2], gradient) for each in (ours, normalized))
        torch.testing.assert_close(*found)
    assert compiled_calls(ours) == 8


def test_so_does_a_view_of_a_type_that_no_kernel_reads():
    def narrowed(x):
        return x.tanh().flatten().to(torch.float8_e4m3fn).view(x.shape)

    ours = compiled(narrowed)
    for columns in (6, 7, 8):
        x = torch.randn(4, columns, requires_grad=True)
        gradient = torch.randn(columns, 4).to(torch.float8_e4m3fn).t()
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x, gradient) for each in (ours, narrowed)))
    assert compiled_calls(ours) == 3


def test_no_dynamic_size_is_read_from_the_strides_that_a_hook_gives_a_saved_slice():
    """In channels-last, one stride of the slice is the number of channels, which backward is not told."""

    def corner(x, weight, scale):
        return F.conv2d(x, weight)[0, :3, 0, :3] * scale

    ours = compiled(corner)
    for channels in (8, 16, 24):
        x, weight = torch.randn(2, 8, 9, 9), torch.randn(channels, 8, 3, 3)
        scale, gradient = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)
        for pack in (torch.Tensor.contiguous, lambda saved: saved.mT.contiguous().mT, torch.Tensor.detach):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
                outputs = [each(x, weight, scale) for each in (ours, corner)]
            found = (torch.autograd.grad(output, scale, gradient) for output in outputs)
            torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert compiled_calls(ours) == 9
