"""A backward with `create_graph=True`, and a backward through that."""

import contextlib
import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, block, kernel_names
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report
from agspeed_oss._frontend.autograd import kept_inputs

compiled = partial(optimize, backend="cpp", strict=True)
recomputed = partial(checkpoint, use_reentrant=False)
assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)
grad = partial(torch.autograd.grad, create_graph=True)


def twins(model):
    return compiled(copy.deepcopy(model)), model


def is_compiled(output):
    return "Compiled" in output.grad_fn.name()


def directly(model, x):
    return model(x)


def penalty(model, x, context=contextlib.nullcontext, call=directly):
    """The slope, the gradients of a loss with a penalty on it, and the buffers."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    with context():
        loss = call(model, x).float().sin().sum()
    (slope,) = grad(loss, x)
    (loss + slope.square().sum()).backward()
    return [slope, x.grad, *(p.grad for p in model.parameters()), *map(torch.clone, model.buffers())]


class Cubed(torch.autograd.Function):
    """Its gradient is reversed, so forward's own derivative would not do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient * ctx.saved_tensors[0] ** 2


def with_a_break(net, x):
    hidden = net.a(x)
    torch._dynamo.graph_break()
    hidden.tanh_()
    first = net.b(hidden) + x
    torch._dynamo.graph_break()
    return first.sin()


def with_views(net, x):
    hidden = net.a(x).tanh()
    with torch.no_grad():
        scale = hidden.abs().mean()
    parts = hidden[:, :9], hidden[:, 5:14], x[:, :9]
    torch._dynamo.graph_break()
    return parts[0] * parts[1] * parts[2] / scale


def linear():
    return nn.Linear(37, 37)


MODELS = {
    "norms": lambda: nn.Sequential(nn.utils.spectral_norm(linear()), nn.BatchNorm1d(37), nn.SiLU()),
    "a custom function": lambda: Net(lambda net, x: Cubed.apply(net.a(x)), a=linear()),
    "a checkpoint": lambda: Net(lambda net, x: recomputed(net.a, x), a=block()),
    "breaks and writes": lambda: Net(with_a_break, a=linear(), b=linear()),
    "views and no_grad": lambda: Net(with_views, a=linear()),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_penalty(name):
    ours, eager = twins(MODELS[name]())
    for x in torch.randn(2, 8, 37):  # the second runs in eager
        assert_close(penalty(ours, x), penalty(eager, x))
    assert kernel_names(ours)


def test_eager_and_compiled_calls_share_running_statistics():
    results, x = [], torch.randn(8, 37, requires_grad=True)
    for model in twins(nn.BatchNorm1d(37)):
        for _ in range(2):  # the second time, only the first call runs in eager
            first, _ = model(x), model(x)
            slope = grad(first.sin().sum(), x)
        results.append((slope, model.state_dict()))
    assert_close(*results)


def test_a_penalty_around_a_checkpoint():
    ours, eager = twins(Net(with_a_break, a=linear(), b=linear()))
    for x in torch.randn(2, 8, 37):
        assert_close(penalty(ours, x, call=recomputed), penalty(eager, x, call=recomputed))


def test_a_penalty_under_autocast():
    ours, eager = twins(nn.Sequential(linear(), nn.Tanh()))
    x, autocast = torch.randn(8, 37), partial(torch.autocast, "cpu", torch.bfloat16)
    found, expected, wide = penalty(ours, x, autocast), penalty(eager, x, autocast), penalty(eager, x)
    assert (found[0] - expected[0]).norm() < (wide[0] - expected[0]).norm() / 4
    assert all((a - b).norm() < b.norm() / 50 for a, b in zip(found, expected, strict=True))


def test_a_function_that_is_differentiable_once_raises():
    class Once(Cubed):
        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    for model in twins(Net(lambda net, x: Once.apply(net.a(x)), a=linear())):
        with pytest.raises(RuntimeError, match="once_differentiable"):
            penalty(model, torch.randn(8, 37))


def partly_constant(ctx, gradient):
    with torch.no_grad():
        slope = 3 * ctx.saved_tensors[0] ** 2
    return gradient * slope


@pytest.mark.parametrize(
    "backward",
    [partly_constant, torch.no_grad()(Cubed.backward), lambda _, gradient: Cubed.apply(gradient)],
    ids=["a block", "a decorator", "another function"],
)
def test_a_backward_that_minds_grad_mode_raises_unless_it_is_left_out(backward):
    function = type("Minding", (Cubed,), {"backward": staticmethod(backward)})
    x = torch.randn(8, 37)
    with pytest.raises(RuntimeError, match=r"torch\.compiler\.disable"):
        penalty(compiled(Net(lambda _, x: function.apply(x.tanh()) * x)), x)
    left_out = torch.compiler.disable(function.apply)
    assert_close(*(penalty(model, x) for model in twins(Net(lambda _, x: left_out(x.tanh()) * x))))


def test_a_late_hessian_product_and_a_meta_gradient():
    results, x = [], torch.randn(8, 37)
    for model in twins(block()):
        for _ in range(20):
            model(x).sum().backward()
        assert is_compiled(model(x)) == (not results)
        weights = [*model.parameters()]
        slopes = grad(model(x).square().mean(), weights)
        product = torch.autograd.grad(slopes, weights, weights, retain_graph=True)
        adapted = {name: p - slope for (name, p), slope in zip(model.named_parameters(), slopes, strict=True)}
        loss = torch.func.functional_call(model, adapted, x).square().mean()
        results.append((product, torch.autograd.grad(loss, weights)))
    assert_close(*results)


def test_calls_go_to_eager_while_second_derivatives_are_usual():
    model, x = compiled(nn.Tanh()), torch.randn(8, 37, requires_grad=True)
    outputs = []
    for _ in range(40):
        outputs.append(model(x))
        grad(outputs[-1].sum(), x)
    assert sum(map(is_compiled, outputs)) == 6
    (fallback,) = report(model).to_dict()["fallbacks"]
    assert fallback["op"] == "second derivatives of graph 0"
    assert "of 40 calls, 6 ran again in eager and 34 went straight" in fallback["reason"]
    assert [is_compiled(model(x)) for _ in range(40)][-1]


@pytest.mark.parametrize("by_an_input", [True, False])
def test_a_derivative_inside_forward(by_an_input):
    def forward(net, x):
        position = x if by_an_input else x * 2
        energy = net.a(position).square().sum()
        return grad(energy, position)[0] * net.a(x)

    eager = Net(forward, a=block())
    ours, x = optimize(copy.deepcopy(eager), backend="cpp", strict=True), torch.randn(8, 37) / 4
    for _ in range(2):
        assert_close(penalty(ours, x), penalty(eager, x), rtol=1e-3, atol=1e-2)


def noisy(x):
    F.dropout(x, 0.1)  # unused, yet drawn
    gate = F.dropout(x.exp(), 0.5) * F.dropout1d(x.exp(), 0.3)
    return F.dropout(gate, 0.2) * torch.randn_like(x) * torch.empty(x.shape).exponential_()


@pytest.mark.parametrize("where", ["nowhere", "inside", "around"])
def test_the_random_numbers_are_those_of_the_forward_that_ran(where):
    """Each output is a multiple of `exp(2 * x)`."""
    model = compiled(Net(lambda _, x: recomputed(noisy, x) if where == "inside" else noisy(x)))
    for _ in range(2):
        x = torch.randn(64, 37, requires_grad=True)
        out = recomputed(model, x) if where == "around" else model(x)
        state = torch.get_rng_state()
        (slope,) = grad(out.sum(), x)
        assert_close([slope, *grad(slope.sum(), x)], [2 * out, 4 * out])
        assert out.any() and torch.equal(torch.get_rng_state(), state)
    assert kernel_names(model)


def seeded_penalty(model, x):
    torch.manual_seed(2)
    return penalty(model, x), torch.get_rng_state()


def test_a_custom_op_that_draws_and_rrelu():
    @torch.library.custom_op("second_derivatives::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    ours, eager = twins(Net(lambda _, x: F.rrelu(x.sin(), training=True).exp() * noise(x.detach())))
    assert_close(seeded_penalty(ours, x := torch.randn(8, 37)), seeded_penalty(eager, x))


@pytest.mark.parametrize("probability", [0.0, 0.3])
def test_attention(probability):
    model = compiled(Net(lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=probability)))
    x, upstream = torch.randn(2, 3, 9, 8, requires_grad=True), torch.randn(2, 3, 9, 8)
    with sdpa_kernel(SDPBackend.MATH) if not probability else contextlib.nullcontext():
        out = model(x)
    expected = torch.autograd.grad(out, x, upstream, retain_graph=True)
    assert_close(slope := grad(out, x, upstream), expected)
    assert grad(slope[0].square().sum(), x)[0].any()


@pytest.mark.parametrize(
    ("layer", "probability", "call"),
    [(nn.LSTM, 1.0, directly), (nn.GRU, 0.4, directly), (nn.RNN, 0.4, recomputed)],
)
def test_dropout_between_recurrent_layers(layer, probability, call):
    eager = Net(lambda net, x: call(net.a, x)[0], a=layer(6, 6, 2, dropout=probability))
    ours, x = twins(eager)[0], torch.randn(5, 3, 6, requires_grad=True)
    out, sources = ours(x), [x, *ours.parameters()]
    expected = torch.autograd.grad(out.square().sum(), sources, retain_graph=True)
    assert is_compiled(out)
    assert_close(grad(out.square().sum(), sources), expected)
    assert_close(*(seeded_penalty(model, x.detach()) for model in twins(eager)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_beside_a_random_op_picks_eagers_pixels(mode):
    def forward(_, x):
        return F.interpolate(x.sin(), scale_factor=1.05, mode=mode) + F.dropout(x, 1.0).sum()

    x = torch.randn(2, 3, 18, 18)
    assert_close(*(penalty(model, x) for model in twins(Net(forward))))


def test_an_input_that_was_written_since_is_an_error():
    model, x = compiled(nn.Sequential(linear(), nn.Tanh())), torch.randn(8, 37, requires_grad=True)
    losses = [model(x).sum() for _ in range(2)]
    for written, loss in zip((model[0].bias, x), losses, strict=True):  # the first is not saved
        written.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            grad(loss, x)


def test_a_late_penalty_needs_an_input_that_nobody_holds(monkeypatch):
    monkeypatch.setattr(kept_inputs, "LEAST_ALLOWANCE", 0)
    model, x = compiled(nn.Tanh()), torch.randn(8, 37, requires_grad=True)
    for _ in range(3):
        model(x * 2).sum().backward()
    out = model(x * 2)
    assert_close(grad(out.sum(), x)[0], 2 - 2 * out**2)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_late_penalty_after_the_input_was_overwritten(is_large, monkeypatch):
    monkeypatch.setattr(kept_inputs, "LEAST_ALLOWANCE", 0 if is_large else 1 << 20)

    def slopes(model):
        x, data = torch.ones(8, 37, requires_grad=True), torch.zeros(8, 37)
        for is_late in False, False, True:
            data.numpy()[:] = 0.5
            hidden = x * 2
            hidden += model(hidden, data)
            data.numpy()[:] = 9
            (slope,) = torch.autograd.grad(hidden.sum(), x, create_graph=is_late)
        return slope, grad(slope.sum(), x)

    assert_close(*map(slopes, twins(Net(lambda _, x, data: (x / 4 + data).tanh()))))


def test_a_small_input_is_kept_without_a_cycle_and_only_until_backward():
    model, x = compiled(nn.Tanh()), torch.randn(8, 37, requires_grad=True)
    model(x * 2)
    gc.collect()
    hidden = x * 2
    hidden += model(hidden)
    memory = weakref.ref(hidden.untyped_storage())
    del hidden
    assert memory() is None
    model = compiled(nn.Tanh())
    out = model(hidden := x * 2)
    memory = weakref.ref(hidden.untyped_storage())
    del hidden
    assert memory() is not None
    out.sum().backward()
    assert memory() is None


def test_an_input_that_gains_a_history_is_no_cycle():
    model, x = compiled(Net(lambda net, x: (x + net.a.bias).tanh(), a=linear())), torch.randn(8, 37)
    model(x.clone())
    x += model(x)
    memory = weakref.ref(x.untyped_storage())
    del x
    assert memory() is None


def test_a_checkpoint_in_a_graph_that_is_left_to_eager_recomputes_the_same_mask():
    model = Net(lambda _, x: recomputed(lambda x: F.dropout(x.exp(), 0.5).square(), x))
    x = torch.randn(64, 37, requires_grad=True)
    with mock.patch("agspeed_oss._frontend.graph.Graph.is_slower", return_value=True):
        out = optimize(model, strict=True)(x)
    assert not report(model).to_dict()["graphs"][0]["compiled"]
    assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * out)


def test_a_second_derivative_reads_the_weights_that_forward_did():
    found = []
    for model in twins(nn.Sequential(linear(), nn.Tanh())):
        x = torch.linspace(-1, 1, 8 * 37).view(8, 37).requires_grad_()
        loss = model(x).sum()
        for weight in model.parameters():
            weight.data = weight.data.sign()
        found.append(grad(loss, x))
    assert_close(*found)


def with_a_tangent(backward, gradient):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(backward(forward_ad.make_dual(gradient, gradient.cos()))))


TRANSFORMS = {
    "forward_ad": with_a_tangent,
    "jvp": lambda backward, gradient: torch.func.jvp(backward, (gradient,), (gradient.cos(),)),
    "functionalize": lambda backward, gradient: torch.func.functionalize(backward)(gradient),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(
    ("results", "calls_before"), [(1, 0), (1, 8), (2, 0)], ids=["bare", "native", "branches"]
)
def test_a_transform_of_backward_alone_sees_every_op(transform, results, calls_before):
    def transformed(model):
        for _ in range(calls_before):
            model(x)[0].sum().backward()
        output = model(x)[0]
        return transform(lambda given: torch.autograd.grad(output, x, given)[0], gradient)

    heads = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(results))
    ours, eager = twins(Net(lambda net, x: [head(x) for head in net.heads], heads=heads))
    x, gradient = torch.randn(4, 5, requires_grad=True), torch.randn(4, 5)
    assert_close(transformed(ours), transformed(eager))
    assert kernel_names(ours)
