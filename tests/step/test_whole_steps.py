"""Steps that become one program."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import lowered_as_for_a_gpu
from torch import distributions, nn, optim
from torch.optim import lr_scheduler
from training import Run, assert_same, frozen, labelled, network, train, train_as_one_program

import agspeed_oss
from agspeed_oss._compiler import overwrite
from agspeed_oss._step import dry_run, tracing
from agspeed_oss._step.program import StepProgram

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True),
    "Adam": partial(optim.Adam, lr=0.01, amsgrad=True, weight_decay=0.1, maximize=True),
    "fused AdamW": partial(optim.AdamW, lr=0.01, fused=True),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, foreach=True),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1),
    "Adadelta": optim.Adadelta,
    "Adamax": optim.Adamax,
    "NAdam": optim.NAdam,
    "a tensor as the rate": lambda groups: optim.AdamW(groups, lr=torch.tensor(0.01)),
}


def classifier(make_optimizer=OPTIMIZERS["Adam"]):
    model = network()
    optimizer = make_optimizer(
        [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
    )
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 20)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        schedule.step()
        return loss.detach(), norm

    return locals()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_groups_a_schedule_and_clipping(name):
    ours = train_as_one_program(partial(classifier, OPTIMIZERS[name]))
    assert len(ours.report["graphs"]) == 1


def test_the_kernels_and_calls_that_a_gpu_would_get(backend):
    train_as_one_program(classifier, backend=backend)


def test_on_a_gpu_each_parameter_keeps_its_own_count_in_the_vector_of_counts():
    def job():
        names = classifier(OPTIMIZERS["fused AdamW"])

        def between(number):
            for ahead, state in enumerate(names["optimizer"].state.values() if number == 0 else ()):
                state["step"] += 3 * ahead

        return names | {"between": between}

    with (
        lowered_as_for_a_gpu(),
        mock.patch.object(tracing, "stack_counts", wraps=tracing.stack_counts) as stack,
    ):
        train_as_one_program(job)
    assert len(stack.call_args.args[0]) == 4


def test_a_schedule_outside_the_step_that_also_moves_the_momentum():
    def job():
        model = network(nn.BatchNorm1d(7, momentum=0.3))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        def between(_):
            schedule.step()

        return locals()

    ours = train_as_one_program(job)
    with pytest.raises(RuntimeError, match="a second time"):
        ours.step(*labelled(0)).backward()


def test_counters_lists_and_a_rate_that_the_step_assigns():
    def job():
        model, losses, counts = network(), [], {"rows": 0}
        model.steps = 0
        optimizer = optim.Adam(model.parameters())

        def step(x, y):
            model.steps += 1
            for group in optimizer.param_groups:
                group["lr"] = 0.1 / model.steps
            optimizer.zero_grad(set_to_none=False)
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            counts["rows"] += len(x)

        return locals()

    ours = train_as_one_program(job, calls=9, eager_calls=4)
    assert len(ours.report["graphs"]) <= 3


def test_accumulation_within_a_step_and_across_steps():
    def job():
        model = network()
        optimizer = optim.AdamW(model.parameters(), 0.01)

        def step(x, y, is_last):
            for part, labels in zip(x.chunk(2), y.chunk(2), strict=True):
                (F.cross_entropy(model(part), labels) / 4).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

        def batch(number):
            return *labelled(number), number % 3 == 2

        return locals()

    train_as_one_program(job, calls=12, eager_calls=5, programs=3)


def test_two_optimizers_a_target_network_and_an_average():
    def job():
        actor, critic = network(), nn.Linear(8, 1)
        target, average = frozen(critic), frozen(actor)
        of_actor, of_critic = optim.Adam(actor.parameters(), 0.01), optim.SGD(critic.parameters(), 0.1)

        def step(state, reward):
            with torch.no_grad():
                goal = reward + 0.9 * target(torch.cat([state, actor(state)], 1))[:, 0]
            of_critic.zero_grad()
            F.smooth_l1_loss(critic(torch.cat([state, actor(state).detach()], 1))[:, 0], goal).backward()
            of_critic.step()
            of_actor.zero_grad()
            (-critic(torch.cat([state, actor(state)], 1)).mean()).backward()
            of_actor.step()
            for kept, new in zip(target.parameters(), critic.parameters(), strict=True):
                kept.data.copy_(0.1 * new.data + 0.9 * kept.data)
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(actor.parameters()), 0.2)

        return locals()

    train_as_one_program(job)


def test_an_update_by_hand_and_gradients_that_stay_apart():
    def job():
        a, b, unused = (nn.Parameter(torch.randn(5)) for _ in range(3))
        seen = []

        def step(x, _):
            (x * (a + b)).sum(0).square().sum().backward()
            with torch.no_grad():
                a.grad.mul_(0.5)
                for parameter in (a, b, unused):
                    if parameter.grad is not None:
                        parameter -= 0.01 * parameter.grad

        def between(_):
            a.grad += 1
            seen.append(b.grad.clone())
            a.grad = b.grad = None

        return locals()

    train_as_one_program(job)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="there Dynamo always breaks at `requires_grad_()`")
def test_second_derivatives():
    def job():
        model = network(nn.LayerNorm(7), nn.GELU())
        optimizer = optim.Adam(model.parameters(), 0.01)

        def step(x, _):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
            loss = (slope.norm(dim=1) - 1).square().mean() + curvature.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach(), x.grad

        return locals()

    train_as_one_program(job, tolerance=1e-7)


def test_an_argument_check_that_fails_raises_eagers_error_and_leaves_eagers_state():
    def job():
        model, log_scale = network(), nn.Parameter(torch.zeros(3))
        optimizer = optim.Adam([*model.parameters(), log_scale], 0.01)

        def step(x, action):
            choice, spread = (
                distributions.Categorical(logits=model(x)),
                distributions.Normal(model(x), log_scale.exp()),
            )
            loss = (
                -choice.log_prob(action).mean() - choice.entropy().mean() - spread.log_prob(x[:, :3]).mean()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        def batch(number):
            x, action = labelled(number)
            return x * (torch.nan if number == 4 else 1), action + 3 * (number == 5)

        return locals()

    train_as_one_program(job, calls=8, eager_calls=4)
    assert distributions.Distribution._validate_args


def test_a_label_out_of_range_leaves_what_eager_leaves():
    def job():
        names = classifier()
        names["batch"] = lambda number: (labelled(number)[0], labelled(number)[1] + 3 * (number == 2))
        return names

    train_as_one_program(job, calls=6, eager_calls=4)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_a_scaler_that_skips_and_grows(fused):
    torch.set_default_dtype(torch.float32)

    def job():
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3)

        def step(x, weight):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = (model(x).float() * weight).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

        def batch(number):
            return labelled(number)[0], torch.tensor(1e10 if number == 5 else 1.0)

        def between(number):
            if number == 5:
                optimizer.zero_grad()

        return locals()

    train_as_one_program(job, calls=10, eager_calls=4, tolerance=1e-2)


def test_a_run_is_resumed_eagerly_and_optimized():
    ours, eager = train_as_one_program(classifier, calls=4), Run(classifier)
    resumed = Run(classifier, backend="cpp", strict=True)
    for name in ("model", "optimizer", "schedule"):
        saved = ours.names[name].state_dict()
        for run in (eager, resumed, ours):
            run.names[name].load_state_dict(copy.deepcopy(saved))
    for number in range(4, 8):
        expected = eager(number)
        assert_same(resumed(number), expected, 1e-9)
        assert_same(ours(number), expected, 1e-9)
    assert resumed.compiled_calls >= 2
    assert ours.programs == ["step"]


def test_dropout_draws_anew_in_each_step():
    weight = nn.Parameter(torch.ones(1000))
    optimizer = optim.SGD([weight], 0.0)

    @partial(agspeed_oss.optimize, backend="cpp", strict=True)
    def step():
        optimizer.zero_grad()
        kept = F.dropout(weight, 0.5)
        kept.sum().backward()
        optimizer.step()
        return kept.detach()

    masks = [(step(), weight.grad) for _ in range(5)]
    assert all(torch.equal(*pair) and 0.8 < pair[0].mean() < 1.2 for pair in masks)
    assert not torch.equal(masks[-1][0], masks[-2][0])
    assert {kernel["direction"] for kernel in agspeed_oss.report(step).to_dict()["kernels"]} == {"step"}


def stepping(model, loss_of, batch=labelled):
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()

    return locals()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0]


def test_a_custom_function_keeps_its_own_derivative():
    train_as_one_program(lambda: stepping(network(), lambda net, x, _: Reversed.apply(net(x)).sum()), calls=4)


def test_a_recurrent_layer_is_one_call_whatever_the_length():
    torch.set_default_dtype(torch.float32)

    def job():
        layer = nn.LSTM(5, 4, num_layers=2, bidirectional=True)
        return stepping(
            layer, lambda net, x, _: net(x)[0].square().mean(), lambda _: (torch.randn(30, 2, 5), 0)
        )

    report = train_as_one_program(job, calls=4, tolerance=1e-5).report
    calls = {call["op"]: call["calls"] for call in report["library_calls"] if "recurr" in call["op"]}
    assert sorted(calls.values()) == [4, 4], report["library_calls"]


def test_step_counts_that_wait_for_a_check_are_updated_in_place():
    def job():
        model = network(nn.Linear(7, 7), nn.Linear(7, 7))
        optimizer = optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            (-distributions.Categorical(logits=model(x)).log_prob(y).mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        return locals()

    with mock.patch.object(overwrite, "copy_into", wraps=overwrite.copy_into) as copying:
        train_as_one_program(job)
    assert copying.call_count == 0


class Sluggish(torch.Tensor):
    """Only Python knows how it differs from a tensor."""

    def mul_(self, factor):
        return super().mul_(factor / 2)


def test_a_native_step_sees_that_its_state_has_become_a_subclass():
    def job():
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        def between(number):
            state = optimizer.state[model[0].bias]
            kind = Sluggish if number == 5 else torch.Tensor
            state["momentum_buffer"] = state["momentum_buffer"].as_subclass(kind)

        return locals()

    assert train(job, calls=7).compiled_calls == 4


def test_a_steady_step_is_one_native_call_once_it_has_beaten_eager(monkeypatch):
    monkeypatch.setattr(dry_run, "benchmark_against_eager", lambda *_: {"compiled": 1.0, "eager": 2.0})
    ours = train_as_one_program(classifier, backend="auto")
    monkeypatch.setattr(StepProgram, "run", None)
    calls = ours.compiled_calls
    ours(9)
    assert ours.compiled_calls == calls + 1
    (graph,) = agspeed_oss.report(ours.step).to_dict()["graphs"]
    assert (graph["seconds"], graph["eager_seconds"]) == (1.0, 2.0)
