"""What one thread does with a model, another thread does not feel."""

import contextlib
import copy
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Net, block, kernel_names, run
from torch import nn
from torch.utils.checkpoint import checkpoint

from agspeed_oss import _extension, optimize, verify
from agspeed_oss._compiler.target import forked_rng
from agspeed_oss._frontend import frames, graph
from agspeed_oss._runtime.autotune.benchmark import benchmark_against_eager
from agspeed_oss._support.cache import Cache

compiled = partial(optimize, backend="cpp", strict=True)


def with_dropout():
    return nn.Sequential(block(), nn.Dropout(0.5))


def elsewhere(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@contextlib.contextmanager
def a_thread_draws(draw):
    """Asserts that it gets no number twice."""
    drawn, done = [], threading.Event()

    def keep_drawing():
        while not done.wait(0.001):
            drawn.append(draw())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(keep_drawing)
        try:
            yield
        finally:
            done.set()
    assert len(set(drawn)) == len(drawn) > 10


def from_torch():
    return torch.randint(2**62, ()).item()


@pytest.mark.parametrize("draw", [from_torch, random.random])
def test_the_first_step_rewinds_no_generator(draw, tmp_path, monkeypatch):
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        graph, "benchmark_against_eager", lambda *given: benchmark_against_eager(*given) | {"compiled": 0.0}
    )
    model, x = optimize(with_dropout(), strict=True), torch.randn(8, 37)
    with a_thread_draws(draw):
        run(model, [x])
    assert kernel_names(model)


def test_a_draw_just_after_a_trace_is_not_rewound(monkeypatch):
    drawn, frozen = [], frames.old_objects_frozen

    @contextlib.contextmanager
    def and_then_a_draw():
        with frozen():
            yield
        drawn.append(thread.submit(random.random).result())

    monkeypatch.setattr(frames, "old_objects_frozen", and_then_a_draw)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        run(compiled(with_dropout()), [torch.randn(8, 37)])
    assert drawn and random.random() not in drawn


def test_verify_rewinds_no_generator_and_takes_no_other_draw_for_dropout():
    model, x = compiled(with_dropout()), torch.randn(8, 37)
    with a_thread_draws(from_torch), warnings.catch_warnings():
        warnings.filterwarnings("error", "dropout cannot")
        assert verify(model, x)["output"] < 1e-5
    assert kernel_names(model)


def test_tracing_draws_nothing_from_pythons_generator():
    eager, x = Net(lambda net, x: net.layers(x) * random.uniform(1, 2), layers=block()), torch.randn(8, 37)
    ours, found = compiled(copy.deepcopy(eager)), []
    for model in ours, eager:
        random.seed(0)
        found.append([model(x), model(x), random.random()])
    torch.testing.assert_close(*found)
    assert kernel_names(ours) and random.setstate.__self__ is random.random.__self__


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(5),
        lambda: torch.randperm(50),
        lambda: torch.randn(5, generator=torch.default_generator),
        lambda: torch.native_dropout(torch.ones(50), 0.5, True)[0],
        lambda: torch.multinomial(torch.ones(50), 5),
        lambda: torch.poisson(torch.ones(50)),
        lambda: F.rrelu(-torch.ones(5), training=True),
        lambda: F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 9, 8), dropout_p=0.5),
        lambda: (torch.manual_seed(5), torch.rand(5))[1],
    ],
)
def test_private_draws_are_the_usual_numbers_and_leave_the_process_generator_alone(draw):
    _extension.load(Cache.open(None))
    state = torch.get_rng_state()
    with forked_rng([]):
        found = draw()
        assert torch.equal(elsewhere(torch.get_rng_state), state)
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(found, draw())
    assert torch.random.default_generator is torch.default_generator


@contextlib.contextmanager
def halted_in_verify(model, x, call):
    """Another thread verifies, and stands still in its `call`-th call of a function around the model."""
    reached, done, calls = threading.Event(), threading.Event(), iter(range(9))

    @torch.compiler.disable
    def halt():
        if next(calls) == call:
            reached.set()
            done.wait()

    with ThreadPoolExecutor(1) as thread:
        verified = thread.submit(verify, compiled(lambda x: (halt(), model(x))[1]), x)
        verified.add_done_callback(lambda _: reached.set())
        try:
            reached.wait()
            yield verified
        finally:
            done.set()
    verified.result()


@pytest.mark.parametrize("reentrant", [True, False])
def test_verify_leaves_another_threads_training_alone(reentrant):
    other, trained, x = block(), compiled(with_dropout()), torch.randn(8, 37, requires_grad=True)

    def forward():
        trained.zero_grad(), torch.manual_seed(0)
        return checkpoint(trained, x, use_reentrant=reentrant).sum()

    weight = trained[0][1].weight
    forward().backward()
    expected, loss = weight.grad, forward()
    with halted_in_verify(other, x, call=0) as verified:
        loss.backward()
        torch.optim.SGD([weight], 1.0).step()
        stepped = weight.detach().clone()
    assert torch.equal(weight.grad, expected) and torch.equal(weight, stepped) and kernel_names(trained)
    assert len(verified.result()) == 2 + len([*other.parameters()])


def test_an_observer_sees_only_its_own_thread_and_keeps_backward_on_it():
    model, x, seen = compiled(block()), torch.randn(8, 37), []

    def observer(visit):
        seen.append(torch.autograd.is_multithreading_enabled())
        return visit.run()

    with model.forward.session.observed_by(observer):
        elsewhere(lambda: run(model, [x]))
        assert not seen
        run(model, [x])
    assert set(seen) == {False} and kernel_names(model)
