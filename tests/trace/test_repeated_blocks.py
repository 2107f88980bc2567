"""A repeated block is differentiated once, and the graphs are those of a full trace."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from agspeed_oss import optimize
from agspeed_oss._compiler.lower import nest
from agspeed_oss._frontend.programs import Programs
from agspeed_oss._trace import tracing
from agspeed_oss._trace.blocks import inline, outline


@pytest.fixture(autouse=True)
def small_blocks_count_and_none_is_stored(monkeypatch):
    monkeypatch.setattr(outline, "WORTH_OUTLINING_FROM", 3)
    monkeypatch.setattr(tracing, "_key", lambda *_: None)


def residual(block, x):
    return x + block.second(F.gelu(block.first(x)))


def blocks(*functions):
    return nn.ModuleList(Net(each, first=nn.Linear(8, 16), second=nn.Linear(16, 8)) for each in functions)


def in_turn(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def stack(*functions, forward=in_turn):
    return Net(forward, blocks=blocks(*functions))


@contextlib.contextmanager
def counting():
    """Yields a function that says how many blocks the last trace has copied, and not traced."""
    copy_between, trace = inline._Copier.copy_between, tracing.trace_with_autograd
    with (
        mock.patch.object(inline._Copier, "copy_between", autospec=True, side_effect=copy_between) as copier,
        mock.patch.object(tracing, "trace_with_autograd") as tracer,
    ):
        tracer.side_effect = lambda *args, **kwargs: (copier.reset_mock(), trace(*args, **kwargs))[1]
        yield lambda: len({call.args[0]._call for call in copier.call_args_list})


def copied(model, *lengths):
    """Asserts eager's results, and returns the count of the last trace."""
    ours = optimize(copy.deepcopy(model.double()), backend="cpp", strict=True)
    with counting() as count:
        for length in lengths or [5]:
            inputs, sides = [torch.randn(4, length, 8).double()], []
            for side in ours, model:
                torch.manual_seed(1)
                sides.append((run(side, inputs), torch.get_rng_state()))
            assert_close(*sides)
        return count()


def spelled(module):
    """Sizes are left out, since each is computed wherever the tracer first needs it."""
    nodes = [node for node in module.graph.nodes if not isinstance(node.meta.get("val"), torch.SymInt)]
    numbers = {node: number for number, node in enumerate(nodes)}
    arguments = (torch.fx.map_arg(n.args, lambda x: numbers.get(x, str(x.meta.get("val")))) for n in nodes)
    targets = (node.target if node.op == "call_function" else node.op for node in nodes)
    return [*zip(targets, arguments, strict=True)]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_llama_gets_the_graphs_of_a_full_trace(checkpointed):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_hidden_layers=3, attention_dropout=0.1, use_cache=False)
    )
    if checkpointed:
        model.gradient_checkpointing_enable()
    ids, graphs = torch.randint(50, (2, 6)), []

    def note(programs):
        graphs.append([*map(spelled, (programs.forward_module, programs.backward_module))])
        raise KeyboardInterrupt

    with mock.patch.object(Programs, "compile_forward", note), counting() as count:
        with pytest.raises(KeyboardInterrupt):
            optimize(copy.deepcopy(model), strict=True)(input_ids=ids, labels=ids)
        assert count() == 2
        with mock.patch.object(tracing, "outline_repeats", return_value=0), pytest.raises(KeyboardInterrupt):
            optimize(copy.deepcopy(model), strict=True)(input_ids=ids, labels=ids)
    assert graphs[0] == graphs[1]


def test_each_block_has_its_own_weights_and_masks():
    assert copied(stack(*[lambda block, x: F.dropout(residual(block, x))] * 4)) == 3


def test_a_draw_that_nobody_reads_is_repeated():
    assert copied(stack(*[lambda block, x: (torch.rand(3), residual(block, x))[1]] * 3)) == 2


def test_sizes_may_vary():
    def by_length(block, x):
        return residual(block, x.flatten(0, 1)).view(x.shape) / x.shape[1]

    assert copied(stack(*[by_length] * 3), 5, 7, 9) == 2


def test_blocks_that_differ_in_a_constant_are_not_mistaken():
    def scaled(factor):
        return lambda block, x: residual(block, x) * factor

    assert copied(stack(*map(scaled, (2, 3, 2, 2.5, 3)))) == 2


def test_a_block_with_a_hook_is_not_mistaken():
    model = stack(*[residual] * 4)
    model.blocks[2].first.register_forward_hook(lambda _, __, y: -y)
    assert copied(model) == 2


def test_a_frozen_block_is_of_another_kind():
    model = stack(*[residual] * 5)
    model.blocks[1:3].requires_grad_(False)
    assert copied(model) == 3


def test_a_block_under_another_setting_is_of_another_kind():
    def forward(net, x):
        with torch.no_grad():
            fixed = net.blocks[1](net.blocks[0](x.detach()))
        return net.blocks[2](fixed) + net.blocks[3](fixed)

    assert copied(stack(*[residual] * 4, forward=forward)) == 2


def test_one_module_may_be_called_again_and_its_results_stay_apart():
    model = stack(residual, forward=lambda net, x: (net.blocks[0](x), net.blocks[0](x), net.blocks[0](x)))
    assert copied(model) == 2
    outputs = optimize(model, backend="cpp", strict=True)(torch.randn(4, 8).double())
    assert len({output.data_ptr() for output in outputs}) == 3


def test_a_gradient_may_come_in_another_layout():
    def forward(net, x):
        return sum(block(x).transpose(0, 1).flatten()[n::3].sum() for n, block in enumerate(net.blocks))

    assert copied(stack(*[lambda block, x: residual(block, x)[..., :4].tanh()] * 3, forward=forward)) == 2


def test_checkpoints_stay_apart():
    def forward(net, x):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    assert copied(stack(*[lambda block, x: F.dropout(residual(block, x))] * 3, forward=forward)) == 2


def test_a_hidden_state_can_be_differentiated_by():
    def forward(net, x):
        return (hidden := net.blocks[1](net.blocks[0](x))), net.blocks[2](hidden).sum()

    def slope(model):
        hidden, loss = model(torch.ones(4, 8, requires_grad=True))
        return torch.autograd.grad(loss, hidden)

    model = stack(*[residual] * 3, forward=forward)
    with counting() as count:
        assert_close(slope(optimize(copy.deepcopy(model), backend="cpp", strict=True)), slope(model))
        assert count() == 2


def through_data(block, x):
    block.first.bias.data.mul_(0.5)
    return residual(block, x)


def with_statistics(block, x):
    return F.batch_norm(residual(block, x), block.mean, block.variance, training=True)


def ignoring_a_weight(block, x):
    return x * block.second(block.first(x)).detach()


@pytest.mark.parametrize("function", [through_data, with_statistics, ignoring_a_weight])
def test_a_block_that_is_no_plain_function_is_traced_each_time(function):
    model = stack(*[function] * 3)
    for block in model.blocks:
        block.register_buffer("mean", torch.zeros(5))
        block.register_buffer("variance", torch.ones(5))
    assert copied(model) == 0


@pytest.mark.parametrize("written", [lambda _, y: y, lambda block, _: block.first.weight])
def test_backward_sees_a_later_write_through_data(written):
    def forward(net, x):
        for block in net.blocks:
            x = block(x)
            written(block, x).data.clamp_(-0.2, 0.2)
        return x * 2

    assert copied(stack(*[lambda block, x: residual(block, x).tanh()] * 3, forward=forward)) == 0


def test_a_result_that_is_only_looked_at_gives_no_gradient():
    def forward(net, x):
        return net.blocks[0](x).detach() * net.blocks[1](x)

    assert copied(stack(residual, residual, forward=forward)) == 0


def test_a_deeper_model_applies_no_more_lowering_rules():
    def kernels_made(depth):
        with mock.patch.object(nest, "canonical", wraps=nest.canonical) as made:
            copied(stack(*[residual] * depth))
        return made.call_count

    assert 0 < kernels_made(6) == kernels_made(3)
