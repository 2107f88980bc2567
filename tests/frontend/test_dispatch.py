"""Each call takes one of the dispatcher's routes, and the report and the log say which and why."""

import logging

import pytest
import torch
from harness import Net
from torch import nn

from agspeed_oss import optimize, report
from agspeed_oss._frontend import graph
from agspeed_oss._support.routes import Reason, Route


def routes(model, of):
    found = (each for each in report(model).to_dict()["routes"] if each["of"] == of)
    return {(Route(each["route"]), Reason(each["reason"])): each["calls"] for each in found}


def train(model, calls=1, rows=8):
    for _ in range(calls):
        model(torch.randn(rows, 16)).sum().backward()


def small():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh())


@pytest.fixture
def eager_seconds(monkeypatch):
    times = {"compiled": 1.0, "eager": 2.0}
    monkeypatch.setattr(graph, "benchmark_against_eager", lambda *_: times)
    return lambda seconds: times.update(eager=seconds)


def test_a_steady_call_skips_dynamo_and_python():
    train(model := optimize(small(), backend="cpp", strict=True), calls=10)
    assert routes(model, "Sequential") == {(Route.DYNAMO, Reason.USUAL): 2, (Route.DIRECT, Reason.USUAL): 8}
    assert routes(model, "graph 0") == {(Route.COMPILED, Reason.USUAL): 6, (Route.NATIVE, Reason.USUAL): 4}
    with torch.profiler.profile():
        train(model)
    assert routes(model, "graph 0")[Route.COMPILED, Reason.PROFILER] == 1


@pytest.mark.usefixtures("eager_seconds")
def test_the_report_and_the_log_say_why_a_call_ran_eagerly(caplog):
    model = optimize(small())
    with caplog.at_level(logging.DEBUG, "agspeed_oss._frontend.session"):
        train(model, calls=3), train(model, rows=2)
    with torch.no_grad():
        model.eval()(torch.randn(8, 16))
    found = routes(model, "Sequential")
    assert found[Route.EAGER, Reason.SHORT_BATCH] == found[Route.EAGER, Reason.EVALUATION] == 1
    assert Reason.SHORT_BATCH.value in caplog.text and Reason.SHORT_BATCH.value in str(report(model))


def test_a_slower_graph_is_left_before_dynamo_but_only_at_its_shapes(eager_seconds):
    eager_seconds(0.5)
    train(model := optimize(nn.Sequential(nn.Linear(16, 16), nn.Sigmoid())), calls=4)
    assert routes(model, "graph 0") == {(Route.FX_GRAPH, Reason.EAGER_IS_FASTER): 1}
    assert routes(model, "Sequential")[Route.EAGER, Reason.NO_GRAPH_PAYS] == 3
    eager_seconds(2.0)
    train(model, rows=64)
    assert routes(model, "graph 1") == {(Route.COMPILED, Reason.USUAL): 1}


def test_unusual_backward_passes():
    model = optimize(Net(lambda net, x: (h := net.a(x), net.b(h)), a=small(), b=small()), backend="cpp")
    hidden, output = model(torch.randn(8, 16))
    torch.autograd.grad(output.sum(), hidden, retain_graph=True)
    torch.autograd.grad(output.sum(), model.b[0].weight, create_graph=True)
    model(torch.randn(8, 16))
    assert routes(model, "graph 0") == {
        (Route.COMPILED, Reason.USUAL): 1,
        (Route.SEGMENT, Reason.RESULT_IS_WATCHED): 1,
        (Route.RERUN, Reason.CREATE_GRAPH): 1,
        (Route.FX_GRAPH, Reason.RERUNS_ARE_USUAL): 1,
    }


def test_a_whole_step():
    model = small()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step(x := torch.randn(8, 16))
    step = optimize(step, backend="cpp", strict=True)
    for _ in range(9):
        step(x)
    with torch.autograd.set_detect_anomaly(True):
        step(x)
    assert routes(step, "graph 0") == {
        (Route.EAGER, Reason.FIRST_OF_ITS_KIND): 1,
        (Route.COMPILED, Reason.USUAL): 5,
        (Route.NATIVE, Reason.USUAL): 3,
        (Route.EAGER, Reason.ANOMALY_MODE): 1,
    }
