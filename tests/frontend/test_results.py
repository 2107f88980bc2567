"""A graph's results feed each other, and are differentiated apart, as they are in eager."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Net, kernel_names
from torch import nn
from torch.autograd import grad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._support.routes import Route
from agspeed_oss._torch.compat import engine

assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.sin()

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Clipped(Reversed):
    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(-0.1, 0.1)


def chain(net, x):
    first = F.dropout(net.a(x).tanh(), 0.3)
    second = net.b(first).sin() + first
    return first, second, net.c(second).square().mean()


def out_of_order(net, x):
    first, second, loss = chain(net, x)
    return second, loss, first


def in_place(net, x):
    first = net.a(x)
    early = first * 2
    first.sigmoid_()
    return first, net.b(first) * early


def views(net, x):
    hidden = net.a(x[None])
    return hidden, hidden[:, 0], net.b(hidden).sin()


def halves(net, x):
    mean, spread = net.a(x).chunk(2, 1)
    return mean, spread, (mean + spread.exp() * torch.randn_like(mean)).sin()


def custom_function(net, x):
    hidden = Reversed.apply(net.a(x))
    first = net.b(hidden)
    return first, first.sin() + hidden


def clipping_function(net, x):
    first = net.a(x).tanh()
    return first, net.b(Clipped.apply(first))


def checkpointed(net, x):
    first = checkpoint(lambda x: F.dropout(net.a(x).tanh(), 0.2), x, use_reentrant=False)
    return first, checkpoint(lambda x: net.b(x).sin(), first, use_reentrant=False)


def written_after_a_break(net, x):
    first = net.a(x)
    torch._dynamo.graph_break()
    return first, net.b(F.silu(first, inplace=True)).sin()


def twins(forward):
    eager = Net(forward, **{name: nn.Linear(6, 6) for name in "abc"}).double()
    return optimize(copy.deepcopy(eager), backend="cpp", strict=True), eager


def loss_of(results):
    return sum((result * (n + 1)).cos().sum() for n, result in enumerate(results))


def usual(results):
    loss_of(results).backward()


def asked_for(results):
    return grad(loss_of(results), results)


def retained(results):
    results[0].retain_grad()
    loss_of(results[1:]).backward()
    return results[0].grad


def hooked(results):
    results[0].register_hook(lambda gradient: -gradient.clamp(-0.1, 0.1))
    usual(results)


def penalised(results):
    (slope,) = grad(loss_of(results), results[0], create_graph=True)
    (curvature,) = grad(slope.square().sum(), results[0], retain_graph=True)
    slope.square().sum().backward()
    return slope, curvature


def outcome(model, use, call=lambda model, x: model(x)):
    torch.manual_seed(1)
    model.zero_grad()
    x = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
    found = use(call(model, x))
    return found, x.grad, [p.grad for p in model.parameters()], torch.get_rng_state()


def reruns(model):
    return sum(graph.count(Route.RERUN) for graph in record_of(model).graphs)


COMPILED_THROUGHOUT = [
    chain,
    out_of_order,
    in_place,
    halves,
    custom_function,
    checkpointed,
    written_after_a_break,
]


@pytest.mark.parametrize("forward", [*COMPILED_THROUGHOUT, views, clipping_function])
def test_the_gradient_of_a_result_that_feeds_others(forward):
    ours, eager = twins(forward)
    for use in usual, usual, asked_for, usual, retained, usual, hooked, usual:
        assert_close(outcome(ours, use), outcome(eager, use), msg=f"{use.__name__}: ".__add__)
    assert (reruns(ours) == 0) == (forward in COMPILED_THROUGHOUT) and kernel_names(ours)
    assert_close(outcome(ours, penalised), outcome(eager, penalised))


def test_the_usual_pass_is_one_program():
    ours, _ = twins(chain)
    outcome(ours, lambda results: results[-1].backward())
    assert [program.direction for program in record_of(ours).programs_in_use] == ["forward", "backward"]


def test_a_hook_under_a_checkpoint_around_the_model():
    around = partial(checkpoint, use_reentrant=False)
    assert_close(*(outcome(model, hooked, around) for model in twins(chain)))


def test_results_that_are_tensor_subclasses():
    def forward(_, x):
        first = x.tanh()
        return first, (first * x).sin()

    def gradients(model, use):
        torch.manual_seed(0)
        x = TwoTensor(*(torch.randn(5, 6, dtype=torch.float64) for _ in "ab")).requires_grad_()
        tensors = [*(use(model(x)) or ()), x.grad]
        return [(tensor.a, tensor.b) for tensor in tensors if tensor is not None]

    ours, eager = twins(forward)
    for use in usual, lambda results: results[1].sum().backward(), hooked, asked_for, penalised:
        assert_close(gradients(ours, use), gradients(eager, use), msg=f"{use.__name__}: ".__add__)
    assert kernel_names(ours)


def test_an_input_that_is_a_view_made_without_gradients():
    def call(model, x):
        with torch.no_grad():
            view = x[:]
        return model(view)

    assert_close(*(outcome(model, hooked, call) for model in twins(chain)))


def test_second_derivatives_of_gradients_that_vmap_has_batched():
    def use(results):
        slopes = torch.vmap(lambda row: grad(results[1], results[0], row, create_graph=True)[0])(
            torch.randn(3, *results[1].shape, dtype=torch.float64)
        )
        slopes.square().sum().backward()

    assert_close(*(outcome(model, use) for model in twins(chain)))


def test_a_hook_that_a_later_pass_does_not_reach():
    def forward(net, x):
        first = net.a(x).tanh()
        second = net.b(first).sin()
        return first, second.square().sum(), net.c(second).square().sum()

    def gradients(model):
        def use(results):
            results[0].register_hook(torch.neg)
            results[1].backward()
            return grad(results[2], [*model.c.parameters()])

        return outcome(model, use)

    assert_close(*map(gradients, twins(forward)))


def test_a_hook_outlives_its_tensor():
    def use(results):
        results[0].register_hook(torch.neg)
        loss = results[-1]
        results.clear()
        loss.backward()

    assert_close(*(outcome(model, use, lambda model, x: list(model(x))) for model in twins(chain)))


def test_a_vectorised_jacobian_by_a_result():
    def use(results):
        rows = torch.eye(30, dtype=torch.float64).view(30, 5, 6)
        return grad(results[1], results[0], rows, is_grads_batched=True)

    assert_close(*(outcome(model, use) for model in twins(in_place)))


def test_results_that_share_memory_are_written_to():
    def use(results):
        results[0].mul_(2)
        results[1].add_(1)
        usual(results)

    ours, eager = twins(lambda net, x: (hidden := net.a(x), hidden[:, 0]))
    assert_close(outcome(ours, use), outcome(eager, use))


def heads(net, x):
    return net.a(x).tanh(), F.dropout(net.b(x).sin(), 0.5)


def test_independent_heads_with_an_update_between_their_passes():
    def in_turn(model):
        def use(results):
            results[0].sum().backward()
            torch.optim.SGD(model.a.parameters(), 0.1).step()
            results[1].sum().backward()
            with pytest.raises(RuntimeError, match="a second time"):
                results[1].sum().backward()

        return [outcome(model, use) for _ in range(3)]

    ours, eager = twins(heads)
    assert_close(in_turn(ours), in_turn(eager))
    assert not reruns(ours) and kernel_names(ours)


def heads_after_a_write(net, x):
    hidden = net.c(x).tanh() * 2
    torch._dynamo.graph_break()
    hidden.mul_(net.a.bias)
    return net.a(hidden).tanh(), net.b(x).sin()


def test_independent_heads_beside_a_write_to_an_input():
    def use(results):
        results[1].sum().backward()
        results[0].sum().backward()

    ours, eager = twins(heads_after_a_write)
    assert_close(*([outcome(model, use) for _ in range(3)] for model in (ours, eager)))
    assert not reruns(ours) and kernel_names(ours)


def test_heads_on_one_trunk_can_be_differentiated_only_where_it_is_not_needed():
    found = []
    for model in twins(lambda net, x: heads(net, net.c(x).exp())):
        first, second = model(torch.ones(5, 6, dtype=torch.float64))
        second.sum().backward()
        found.append(grad(first.sum(), model.a.weight, retain_graph=True))
        with pytest.raises(RuntimeError, match="a second time"):
            first.sum().backward()
    assert_close(*found)


def test_an_unused_head_beside_a_custom_function_gets_no_gradient():
    for model in twins(lambda net, x: (Clipped.apply(net.a(x)), net.b(x))):
        outcome(model, lambda results: results[0].sum().backward())
        assert model.b.weight.grad is None and model.a.weight.grad.any()


def test_a_loss_that_is_kept_holds_no_input():
    ours, _ = twins(lambda net, x: (net.a(x).square().sum(), net.b(x).tanh()))
    for _ in range(2):
        loss, unused = ours(x := torch.ones(5, 6, dtype=torch.float64))
        loss.backward()
        memory = weakref.ref(x.untyped_storage())
        del x, unused
    assert memory() is None


def clamped(gradient):
    return gradient.clamp(-0.05, 0.05)


def hooks_a_hidden_value(net, x):
    hidden = net.a(x).tanh()
    hidden.register_hook(clamped)
    first = net.b(hidden).tanh()
    return first, first.square().sum()


def hooks_a_result(net, x):
    first = net.a(x).tanh()
    first.register_hook(clamped)
    return first, net.b(first).sin()


@pytest.mark.parametrize("forward", [hooks_a_hidden_value, hooks_a_result])
def test_a_hook_that_forward_registers(forward):
    ours, eager = twins(forward)
    for use in usual, asked_for, retained, hooked, penalised:
        assert_close(outcome(ours, use), outcome(eager, use), msg=f"{use.__name__}: ".__add__)


def test_a_function_that_clips_is_not_given_its_gradient_in_parts():
    def forward(net, x):
        hidden = Clipped.apply(net.a(x))
        first = net.b(hidden)
        return first, first.sin() + hidden

    ours, eager = twins(forward)
    assert_close(outcome(ours, usual), outcome(eager, usual))
    with pytest.raises(RuntimeError, match="one at a time"):
        outcome(ours, hooked)


@pytest.mark.parametrize(
    "bend", [lambda g: (g * 2).to(torch.int8).to(g.dtype), lambda g: g * torch.rand(5, 6), lambda g: g + 1]
)
def test_what_is_not_linear(bend):
    def forward(net, x):
        (hidden := net.a(x)).register_hook(bend)
        return (first := hidden.tanh()), net.b(first) + hidden

    with pytest.raises(RuntimeError, match="one at a time"):
        outcome(twins(forward)[0], retained)


def test_a_kept_metric_holds_no_input():
    ours, _ = twins(lambda net, x: ((hidden := net.a(x).tanh()).square().sum(), net.b(hidden).mean()))
    for _ in range(2):
        loss, metric = ours(x := torch.ones(5, 6, dtype=torch.float64))
        loss.backward()
        memory = weakref.ref(x.untyped_storage())
        del x
    assert memory() is None and metric.grad_fn


@pytest.mark.parametrize("rows", [(5,), (5, 6, 7)], ids=["static", "varying"])
def test_a_pass_from_one_head_leaves_the_other_alone(rows):
    """It fires no hook there, frees nothing that came before it, and does not mind an update of its own."""

    def in_turn(model, count):
        torch.manual_seed(0)
        model.zero_grad()
        calls, encoder = [], nn.Linear(6, 6).double()
        hook = model.b.weight.register_hook(lambda gradient: calls.append(gradient.sum()))
        x = torch.randn(count, 6, dtype=torch.float64)
        first, second = model(x, encoder(x).tanh())
        first.sum().backward()
        found = [len(calls), encoder.weight.grad, model.b.weight.grad]
        torch.optim.Adam(model.a.parameters(), 0.1, fused=True).step()
        second.sum().backward()
        hook.remove()
        return found, calls, encoder.weight.grad, [p.grad for p in model.parameters()]

    ours, eager = twins(lambda net, x, code: (net.a(x).sin(), (net.b(code) + net.a(x).detach()).sin()))
    for count in rows:
        assert_close(in_turn(ours, count), in_turn(eager, count))
    assert not reruns(ours) and kernel_names(ours)


def test_twin_towers_are_differentiated_in_turn():
    def use(results):
        for result in results:
            result.sum().backward()

    ours, eager = twins(lambda net, x: (net.a(x).tanh(), net.a(x.flip(0)).sin()))
    assert_close(outcome(ours, use), outcome(eager, use))


def test_a_penalty_on_a_head_that_an_earlier_pass_left_whole():
    def use(results):
        results[0].sum().backward()
        return penalised(results[1:2] * 2)

    ours, eager = twins(heads)
    assert_close(outcome(ours, use), outcome(eager, use))


@pytest.mark.parametrize("write", [lambda x: x.div_(2), lambda x: x.detach().numpy()[:, 0].fill(-9)])
def test_logits_are_written_to_before_backward(write):
    def use(results):
        write(results[1])
        results[0].backward()

    ours, eager = twins(lambda net, x: (F.cross_entropy(logits := net.a(x), torch.arange(5)), logits))
    for each in usual, use:
        assert_close(outcome(ours, each), outcome(eager, each))
        assert bool(reruns(ours)) == (each is use)


@pytest.mark.parametrize("forward", [chain, lambda net, x: (net.a(x).tanh(),)])
def test_a_penalty_adds_to_the_gradient_that_a_result_retains(forward):
    def penalised_weights(model):
        def use(results):
            (slope,) = grad(loss := loss_of(results), model.a.weight, create_graph=True)
            results[0].retain_grad()
            (loss + slope.square().sum()).backward()
            return results[0].grad

        return outcome(model, use)

    assert_close(*map(penalised_weights, twins(forward)))


def test_a_hook_below_two_views_of_which_one_is_written_to():
    def forward(net, x):
        both = net.b(first := net.a(x).tanh())
        return first, both[:, :3], both[:, 3:]

    def use(results):
        results[2].clamp_(-0.3, 0.3)
        hooked(results)

    ours, eager = twins(forward)
    for each in usual, use:
        assert_close(outcome(ours, each), outcome(eager, each))


def test_a_parameter_with_a_static_address_serves_heads_in_turn_and_second_derivatives():
    def heads(x):
        return (x * first).sin().sum(), (x * second).exp().sum()

    def gradients(function):
        losses = function(x)
        (slope,) = torch.autograd.grad(function(x)[0], first, create_graph=True)
        return [*map(torch.autograd.grad, (*losses, slope.sum()), (first, second, first))]

    x, first, second = torch.randn(4), *(torch.nn.Parameter(torch.randn(4)) for _ in range(2))
    torch._dynamo.mark_static_address(first, guard=True)
    torch.testing.assert_close(gradients(optimize(heads, backend="cpp", strict=True)), gradients(heads))


def test_a_pass_has_let_go_of_the_inputs_before_the_engine_drops_its_callbacks():
    """On a GPU that happens on another thread, and so perhaps after the next forward has allocated."""
    layers = {name: nn.Sequential(nn.Linear(37, 5), nn.Tanh()) for name in "ab"}
    heads = Net(lambda net, x: (net.a(x).sum(), net.b(x.detach()).sum()), **layers)
    model, leaf, alive = optimize(heads, backend="cpp", strict=True), torch.randn(8, 37), []
    hidden = leaf.requires_grad_() * 2
    memory, loss = weakref.ref(hidden.untyped_storage()), sum(model(hidden))
    del hidden
    leaf.register_hook(lambda _: engine.after_this_pass(lambda: alive.append(memory() is not None)))
    loss.backward()
    assert alive == [False] and kernel_names(model)
