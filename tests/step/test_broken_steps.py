"""Steps that cannot be one program. They do what eager does, and the report says why."""

import inspect
import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from training import Run, assert_same, labelled, network, train

import agspeed_oss
from agspeed_oss._step.capture import builder


def job_with(body, make_optimizer=optim.Adam):
    def job():
        model, seen = network(), []
        optimizer = make_optimizer(model.parameters())
        schedule = lr_scheduler.StepLR(optimizer, 2)

        def step(x, y):
            return body(model, optimizer, schedule, seen, x, y)

        return locals()

    return job


def usual(model, optimizer, _schedule, _seen, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def item_at_the_end(model, optimizer, schedule, seen, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    schedule.step()
    seen.append(round(loss.item(), 6))  # here


def branch_before_backward(model, optimizer, schedule, seen, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    if y.sum() > 5:  # here
        loss = loss * 2
    loss.backward()
    optimizer.step()


def branch_on_the_norm(model, optimizer, schedule, seen, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 0.6:  # here
        optimizer.step()


def closure(model, optimizer, schedule, seen, x, y):
    def loss():
        optimizer.zero_grad()
        (result := F.cross_entropy(model(x), y)).backward()
        return result

    return optimizer.step(loss).detach()  # here


@pytest.mark.parametrize("body", [item_at_the_end, branch_before_backward, branch_on_the_norm, closure])
def test_the_report_names_the_line(body):
    lines, start = inspect.getsourcelines(body)
    (number,) = (n for n, line in enumerate(lines, start) if line.endswith("# here\n"))
    ours = train(job_with(body))
    places = [found["location"] for found in ours.report["graph_breaks"]]
    assert any(place.endswith(f"{__file__}:{number}") for place in places), places
    assert ours.programs


def reads_the_rate(model, optimizer, schedule, seen, x, y):
    usual(model, optimizer, schedule, seen, x, y)
    schedule.step()
    seen.append(optimizer.param_groups[0]["lr"])


def asks_the_schedule(model, optimizer, schedule, seen, x, y):
    usual(model, optimizer, schedule, seen, x, y)
    schedule.step()
    return schedule.get_last_lr()


def reads_the_state(model, optimizer, schedule, seen, x, y):
    usual(model, optimizer, schedule, seen, x, y)
    return optimizer.state[model[0].bias]["exp_avg"] * 1


def reads_a_gradient_by_name(model, optimizer, schedule, seen, x, y):
    usual(model, optimizer, schedule, seen, x, y)
    gradient = getattr(model[0].bias, "grad", None)
    return None if gradient is None else gradient * 1


def reads_its_list(model, optimizer, schedule, seen, x, y):
    usual(model, optimizer, schedule, seen, x, y)
    seen.append(1)
    return len(seen)


def steps_twice(model, optimizer, schedule, seen, x, y):
    for _ in range(2):
        usual(model, optimizer, schedule, seen, x, y)
        schedule.step()


def keeps_its_graph(model, optimizer, schedule, seen, x, y):
    loss = F.cross_entropy(model(x), y)
    loss.backward(retain_graph=True)
    return loss


def checkpoints(model, optimizer, schedule, seen, x, y):
    usual(partial(checkpoint, model, use_reentrant=False), optimizer, schedule, seen, x, y)


def hooks_an_activation(model, optimizer, schedule, seen, x, y):
    logits = model(x)
    logits.register_hook(lambda gradient: gradient * 3)
    usual(lambda _: logits, optimizer, schedule, seen, x, y)


@pytest.mark.parametrize(
    "body",
    [
        reads_the_rate,
        asks_the_schedule,
        reads_the_state,
        reads_a_gradient_by_name,
        reads_its_list,
        steps_twice,
        keeps_its_graph,
        checkpoints,
        hooks_an_activation,
    ],
)
def test_python_sees_what_it_would_in_eager(body):
    train(job_with(body), calls=5)


def test_a_returned_loss_that_kept_its_graph_can_be_differentiated_again():
    ours = train(job_with(keeps_its_graph), calls=4)
    bias = ours.names["model"][2].bias
    bias.grad = None
    loss = ours.step(*labelled(0))
    once = bias.grad.clone()
    loss.backward()
    torch.testing.assert_close(bias.grad, 2 * once)


def test_logging_happens_in_every_step(caplog):
    def logs(model, optimizer, *rest):
        usual(model, optimizer, *rest)
        logging.getLogger("user").warning("stepped")

    ours = train(job_with(logs), calls=5)
    assert caplog.messages.count("stepped") == 10
    assert ours.programs == ["step"]


class Doubling(optim.SGD):
    def step(self):
        super().step()
        super().step()


def test_an_optimizer_of_the_users():
    train(job_with(usual, partial(Doubling, lr=0.1)), calls=4)


CHANGES = {
    "a gradient hook": lambda model, _: model[0].bias.register_hook(lambda gradient: gradient * 2),
    "a hook after accumulation": lambda model, _: model[0].bias.register_post_accumulate_grad_hook(
        lambda parameter: parameter.grad.mul_(2) is None or None
    ),
    "an optimizer hook": lambda model, optimizer: optimizer.register_step_pre_hook(
        lambda *_: model[0].bias.grad.mul_(2) is None or None
    ),
    "a frozen layer": lambda model, _: model[0].requires_grad_(False),
    "no more momentum": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0),
    "a rate of zero": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.0),
    "a fresh state": lambda _, optimizer: optimizer.state.clear(),
    "a dropped parameter": lambda _, optimizer: optimizer.state.pop(
        optimizer.param_groups[0]["params"].pop()
    ),
    "tied memory": lambda model, _: setattr(model[0].bias, "data", model[2].weight.data[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_step_was_compiled(change):
    def job():
        names = job_with(usual, partial(optim.SGD, lr=0.1, momentum=0.5))()
        names["between"] = lambda number: number == 3 and CHANGES[change](names["model"], names["optimizer"])
        return names

    assert train(job, calls=8).compiled_calls >= 2


def test_sizes_that_keep_changing(monkeypatch):
    monkeypatch.setattr("agspeed_oss._frontend.step.MOST_SPECIALIZATIONS", 3)
    ours = train(lambda: job_with(usual)() | {"batch": lambda number: labelled(number, 2 + number)}, calls=10)
    assert any("keep changing" in found["reason"] for found in ours.report["graph_breaks"])
    # Once it is taken apart, the model is compiled for any size, since they have differed from the first.
    assert sorted(ours.programs) == ["backward", "forward", "step"]


def test_a_large_step_is_partitioned_as_a_model_is(monkeypatch):
    monkeypatch.setattr(builder, "LARGEST_BYTES", 500)
    assert train(job_with(usual), calls=3).programs == ["forward", "backward"]


def test_verify_checks_the_steps_kernels_and_leaves_the_run_as_it_was():
    def returns_the_loss(model, optimizer, schedule, seen, x, y):
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    ours, eager = Run(job_with(returns_the_loss), backend="cpp", strict=True), Run(job_with(returns_the_loss))
    for number in range(4):
        assert_same(ours(number), eager(number), 1e-9)
    calls = ours.compiled_calls
    assert agspeed_oss.verify(ours.step, *labelled(0))["output"] < 1e-12
    assert ours.compiled_calls == calls + 1
    assert_same(ours(4), eager(4), 1e-9)


def test_a_step_that_loses_to_eager(monkeypatch, tmp_path):
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        "agspeed_oss._step.dry_run.benchmark_against_eager", lambda *_: {"compiled": 2.0, "eager": 1.0}
    )
    ours = train(job_with(usual), calls=6, backend="auto")
    assert any("eager is faster" in found["reason"] for found in ours.report["graph_breaks"])
    assert "step" not in ours.programs


def test_a_penalty_on_a_recurrent_layers_gradient():
    torch.set_default_dtype(torch.float32)

    def job():
        model = nn.GRU(5, 4)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x, _):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)
            optimizer.zero_grad()
            slope.square().mean().backward()
            optimizer.step()

        return locals()

    train(job, calls=4, tolerance=1e-4)
