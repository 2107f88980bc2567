"""Where torch has changed under one of our patches, training stays right, and the doctor says so."""

import copy
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from harness import Net, kernel_names, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize
from agspeed_oss.__main__ import main
from agspeed_oss._check import doctor
from agspeed_oss._support.errors import FallbackWarning
from agspeed_oss._torch import patches
from agspeed_oss._torch.compat import engine
from agspeed_oss._trace import tracing

PATCHES = {patch.name: patch for patch in patches.PATCHES if patch.is_needed}
# Each of these can be lost by itself: a whole patch, or one option in a table of settings.
PARTS = {name: (patch, patch.targets) for name, patch in PATCHES.items() if isinstance(patch, patches.Patch)}
PARTS |= {
    target.partition(":")[2]: (table, [target])
    for table in PATCHES.values()
    for target in getattr(table, "losses", ())
}
VITAL = (
    "frame hook",
    "guards of module calls",
    "globals",
    "RNG in Python",
    "skip_nnmodule_hook_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "cse",
    "force_non_lazy_backward_lowering",
    "fallback_random",
)


@pytest.fixture(autouse=True)
def probed_anew():
    def forget():
        for patch in patches.PATCHES:
            vars(patch).pop("obstacle", None)
            vars(patch).pop("gone", None)

    forget()
    yield
    forget()


@pytest.fixture
def change(monkeypatch):
    """Changes a signature that the patch relies on, or else hides a target, which torch itself needs."""

    def change(name):
        target, locate = max(PARTS[name][1], key=lambda target: "(" in target), patches.locate
        owner, attribute = locate(target)
        if "(" in target and not isinstance(stock := getattr(owner, attribute), type):
            monkeypatch.setattr(owner, attribute, lambda *args, **kwargs: stock(*args, **kwargs))
        else:
            monkeypatch.setattr(patches, "locate", lambda t: (object(), "gone") if t == target else locate(t))
        return PARTS[name][0]

    return change


def trained(function=lambda x: x, context=torch.enable_grad):
    """Compares with eager, also after a hook is added. Returns whether kernels ran, and the fallbacks."""
    eager = Net(lambda net, x: function(net.linear(x).tanh()), linear=nn.Linear(8, 8))
    ours, x = optimize(copy.deepcopy(eager), backend="cpp"), torch.randn(4, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(run(ours, [x], context), run(eager, [x], context))
            for model in ours, eager:
                model.linear.register_forward_hook(lambda _, __, output: output * 2)
    return bool(kernel_names(ours)), [str(w.message) for w in caught if w.category is FallbackWarning]


def test_every_patch_fits_this_torch():
    """In a new process, where nothing has imported Dynamo yet."""
    code = (
        "from agspeed_oss._torch.patches import PATCHES; print([p.obstacle for p in PATCHES if p.obstacle])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", PARTS)
def test_training_stays_right_without_a_patch(name, change, monkeypatch):
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0 if name == "stored traces" else 1000)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    patch = change(name)
    has_kernels, fallbacks = trained()
    assert patch.obstacle
    assert has_kernels == (name not in VITAL) == (not fallbacks)
    assert all(patch.obstacle in fallback for fallback in fallbacks)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("backward_pass_autocast", {"context": lambda: torch.autocast("cpu")}),
        ("guess_tangent_strides_as_outputs", {"function": lambda x: x.unfold(1, 3, 1)}),
        (
            "graphsafe_rng_functionalization",
            {"function": lambda x: checkpoint(torch.sin, x, use_reentrant=False)},
        ),
        ("generators", {}),
    ],
)
def test_what_could_go_wrong_without_a_patch_runs_eagerly(name, how, change, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    patch = change(name)
    has_kernels, [fallback] = trained(**how)
    assert not has_kernels and patch.obstacle in fallback


def test_batched_gradients_are_refused_where_torch_cannot_tell_them(monkeypatch):
    monkeypatch.setattr(engine, "_BATCH_TESTS", [])
    model, x = optimize(nn.Tanh(), backend="cpp", strict=True), torch.randn(8, requires_grad=True)
    with pytest.raises(RuntimeError):
        torch.autograd.grad(model(x), x, torch.eye(8), is_grads_batched=True)


def test_the_doctor_names_each_skipped_patch_and_its_cost(change, capsys):
    change("node watch")
    assert main(["doctor"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning  patches")]
    named = {line.split("'")[1]: line for line in lines}
    assert {"node watch", "example values", "calls", "whole steps"} <= named.keys() and len(named) < len(
        PATCHES
    ) / 2
    for name, line in named.items():
        assert "unimplemented no longer takes" in line and PATCHES[name].loss in line


def test_a_setting_that_is_gone_costs_only_its_own_loss(change):
    table = change("donated_buffer")
    assert table.loss == "`retain_graph=True` may raise an error"
    with table.set(donated_buffer=False, cse=False):
        assert torch._functorch.config.donated_buffer and not torch._functorch.config.cse


def test_dynamos_advice_on_scalars_is_not_logged(monkeypatch):
    from torch._dynamo.variables import tensor

    tensor.TensorVariable._warn_capture_scalar_outputs.cache_clear()
    monkeypatch.setattr(tensor.log, "callHandlers", (records := []).append)
    trained(lambda x: x * x.sum().item())
    assert tensor.TensorVariable._warn_capture_scalar_outputs.cache_info().currsize and not records


@pytest.mark.parametrize(
    ("version", "verdict"),
    [("2.10.0", "PROBLEM"), ("2.16.1+cpu", "ok"), ("2.17.0a0", "warning"), ("3.0", "warning")],
)
def test_the_doctor_judges_torchs_version(version, verdict, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_kernel", lambda *_: "not run")
    monkeypatch.setattr(doctor, "_gradient_library", lambda: "not built for that version")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert main(["doctor"]) == (verdict == "PROBLEM")
    assert capsys.readouterr().out.split()[:2] == [verdict, "versions:"]


def test_a_patch_that_this_torch_does_not_need_is_no_problem(change, monkeypatch):
    monkeypatch.setattr(patch := PATCHES["logging"], "since", (99, 0))
    change("logging")
    with patch.applied(required=True):
        assert doctor._patches() == f"all {len(PATCHES) - 1} fit"
