"""Whatever goes wrong, training goes on or stops with the user's own error, and the next run is sound."""

import copy
import ctypes
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import (
    Net,
    assert_as_close_as_eager,
    assert_trains_like_eager,
    block,
    check,
    kernel_names,
    resident_bytes,
    run,
)
from torch import nn

from agspeed_oss import _extension, optimize
from agspeed_oss._frontend import graph
from agspeed_oss._runtime.autotune import site
from agspeed_oss._support import toolchain, workers
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import memory, routines
from agspeed_oss._torch.dynamo.utils import objects_are_frozen
from agspeed_oss._trace import tracing

compiled = partial(optimize, backend="cpp", strict=True)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    _extension.load(Cache.open(None))
    assert not workers.are_busy(patience=600)  # or an earlier test's build could take this one's fault
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_sound(ours=None):
    """The model, or a new one, computes eager's results with kernels."""
    ours, x = ours or compiled(block(width=512)), torch.randn(64, 37)
    exact = run(copy.deepcopy(ours).double(), [x.double()])
    assert_as_close_as_eager(run(ours, [x]), run(copy.deepcopy(ours), [x]), exact)
    assert kernel_names(ours)


def failing_once(owner, name, error, call):
    """Patches a function so that its `call`-th call raises."""
    real, calls = getattr(owner, name), iter(range(10**6))

    def function(*args, **kwargs):
        if next(calls) == call:
            raise error
        return real(*args, **kwargs)

    return mock.patch.object(owner, name, function)


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (tracing, "trace_with_autograd", 0),
        (toolchain, "compile_library", 0),
        (toolchain, "compile_library", 1),
        (site, "perform", 3),
    ],
    ids=["tracing", "first build", "second build", "autotuning"],
)
def test_ctrl_c_reaches_the_user_and_the_same_model_then_trains(owner, name, call):
    model = compiled(block(width=512))
    with failing_once(owner, name, KeyboardInterrupt, call), pytest.raises(KeyboardInterrupt):
        run(model, [torch.randn(64, 37)])
    assert torch.is_grad_enabled() and not objects_are_frozen()
    assert_sound(model)


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize("call", [0, 1, 2])
def test_no_memory_while_autotuning(call):
    with failing_once(site, "perform", torch.OutOfMemoryError, call):
        assert_sound()


def in_a_process(code):
    prologue = "import os, signal; from test_faults import *"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", f"{prologue}; {code}"], env=variables)


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize(
    "victim", ["site.perform", pytest.param("toolchain.compile_library", marks=pytest.mark.slow)]
)
def test_the_run_after_a_kill_is_sound(victim):
    killed = in_a_process(f"{victim} = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL); assert_sound()")
    assert killed.wait() == -signal.SIGKILL
    assert_sound()


@pytest.mark.slow
@pytest.mark.usefixtures("cache_directory")
def test_eight_processes_share_one_cold_cache():
    assert [process.wait() for process in [in_a_process("assert_sound()") for _ in range(8)]] == [0] * 8


def test_a_cache_of_truncated_files(cache_directory, monkeypatch):
    assert_sound()
    damaged = cache_directory.with_name("damaged")  # a copy, since loaded libraries are mapped from the first
    for path in cache_directory.glob("*/*"):
        (target := damaged / path.relative_to(cache_directory)).parent.mkdir(
            0o700, parents=True, exist_ok=True
        )
        target.write_bytes(path.read_bytes() if path.suffix == ".sum" else path.read_bytes()[:40])
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(damaged))
    assert_sound()


def test_another_processors_libraries_are_not_loaded(cache_directory, monkeypatch):
    assert_sound()
    libraries = len([*cache_directory.glob("*/*.so")])
    monkeypatch.setattr(toolchain, "processor", lambda: "another")
    monkeypatch.setattr(routines, "_builds", {})  # as in another process
    assert_sound()
    assert len([*cache_directory.glob("*/*.so")]) == 2 * libraries


def test_two_threads_call_one_cold_model():
    eager, inputs = block(width=512), torch.randn(12, 64, 37)
    ours = compiled(copy.deepcopy(eager))

    def gradients(model, x):
        return torch.autograd.grad(model(x).square().mean(), [*model.parameters()])

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(partial(gradients, ours), inputs))
    torch.testing.assert_close(found, [gradients(eager, x) for x in inputs])
    assert kernel_names(ours)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_fork_after_kernels_have_run():
    rows = torch.randn(128, 37)
    loader = torch.utils.data.DataLoader(rows, 64, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert kernel_names(assert_trains_like_eager(block(width=512), lambda number: list(loader)[number % 2]))


def test_a_graph_past_the_size_limit_runs_eagerly(monkeypatch):
    monkeypatch.setattr(graph, "MOST_NODES", 5)
    model, x = optimize(block()), torch.randn(8, 37)
    with pytest.warns(UserWarning, match="operations, and the limit is 5"):
        torch.testing.assert_close(run(model, [x]), run(copy.deepcopy(model), [x]), rtol=0, atol=0)


def test_the_users_names_never_become_code(backend):
    name = 'x*/#error")\n'
    scope = {}
    exec(
        compile("def forward(net, x): return net.get_submodule(NAME)(x).sin()", name, "exec"),
        {"NAME": name, "__name__": "odd"},
        scope,
    )
    model = type(name, (Net,), {})(scope["forward"], **{name: nn.LayerNorm(37)})
    found = check(model, torch.randn(8, 37), backend=backend)
    assert found["kernels"] and not any("#error" in k["source"] + k["name"] for k in found["kernels"])


def classify(net, tokens, features, labels):
    return F.cross_entropy(
        net.head(
            net.embedding(tokens).gather(1, tokens[:, None] % 37 + tokens[:, None] // 9 * 99) + features
        ),
        labels,
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t, x, y: (t + 10, x, y),
        lambda t, x, y: (t * 0 + 9, x, y),
        lambda t, x, y: (t, x, y * 0 + 5),
        lambda t, x, y: (t, x, y * 0 - 6),
        lambda t, x, y: (t, x[:, 1:], y),
        lambda t, x, y: (t, x.double(), y),
        lambda t, x, y: (t, x, y[1:]),
        lambda t, x, y: (t, x, y.float()),
    ],
    ids=[
        "token",
        "gathered index",
        "large label",
        "negative label",
        "width",
        "dtype",
        "label count",
        "label dtype",
    ],
)
def test_bad_input_after_good_gets_eagers_exception(spoil):
    eager = Net(classify, embedding=nn.Embedding(10, 37), head=nn.Linear(37, 5))
    ours, good = (
        compiled(copy.deepcopy(eager)),
        (torch.randint(9, (8,)), torch.randn(8, 37), torch.randint(5, (8,))),
    )
    ours(*good).backward()
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        eager(*spoil(*good))
    with pytest.raises(expected.type) as found:
        ours(*spoil(*good))
    assert str(found.value) == str(expected.value)
    torch.testing.assert_close(ours(*good), eager(*good))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_over_2000_steps():
    model = compiled(nn.Sequential(block(width=512), nn.Dropout(0.1)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def resident_after(steps):
        for _ in range(steps):
            model(torch.randn(64, 37)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return resident_bytes()

    resident_after(1)
    gc.collect()
    memory.release_spare_memory()  # or a leak could hide in what earlier tests freed
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
    before = resident_after(20)
    assert resident_after(2000) - before < 5 << 20
