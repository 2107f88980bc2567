"""The benchmark against eager, and what a filled cache saves a later run."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, block, kernel_names, run
from torch import nn

from agspeed_oss import _extension, optimize, report
from agspeed_oss._compiler.routine import BoundRoutine, Sizes
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend import graph
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._frontend.programs import Programs
from agspeed_oss._runtime import Autotuner
from agspeed_oss._runtime.autotune import benchmark
from agspeed_oss._runtime.autotune.site import AutotuneSite
from agspeed_oss._support import toolchain
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import memory
from agspeed_oss._torch.aot.tracing import trace_with_autograd
from agspeed_oss._trace import tracing


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    _extension.load(Cache.open(None))
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0)


@pytest.mark.parametrize(("eager_seconds", "compiled"), [(2.0, True), (0.5, False)])
def test_a_graph_that_loses_to_eager_runs_eagerly(eager_seconds, compiled, monkeypatch):
    monkeypatch.setattr(
        graph, "benchmark_against_eager", lambda *_: {"compiled": 1.0, "eager": eager_seconds}
    )
    model = optimize(block(), strict=True)
    for _ in range(2):
        assert ("Compiled" in model(torch.randn(8, 37)).grad_fn.name()) == compiled
    assert report(model).to_dict()["graphs"][0]["compiled"] == compiled


@pytest.mark.parametrize("long_seconds", [0, 1e9], ids=["by a lower bound", "in full"])
def test_a_benchmark_leaves_no_trace(long_seconds, monkeypatch):
    monkeypatch.setattr(TARGETS["cpu"], "long_step_seconds", long_seconds)
    model = nn.Sequential(nn.Linear(37, 37), nn.BatchNorm1d(37), nn.Dropout(1e-12), nn.ReLU())
    eager, hook, x = copy.deepcopy(model), mock.Mock(return_value=None), torch.randn(8, 37)
    model[0].weight.register_hook(hook)
    with mock.patch.object(
        Programs, "_run_forward", autospec=True, side_effect=Programs._run_forward
    ) as runs:
        found = run(optimize(model, strict=True), [x])
    torch.testing.assert_close(found, run(eager, [x]))
    assert runs.call_count >= 2 and hook.call_count == 1


def test_a_benchmark_keeps_backward_on_the_thread_that_holds_the_locks(monkeypatch):
    """Only a GPU's backward would leave it, so this looks at the switch."""
    switches = set()
    monkeypatch.setattr(
        benchmark, "_step", lambda *_: switches.add(torch.autograd.is_multithreading_enabled())
    )
    run(optimize(block(), strict=True), [torch.randn(8, 37)])
    assert switches == {False} and torch.autograd.is_multithreading_enabled()


def test_a_benchmark_that_fails_does_not_end_the_step(monkeypatch):
    monkeypatch.setattr(graph, "benchmark_against_eager", mock.Mock(side_effect=torch.OutOfMemoryError))
    run(model := optimize(block(), strict=True), [torch.randn(8, 37)])
    assert kernel_names(model)


def test_strict_hears_of_a_failure_to_compile_inside_a_benchmark(monkeypatch):
    monkeypatch.setattr(
        graph, "benchmark_against_eager", mock.Mock(side_effect=graph.CompileError("a wrong kernel"))
    )
    with pytest.raises(RuntimeError, match="a wrong kernel"):
        run(optimize(block(), strict=True), [torch.randn(8, 37)])


@pytest.mark.parametrize(
    ("eager_has_run", "bound", "eager", "verdict", "runs"),
    [
        (False, 9, 9, 3, "b"),
        (False, 2, 9, 2, "bb"),
        (False, 1.2, 9, 1.2, "bb-oo"),
        (False, 1.05, 9, 1.05, "bb-oo-bb"),
        (False, 0.5, 0.8, 0.8, "bb-oo-bb-ee"),
        (True, 2, 9, 2, "b"),
        (True, 0.5, 0.8, 0.8, "b-oo-bb-ee"),
    ],
)
def test_a_long_benchmark_frees_one_sides_memory_before_the_other_runs(
    eager_has_run, bound, eager, verdict, runs, monkeypatch
):
    seen = []
    monkeypatch.setattr(benchmark, "BENCHMARK_GIVES_UP_AT", 3)
    sides = (
        (lambda *_, n=name, s=seconds: seen.append(n) or s)
        for name, seconds in zip("oeb", (1, eager, bound), strict=True)
    )
    assert benchmark._long_benchmark(1, *sides, lambda: seen.append("-"), eager_has_run) == (1, verdict)
    assert "".join(seen) == f"-{runs}"


def test_a_benchmark_in_turns_frees_our_memory_before_eager_runs():
    seen = []
    sides = (lambda n=name, s=seconds: seen.append(n) or s for name, seconds in (("o", 1), ("e", 2)))
    assert (
        benchmark._benchmark_in_turns(3, *sides, lambda: seen.append("-")) == (1, 2)
        and "".join(seen) == "oo-eee"
    )


def test_a_benchmarkd_run_gives_the_bits_of_a_warm_one_and_leaves_the_same_generator(monkeypatch):
    def won(*arguments):
        benchmark.benchmark_against_eager(*arguments)
        return {"compiled": 1.0, "eager": 2.0}

    def first_step():
        torch.manual_seed(0)
        layers = nn.Sequential(block(), nn.Dropout(0.5), nn.Dropout1d(0.2))
        noisy = Net(lambda net, x: net.layers(x + torch.randn_like(x)), layers=layers)
        found = run(optimize(noisy, strict=True), [torch.randn(8, 37)])
        assert kernel_names(noisy)
        return found, torch.get_rng_state()

    monkeypatch.setattr(graph, "benchmark_against_eager", timed := mock.Mock(side_effect=won))
    torch.testing.assert_close(first_step(), first_step(), rtol=0, atol=0)
    assert timed.call_count == 1


def test_autotuning_draws_no_random_numbers():
    model, x = block(width=512), torch.randn(64, 37)
    state = torch.get_rng_state()
    run(optimize(model, strict=True), [x])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_stored_choice_is_dropped_when_our_code_changes(tmp_path, monkeypatch):
    def winner(**times):
        return (
            Autotuner(Cache.open(tmp_path), [])
            .choose("", "key", torch.device("cpu"), times, times.copy)
            .winner
        )

    assert winner(a=2.0, b=1.0) == winner(a=1.0, b=2.0) == "b"
    monkeypatch.setattr("agspeed_oss._runtime.autotune.autotuner.code_version", lambda: "another")
    assert winner(a=1.0, b=2.0) == "a"


def test_a_choice_holds_for_one_precision_of_gemms(tmp_path):
    def choose(winner):
        times = {"blas": 2.0, "onednn": 2.0, winner: 1.0}
        autotuner = Autotuner(Cache.open(tmp_path), [])
        return autotuner.choose("mm", "mm", torch.device("cpu"), times, lambda: times).winner

    assert (choose("blas"), choose("onednn")) == ("blas", "blas")
    with mock.patch.object(type(torch.backends.mkldnn), "matmul", SimpleNamespace(fp32_precision="bf16")):
        assert choose("onednn") == "onednn"


def test_deterministic_mode_times_nothing():
    torch.use_deterministic_algorithms(True)
    try:
        with (
            mock.patch.object(AutotuneSite, "_measure") as measure,
            mock.patch.object(graph, "benchmark_against_eager") as timed,
        ):
            run(model := optimize(block(width=512), strict=True), [torch.randn(64, 37)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert kernel_names(model) and not measure.called and not timed.called


def test_a_result_from_malloc_is_charged_for_its_page_faults(tmp_path):
    def copying(function):
        return lambda _sizes: BoundRoutine(
            lambda operands: [function(*operands)], fills=False, thunk=object()
        )

    candidates = {
        "malloc": copying(torch.clone),
        "pool": copying(lambda x: memory.empty(x.shape, x.dtype).copy_(x)),
    }
    autotuner, x = (
        Autotuner(Cache.open(tmp_path), choices := [], clock=lambda f, _: f() or 1e-6),
        torch.ones(1 << 20),
    )
    AutotuneSite(autotuner, "copy", "copy", candidates, is_kernel=False).prepare(
        SimpleNamespace(operands=[x]), [x], Sizes({})
    )
    assert choices[0].winner == "pool" and choices[0].seconds["pool"] == 1e-6


def network():
    def forward(net, x, labels):
        logits = net.layers(F.dropout(net.norm(x), 0.2)) * torch.tensor(2.0)
        return F.cross_entropy(logits, labels), logits, net.unused(x).detach()

    torch.manual_seed(0)
    model = Net(forward, norm=nn.BatchNorm1d(37), layers=block(width=512), unused=nn.Linear(37, 2))
    return optimize(model, backend="cpp", strict=True), [torch.randn(64, 37), torch.randint(37, (64,))]


def test_a_warm_start_traces_compiles_and_times_nothing_and_gives_the_same_bits():
    cold = run(*network())
    with (
        mock.patch.object(tracing, "trace_with_autograd", side_effect=AssertionError),
        mock.patch.object(toolchain, "compile_library", side_effect=AssertionError),
        mock.patch.object(AutotuneSite, "_measure", side_effect=AssertionError),
    ):
        model, inputs = network()
        torch.testing.assert_close(run(model, inputs), cold, rtol=0, atol=0)
    assert report(model).to_dict()["graphs"][0]["gradient_rules"] == ["gelu"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, inputs: setattr(model.norm, "eps", 0.1),
        lambda model, inputs: model.norm.eval(),
        lambda model, inputs: model.norm.requires_grad_(False),
        lambda model, inputs: inputs.__setitem__(0, inputs[0].t().contiguous().t()),
        lambda model, inputs: inputs.__setitem__(0, torch._neg_view(inputs[0])),
    ],
    ids=["a constant", "the mode", "what is trained", "strides", "the sign bit"],
)
def test_a_stored_trace_serves_only_the_same_graph(change):
    run(*network())
    model, inputs = network()
    change(model, inputs)
    with mock.patch.object(tracing, "trace_with_autograd", wraps=trace_with_autograd) as traced:
        run(model, inputs)
    assert traced.called


def test_a_long_graph_that_refuses_hooks_on_saved_tensors_is_benchmarked(monkeypatch):
    def forward(net, x):
        return torch.func.grad(lambda hidden: hidden.sin().sum())(net.layers(x))

    monkeypatch.setattr(TARGETS["cpu"], "long_step_seconds", 0)
    model = optimize(Net(forward, layers=block()), strict=True)
    run(model, [torch.randn(512, 37)])
    assert [bool(each.benchmark) for each in record_of(model).graphs] == [True]
