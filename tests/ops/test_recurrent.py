"""nn.RNN, nn.GRU and nn.LSTM: captured whole, and run by our routine."""

import copy
import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import Net, check, check_calls, is_float, library_calls, run
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report
from agspeed_oss._ops.recurrent import layers
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._support.errors import FallbackWarning
from agspeed_oss._torch.compat.cpu_library import cpu_computes_natively

OURS = {"agspeed_graph.recurrence", "agspeed_graph.recurrence_backward"}
KINDS = {
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
    "gru": nn.GRU,
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=5),
}
SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def our_routine():
    def winner(times, stock=autotuner.winner):
        return "ours" if "ours" in times else stock(times)

    with mock.patch.object(autotuner, "winner", winner):
        yield


def assert_captured(found, graphs=1):
    assert library_calls(found) >= OURS
    assert len(found["graphs"]) == graphs


def states_for(layer, *batch):
    parts = layer.num_layers * (1 + layer.bidirectional)
    hidden = torch.randn(parts, *batch, layer.proj_size or layer.hidden_size)
    return (hidden, torch.randn(parts, *batch, layer.hidden_size)) if layer.mode == "LSTM" else hidden


@pytest.fixture(params=[False, True], ids=["split", "whole"])
def is_whole(request):
    with mock.patch.object(layers, "WHOLE_FROM", 0 if request.param else 1000):
        yield request.param


def with_our_op(layer):
    """A copy that runs our op's plain loop, with nothing compiled."""

    def forward(net, *args):
        with mock.patch.object(nn.modules.rnn, "_VF", SimpleNamespace(**ours)):
            return net.layer(*args)

    names = "rnn_tanh", "rnn_relu", "gru", "lstm"
    ours = {name: getattr(layers, f"{name.removeprefix('rnn_')}_layers") for name in names}
    return Net(forward, layer=copy.deepcopy(layer))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 5]])
def test_our_op_has_torchs_values_and_two_derivatives(kind, lengths, is_whole):
    layer = KINDS[kind](3, 6, num_layers=2, bidirectional=True, bias=lengths is None)
    x, states = torch.randn(5, 4, 3, requires_grad=True), states_for(layer, 4)

    def results(model, create_graph):
        sequences = pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x
        outputs = [y for y in tree_leaves(model(sequences, states)) if is_float(y)]
        loss, sources = sum(y.sin().sum() for y in outputs), [x, *model.parameters()]
        slopes = torch.autograd.grad(loss, sources, create_graph=create_graph)
        return outputs, slopes, create_graph and torch.autograd.grad(slopes[0].square().sum(), sources)

    with mock.patch.object(layers, "recurrence", wraps=layers.recurrence) as op:
        for create_graph in False, True:
            assert_close(results(with_our_op(layer), create_graph), results(layer, create_graph))
    assert {call.args[5] is not None for call in op.call_args_list} == {is_whole and kind != "projected"}


def test_stacked_and_bidirectional_from_given_states(is_whole):
    layer = (nn.LSTM if is_whole else nn.GRU)(7, 19, num_layers=2, bidirectional=True, batch_first=True)
    found = check(layer, torch.randn(8, 5, 7), states_for(layer, 8))
    assert_captured(found)
    assert (library_calls(found) == OURS) == is_whole


def test_unbatched_without_biases_and_with_only_the_last_state_used():
    model = Net(lambda net, x: net.layer(x)[1][-1], layer=nn.LSTM(7, 19, bias=False))
    assert_captured(check(model, torch.randn(6, 7)))


def test_dynamic_lengths_and_batches_share_a_graph():
    calls = [[torch.randn(steps, batch, 7)] for steps, batch in [(4, 3), (6, 5), (31, 14), (2, 2)]]
    assert_captured(check_calls(nn.GRU(7, 19), calls), graphs=2)


@pytest.mark.parametrize(("kind", "is_sorted"), [pytest.param("gru", True, marks=SLOW), ("projected", False)])
def test_packed_sequences(kind, is_sorted):
    def forward(net, x, lengths):
        outputs, states = net.layer(pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        return pad_packed_sequence(outputs)[0], states

    batches = [[5, 2, 4], [3, 7, 1, 7], [9, 1, 2, 3, 4, 5, 6, 8], [6, 6, 2, 5, 4]]
    batches = [sorted(lengths, reverse=True) if is_sorted else lengths for lengths in batches]
    calls = [(torch.randn(9, len(lengths), 7), torch.tensor(lengths)) for lengths in batches]
    model = Net(forward, layer=KINDS[kind](7, 19, bidirectional=True))
    assert_captured(check_calls(model, calls, fallbacks=None), graphs=2)


@pytest.mark.parametrize("kind", ["gru", *(pytest.param(kind, marks=SLOW) for kind in ("tanh", "lstm"))])
def test_autocast_gives_eagers_types(kind):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    # Without bf16 instructions, oneDNN's LSTM raises, in eager too.
    with torch.backends.mkldnn.flags(cpu_computes_natively(torch.bfloat16), allow_tf32=None):
        assert_captured(check(KINDS[kind](7, 19), torch.randn(5, 8, 7), context=autocast))


def test_dropout_falls_between_layers_and_a_checkpoint_repeats_it():
    layer = nn.RNN(64, 64, num_layers=2, nonlinearity="relu", bias=False, dropout=0.25)
    for name, weight in layer.named_parameters():  # so that it passes on what is not dropped
        weight.data = torch.eye(64) * ("_ih" in name)
    model = Net(lambda net, x: checkpoint(net.layer, x, use_reentrant=False)[0], layer=layer)
    model, x = optimize(model, backend="cpp", strict=True), torch.ones(8, 8, 64, requires_grad=True)
    (output := model(x)).sum().backward()
    assert_close(output.unique(), torch.tensor([0, 1 / 0.75]))
    assert abs((output == 0).float().mean() - 0.25) < 0.03
    assert_close(x.grad, output)
    assert_captured(report(model).to_dict())
    assert_close(model.eval()(x), x)


def test_dropout_is_kept_beside_a_transform():
    eager = Net(lambda net, x: torch.vmap(torch.sin)(net.layer(x)[0]), layer=nn.GRU(7, 19, 2, dropout=0.5))
    ours, x, outputs = optimize(copy.deepcopy(eager), backend="cpp"), torch.randn(3, 4, 7), []
    with pytest.warns(FallbackWarning, match="recurrent layer"):
        for model in ours, eager:
            torch.manual_seed(0)
            outputs.append(model(x))
    assert_close(*outputs)


def test_batch_sizes_that_do_not_fit_are_refused():
    model, data = optimize(nn.GRU(7, 19), backend="cpp", strict=True), torch.randn(7, 7)
    model(PackedSequence(data, torch.tensor([3, 2, 2])))
    for sizes in [3, 1, 3], [3, 3, 3]:
        with pytest.raises(RuntimeError) as expected:
            nn.GRU(7, 19)(PackedSequence(data, torch.tensor(sizes)))
        with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
            model(PackedSequence(data, torch.tensor(sizes)))
    with pytest.raises(RuntimeError, match="batch sizes"):  # eager drops the last row
        model(PackedSequence(data, torch.tensor([3, 2, 1])))


@pytest.mark.parametrize("routine", ["ours", "aten"])
def test_packed_steps_may_be_empty(routine, monkeypatch):
    monkeypatch.setattr(autotuner, "winner", lambda times: max(times, key=routine.__eq__))
    eager, data = nn.GRU(7, 19, bidirectional=True), torch.randn(7, 7)
    results = []
    for model in optimize(copy.deepcopy(eager), backend="cpp", strict=True), eager:
        outputs, last = model(PackedSequence(data, torch.tensor([3, 3, 1, 0, 0])))
        gradients = torch.autograd.grad(outputs.data.sin().sum() + last.cos().sum(), [*model.parameters()])
        results.append((outputs.data, last, gradients))
    assert_close(*results)


@pytest.mark.parametrize(
    "change", [nn.utils.parametrizations.weight_norm, pytest.param(nn.utils.spectral_norm, marks=SLOW)]
)
def test_a_weight_that_is_computed_in_each_step(change):
    def made():
        torch.manual_seed(0)
        return Net(lambda net, x: net.layer(x), layer=change(nn.GRU(7, 19), "weight_hh_l0"))

    eager, ours, x = made(), optimize(made(), backend="cpp"), torch.randn(5, 4, 7)
    for _ in range(4):
        assert_close(run(ours, [x]), run(eager, [x]), rtol=1e-4, atol=1e-4)
        for model in eager, ours:
            torch.optim.SGD(model.parameters(), 0.01).step()
    assert len(report(ours).to_dict()["graphs"]) <= 2  # the first step replaces the layer's list of weights
    assert library_calls(report(ours).to_dict()) >= OURS
