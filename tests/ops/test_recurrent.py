"""nn.RNN, nn.GRU and nn.LSTM: captured whole, and run by our routine."""

from functools import partial
from unittest import mock

import pytest
import torch
from harness import Net, check, check_calls, library_calls, run
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report
from agspeed_oss._ops.recurrent import layers
from agspeed_oss._runtime import tuner

OURS = {"agspeed_graph.recurrence", "agspeed_graph.recurrence_backward"}
KINDS = {
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
    "gru": nn.GRU,
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=5),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def our_routine():
    def winner(times, stock=tuner.winner):
        return "ours" if "ours, sharing each step" in times or [*times][0] == "ours" else stock(times)

    with mock.patch.object(tuner, "winner", winner):
        yield


def assert_captured(found, graphs=1):
    assert library_calls(found) >= OURS
    assert len(found["graphs"]) == graphs


def states_for(layer, *batch):
    parts = layer.num_layers * (1 + layer.bidirectional)
    hidden = torch.randn(parts, *batch, layer.proj_size or layer.hidden_size)
    return (hidden, torch.randn(parts, *batch, layer.hidden_size)) if layer.mode == "LSTM" else hidden


@pytest.mark.parametrize("kind", KINDS)
def test_stacked_and_bidirectional_from_given_states(kind):
    layer = KINDS[kind](7, 19, num_layers=2, bidirectional=True, batch_first=True)
    assert_captured(check(layer, torch.randn(8, 5, 7), states_for(layer, 8)))


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_unbatched_without_biases_and_with_only_the_last_state_used(kind):
    model = Net(lambda net, x: net.layer(x)[1][-1], layer=KINDS[kind](7, 19, bias=False))
    assert_captured(check(model, torch.randn(6, 7)))


def test_lengths_and_batches_that_vary_share_a_graph():
    calls = [[torch.randn(steps, batch, 7)] for steps, batch in [(4, 3), (6, 5), (31, 14), (2, 2)]]
    assert_captured(check_calls(nn.GRU(7, 19), calls), graphs=2)


@pytest.mark.parametrize(("kind", "is_sorted"), [("gru", True), ("projected", False)])
def test_packed_sequences(kind, is_sorted):
    def forward(net, x, lengths):
        outputs, states = net.layer(pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        return pad_packed_sequence(outputs)[0], states

    batches = [[5, 2, 4], [3, 7, 1, 7], [9, 1, 2, 3, 4, 5, 6, 8], [6, 6, 2, 5, 4]]
    batches = [sorted(lengths, reverse=True) if is_sorted else lengths for lengths in batches]
    calls = [(torch.randn(9, len(lengths), 7), torch.tensor(lengths)) for lengths in batches]
    model = Net(forward, layer=KINDS[kind](7, 19, bidirectional=True))
    assert_captured(check_calls(model, calls, fallbacks=None), graphs=2)


@pytest.mark.parametrize("kind", ["tanh", "gru", "projected"])
def test_autocast_gives_eagers_types(kind):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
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


@pytest.mark.parametrize("kind", ["gru", "projected"])
def test_the_gradient_can_be_differentiated_again(kind):
    layer, x = KINDS[kind](3, 6, num_layers=2), torch.randn(4, 2, 3, requires_grad=True)
    arguments = x, states_for(layer, 2), [*layer.parameters()], True, 2, 0.0, True, False, False

    def penalised(function):
        (slope,) = torch.autograd.grad(function(*arguments)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    ours, torchs = (layers.gru_layers, torch.gru) if kind == "gru" else (layers.lstm_layers, torch.lstm)
    assert_close(penalised(ours), penalised(torchs))


@pytest.mark.parametrize("change", [nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_is_computed_in_each_step(change):
    def made():
        torch.manual_seed(0)
        return Net(lambda net, x: net.layer(x), layer=change(nn.GRU(7, 19), "weight_hh_l0"))

    eager, ours, x = made(), optimize(made(), backend="cpp"), torch.randn(5, 4, 7)
    for _ in range(3):
        assert_close(run(ours, [x]), run(eager, [x]), rtol=1e-4, atol=1e-4)
        for model in eager, ours:
            torch.optim.SGD(model.parameters(), 0.01).step()
