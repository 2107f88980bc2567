"""The values that replays give. A fake CUDA graph runs a program on the addresses it saw."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, assert_laid_out_as_in_eager, run
from torch import nn

from agspeed_oss import optimize
from agspeed_oss._compiler.target import TARGETS, GraphCapturer
from agspeed_oss._runtime import Executable
from agspeed_oss._runtime.cuda_graphs import manager, validation


def address_of(value):
    """A tensor that does not own its memory."""
    if not torch.is_tensor(value):
        return value
    storage = value.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), value.device, storage.nbytes()
    )
    return value.new_empty(0).set_(unowned, value.storage_offset(), value.shape, value.stride())


class DeviceGraph:
    def __init__(self, capturer, function):
        def spy(executable, inputs, run=Executable.run):
            self.executable, self.inputs = executable, [*map(address_of, inputs)]
            return run(executable, inputs)

        with mock.patch.object(Executable, "run", spy):
            self.results = function()
        self.capturer, self.outputs = capturer, [*map(address_of, self.results)]

    def replay(self):
        self.capturer.cuda_graphs += 1
        for output, result in zip(self.outputs, self.executable.run(list(self.inputs)), strict=True):
            if torch.is_tensor(output) and output.data_ptr() != result.data_ptr():
                output.untyped_storage().copy_(result.untyped_storage())
        self.capturer.tamper(self.outputs)


class FakeCapturer(GraphCapturer):
    cuda_graphs = 0

    def tamper(self, outputs):
        pass

    def capture_state(self):
        return ()

    def may_capture(self):
        return True

    def capture(self, function, beside=None):
        device_graph = DeviceGraph(self, function)
        return device_graph, vars(device_graph).pop("results")


@pytest.fixture
def capturer(monkeypatch, tmp_path):
    capturer, timed = FakeCapturer(), validation.Validation.times
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(TARGETS["cpu"], "capturer", lambda _: capturer)
    monkeypatch.setattr(validation.Validation, "times", lambda self: timed(self) | {validation.REPLAY: 0.0})
    return capturer


def network():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 8)
    return Net(lambda net, x, scale: net.layers(x) * scale, layers=nn.Sequential(*layers))


def train(model):
    """Everything that a user could hold on to, from a loop with every awkward habit."""
    torch.manual_seed(1)
    optimizer, held = torch.optim.SGD(model.parameters(), lr=0.01), []

    def forward():
        held.append(model(torch.randn(6, 8), torch.rand(8).expand(6, 8)))
        return held[-1].square().mean()

    for number in range(16):
        losses = [forward() for _ in range(1 + (number == 3))]
        if number % 3 == 0:
            optimizer.zero_grad()
        if number == 4:
            losses[0].backward(retain_graph=True)
            losses.append(forward())
        for loss in losses:
            loss.backward()
        optimizer.step()
        held += [parameter.grad for parameter in model.parameters()]
        if number == 5:
            weight = model.layers[0].weight
            held.append(weight.data)
            weight.data = weight.data * 2
    return held, model.state_dict(), torch.get_rng_state()


def test_training_gives_the_bits_that_it_gives_without_replays(capturer):
    model = network()
    with mock.patch.object(capturer, "may_capture", lambda: False):
        expected = train(optimize(copy.deepcopy(model), backend="cpp", strict=True))
    assert capturer.cuda_graphs == 0
    found = train(model := optimize(model, backend="cpp", strict=True))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    before = capturer.cuda_graphs
    model(torch.randn(6, 8), torch.rand(8).expand(6, 8)).sum().backward()
    assert capturer.cuda_graphs == before + 2


def test_outputs_alias_and_inputs_are_written_as_in_eager(capturer):
    def forward(net, x, total):
        y = net.linear(x).sin()
        total.add_(y.detach().sum())
        return y[1:], y.t(), x[2], F.relu(y)

    eager = Net(forward, linear=nn.Linear(8, 8))
    ours = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    for _ in range(4):
        before, x, totals = capturer.cuda_graphs, torch.randn(6, 8), (torch.ones(()), torch.ones(()))
        found, expected = (
            run(Net(lambda net, x, t=total: net.model(x, t), model=model), [x])
            for model, total in zip((ours, eager), totals, strict=True)
        )
        torch.testing.assert_close((found, totals[0]), (expected, totals[1]))
        assert_laid_out_as_in_eager(found, expected)
    assert capturer.cuda_graphs == before + 2


def test_a_weight_that_changes_before_backward_is_still_noticed(capturer):
    model = optimize(network(), backend="cpp", strict=True)
    for _ in range(2):
        model(torch.randn(6, 8), torch.rand(8)).sum().backward()
    before, loss = capturer.cuda_graphs, model(torch.randn(6, 8), torch.rand(8)).sum()
    assert capturer.cuda_graphs == before + 1
    model.layers[-1].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_replay_that_differs_spoils_no_step(capturer):
    eager = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    ours = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    capturer.tamper = lambda outputs: outputs[0].mul_(1.001)
    with mock.patch.object(manager.log, "warning") as warning:
        for x in torch.randn(4, 6, 8):
            torch.testing.assert_close(run(ours, [x]), run(eager, [x]))
    assert warning.call_count == capturer.cuda_graphs == 1
