"""The edges of what a step's program models. Inside them it is one program, and beyond them it is right."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from training import labelled, network, train, train_as_one_program

from agspeed_oss._step.program import StepProgram


def job_with(body, make_optimizer=lambda weights: optim.SGD(weights, 0.1, momentum=0.5), between=None):
    """`body(run, x, y, call)` finds the job's names on `run`."""

    def job():
        model, head, kept, seen = network(), nn.Linear(3, 2), torch.zeros(4), []
        optimizer = make_optimizer(model.parameters())
        schedule, group = lr_scheduler.ExponentialLR(optimizer, 0.8), optimizer.param_groups[0]
        rate = group["lr"]
        run = SimpleNamespace(**locals())

        def step(x, y, call):
            return body(run, x, y, call)

        def batch(call):
            return *labelled(call), call + 2

        return locals() | {"group": None, "between": lambda call: between and between(run, call)}

    return job


def update(run, x, y):
    run.optimizer.zero_grad()
    loss = F.cross_entropy(run.model(x), y)
    loss.backward()
    run.optimizer.step()
    return loss.detach()


# Python's numbers


def test_changing_numbers_in_arithmetic_are_inputs_of_one_program():
    def body(run, x, y, n):
        pixels, tenth = (x.abs() * 50).to(torch.uint8), n / 10
        return (
            update(run, pixels / (250 + n), y),
            (torch.tensor(tenth), torch.tensor(n), torch.tensor(n, dtype=torch.float32)),
            (y + n, n - y, y * n >= n + 1, y * tenth, y / n, y > tenth),
            (x**n, tenth**x, n / x, x.add(x, alpha=n), x.lerp(-x, tenth), x.clone().mul_(n), x < tenth),
        )

    torch.set_default_dtype(torch.float32)
    train_as_one_program(job_with(body), calls=6, eager_calls=3, tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_changing_number_is_not_rounded_to_a_narrow_tensors_dtype(dtype):
    def body(run, x, y, n):
        narrow = (x / 100).to(dtype)
        scaled = narrow * (70001 + n), narrow[0, 0] * (70001 + n), narrow.clone().mul_(70001 + n)
        return update(run, x, y), scaled

    train_as_one_program(job_with(body), calls=5, eager_calls=3, tolerance=1e-2)


def test_an_integer_that_no_double_holds():
    def body(run, x, y, n):
        return update(run, x, y), y + (n + (n // 7) * 2**60)

    assert train(job_with(body), calls=8).compiled_calls == 3


def test_a_counter_that_picks_an_index_gives_a_program_for_each():
    def body(run, x, y, n):
        run.kept[n % 2] = update(run, x, y)

    train_as_one_program(job_with(body), calls=8, eager_calls=4, programs=2)


FIXED = {
    "wrapping bytes": lambda x, y, n: y.to(torch.uint8) * 100 + n * 50,
    "comparing bytes": lambda x, y, n: y.to(torch.uint8) < 255 + n,
    "floor division": lambda x, y, n: torch.div(y + 7, n + 1, rounding_mode="floor"),
    "a fill": lambda x, y, n: (torch.full((2,), n), x.masked_fill(x > 0, n), torch.where(x > 0, n, 0)),
    "a list": lambda x, y, n: torch.tensor([n, n / 2]),
    "a shift": lambda x, y, n: x.roll(n, 0).tril(n),
}


@pytest.mark.parametrize("use", FIXED)
def test_a_number_that_goes_elsewhere_is_fixed_in_the_program(use):
    def body(run, x, y, n):
        return update(run, x, y), FIXED[use](x, y, n % 2 + 2)

    assert train(job_with(body), calls=7).compiled_calls >= 2


def test_an_error_after_the_first_write_is_not_answered_by_a_second_update(monkeypatch):
    ours, run = (
        train_as_one_program(job_with(lambda run, x, y, _: update(run, x, y)), calls=4),
        StepProgram.run,
    )

    def fail_at_the_end(*arguments):
        run(*arguments)
        raise RuntimeError("at the end")

    monkeypatch.setattr(StepProgram, "run", fail_at_the_end)
    with pytest.raises(RuntimeError, match="at the end"):
        ours(4)


# Optimizers and schedules


def test_a_rate_that_is_lowered_and_put_back():
    def body(run, x, y, _):
        group = run.optimizer.param_groups[0]
        usual = group["lr"]
        group["lr"] = usual / 10
        update(run, -x, y)
        group["lr"] = usual
        return update(run, x, y)

    train_as_one_program(job_with(body), calls=4)


def replaces_a_group(run, x, y, n):
    run.optimizer.param_groups[0] = {**run.optimizer.param_groups[0], "lr": n / 50}
    update(run, x, y)


def replaces_the_groups(run, x, y, _):
    run.optimizer.param_groups = [{**run.optimizer.param_groups[0], "lr": 0.3}]
    update(run, x, y)
    run.optimizer.param_groups = [run.group]


def leaves_a_parameter_out(run, x, y, _):
    last = run.optimizer.param_groups[0]["params"].pop()
    update(run, x, y)
    run.optimizer.param_groups[0]["params"].append(last)


def forgets_the_state(run, x, y, _):
    run.optimizer.state = type(run.optimizer.state)(dict)
    update(run, x, y)


def replaces_a_momentum(run, x, y, _):
    update(run, x, y)
    run.optimizer.state[run.model[0].bias]["momentum_buffer"] = torch.ones(7)
    update(run, x, y)


def changes_its_schedule(run, x, y, _):
    update(run, x, y)
    run.schedule.gamma = 0.5
    run.schedule.step()
    run.schedule.gamma = 0.8


def asks_its_schedule_by_name(run, x, y, _):
    update(run, x, y)
    run.schedule.step()
    return getattr(run.schedule, "last_epoch", None) + 1


def freezes_a_layer_for_good(run, x, y, _):
    run.head.requires_grad_(True)
    update(run, x, y)
    run.head.requires_grad_(False)


def sums_losses_with_their_history(run, x, y, _):
    run.optimizer.zero_grad()
    (loss := F.cross_entropy(run.model(x), y)).backward()
    run.optimizer.step()
    total = torch.zeros(()) if not run.seen else run.seen.pop()
    total += loss
    run.seen.append(total)


def hooks_a_parameter(run, x, y, _):
    handle = run.model[0].bias.register_hook(lambda gradient: gradient * 3)
    update(run, x, y)
    handle.remove()


def swaps_weights_through_data(run, x, y, _):
    run.optimizer.zero_grad()
    weight = run.model[2].weight
    real = weight.data
    weight.data = real.sign()
    F.cross_entropy(run.model(x), y).backward()
    weight.data = real
    run.optimizer.step()


def replaces_weights_through_data(run, x, y, _):
    update(run, x, y)
    for weight in run.model.parameters():
        weight.data = weight.data - 0.1 * weight.grad


def compares_gradients_by_identity(run, x, y, _):
    F.cross_entropy(run.model(x), y).backward()
    first = run.model[0].bias.grad
    F.cross_entropy(run.model(-x), y).backward()
    return run.model[0].bias.grad is first


class Withholding(torch.autograd.Function):
    @staticmethod
    def forward(_, x, gate):
        return x * gate

    @staticmethod
    def backward(_, gradient):
        return gradient, None


def asks_for_a_withheld_gradient(run, x, y, _):
    run.optimizer.zero_grad()
    Withholding.apply(run.model(x)[:, :2], run.head.bias).square().mean().backward()
    run.optimizer.step()
    return run.head.bias.grad is None


def asks_for_a_withheld_derivative(run, x, y, _):
    loss = Withholding.apply(run.model(x)[:, :2], run.head.bias).square().mean()
    withheld, other = torch.autograd.grad(loss, [run.head.bias, run.model[0].bias], allow_unused=True)
    return withheld is None, other


def keeps_views_of_its_weights(run, x, y, _):
    update(run, x, y)
    run.seen.append(run.model[0].bias.data)


def keeps_detached_weights(run, x, y, _):
    row = run.model[0].weight.detach()[0]
    update(run, x, y)
    run.seen.append(row)


def reads_its_log(run, x, y, _):
    run.seen.append(x.sum())
    update(run, x * len(run.seen), y)
    run.seen.clear()


def adds_a_parameter(run, x, y, call):
    if call == 2:
        run.optimizer.param_groups[0]["params"].append(run.head.bias)
    run.optimizer.zero_grad()
    run.head(run.model(x)).square().mean().backward()
    run.optimizer.step()


@pytest.mark.parametrize(
    "body",
    [
        reads_its_log,
        adds_a_parameter,
        replaces_a_group,
        replaces_the_groups,
        leaves_a_parameter_out,
        forgets_the_state,
        replaces_a_momentum,
        changes_its_schedule,
        asks_its_schedule_by_name,
        freezes_a_layer_for_good,
        sums_losses_with_their_history,
        hooks_a_parameter,
        swaps_weights_through_data,
        replaces_weights_through_data,
        compares_gradients_by_identity,
        asks_for_a_withheld_gradient,
        asks_for_a_withheld_derivative,
        keeps_views_of_its_weights,
        keeps_detached_weights,
    ],
)
def test_a_step_that_does_more_is_right(body):
    assert train(job_with(body), calls=6).programs


def test_a_step_that_logs_before_and_after_backward_is_one_program():
    def body(run, x, y, _):
        run.seen.append((loss := F.cross_entropy(run.model(x), y)).detach())
        run.optimizer.zero_grad(), loss.backward(), run.optimizer.step()
        run.seen.append(x.sum())

    assert len(train_as_one_program(job_with(body), calls=12).report["graphs"]) == 1


def test_a_frame_without_a_graph_sees_what_it_has_appended():
    def body(run, x, y, _):
        run.seen.append(1)
        count = len(run.seen)
        torch._dynamo.graph_break()
        return update(run, x, y), count

    assert train(job_with(body), calls=4).programs


def test_an_update_by_hand_through_data_is_one_program():
    def body(run, x, y, _):
        run.model.zero_grad()
        F.cross_entropy(run.model(x), y).backward()
        for weight in run.model.parameters():
            weight.data -= 0.1 * weight.grad

    train_as_one_program(job_with(body), calls=4)


def test_a_group_that_the_step_holds_may_stop_being_the_optimizers():
    def body(run, x, y, _):
        run.group["lr"] = 0.02
        update(run, x, y)

    def between(run, call):
        if call == 3:
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            run.optimizer.param_groups[0]["lr"] = 0.3

    train(job_with(body, between=between), calls=6)


def test_a_gradient_that_a_later_group_clears():
    def body(run, x, y, _):
        update(run, x, y)
        return run.head.bias.grad is None

    def between(run, call):
        run.head.bias.grad = torch.ones(2)
        if call == 2:
            run.optimizer.add_param_group({"params": [run.head.bias]})

    train(job_with(body, between=between), calls=7)


def test_a_tensor_rate_that_is_read_after_the_schedule():
    def body(run, x, y, _):
        update(run, x, y)
        run.schedule.step()
        return run.rate.clone()

    train(job_with(body, lambda weights: optim.Adam(weights, torch.tensor(0.1))), calls=5)


def test_a_plateau_schedule_gets_the_value_that_the_loss_had():
    def job():
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1)
        schedule, run = lr_scheduler.ReduceLROnPlateau(optimizer), SimpleNamespace(**locals())

        def step(x, y):
            loss = update(run, x, y)
            schedule.step(loss)
            return loss.zero_()

        def between(_):
            schedule.best = round(schedule.best, 9)

        return locals()

    train_as_one_program(job, calls=4)


def test_a_fused_update_in_half_precision():
    def job():
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3)).half()
        optimizer = optim.AdamW(model.parameters(), 1e-3, fused=True)
        run = SimpleNamespace(**locals())
        return locals() | {"step": lambda _, y: update(run, y, y)}

    assert train(job, calls=5, tolerance=1e-2).programs


# Results


def returns_a_live_branch(run, x, y, _):
    logits = run.model(x)
    F.cross_entropy(logits, y).backward()
    run.seen += run.head(logits).square().mean(), run.head.weight


def returns_a_path_that_saved_nothing(run, x, y, _):
    (loss := F.cross_entropy(run.model(x), y) + run.head.bias.sum()).backward()
    run.seen += loss, run.head.bias


def returns_a_part_of_its_loss(run, x, y, _):
    part = F.cross_entropy(run.model(x), y)
    (loss := part + part).backward()
    run.seen += loss, part


def returns_what_backward_passed_by(run, x, y, _):
    aside = run.head.bias.square().sum()
    (F.cross_entropy(run.model(x), y) + aside).backward(inputs=[run.model[0].bias])
    run.seen += aside, run.head.bias


@pytest.mark.parametrize(
    "body", [returns_a_path_that_saved_nothing, returns_a_part_of_its_loss, returns_what_backward_passed_by]
)
def test_a_result_that_eager_could_differentiate_further_keeps_its_graph(body):
    ours = train(job_with(body, between=lambda run, _: run.seen.clear()), calls=3)
    assert ours.programs == ["forward", "backward"]


def test_the_caller_differentiates_a_result_further():
    def between(run, _):
        (run.head.weight.grad,) = torch.autograd.grad(*run.seen)
        run.seen.clear()

    assert "backward" in train(job_with(returns_a_live_branch, between=between), calls=4).programs
