"""Dynamo traces a repeated block once, and no block is taken for another that would have traced otherwise."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, run
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

from agspeed_oss import optimize
from agspeed_oss._frontend import entry
from agspeed_oss._frontend.graph import Graph
from agspeed_oss._torch.dynamo.repeats import calls, template
from agspeed_oss._trace import tracing

pytestmark = pytest.mark.skipif(not calls.CAPTURED_ONCE.is_needed, reason="this torch traces every block")

OUTSIDE = {}


@pytest.fixture(autouse=True)
def small_blocks_count_and_none_is_stored(monkeypatch):
    monkeypatch.setattr(calls, "WORTH_REPEATING_FROM", 3)
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 10**9)
    OUTSIDE.clear()


@pytest.fixture
def repeats():
    """It is called once for each block that was not traced."""
    with mock.patch.object(template, "copy_call", wraps=template.copy_call) as spy:
        yield spy


def plain(block, x):
    return x + block.activation(block.linear(x)) * block.scale


def in_turn(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def stack(function=plain, forward=in_turn):
    """The first block reads the model's input, so it is the second that the three later ones repeat."""
    torch.manual_seed(0)
    blocks = (
        Net(function, linear=nn.Linear(8, 8), activation=torch.Tensor.tanh, scale=0.5, number=n)
        for n in range(5)
    )
    return Net(forward, blocks=nn.ModuleList(blocks)).double()


@contextlib.contextmanager
def captured_only():
    """These tests are about Dynamo's graph and guards, so each call runs the graph as it was captured."""
    with (
        mock.patch.object(Graph, "compile_forward", return_value=False),
        mock.patch.object(entry, "_is_eager_for_good", return_value=False),
    ):
        yield


def assert_like_eager(new, *changes):
    """Compares a first call, and one more after each change to the model."""
    x, sides = torch.randn(4, 8).double(), []
    for prepare in (lambda model: model), (lambda model: optimize(model, backend="cpp", strict=True)):
        OUTSIDE.clear()
        model, results = prepare(new()), []
        for change in (lambda _: None, *changes):
            change(model)
            with captured_only():
                results.append(run(model, [x]))
        sides.append(results)
    assert_close(*sides)


def graph_and_guards(model, ids):
    found = []

    def note(graph, _inputs):
        nodes = {node: number for number, node in enumerate(graph.module.graph.nodes)}
        arguments = (torch.fx.map_arg((node.args, node.kwargs), nodes.get) for node in nodes)
        targets = (node.op if node.op == "get_attr" else str(node.target) for node in nodes)
        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
        own = {(guard.name, guard.create_fn_name()) for guard in guards if "layers" in guard.name}
        found.extend([[*zip(targets, arguments, strict=True)], own])
        raise KeyboardInterrupt

    with mock.patch.object(Graph, "trace", note), pytest.raises(KeyboardInterrupt):
        optimize(copy.deepcopy(model), strict=True)(input_ids=ids, labels=ids)
    return found


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_llama_gets_the_graph_of_a_full_trace_and_all_its_guards(checkpointed, repeats, monkeypatch):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False))
    if checkpointed:
        model.gradient_checkpointing_enable()
    graph, guards = graph_and_guards(model, ids := torch.randint(50, (2, 6)))
    layers = [call.args[1].module.value for call in repeats.call_args_list]
    assert sum(type(layer) is type(model.model.layers[0]) for layer in layers) >= 2
    monkeypatch.setattr(calls, "TEMPLATES_OF_A_KIND", 0)
    full_graph, all_guards = graph_and_guards(model, ids)
    assert graph == full_graph
    assert not all_guards - guards


def test_twins_train_like_eager_at_any_size(repeats):
    eager = stack(lambda block, x: F.dropout(plain(block, x.flatten(0, 1))).view(x.shape) / x.shape[1])
    ours = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    for length in 5, 7, 9:
        x = torch.randn(4, length, 8).double()
        assert_close(*((torch.manual_seed(length), run(side, [x]))[1] for side in (ours, eager)))
    assert repeats.call_count == 2 * 3


CHANGES = {
    "a number": lambda block: setattr(block, "scale", 2.0),
    "a function": lambda block: setattr(block, "function", lambda block, x: -plain(block, x)),
    "a method of tensors": lambda block: setattr(block, "activation", torch.Tensor.sin),
    "a layer": lambda block: setattr(block, "linear", nn.LayerNorm(8).double()),
    "no bias": lambda block: setattr(block.linear, "bias", None),
    "a frozen weight": lambda block: block.linear.weight.requires_grad_(False),
    "a hook": lambda block: block.linear.register_forward_hook(lambda _, __, y: -y),
    "a forward of its own": lambda block: setattr(block.linear, "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_block_that_differs_is_traced_at_once_or_later(change, repeats):
    def differing():
        change((model := stack()).blocks[3])
        return model

    assert_like_eager(differing)
    assert repeats.call_count == 2
    assert_like_eager(stack, lambda model: change(model.blocks[3]))
    assert repeats.call_count >= 2 + 3


def test_a_float_that_keeps_changing_stays_each_blocks_own():
    def anneal(model):
        for block in model.blocks:
            block.scale = 0.25

    assert_like_eager(stack, anneal, lambda model: setattr(model.blocks[3], "scale", 2.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.t_().t() / y.shape[0],
        lambda y: y.unsqueeze_(0)[0],
        lambda y: y * (1 if y._base is None else 2),
    ],
    ids=["transposed", "unsqueezed", "asked for its base"],
)
def test_a_result_is_as_the_block_returns_it(use):
    def forward(net, x):
        for block in net.blocks:
            x = use(block(x)) * 1
        return x

    assert_like_eager(lambda: stack(forward=forward))


def test_a_block_may_know_another_through_a_closure():
    def new():
        model = stack(lambda block, x: plain(block, x) * (2 if block is last else 1))
        last = model.blocks[-1]
        return model

    assert_like_eager(new)


def test_a_number_that_is_read_tells_blocks_apart(repeats):
    assert_like_eager(lambda: stack(lambda block, x: plain(block, x) * (block.number % 2 + 1)))
    assert not repeats.called


def test_weights_may_be_shared_or_become_so(repeats):
    def share(model):
        model.blocks[3].linear.weight = model.blocks[1].linear.weight
        return model

    def part(model):
        model.blocks[3].linear.weight = nn.Parameter(torch.eye(8).double())

    assert_like_eager(lambda: share(stack()), part)
    assert_like_eager(stack, share)
    assert repeats.called


@pytest.mark.parametrize("position", [1, 3])
@pytest.mark.parametrize(
    ("expose", "use"),
    [
        (lambda model, n: model.blocks[n].linear.weight, lambda block, found: found.sum()),
        (lambda model, n: model.blocks[n], lambda block, found: 2 if block is found else 3),
        (lambda model, n: [model.blocks[n]], lambda block, found: 2 if block is found[0] else 3),
        (lambda model, n: (model, n), lambda block, found: found[0].blocks[found[1]].linear.bias),
    ],
    ids=["a weight", "a block", "a list of it", "the model"],
)
def test_a_block_may_reach_another_by_a_global(expose, use, position):
    def new():
        model = stack(lambda block, x: plain(block, x) * use(block, OUTSIDE["found"]))
        OUTSIDE["found"] = expose(model, position)
        return model

    assert_like_eager(new)


def assigning_to_one(net, x):
    net.blocks[3].scale = 4.0
    return in_turn(net, x)


def counting_on_a_shared_object(net, x):
    for number, block in enumerate(net.blocks):
        net.shared.factor = number // 3 + 1
        x = block(x)
    return x


def filling_a_new_list(net, x):
    net.shared.factors = factors = [1]
    for number, block in enumerate(net.blocks):
        if number == 3:
            factors.append(2)
        x = block(x)
    return x


@pytest.mark.parametrize("forward", [assigning_to_one, counting_on_a_shared_object, filling_a_new_list])
def test_the_frames_own_side_effects_reach_the_blocks(forward):
    def new():
        model = stack(
            lambda block, x: plain(block, x) * block.shared.factor * sum(block.shared.factors), forward
        )
        shared = Net(None, factor=1, factors=[1])
        for owner in model, *model.blocks:
            owner.shared = shared
        return model

    assert_like_eager(new)


def keeping(block, x):
    block.kept = y = plain(block, x)
    return y * 2


def collecting(block, x):
    OUTSIDE.setdefault("all", []).append(y := plain(block, x))
    return y * len(OUTSIDE["all"])


def writing(block, x):
    y = plain(block, x)
    block.linear.bias.data.mul_(0.5)
    return y


@pytest.mark.parametrize("function", [keeping, collecting, writing])
def test_a_blocks_side_effects_happen_for_each(function):
    def forward(net, x):
        return in_turn(net, x), [getattr(block, "kept", block.linear.bias) * 1 for block in net.blocks]

    assert_like_eager(lambda: stack(function, forward))
