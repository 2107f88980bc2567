"""The values that replays give, with a fake CUDA graph. A loop must give the same bits without them."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fake_graphs import FakeCapturer
from harness import Net, assert_laid_out_as_in_eager, run
from torch import nn

from agspeed_oss import optimize, report
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._runtime.cuda_graphs import capturable, manager, validation


@pytest.fixture
def capturer(monkeypatch):
    capturer, timed = FakeCapturer(), validation.Validation.times
    monkeypatch.setattr(TARGETS["cpu"], "capturer", lambda _: capturer)
    monkeypatch.setattr(validation.Validation, "times", lambda self: timed(self) | {validation.REPLAY: 0.0})
    return capturer


@pytest.fixture(params=["copied", "lent"])
def results(request, monkeypatch):
    if request.param == "lent":
        monkeypatch.setattr(capturable, "LARGE_RESULT_BYTES", 0)
    return request.param


def compiled(model):
    return optimize(copy.deepcopy(model), backend="cpp", strict=True)


def replays_by_step(capturer, model, step, steps=10, optimized=compiled):
    """Runs `step(model, number)`, which returns what the user keeps, with replays and without."""

    def train():
        torch.manual_seed(1)
        ours, held, replays = optimized(model), [], []
        for number in range(steps):
            before = capturer.replays
            held.append(step(ours, number))
            replays.append(capturer.replays - before)
        gradients = [parameter.grad for parameter in ours.parameters()]
        return replays, (held, gradients, ours.state_dict(), torch.get_rng_state())

    with mock.patch.object(capturer, "obstacle", lambda: "this run is the reference"):
        replays, expected = train()
    assert not any(replays)
    torch.compiler.reset()
    replays, found = train()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return replays


def update(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.01)


def batch(rows=6):
    return torch.randn(rows, 8), torch.rand(8).expand(rows, 8)


def network():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 8)
    return Net(lambda net, x, scale: net.layers(x) * scale, layers=nn.Sequential(*layers))


def test_a_loop_with_every_awkward_habit(capturer, results):
    def step(model, number):
        held = []

        def forward():
            held.append(model(*batch()))
            return held[-1].square().mean()

        losses = [forward() for _ in range(1 + (number == 3))]
        if number % 3 == 0:
            model.zero_grad()
        if number == 4:
            losses[0].backward(retain_graph=True)
            losses.append(forward())
        for loss in losses:
            loss.backward()
        update(model)
        held += [parameter.grad for parameter in model.parameters()]
        if number == 5:
            weight = model.layers[0].weight
            held.append(weight.data)
            weight.data = weight.data * 2
        return held

    assert replays_by_step(capturer, network(), step, steps=28)[-3:] == [2, 2, 2]


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y.detach()[2:, 1]], ids=["whole", "view"])
def test_the_last_result_is_still_held_in_the_next_call(capturer, results, keep):
    def step(model, _number):
        model.zero_grad()
        y = model(*batch())
        y.square().mean().backward()
        update(model)
        last, model.last = getattr(model, "last", y), keep(y)
        return last.detach().clone()

    assert replays_by_step(capturer, network(), step)[3:] == [2] * 7
    assert (capturer.pools, capturer.captures) == (1, 4 if results == "lent" else 2)


def test_lent_results_are_written_where_the_user_finds_them(capturer, monkeypatch):
    monkeypatch.setattr(capturable, "LARGE_RESULT_BYTES", 0)
    model = compiled(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
    for _ in range(3):
        model.zero_grad()
        (y := model(torch.randn(6, 8))).sum().backward()
    for lent in (y, *(parameter.grad for parameter in model.parameters())):  # `.grad` has stolen its buffer
        assert any(lent.untyped_storage() is block for block in capturer.result_blocks)


def test_a_call_without_memory_for_its_large_results_runs_plainly(capturer, monkeypatch):
    monkeypatch.setattr(capturable, "LARGE_RESULT_BYTES", 0)
    exhausted = mock.patch.object(capturer, "_allocate", side_effect=torch.OutOfMemoryError)

    def step(model, number):
        model.zero_grad()
        with exhausted if number == 4 else contextlib.nullcontext():
            model(*batch()).square().mean().backward()
        update(model)

    replays = replays_by_step(capturer, network(), step)
    assert (replays[3:5], replays[-1], capturer.pools) == ([2, 0], 2, 2)


def test_a_loop_that_keeps_every_result_gets_copies(capturer, results):
    def step(model, _number):
        model.zero_grad()
        (y := model(*batch())).square().mean().backward()
        return y, model.layers[0].weight.grad[1:]

    assert replays_by_step(capturer, network(), step, steps=16)[-3:] == [2, 2, 2]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("every", [1, 3])
def test_gradients_accumulate_and_are_cleared_after_forward(capturer, results, every, set_to_none):
    def step(model, number):
        loss = model(*batch()).square().mean()
        if number % every == 0:
            model.zero_grad(set_to_none)
        loss.backward()
        update(model)
        return model.layers[0].weight.grad.clone()

    assert replays_by_step(capturer, network(), step, steps=14)[-6:] == [2] * 6
    assert capturer.pools == 1


@pytest.mark.parametrize("together", [True, False])
def test_two_forwards_before_backward(capturer, results, together):
    def step(model, _number):
        model.zero_grad()
        losses = [model(*batch()).square().mean() for _ in range(2)]
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        update(model)
        return losses

    assert replays_by_step(capturer, network(), step)[-3:] == [4, 4, 4]
    assert capturer.pools == 2


def test_a_graph_that_is_retained_once_or_always(capturer, results):
    def retaining(steps):
        def step(model, number):
            model.zero_grad()
            loss = model(*batch()).square().mean()
            loss.backward(retain_graph=number in steps)
            if number == 3:
                (2 * loss).backward()
            update(model)
            return loss.detach(), model.layers[0].weight.grad.clone()

        return step

    assert replays_by_step(capturer, network(), retaining({3}), steps=6)[2:] == [2, 2, 2, 2]
    replays = replays_by_step(capturer, network(), retaining(range(6)), steps=6)[2:]
    assert replays == [2, 2 if results == "lent" else 3, 2, 2]


def test_a_saved_tensor_that_the_user_takes_is_left_alone(capturer):
    def step(model, number):
        y = model(*batch())
        taken = y.grad_fn.saved_tensors if number == 3 else ()
        y.sum().backward()
        return [tensor.detach() for tensor in taken if not isinstance(tensor, nn.Parameter)]

    assert replays_by_step(capturer, network(), step)[2:4] == [2, 1]


def test_an_unused_head_holds_no_pool_up(capturer, results):
    def forward(net, x):
        hidden = net.layers(x)
        return hidden, net.head(hidden[:1].exp()).tanh().sum()

    def step(model, _number):
        model.zero_grad()
        model.last = model(torch.randn(64, 8))
        model.last[0].square().mean().backward()
        return model.last[1].detach().clone()

    layers = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    assert replays_by_step(capturer, Net(forward, layers=layers, head=nn.Linear(8, 8)), step)[-4:] == [2] * 4
    assert capturer.pools == 1


def test_lengths_in_turn_share_one_pool(capturer, results):
    def step(model, number):
        model.zero_grad()
        model.last = model(*batch(4 + number % 3))
        model.last.square().mean().backward()
        update(model)
        return model.last.detach().clone()

    assert replays_by_step(capturer, network(), step, steps=20)[-6:] == [2] * 6
    assert capturer.pools == 1


@pytest.mark.parametrize("activation", [nn.GELU, nn.Identity])
def test_blocks_that_share_a_graph(capturer, results, activation):
    def forward(net, x):
        for block in net.blocks:
            x = net.apply_block(block, x)
        return x

    def optimized(model):
        model = copy.deepcopy(model)
        model.apply_block = optimize(lambda block, x: x + block(x), backend="cpp", strict=True)
        return model

    def step(model, _number):
        model.zero_grad()
        (loss := model(torch.randn(6, 8, requires_grad=True)).square().mean()).backward()
        update(model)
        return loss.detach()

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), activation()) for _ in range(3))
    assert replays_by_step(capturer, Net(forward, blocks=blocks), step, optimized=optimized)[-4:] == [6] * 4


def test_loans_outlive_their_graphs(capturer, results):
    def step(model, number):
        loss = model(*batch()).square().mean()
        if number == 3:
            manager.release_all()
            gc.collect()
        loss.backward()
        return loss

    assert replays_by_step(capturer, network(), step)[2:4] == [2, 1]


def test_the_hosts_part_runs_once_in_every_call(capturer, results, monkeypatch):
    """Here the host is wherever fp64 lies."""
    is_fp64 = lambda variable, _device: str(getattr(variable, "dtype", None)) == "f64"  # noqa: E731
    monkeypatch.setattr(capturable, "_is_elsewhere", is_fp64)

    def forward(net, x):
        net.count.add_(1)
        mixer = (net.count * torch.ones(8, 8, dtype=torch.float64).tril()).cos().float()
        return net.linear(x).sin() @ mixer

    def step(model, _number):
        (loss := model(torch.randn(6, 8)).square().mean()).backward()
        return loss

    model = Net(forward, linear=nn.Linear(8, 8), count=nn.Buffer(torch.zeros((), dtype=torch.float64)))
    with mock.patch.object(
        capturable.Capturable, "run_prologue", autospec=True, side_effect=capturable.Capturable.run_prologue
    ) as spy:
        assert replays_by_step(capturer, model, step, steps=5)[2:] == [2, 2, 2]
    assert any(call.args[0]._on_the_host for call in spy.call_args_list)


def test_a_whole_step_loses_no_update(capturer, results):
    def optimized(model):
        model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def whole_step(x, scale):
            optimizer.zero_grad()
            (y := model(x, scale)).square().mean().backward()
            optimizer.step()
            return y.detach()

        model.step = optimize(whole_step, backend="cpp", strict=True)
        return model

    def step(model, _number):
        last, model.last = getattr(model, "last", None), model.step(*batch())
        return last is not None and last.clone()

    assert replays_by_step(capturer, network(), step, optimized=optimized)[-3:] == [1, 1, 1]


def test_outputs_alias_and_inputs_are_written_as_in_eager(capturer, results):
    def forward(net, x, total):
        y = net.linear(x).sin()
        total.add_(y.detach().sum())
        return y[1:], y.t(), x[2], F.relu(y)

    eager = Net(forward, linear=nn.Linear(8, 8))
    ours = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    for _ in range(4):
        before, x, totals = capturer.replays, torch.randn(6, 8), (torch.ones(()), torch.ones(()))
        found, expected = (
            run(Net(lambda net, x, t=total: net.model(x, t), model=model), [x])
            for model, total in zip((ours, eager), totals, strict=True)
        )
        torch.testing.assert_close((found, totals[0]), (expected, totals[1]))
        assert_laid_out_as_in_eager(found, expected)
    assert capturer.replays == before + 2


def test_a_weight_that_changes_before_backward_is_still_noticed(capturer):
    model = optimize(network(), backend="cpp", strict=True)
    for _ in range(2):
        model(torch.randn(6, 8), torch.rand(8)).sum().backward()
    before, loss = capturer.replays, model(torch.randn(6, 8), torch.rand(8)).sum()
    assert capturer.replays == before + 1
    model.layers[-1].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_replay_that_differs_spoils_no_step(capturer):
    eager = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    ours = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    capturer.tamper = lambda outputs: next(filter(torch.is_tensor, outputs)).mul_(1.001)
    with mock.patch.object(manager.log, "warning") as warning:
        for x in torch.randn(4, 6, 8):
            torch.testing.assert_close(run(ours, [x]), run(eager, [x]))
    assert (warning.call_count, capturer.replays) == (1, 2)
    assert report(ours).to_dict()["graphs"][0]["not_replayed_because"] == "a replay differed from a plain run"


def test_sums_in_another_order_raise_no_alarm_under_autocast(capturer):
    """cuDNN may add in any order, so a weight's fp32 gradient may hold the next bf16 value."""

    def reorder(outputs):
        for gradient in outputs:
            if torch.is_tensor(gradient) and gradient.dtype is torch.float32 and gradient.shape == (16, 8):
                gradient[0, :2] = (gradient[0, :2].bfloat16().view(torch.int16) + 1).view(torch.bfloat16)
                reordered.append(gradient.shape)

    capturer.tamper, reordered = reorder, []
    model = compiled(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(6, 8)).sum()
        loss.backward()
    assert reordered and report(model).to_dict()["graphs"][0]["replayed"]
