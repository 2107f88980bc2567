"""An error at run time meets the user's handlers, and leaves the state that eager leaves."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from harness import compiled_calls
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_flatten_with_path
from training import assert_same, labelled, network, train, train_as_one_program, visible

import agspeed_oss
from agspeed_oss._runtime import Executable
from agspeed_oss._support.routes import Reason

BAD_CALLS = (4, 9)  # before and after a program has settled


def batch(call):
    x, y = labelled(call)
    return x, y + 3 * (call in BAD_CALLS)


@pytest.mark.parametrize("breaks", ["nowhere", "before", "after"])
@pytest.mark.parametrize("handles", [False, True])
def test_a_step_with_a_bad_label(breaks, handles):
    def job():
        model, log, begun = network(nn.BatchNorm1d(7, momentum=0.3)), {"ended": 0, "skipped": 0}, 0
        optimizer, caught = optim.SGD(model.parameters(), 0.1), IndexError if handles else KeyError

        def step(x, y):
            nonlocal begun
            if breaks == "before" and x.abs().sum() < 0:
                return None
            begun += 1
            try:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
            except caught:
                log["skipped"] += 1
                return None
            log["ended"] += 1
            return round(loss.item(), 6) if breaks == "after" else loss.detach()

        def between(_):
            log["begun"] = begun

        return locals() | {"batch": batch}

    ours = train(job, calls=13)
    assert "step" in ours.programs and "backward" not in ours.programs and ours.compiled_calls >= 6


def test_a_refused_step_draws_its_random_numbers_once():
    model = network(nn.Dropout(0.5))
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    def state_after_the_error(step, inputs):
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            step(*inputs)
        return torch.get_rng_state()

    ours, bad = agspeed_oss.optimize(step, backend="cpp", strict=True), batch(BAD_CALLS[0])
    for _ in range(2):
        for _ in range(5):
            ours(*labelled(0))
        assert torch.equal(state_after_the_error(ours, bad), state_after_the_error(step, bad))
    assert compiled_calls(ours) == 8


def test_a_handler_around_a_schedule_that_has_ended():
    def job():
        model, ended = network(), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            try:
                schedule.step()
            except ValueError:
                ended.append(True)

        return locals()

    assert train(job, calls=7).names["ended"]


def test_a_schedule_that_ends_between_two_counters():
    def job():
        model, log = network(), {"begun": 0, "ended": 0}
        optimizer = optim.SGD(model.parameters(), 0.1)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

        def step(x, y):
            log["begun"] += 1
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
            log["ended"] += 1

        return locals()

    ours = train_as_one_program(job, calls=8, eager_calls=5)
    assert ours.names["log"] == {"begun": 8, "ended": 6}


class Careful(nn.Module):
    """It has side effects of each kind on both sides of its loss."""

    def __init__(self, handles, breaks):
        super().__init__()
        self.handles, self.breaks, self.log = handles, breaks, {"begun": False, "ended": False}
        self.before, self.after = network(nn.BatchNorm1d(7, momentum=0.3)), nn.BatchNorm1d(3)
        self.caught = IndexError if handles == "try" else KeyError
        self.register_buffer("counts", torch.zeros(2))

    def forward(self, x, y, *, scale=2):
        if self.breaks and x.abs().sum() < 0:
            return None
        self.log["begun"] = not self.log["begun"]
        self.counts[0] += 1
        logits = self.before(x)
        with contextlib.suppress(IndexError) if self.handles == "with" else contextlib.nullcontext():
            try:
                with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                    weight = logits.gather(1, y[:, None] % 3).abs().mean() + F.nll_loss(logits, y).abs()
            except self.caught:
                weight = 0.0
            logits = logits * weight
        self.counts.data[1] += 1
        self.log["ended"] = not self.log["ended"]
        return self.after(logits).sin().mean() * scale


def outcome(model, inputs):
    model.zero_grad()
    try:
        (result := model(*inputs, scale=3)).backward()
    except IndexError as error:
        result = str(error)
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return dict(tree_flatten_with_path((result, visible(model), model.log, modes))[0])


@pytest.mark.parametrize(
    ("handles", "breaks", "backend"),
    [
        (None, False, "cpp"),
        ("try", False, "cpp"),
        ("try", True, "cpp"),
        ("with", True, "cpp"),
        (None, True, "auto"),
    ],
)
def test_a_model_with_a_bad_label(handles, breaks, backend, monkeypatch):
    monkeypatch.setattr("agspeed_oss._frontend.admission.refusal", lambda _: Reason.TOO_SMALL)
    eager = Careful(handles, breaks)
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend=backend, strict=True)
    for call in range(6):
        inputs = batch(call)
        assert_same(outcome(ours, inputs), outcome(eager, inputs), 1e-6)
    assert (compiled_calls(ours) >= 5) == (backend == "cpp")


def test_a_factorisation_that_fails_gets_its_jitter():
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix * 2)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(matrix * 2 + 3 * torch.eye(3))

    ours = agspeed_oss.optimize(factor, backend="cpp", strict=True)
    for sign in (1, -1, 1):
        torch.testing.assert_close(ours(sign * torch.eye(3)), factor(sign * torch.eye(3)))
    assert compiled_calls(ours) >= 2


@torch.library.custom_op("test_errors::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    if x.min() < 0:
        raise ValueError("it is negative")
    return x.sqrt()


root.register_fake(torch.empty_like)


def test_a_handler_around_a_custom_op_after_a_large_write():
    def remember(bank, x):
        bank += 1
        try:
            return root(x * 2)
        except ValueError:
            return -x

    ours, bank = agspeed_oss.optimize(remember, backend="cpp", strict=True), torch.zeros(1 << 17)
    assert [ours(bank, torch.tensor([x])).item() for x in (2.0, -3.0, 8.0)] == [2, 3, 4]
    assert bank.eq(3).all() and compiled_calls(ours) >= 2


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("numbers", [(0.5, 0.2, 0.3, 0.7, 0.0, -0.1, 0.4), (5, 2, 3, 7, 0, 4, 6)])
def test_arithmetic_on_a_changing_number_raises_as_pythons_does(numbers, trains):
    def job():
        model = network()

        def step(x, number):
            try:
                scale = 1 / number + math.sqrt(number)
            except (ZeroDivisionError, ValueError):
                scale = 5
            loss = model(x * scale).square().mean()
            if trains:
                model.zero_grad()
                loss.backward()
            return loss.detach()

        return locals() | {"batch": lambda call: (labelled(call)[0], numbers[call])}

    assert train(job, calls=len(numbers)).compiled_calls >= 2


def test_a_handler_after_a_break_and_a_write_to_an_activation():
    def job():
        model = network()

        def step(x, y):
            logits = model(x)
            print(end="")
            logits.mul_(2)
            try:
                loss = F.cross_entropy(logits, y)
            except IndexError:
                loss = logits.sum()
            loss.backward()

        return locals() | {"batch": batch}

    assert train(job, calls=6).compiled_calls >= 10


def test_eager_does_not_hide_a_fault_of_ours(monkeypatch):
    ours = agspeed_oss.optimize(nn.Embedding(3, 4), backend="cpp", strict=True)
    ours(indices := labelled(0)[1])

    def fail(*_):
        raise RuntimeError("our fault")

    monkeypatch.setattr(Executable, "run", fail)
    with pytest.raises(RuntimeError, match="our fault"):
        ours(indices)


def test_a_forward_that_swaps_its_weights_through_data():
    class Binary(nn.Linear):
        def forward(self, x, _y, scale):
            real = self.weight.data
            self.weight.data = real.sign()
            result = super().forward(x.sin() + self.weight.sum())
            self.weight.data = real
            return result.square().mean() * scale

    eager = Binary(5, 3)
    eager.log = None
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    for call in range(3):
        inputs = labelled(call)
        assert_same(outcome(ours, inputs), outcome(eager, inputs), 1e-9)
    assert compiled_calls(ours) >= 3
