"""Captured code reads and changes Python's state as eager does: generators, globals, hooks and classes."""

import contextlib
import functools
import importlib
import logging
import os
import random
import runpy
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from harness import Net, kernel_names
from torch import nn
from torch.nn.modules import module as modules
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize
from agspeed_oss._frontend.optimize import session_of

compiled = functools.partial(optimize, backend="cpp", strict=True)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def generators():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return types.SimpleNamespace(
        python=random.Random(1), numpy=np.random.default_rng(1), torch=torch.Generator().manual_seed(1)
    )


def next_draws(own):
    """They show where each generator stands."""
    return [
        *(source.random() for source in (random, own.python, np.random, own.numpy)),
        *(torch.rand((), generator=generator) for generator in (None, own.torch)),
    ]


def shuffled(shuffle):
    shuffle(order := [0, 1, 2, 3])
    return order[0]


def drawn_twice(own):
    state = torch.get_rng_state()
    first = torch.randperm(4)
    torch.set_rng_state(state)
    return first + torch.randperm(4)


def forked(own):
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        return torch.randperm(4)


DRAWS = {
    "random": lambda own: torch.arange(4) * random.random(),
    "shuffle": lambda own: shuffled(random.shuffle),
    "sample": lambda own: random.sample([1, 2, 3], 1)[0],
    "seed": lambda own: (random.seed(4), random.random())[1],
    "own": lambda own: own.python.uniform(1, 2),
    "own shuffle": lambda own: shuffled(own.python.shuffle),
    "new": lambda own: random.Random(5).random(),
    "numpy": lambda own: torch.from_numpy(np.random.normal(size=4)).float(),
    "numpy seed": lambda own: (np.random.seed(2), torch.from_numpy(np.random.randint(9, size=4)))[1],
    "own numpy": lambda own: own.numpy.random(),
    "torch seed": lambda own: (torch.seed() == torch.initial_seed(), torch.manual_seed(1))[0],
    "torch state": drawn_twice,
    "fork": forked,
    "own torch": lambda own: torch.rand(4, generator=own.torch),
    "own torch seed": lambda own: torch.rand(4, generator=own.torch.manual_seed(7)),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_model_draws_eagers_numbers(draw):
    def history(prepare):
        own, found = generators(), []
        model = prepare(Net(lambda net, x: (net.layers(x), draw(own)), layers=layers()))
        for _ in range(4):
            found += [model(torch.randn(3, 4)), next_draws(own)]
        return model, found

    model, found = history(compiled)
    assert_close(found, history(lambda model: model)[1])
    assert kernel_names(model)


def test_a_step_draws_eagers_numbers_and_is_one_program_after_them():
    def history(prepare):
        own, model = generators(), layers()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @prepare
        def step(x):
            rows, scale = np.random.randint(0, 6, size=3), own.python.uniform(1, 2)
            optimizer.zero_grad()
            (model(x[rows]) * scale).square().sum().backward()
            optimizer.step()

        return step, [(step(torch.randn(6, 4)), model[0].weight.clone(), next_draws(own)) for _ in range(6)]

    step, found = history(compiled)
    assert_close(found, history(lambda step: step)[1])
    assert any(graph.is_a_step and graph.programs for graph in session_of(step).record.graphs)


def test_a_checkpoint_draws_again_in_backward():
    def history(prepare):
        own = generators()
        noisy = lambda x: (x * random.random()).sin()  # noqa: E731
        forward = lambda net, x: checkpoint(noisy, net.layers(x), use_reentrant=False)  # noqa: E731
        model = prepare(Net(forward, layers=layers()))
        (model(torch.randn(3, 4)) * model(torch.randn(3, 4))).sum().backward()
        return model, (model.layers[0].weight.grad, next_draws(own))

    model, found = history(compiled)
    assert_close(found, history(lambda model: model)[1])
    assert kernel_names(model)


SCRIPT = """
import collections, torch, agspeed_oss
Result = collections.namedtuple("Result", "value")
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
last = None

def forward(x):
    global last
    last = model(x)
    return Result(last).value

optimized, x = agspeed_oss.optimize(forward, backend="cpp", strict=True), torch.randn(3, 4)
for _ in range(3):
    torch.testing.assert_close([optimized(x), last], [model(x)] * 2)
assert agspeed_oss.report(optimized).to_dict()["kernels"]
"""


def imported_anew(path):
    sys.modules.pop(path.stem, None)
    importlib.import_module(path.stem)


@pytest.mark.parametrize(
    "run",
    [
        lambda path: runpy.run_path(str(path), run_name="__main__"),
        lambda path: exec(SCRIPT, {"__name__": "__main__"}),
        lambda path: exec(SCRIPT, {}),
        lambda path: importlib.reload(importlib.import_module(path.stem)),
        imported_anew,
    ],
    ids=["runpy", "exec as main", "exec", "reload", "import"],
)
def test_a_script_that_is_run_again_uses_its_own_globals(run, tmp_path, monkeypatch):
    (path := tmp_path / "run_twice.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        run(path), run(path)
    finally:
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("is_imported", [False, True])
def test_one_model_tells_apart_the_functions_of_two_runs(is_imported, monkeypatch):
    model, x, source = (
        compiled(Net(None, layers=layers())),
        torch.randn(3, 4),
        "f = lambda net, x: net.layers(x) * k",
    )
    code, functions = compile(source, "script", "exec"), {}
    for k in 2, 3:
        module = types.ModuleType("replaced")
        if is_imported:
            monkeypatch.setitem(sys.modules, module.__name__, module)
        module.k = k
        exec(source if is_imported else code, vars(module))
        functions[k] = module.f
        for earlier, model.function in functions.items():
            for _ in range(3):
                assert_close(model(x), model.layers(x) * earlier)
    assert kernel_names(model)


def doubled(tensors):
    return tuple(None if tensor is None else tensor * 2 for tensor in tensors)


@contextlib.contextmanager
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


SETTINGS = {}
CHANGES = {
    "forward hook": lambda: modules.register_module_forward_hook(lambda _, __, output: output * 2),
    "forward pre-hook": lambda: modules.register_module_forward_pre_hook(lambda _, x: doubled(x)),
    "backward hook": lambda: modules.register_module_full_backward_hook(lambda _, g, __: doubled(g)),
    "backward pre-hook": lambda: modules.register_module_full_backward_pre_hook(lambda _, g: doubled(g)),
    "forward": lambda: mock.patch.object(nn.Tanh, "forward", lambda _, x: x.sin()),
    "__call__": lambda: mock.patch.object(nn.Tanh, "__call__", lambda _, x: x.sin()),
    "environment": lambda: mock.patch.dict(os.environ, SCALE_OF_THIS_TEST="2"),
    "key": lambda: mock.patch.dict(SETTINGS, scale=2),
    "process group": process_group,
}


def configured(net, x):
    try:
        scale = SETTINGS["scale"]
    except KeyError:
        scale = int(os.getenv("SCALE_OF_THIS_TEST", "1"))
    return net.layers(x) * (3 if torch.distributed.is_initialized() else scale)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_late_change_of_global_state_holds_until_it_is_undone(change, monkeypatch):
    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)  # which a hook sets for good

    def history(prepare):
        torch.manual_seed(0)
        model, x, found = prepare(Net(configured, layers=layers())), torch.randn(3, 4, requires_grad=True), []
        for call in range(7):
            with change() if call in (4, 5) else contextlib.nullcontext():
                found.append([y := model(x), *torch.autograd.grad(y.sum(), x)])
        return model, found

    (model, found), (_, expected) = history(compiled), history(lambda model: model)
    assert_close(found, expected)
    assert kernel_names(model) and not torch.equal(expected[3][1], expected[4][1])


logger = logging.getLogger(__name__)


def talkative(net, x, rows):
    x = net.layers(x)
    logger.warning("picking %s", "rows")
    x = x[rows]
    logger.warning("picked")
    return x


def test_a_logger_gets_eagers_records_also_when_the_graph_raises(caplog):
    def records(model):
        caplog.clear()
        for _ in range(3):
            model(torch.randn(3, 4), torch.tensor([0, 2]))
        with pytest.raises(IndexError):
            model(torch.randn(3, 4), torch.tensor([0, 3]))
        return [
            (r.getMessage(), r.pathname, r.funcName, r.lineno) for r in caplog.records if r.name == __name__
        ]

    expected = records(model := Net(talkative, layers=layers()))
    assert records(compiled(model)) == expected and len(expected) == 7
    assert len(session_of(model).record.graphs) == 1 and kernel_names(model)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        return gradient * 2


def hooked(x):
    x.register_hook(lambda gradient: -gradient)
    return x


@pytest.mark.parametrize("between", [hooked, Doubled.apply], ids=["a hook", "a custom function"])
def test_an_attribute_that_is_assigned_before_and_after(between):
    def forward(net, x):
        net.body.eval()
        y = between(net.body(x)).sin()
        net.body.train()
        return y

    model = compiled(Net(forward, body=layers()))
    model(torch.randn(2, 4)).sum().backward()
    assert model.body.training and kernel_names(model)


def test_a_write_through_numpy_bumps_no_version():
    def refill(x):
        x.detach().numpy()[:] = 0.5
        return x + 1

    x = torch.zeros(4)
    assert_close(optimize(refill)(x), torch.full((4,), 1.5))
    assert x._version == 0
