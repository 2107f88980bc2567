"""What Dynamo left to itself would recompile, pass over in silence, or take too long to refuse."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, assert_as_close_as_eager, block, check, kernel_names, launches, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report
from agspeed_oss._frontend import graph
from agspeed_oss._torch.dynamo import eager_layers
from agspeed_oss._torch.dynamo.graph_size import GraphSize

compiled = partial(optimize, backend="cpp", strict=True)


def annealed(use, dtype=torch.float32, steps=12):
    """Compares with eager while the float `t` changes. Returns the report."""
    eager = Net(lambda net, x: use(net.linear(x).tanh(), net.t), linear=nn.Linear(37, 37)).to(dtype)
    ours, x = compiled(copy.deepcopy(eager)), torch.randn(8, 37, dtype=dtype)
    exact = copy.deepcopy(eager).double()
    for step in range(steps):
        ours.t = eager.t = exact.t = 0.9 * 0.93**step
        assert_as_close_as_eager(run(ours, [x]), run(eager, [x]), run(exact, [x.double()]))
    assert kernel_names(ours)
    return report(ours).to_dict()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, t):
        context.t = t
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -context.t * gradient, None


recomputed = partial(checkpoint, use_reentrant=False)
USES = {
    "arithmetic": lambda x, t: (x / t).softmax(-1) * (1 - t) + t / (x + 2) - x.add(x.sin(), alpha=t),
    "powers": lambda x, t: (x + 2) ** t + t**x + x.sum() / max(t * t, 0.3) + x / math.sqrt(t),
    "bounds": lambda x, t: x.clamp(-t, t) + torch.clip(x, min=-1, max=t) + x.clone().clamp_min_(-t),
    "choices": lambda x, t: torch.where(x > t, x, t) + x.masked_fill(x < -t, t) + x.lerp(x.sin(), t),
    "fills": lambda x, t: x * torch.full_like(x, t) + x * torch.tensor(t) if t > 0 else x,
    "integers": lambda x, t: x * torch.full((37,), 9 * t, dtype=torch.int64),
    "checkpoint": lambda x, t: recomputed(lambda x: (x / t).clamp(max=2 * t), x),
    "checkpoints": lambda x, t: recomputed(torch.clamp_max, recomputed(lambda x: x / t, x), max(t * t, 0.3)),
    "function": Reversal.apply,
}


@pytest.mark.parametrize(
    ("use", "dtype"),
    [*((use, torch.float32) for use in USES), ("powers", torch.bfloat16), ("arithmetic", torch.float64)],
)
def test_a_changing_float_costs_one_more_graph(use, dtype):
    found = annealed(USES[use], dtype)
    assert len(found["graphs"]) == 2 and found["graph_breaks"] == []


FIXED_USES = {
    "slope": F.leaky_relu,
    "math": lambda x, t: x * math.exp(t),
    "remainder": lambda x, t: x * (t % 0.3),
    "list": lambda x, t: x * torch.tensor([t, 1.0]).sum(),
    "checkpoint": lambda x, t: recomputed(lambda x: F.leaky_relu(x, t), x),
}


@pytest.mark.parametrize("use", FIXED_USES)
def test_the_graph_breaks_where_a_changing_float_cannot_be_a_tensor(use):
    assert "float" in annealed(FIXED_USES[use], steps=16)["graph_breaks"][0]["reason"]


def test_a_checkpoint_may_return_a_changing_float():
    """Dynamo breaks the graph there, and leaves code on the stack that has no hash."""
    annealed(lambda x, t: torch.clamp_max(*recomputed(lambda x: (x * t, 2 * t), x)))


def test_a_stored_trace_is_not_used_for_another_value():
    def use(x, t):
        for _ in range(16):  # enough to be worth storing
            x = x.sin() * 1.25
        return F.leaky_relu(x * t, t)

    assert len(annealed(use, steps=4)["graphs"]) == 4
    assert len(annealed(torch.mul, steps=4)["graphs"]) == 2  # nor does another model's float stay fixed


def test_a_model_that_anneals_itself():
    def forward(net, x):
        net.t *= 0.9
        return x / net.t

    model, x = compiled(Net(forward, t=1.0)), torch.randn(8, 37, requires_grad=True)
    for step in range(1, 12):
        assert_close(model(x), x / 0.9**step)
    assert model.t == pytest.approx(0.9**11, rel=1e-12) and kernel_names(model)


def test_a_huge_graph_is_refused_before_its_trace_ends(monkeypatch):
    def forward(_, x):
        for _ in range(5000):
            x = x.sin()
        return x

    monkeypatch.setattr("agspeed_oss._frontend.backend.MOST_NODES", 50)
    monkeypatch.setattr(
        "agspeed_oss._frontend.backend.compile_graph", lambda *_: pytest.fail("it was traced to its end")
    )
    with pytest.raises(RuntimeError, match="the limit is 50"):
        compiled(Net(forward))(torch.randn(8))


def counting_up(count):
    turn = 0
    while turn < 3 * count:
        yield (turn := turn + 3)


TURNS = {
    "while": counting_up,
    "range": range,
    "list": lambda count: [None] * count,
    "enumerate": lambda count: enumerate(range(count)),
    "zip": lambda count: zip(range(1000), [None] * count, strict=False),
}


@pytest.mark.parametrize("turns", TURNS.values(), ids=TURNS)
def test_a_loop_that_will_pass_the_limit_is_refused_early_and_one_within_it_is_not(turns, monkeypatch):
    def looping(x, count):
        for _ in turns(count):
            x = x.sin().cos()
        return x

    monkeypatch.setattr("agspeed_oss._frontend.backend.MOST_NODES", 400)
    monkeypatch.setattr("agspeed_oss._frontend.backend.compile_graph", lambda _, module, *__: module.forward)
    with mock.patch.object(GraphSize, "add_node", autospec=True, side_effect=GraphSize.add_node) as counting:
        with pytest.raises(RuntimeError, match="the limit is 400"):
            optimize(looping, strict=True)(torch.randn(8), 300)
        assert counting.call_count <= 400 // 7
        with pytest.warns(UserWarning, match="captured no graph"):  # the stand-in above records none
            optimize(looping)(torch.randn(8), 195)
        assert counting.call_count > 2 * 195


def doubling(x):
    turn = 1
    while turn < 2**60:
        x, turn = x.sin().cos(), 2 * turn
    return x


def breaking(x):
    turn = 0
    while turn < 1000:
        x, turn = x.sin().cos(), turn + 1

        if turn == 30:
            break
    return x


def never_entered(x):
    window = []
    for _ in range(30):
        window.append(x := x.sin().cos())
        while len(window) > 1000:
            window.pop(0)
    return x


def negated(x):
    window = []
    for _ in range(30):
        window.append(x := x.sin().cos())
        while not len(window) <= 1000:
            window.pop(0)
    return x


def for_with_a_break(x):
    for turn in range(1000):
        x = x.sin().cos()
        if turn == 30:
            break
    return x


def for_with_a_return(x):
    for turn in range(1000):
        x = x.sin().cos()
        if turn == 30:
            return x


def halting(x):
    for turn in range(1000):
        x = x.sin().cos() if turn < 30 else x
    return x


def filtered(x):
    return [x.sin().cos() for turn in range(1000) if turn < 30]


def until_exhausted(x):
    items = iter(range(30))
    try:
        for _ in range(1000):
            x = x.sin() + next(items)
    except StopIteration:
        pass
    return x


def ending_early():
    for turn in range(1000):
        if turn == 30:
            return
        yield turn


def over_a_generator_that_returns(x):
    for _ in ending_early():
        x = x.sin().cos()
    return x


def states(x):
    for _ in range(1000):
        yield (x := x.sin().cos())


def from_a_generator_that_is_dropped(x):
    return [state for _, state in zip(range(30), states(x), strict=False)]


def shrinking(x):
    for turn in range(1000):
        for _ in range(12 - turn):
            x = x.sin()
    return x


def heavy_layers_first(x):
    for layer in [torch.sin] * 60 + [lambda x: x] * 500:
        x = layer(x)
    return x


UNSTEADY = [
    doubling,
    breaking,
    never_entered,
    negated,
    for_with_a_break,
    for_with_a_return,
    halting,
    filtered,
]
UNSTEADY += [until_exhausted, over_a_generator_that_returns, from_a_generator_that_is_dropped, shrinking]
UNSTEADY += [heavy_layers_first]


@pytest.mark.parametrize("function", UNSTEADY)
def test_a_loop_that_does_not_go_on_as_it_began_is_not_refused(function, monkeypatch):
    monkeypatch.setattr("agspeed_oss._frontend.backend.MOST_NODES", 200)
    monkeypatch.setattr("agspeed_oss._frontend.backend.compile_graph", lambda _, module, *__: module.forward)
    with pytest.warns(UserWarning, match="captured no graph"):
        optimize(function)(torch.randn(8))


def counting_down(x):
    left = 1000
    while left > 0:
        x, left = x.sin().cos(), left - 1
    return x


def layers_over_time(x):
    outputs = []
    for _ in range(1000):
        for layer in torch.sin, torch.cos:
            x = layer(x)
        outputs.append(x)
    return outputs


def time_in_each_layer(x):
    for layer in torch.sin, torch.cos:
        for _ in range(1000):
            x = layer(x)
    return x


def comprehension(x):
    return [x + turn for turn in range(1000)]


@pytest.mark.parametrize("function", [counting_down, layers_over_time, time_in_each_layer, comprehension])
def test_a_steady_loop_is_refused_early(function, monkeypatch):
    monkeypatch.setattr("agspeed_oss._frontend.backend.MOST_NODES", 400)
    with mock.patch.object(GraphSize, "add_node", autospec=True, side_effect=GraphSize.add_node) as counting:
        with pytest.raises(RuntimeError, match="the limit is 400"):
            optimize(function, strict=True)(torch.randn(8))
        assert counting.call_count <= 400 // 7


@pytest.mark.parametrize("call", [lambda f, x: f(x), recomputed], ids=["plain", "checkpointed"])
def test_a_nested_compile_region_is_like_any_other_block(call):
    def layer(net, x, scale=1.0):
        return x + scale * net.block(x)

    def forward(net, x):
        for _ in range(3):
            x = call(partial(net.layer, net, scale=0.5), x)
        return x

    x, region = torch.randn(4, 37), torch.compiler.nested_compile_region(layer)
    marked, plain = (check(Net(forward, block=block(16), layer=each), x) for each in (region, layer))
    assert launches(marked) == launches(plain) > (0, 0) and not marked["graph_breaks"]


def test_a_nested_compile_region_may_break_the_graph():
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin().cos() if x.sum() > 0 else x.cos().sin()

    assert check(lambda x: layer(layer(x.tanh())), torch.randn(4, 37))["kernels"]


def recurrent(kind):
    def forward(net, x):
        hidden, _ = net.recurrent(net.before(x).double())  # in which it stays outside the graph
        return net.after(hidden.to(x.dtype))

    return Net(forward, before=block(), recurrent=kind(37, 37).double(), after=block())


def test_the_layers_around_an_eager_recurrent_one_are_compiled():
    found = check(recurrent(nn.GRU), torch.randn(5, 4, 37), fallbacks=["GRU"])
    assert [graph["gradient_rules"] for graph in found["graphs"]] == [["gelu"], ["gelu"]]


def test_a_layer_that_dynamo_passes_over_is_compiled_alone():
    found = check(nn.Sequential(recurrent(nn.LSTM), nn.Softplus()), torch.randn(5, 4, 37), fallbacks=["LSTM"])
    assert any("aten.log1p" in kernel["ops"] for kernel in found["kernels"])


def test_it_is_reported_where_that_cannot_be_done(monkeypatch):
    monkeypatch.setitem(vars(eager_layers.COMPILED_ALONE), "obstacle", "torch has changed")
    model, x = nn.Sequential(recurrent(nn.LSTM), nn.Softplus()), torch.randn(5, 4, 37)
    with pytest.raises(RuntimeError, match="cannot compile Softplus"):
        compiled(copy.deepcopy(model))(x)
    with pytest.warns(UserWarning, match="Softplus runs eagerly"):
        optimize(model, backend="cpp")(x).sum().backward()
    assert "not compiled: LSTM, Softplus" in str(report(model)).splitlines()[0]


def test_the_headline_owns_up_to_graphs_that_were_not_timed(monkeypatch):
    answers = iter([True, False])
    monkeypatch.setattr(graph.Graph, "allows_dry_runs", lambda *_: next(answers))
    model = optimize(recurrent(nn.GRU), strict=True)
    for _ in range(3):
        model(torch.randn(5, 4, 37)).sum().backward()
    headline = str(report(model)).splitlines()[0]
    assert "the gain is unknown" in headline and "pay back" not in headline


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


def test_weights_that_are_masked_through_data_stay_in_one_graph():
    eager = nn.Sequential(Masked(6, 6), nn.Tanh(), Masked(6, 6))
    ours, x = compiled(copy.deepcopy(eager)), torch.randn(3, 6)
    for model in ours, eager:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad(), (model(x) * model(-x)).sum().backward(), optimizer.step()
    assert_close(ours.state_dict(), eager.state_dict())
    assert len((facts := report(ours).to_dict())["graphs"]) == 1 and facts["kernels"]


def test_an_assertion_on_an_integers_item_breaks_no_graph_and_fails_as_in_eager():
    # pytest rewrites the assertions of this file.
    exec(
        "def masked(x, lengths):\n"
        "    width = x.shape[1]\n"
        "    assert lengths.max().item() <= width, 'too long'\n"
        "    return x.sin() * (torch.arange(width) < lengths[:, None])",
        scope := {"torch": torch},
    )
    ours = optimize(scope["masked"], backend="cpp", strict=True)
    for width in 5, 6, 7:
        x, lengths = torch.randn(2, width, requires_grad=True), torch.tensor([3, width])
        assert_close(ours(x, lengths), scope["masked"](x, lengths))
    with pytest.raises(AssertionError, match="too long"):
        ours(x, lengths + 1)
    facts = report(ours).to_dict()
    assert facts["kernels"] and not facts["graph_breaks"]


def test_hooks_that_pile_up_break_the_graph_and_do_not_reach_the_recompile_limit():
    eager = Net(lambda net, x: net.second(net.first(x)), first=nn.Linear(37, 37), second=block())
    ours = compiled(copy.deepcopy(eager))
    for _ in range(12):
        for model in ours, eager:
            model.first.register_forward_hook(lambda _module, _inputs, output: output + 0.1)
        x = torch.randn(8, 37)
        assert_close(run(ours, [x]), run(eager, [x]), rtol=1e-4, atol=1e-4)
    facts = report(ours).to_dict()
    assert len(facts["graphs"]) <= 4 and facts["graphs"][-1]["gradient_rules"] == ["gelu"]
    assert any("again and again" in found["reason"] for found in facts["graph_breaks"])
