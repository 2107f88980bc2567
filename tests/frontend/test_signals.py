"""What a signal handler raises while we compile reaches the script, and harms nothing."""

import contextlib
import copy
import io
import signal
import sys
import threading

import pytest
import torch
from harness import kernel_names, run
from torch import nn
from torch.testing import assert_close

from agspeed_oss import optimize, report
from agspeed_oss._compiler import pipeline
from agspeed_oss._frontend import step
from agspeed_oss._frontend.optimize import session_of
from agspeed_oss._torch.compat.signals import interruptible


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@pytest.fixture(autouse=True)
def handler():
    earlier = signal.signal(signal.SIGUSR1, preempt)
    yield
    signal.signal(signal.SIGUSR1, earlier)


def signal_in(monkeypatch, owner, name, call=0):
    stock, calls = getattr(owner, name), iter(range(10**6))

    def function(*args, **kwargs):
        if next(calls) == call:
            signal.raise_signal(signal.SIGUSR1)
        return stock(*args, **kwargs)

    monkeypatch.setattr(owner, name, function)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


PLACES = {
    "Dynamo": lambda: (torch._dynamo.output_graph.OutputGraph, "create_proxy"),
    "AOTAutograd": lambda: (torch.fx.Tracer, "create_args_for_root"),
    "a flag that torch would leave set": lambda: (torch.fx._symbolic_trace, "_autowrap_check"),
    "forward": lambda: (pipeline, "lower"),
    "backward": lambda: (pipeline, "lower", 1),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_the_exception_arrives_and_the_next_call_compiles(place, monkeypatch):
    eager, x = layers(), torch.randn(3, 4)
    model = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    signal_in(monkeypatch, *place())
    with pytest.raises(Preempted):
        run(model, [x])
    assert_close(run(model, [x]), run(eager, [x]))
    assert kernel_names(model) and not report(model).to_dict()["fallbacks"]
    assert signal.getsignal(signal.SIGUSR1) is preempt and sys.getprofile() is None


def test_a_whole_step_is_not_taken_apart_by_the_exception(monkeypatch):
    def update(model, x):
        model.zero_grad()
        model(x).square().sum().backward()

    eager, x = layers(), torch.randn(3, 4)
    model, optimized = copy.deepcopy(eager), optimize(update, backend="cpp", strict=True)
    signal_in(monkeypatch, step, "compile_graph")
    with pytest.raises(Preempted):
        for _ in range(4):
            optimized(model, x)
    optimized(model, x), update(eager, x)
    assert_close(model[0].weight.grad, eager[0].weight.grad)
    record = session_of(optimized).record
    assert any(graph.is_a_step and graph.programs for graph in record.graphs) and not record.graph_breaks


def test_a_handler_runs_once_and_can_save_the_model(monkeypatch):
    model, saved = optimize(layers(), backend="cpp", strict=True), []

    def save(*_):
        saved.append(file := io.BytesIO())
        torch.save({name: tensor * 1 for name, tensor in model.state_dict().items()}, file)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    signal.signal(signal.SIGUSR1, save)
    signal_in(monkeypatch, *PLACES["AOTAutograd"]())
    run(model, [torch.randn(3, 4)])
    [file] = saved
    assert_close(torch.load(io.BytesIO(file.getvalue())), dict(model.state_dict()))
    assert kernel_names(model) and signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_the_exception_ends_a_wait_inside_a_context_manager():
    @contextlib.contextmanager
    def locked():
        signal.raise_signal(signal.SIGUSR1)
        waits.append(threading.Event().wait(5))
        yield

    waits = []
    with pytest.raises(Preempted), interruptible(), contextlib.suppress(Exception), locked():
        pass
    assert not waits
