"""The public surface: arguments, what happens to the module, the report, logging and fallbacks."""

import copy
import gc
import inspect
import json
import logging
import pickle
import weakref

import pytest
import torch
from harness import Net, assert_trains_like_eager, block, check, kernel_names
from torch import nn

import agspeed_oss
from agspeed_oss import optimize, report


def step(model, rows=8):
    model(torch.randn(rows, 37)).square().sum().backward()
    return model


def test_the_public_names():
    assert (
        " ".join(agspeed_oss.__all__) == "distribute optimize optimize_all report restore restore_all verify"
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "cuda"}, ValueError, "'auto', 'cpp', 'triton', not 'cuda'"),
        ({"strict": "yes"}, TypeError, "True or False"),
    ],
)
def test_a_wrong_argument_names_the_valid_ones(arguments, error, message):
    with pytest.raises(error, match=message):
        optimize(block(), **arguments)


@pytest.mark.parametrize(
    ("model", "message"), [("model", "torch.nn.Module"), (nn.DataParallel(block()), "DDP")]
)
def test_a_wrong_model_is_refused(model, message):
    with pytest.raises(TypeError, match=message):
        optimize(model)


@pytest.mark.parametrize("name", ["AGSPEED_LOG", "AGSPEED_DISABLE"])
def test_a_wrong_setting_names_the_valid_ones(name, monkeypatch):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name} must be one of .*true.*, not 'maybe'"):
        optimize(block())


def test_the_module_stays_what_it_was():
    model = block()
    before = (
        type(model),
        list(model.state_dict()),
        list(map(id, model.parameters())),
        inspect.signature(model.forward),
    )
    assert step(optimize(model, backend="cpp", strict=True)) is model
    assert (
        type(model),
        list(model.state_dict()),
        list(map(id, model.parameters())),
        inspect.signature(model.forward),
    ) == before
    assert kernel_names(model), "a bare nn.Sequential is captured"


def test_a_second_call_does_no_harm():
    model = step(optimize(block(), backend="cpp", strict=True))
    step(optimize(model, backend="cpp", strict=True))
    assert len(report(model).to_dict()["graphs"]) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_an_ordinary_model(duplicate):
    model = step(optimize(block(), backend="cpp", strict=True))
    model.zero_grad()
    other = step(duplicate(model))
    assert all(p.grad is None for p in model.parameters()) and all(
        p.grad is not None for p in other.parameters()
    )
    assert b"agspeed" not in pickle.dumps(model)
    with pytest.raises(ValueError, match="was not optimized"):
        report(other)


def test_a_dropped_model_is_freed():
    weight = weakref.ref(step(optimize(block(), backend="cpp", strict=True))[1].weight)
    gc.collect()
    assert weight() is None


def test_disabling(monkeypatch):
    monkeypatch.setenv("AGSPEED_DISABLE", "1")
    model = step(optimize(block(), strict=True))
    assert "forward" not in vars(model) and report(model).to_dict()["graphs"] == []


def test_the_report():
    model = optimize(block(width=512), backend="cpp", strict=True)
    assert report(model).to_dict()["tuning"]["done"] is False
    step(model, rows=64)
    found = json.loads(json.dumps(report(model).to_dict()))
    assert found.keys() == {
        "graphs",
        "kernels",
        "library_calls",
        "fallbacks",
        "routes",
        "compiled_share",
        "eager_time",
        "graph_breaks",
        "tuning",
    }
    assert any("aten.native_layer_norm" in kernel["ops"] for kernel in found["kernels"])
    assert all(kernel["backend"] == "cpp" and "extern" in kernel["source"] for kernel in found["kernels"])
    assert found["tuning"]["done"] and found["tuning"]["choices"]
    for choice in found["tuning"]["choices"]:
        assert choice["times"][choice["candidates"].index(choice["winner"])] > 0
    assert "aten.addmm x2" in str(report(model)) and len(str(report(model)).splitlines()) < 20


def test_a_line_at_the_start_when_autotuning_ends_and_when_a_step_has_been_timed(caplog, monkeypatch):
    monkeypatch.setattr(
        "agspeed_oss._frontend.graph.benchmark_against_eager", lambda *_: {"compiled": 1.0, "eager": 2.0}
    )
    with caplog.at_level(logging.INFO, "agspeed_oss"):
        step(step(step(optimize(block()))))
    first, second, last = (record.getMessage() for record in caplog.records if record.name == "agspeed_oss")
    assert "will be compiled" in first and "kernels" in second and "x eager's speed" in last


def test_both_sides_of_a_graph_break_are_compiled():
    def forward(net, x):
        hidden = net.first(x)
        return net.second(hidden if hidden.sum() > 0 else -hidden)

    found = check(Net(forward, first=block(), second=block()), torch.randn(8, 37))
    assert [graph["compiled"] for graph in found["graphs"]] == [True, True]
    assert [__file__ in each["location"] for each in found["graph_breaks"]] == [True]


def test_sizes_go_symbolic_when_one_changes():
    model = assert_trains_like_eager(block(), lambda number: torch.randn(5 + 3 * number, 37), steps=5)
    assert len(report(model).to_dict()["graphs"]) == 2


def uncapturable():
    return (
        Net(torch.compiler.disable(lambda net, x: net.layers(x)), layers=block()),
        step,
        "captured no graph",
    )


def ever_changing():
    def steps(model):
        for number in range(12):
            model.label = str(number)
            step(model)

    return (
        Net(lambda net, x: x * len(net.label) + net.bias, bias=nn.Parameter(torch.ones(37))),
        steps,
        "recompile limit",
    )


def without_a_compiler():
    def steps(model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CXX", "false")
            step(step(model))

    return block(), steps, "compiler"


@pytest.mark.parametrize("case", [uncapturable, ever_changing, without_a_compiler])
def test_what_cannot_be_compiled_raises_or_warns_once(case):
    step(optimize(block(), backend="cpp"))  # loads the extension
    model, steps, reason = case()
    with pytest.raises(RuntimeError, match=reason):
        steps(optimize(copy.deepcopy(model), backend="cpp", strict=True))
    with pytest.warns(UserWarning, match=reason) as caught:
        steps(optimize(model, backend="cpp"))
    assert sum(reason in str(warning.message) for warning in caught) == 1
    assert all(p.grad is not None for p in model.parameters())
    assert any(reason in fallback["reason"] for fallback in report(model).to_dict()["fallbacks"])


def test_bad_input_gets_eagers_error_and_spoils_nothing():
    model = optimize(block(), backend="cpp", strict=True)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.randn(8, 36))
    assert kernel_names(step(model)) and report(model).to_dict()["fallbacks"] == []
