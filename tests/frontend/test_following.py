"""We find the module that is trained, and the method that training calls, whoever built or wrapped it."""

import copy
import json
import os
import signal
import subprocess
import sys
import textwrap
import types
import weakref

import pytest
import torch
from harness import Net, compiled_calls, kernel_names
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, optimize_all, report, restore, restore_all
from agspeed_oss.__main__ import main
from agspeed_oss._frontend import step_timer


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 8))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = layers(), layers()

    def forward(self, x):
        return self.actor(x)

    def evaluate(self, x):
        return self.actor(x).log_softmax(1) * self.critic(x)

    def fit(self, steps):
        return train(self, lambda model, x: model.evaluate(x), steps)


def train(model, output_of, steps=5):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        output_of(model, torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def methods_of(model):
    """The dotted names of its entries."""
    modules = model.named_modules()
    entries = ((f"{path}.{name}", each) for path, m in modules for name, each in dict.items(vars(m)))
    return {name.lstrip(".") for name, each in entries if type(each).__name__ == "Entry"}


@pytest.fixture(autouse=True)
def no_hook_is_left():
    yield
    restore_all()
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(
    ("output_of", "found"),
    [
        (lambda model, x: model.evaluate(x), {"evaluate"}),
        (lambda model, x: model.critic(model.actor(x)), {"actor.forward", "critic.forward"}),
    ],
    ids=["a method", "its parts"],
)
def test_optimize_follows_what_training_calls(output_of, found):
    ours = optimize(copy.deepcopy(eager := Policy()), backend="cpp", strict=True)
    assert_close(train(ours, output_of), train(eager, output_of))
    assert methods_of(ours) == {"forward", *found} and compiled_calls(ours) == 3 * len(found)
    assert not methods_of(copy.deepcopy(ours)) and not methods_of(restore(ours))


def test_a_replaced_forward_with_an_adapter_that_comes_later():
    def adapted(model):
        torch.manual_seed(2)
        model.requires_grad_(False).actor.append(layers())
        model.forward = types.MethodType(lambda self, x: self.actor(x).sin(), model)
        return train(model, lambda model, x: model(x))

    ours = optimize(copy.deepcopy(eager := Policy()), backend="cpp", strict=True)
    assert_close(adapted(ours), adapted(eager))
    assert compiled_calls(ours) == 3 and kernel_names(ours)


def test_optimize_all_passes_over_wrappers_and_the_method_that_holds_the_loop():
    eager, wrapped = Policy(), Net(lambda net, x: net.inner(x), inner=layers())
    expected, ours = copy.deepcopy(eager).fit(5), copy.deepcopy(wrapped)
    expected_wrapped = train(wrapped, lambda model, x: model(x))
    optimize_all(backend="cpp", strict=True)
    assert_close(eager.fit(5), expected)
    assert methods_of(eager) == {"evaluate"} and not nn.modules.module._global_forward_hooks
    assert_close(train(ours, lambda model, x: model(x)), expected_wrapped)  # under a new optimizer
    assert methods_of(ours) == {"inner.forward"}
    assert [graph["name"] for graph in report().to_dict()["graphs"]] == [
        "graph 0 of Policy",
        "graph 0 of Sequential",
    ]
    restore_all()
    assert not methods_of(eager)


@pytest.mark.parametrize("pending", [False, True], ids=["one graph", "an earlier graph is pending"])
def test_a_checkpoint_recomputes_as_it_computed_in_the_step_that_finds_its_module(pending):
    def gradients(model):
        def loss():
            x = torch.randn(8, 8)
            return (
                checkpoint(model, x, use_reentrant=False)
                .mul(checkpoint(model, -x, use_reentrant=False))
                .sum()
            )

        torch.manual_seed(1)
        earlier = [loss()] if pending else []
        loss().backward()
        sum(earlier, loss()).backward()
        del earlier
        loss().backward()
        return [parameter.grad for parameter in model.parameters()]

    ours = copy.deepcopy(eager := layers())
    expected = gradients(eager)
    optimize_all(backend="cpp", strict=True)
    assert_close(gradients(ours), expected)
    assert compiled_calls(ours) == (4 if pending else 8)


def test_optimize_between_a_checkpoints_forward_and_its_backward():
    models, x = (eager := layers().eval(), copy.deepcopy(eager)), torch.randn(8, 8)
    losses = [checkpoint(model, x, use_reentrant=False).sum() for model in models]
    optimize(models[1], backend="cpp")
    assert_close(*(torch.autograd.grad(loss, m[0].weight) for loss, m in zip(losses, models, strict=True)))


def test_the_search_keeps_no_local_variable_alive():
    class Trainer:
        def fit(self):
            watched = weakref.ref(large := torch.ones(3))
            train(layers(), lambda model, x: model(x), steps=1)
            del large
            return watched()

    optimize_all(backend="cpp")
    assert Trainer().fit() is None


def test_a_size_that_differs_from_the_eager_steps_is_dynamic_at_once():
    def gradients(model):
        torch.manual_seed(1)
        for length in 5, 6, 7, 9:
            model(torch.randn(4, length, 8)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients(copy.deepcopy(model := layers()))
    optimize_all(backend="cpp", strict=True)
    assert_close(gradients(model), expected)
    assert len(report().to_dict()["graphs"]) == 1 and compiled_calls(model) == 3


def test_a_module_that_gets_no_gradient_is_left_alone():
    optimize_all(backend="cpp")
    teacher, student = layers(), layers()
    train(student, lambda model, x: model(x) - teacher(x).detach())
    assert methods_of(student) == {"forward"} and not methods_of(teacher)


def test_the_share_counts_eager_code_in_forward_and_backward_and_names_its_line(monkeypatch):
    """On a scripted clock, a stretch takes a second, and the code at the break adds 3 and 7 more."""
    now = [0.0]

    def stopwatch():
        began = now[0]
        return lambda: (seconds := now[0] - began + 1) and (lambda: seconds)

    def wait(seconds):
        now[0] += seconds

    @torch.compiler.disable
    def stubborn(x):
        wait(3)
        (y := x * 2).register_hook(lambda _: wait(7))
        return y

    monkeypatch.setattr(step_timer, "_stopwatch", stopwatch)
    model = optimize(Net(lambda net, x: net.b(stubborn(net.a(x))), a=layers(), b=layers()), backend="cpp")
    train(model, lambda model, x: model(x))
    facts = report(model).to_dict()
    assert facts["compiled_share"] == pytest.approx(4 / 19)
    first, outside = facts["eager_time"]
    assert first["share"] == pytest.approx(12 / 19) and __file__ in first["location"]
    assert outside["share"] == pytest.approx(3 / 19) and outside["location"] is None


SCRIPT = """
import copy, multiprocessing, os, sys
assert "torch" not in sys.modules or __name__ != "__main__"
import torch

def train(steps):
    torch.manual_seed(0)
    model = copy.deepcopy(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad(), (loss := model(torch.randn(4, 8)).square().mean()).backward(), optimizer.step()
    print(f"{loss.item():.4f}", flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], os.path.basename(sys.modules["__main__"].__file__), flush=True)
"""


def command(folder, ending):
    (folder / "train.py").write_text(SCRIPT + textwrap.indent(ending, "    "))
    return [sys.executable, "-m", "agspeed_oss", "run", "--report", "report.json"]


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        (["train.py"], "train(6)\nsys.exit(3)"),
        pytest.param(
            ["-m", "train"],
            "(p := multiprocessing.get_context('spawn').Process(target=train, args=[6])).start()\n"
            "p.join(), sys.exit(3)",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["a script", "a module with a worker"],
)
def test_run_is_as_python(tmp_path, target, ending):
    runners = [sys.executable], command(tmp_path, ending)
    arguments = [*target, "--report", "a b", "--", "-m"]
    eager, ours = (
        subprocess.run([*r, *arguments], cwd=tmp_path, capture_output=True, text=True) for r in runners
    )
    assert (ours.returncode, ours.stdout) == (3, eager.stdout), ours.stderr
    assert len(json.loads((tmp_path / "report.json").read_text())["graphs"]) == 1


def test_run_keeps_pythons_flags_and_the_processs_cpus(tmp_path):
    (tmp_path / "show.py").write_text("import os, sys; print(sys.flags, os.sched_getaffinity(0))")
    eager, ours = (
        subprocess.check_output(
            [sys.executable, "-Xutf8", *words, "show.py"],
            cwd=tmp_path,
            env=os.environ | {"OMP_PROC_BIND": "true"},
        )
        for words in (["-B"], ["-Bmagspeed_oss", "run"])
    )
    assert ours == eager


@pytest.mark.slow
def test_a_signal_reaches_the_script_and_the_report_survives_it(tmp_path):
    started = [*command(tmp_path, "train(6)\nimport time; time.sleep(600)"), "train.py"]
    with subprocess.Popen(started, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        job.stdout.readline(), job.stdout.readline()
        job.terminate()
    assert job.returncode == -signal.SIGTERM and json.loads((tmp_path / "report.json").read_text())["graphs"]


def test_a_report_that_cannot_be_written_is_refused_before_training(tmp_path, capsys):
    for name, cause in ("report.txt", "must end in .json or .html"), ("nowhere/report.json", "No such file"):
        assert main(["run", "--report", str(tmp_path / name), "train.py"]) == 1
        assert cause in capsys.readouterr().err


def test_a_warning_names_the_users_function():
    def scaled(x, mode):
        return x * len(mode)

    optimized = optimize(scaled, backend="cpp")
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(UserWarning, match=": scaled runs eagerly"),
    ):
        optimized(torch.ones(2), "a"), optimized(torch.ones(2), "bb")
