"""A checkpointed block with side effects is captured only if eager's recomputation would leave no trace."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from harness import Net, kernel_names
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report

SCALES = None
recomputed = partial(checkpoint, use_reentrant=False)


class State:
    default = None

    def __init__(self):
        self.value, self.count = None, 0


@contextlib.contextmanager
def holding(owner, name, value):
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def sets_a_context(state, layer, x):
    with holding(state, "value", {"scale": 2}):
        return layer(x * state.value["scale"])


def sets_it_twice(state, layer, x):
    with holding(state, "value", x.sin()):
        return sets_a_context(state, layer, x) * state.value


def hides_a_default(state, layer, x):
    with holding(state, "default", [3]):
        return layer(x) * state.default[0]


def sets_a_layers_attribute(_, layer, x):
    with holding(layer[1], "approximate", "tanh"):
        return layer(x)


def sets_a_global(_, layer, x):
    global SCALES
    earlier, SCALES = SCALES, [2]
    try:
        return layer(x) * SCALES[0]
    finally:
        SCALES = earlier


def counts(state, layer, x):
    state.count += 1
    return layer(x)


def keeps_its_input(state, layer, x):
    state.value = x.detach()
    return layer(x)


def changes_a_type(state, layer, x):
    state.count = False if type(state.count) is int else 0
    return layer(x)


def makes_an_attribute(state, layer, x):
    state.last = x.detach()
    return layer(x)


def trained(body, prepare, outer=None):
    """Returns the model, and what the user can see after each step."""

    def forward(net, x):
        with holding(state, "value", x.cos()) if outer else contextlib.nullcontext():
            for layer in net.layers:
                x = recomputed(body, state, layer, x)
        return net.head(x).tanh()

    torch.manual_seed(0)
    state, seen = State(), []
    layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(2))
    model = prepare(Net(forward, layers=layers, head=nn.Linear(4, 4)))
    for _ in range(3):
        (y := model(torch.randn(3, 4))).backward(torch.randn(3, 4))
        numbers = {name: value for name, value in vars(state).items() if value is not None}
        seen.append([y, [p.grad.clone() for p in model.parameters()], numbers, type(state.count) is int])
    return model, seen


def compared_with_eager(body, **how):
    model, found = trained(body, lambda model: optimize(model, backend="cpp", strict=True), **how)
    assert_close(found, trained(body, lambda model: model, **how)[1])
    assert kernel_names(model)
    return report(model).to_dict()


@pytest.mark.parametrize("outer", [False, True], ids=["alone", "inside another context"])
@pytest.mark.parametrize(
    "body", [sets_a_context, sets_it_twice, hides_a_default, sets_a_layers_attribute, sets_a_global]
)
def test_a_block_that_restores_what_it_assigns_is_captured(body, outer):
    facts = compared_with_eager(body, outer=outer)
    assert not facts["graph_breaks"] and not facts["fallbacks"]


@pytest.mark.parametrize("body", [counts, keeps_its_input, changes_a_type, makes_an_attribute])
def test_a_lasting_side_effect_happens_again_in_backward(body):
    assert compared_with_eager(body)["graph_breaks"]


def collecting(net, x, add):
    add(hidden := net.first(x).tanh())
    return net.second(hidden).sin()


def in_a_list(net, x):
    found = [x]
    for _ in range(2):
        x = recomputed(collecting, net, x, found.append)
    return x, tuple(found)


def for_a_later_block(net, x):
    found = []
    x = recomputed(collecting, net, x, found.append)
    return recomputed(lambda x: (x * found[0]).sin(), x)


def in_nested_blocks(net, x):
    found = []
    return recomputed(lambda x: recomputed(collecting, net, x.cos(), found.append).exp(), x), *found


def in_a_result(net, x):
    found = []
    return recomputed(collecting, net, x, found.append), found


def in_an_attribute(net, x):
    net.found = found = []
    return recomputed(collecting, net, x, found.append)


def across_a_break(net, x):
    found = []
    x = recomputed(collecting, net, x, found.append)
    torch._dynamo.graph_break()
    return x, found


def in_a_reentrant_block(net, x):
    found = []
    return checkpoint(collecting, net, x, found.append, use_reentrant=True) + found[0]


def over_an_item(net, x):
    def block(x):
        scales[0] += 1
        return net.first(x * scales[0]).sin()

    scales = [1]
    return recomputed(block, x)


def report_on(function):
    def history(prepare):
        torch.manual_seed(0)
        forward = lambda net, x: function(net, net.second(x))  # noqa: E731
        model, seen = prepare(Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), found=[])), []
        for _ in range(2):
            results = tree_leaves(result := model(torch.randn(3, 4)))
            torch.autograd.backward(results, [torch.randn(3, 4) for _ in results])
            seen.append([result, model.found, [p.grad.clone() for p in model.parameters()]])
        return model, seen

    model, found = history(partial(optimize, backend="cpp", strict=True))
    assert_close(found, history(lambda model: model)[1])
    return report(model).to_dict()


@pytest.mark.parametrize("function", [in_a_list, for_a_later_block])
def test_a_block_that_adds_to_a_collector_is_captured(function):
    facts = report_on(function)
    assert len(facts["graphs"]) == 1 and facts["kernels"] and not facts["graph_breaks"]


@pytest.mark.parametrize(
    "function",
    [in_a_result, in_an_attribute, across_a_break, in_a_reentrant_block, in_nested_blocks, over_an_item],
)
def test_a_container_that_could_show_the_recomputation_breaks_the_graph(function):
    assert report_on(function)["graph_breaks"]


def biased(net, x, bias=None):
    if bias is None:
        bias = torch.zeros(3, 4)
        bias.requires_grad = True
    return net.first(x + bias).sin(), bias


def hands_a_leaf_on(net, x):
    return recomputed(biased, net, *recomputed(biased, net, x))[0]


def makes_a_leaf_outside(net, x):
    return recomputed(biased, net, *biased(net, x))[0]


def returns_a_leaf(net, x):
    return recomputed(biased, net, x)


def returns_what_only_a_leaf_feeds(net, x):
    def block(x):
        return net.first(x), torch.ones(3, 4).requires_grad_().exp()

    return recomputed(block, x)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo breaks at `requires_grad`")
@pytest.mark.parametrize("function", [hands_a_leaf_on, makes_a_leaf_outside])
def test_a_leaf_that_nobody_can_see_is_captured(function):
    facts = report_on(function)
    assert len(facts["graphs"]) == 1 and facts["kernels"] and not facts["graph_breaks"]


@pytest.mark.parametrize("function", [returns_a_leaf, returns_what_only_a_leaf_feeds])
def test_a_leaf_that_the_caller_can_see_is_made_by_python(function):
    assert report_on(function)["graph_breaks"]


@pytest.mark.parametrize(
    "switch_on",
    [lambda x: x.requires_grad_(), lambda x: setattr(x, "requires_grad", True)],
    ids=["call", "set"],
)
def test_an_input_that_an_op_has_passed_through_gets_its_gradient(switch_on):
    def forward(net, x):
        switch_on(same := x.contiguous())
        return net.layer(same).tanh()

    eager, inputs = Net(forward, layer=nn.Linear(4, 4)), [torch.ones(3, 4), torch.ones(3, 4)]
    for model, x in zip(
        [optimize(copy.deepcopy(eager), backend="cpp", strict=True), eager], inputs, strict=True
    ):
        model(x).sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)
