"""Training goes on eagerly while a graph is built, unless the cache has it or a setting forbids that."""

import copy
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
from harness import Net, block, compiled_calls, kernel_names, run
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import _extension, optimize, report
from agspeed_oss._compiler import pipeline
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend import background, graph
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._support import toolchain, workers
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import FallbackWarning
from agspeed_oss._support.routes import Reason, Route
from agspeed_oss._trace import tracing


@pytest.fixture(autouse=True)
def by_default_and_ours_wins(monkeypatch):
    _extension.load(Cache.open(None))  # or its build would take some of the calls that these tests count
    monkeypatch.delenv("AGSPEED_BACKGROUND")
    monkeypatch.setattr(autotuner, "winner", lambda times: next(iter(times)))


@pytest.fixture
def new(request):
    """Makes the same model each time, which no other test has."""
    width = 20 + [item.nodeid for item in request.session.items].index(request.node.nodeid) % 1000

    def new():
        torch.manual_seed(0)
        return type(request.node.name, (Net,), {})(lambda net, x: net.block(x).tanh(), block=block(width))

    return new


def is_done(model):
    return report(model).to_dict()["tuning"]["done"]


def calls_while_building(model):
    record = record_of(model)
    decisions = sum((Counter(each.decisions) for each in (record, *record.graphs)), Counter())
    return sum(count for (_, reason), count in decisions.items() if reason is Reason.BUILDING)


def wait_for_the_compilers():
    while workers.are_busy():
        time.sleep(0.01)


def train_until_done(model, eager, rows=lambda _: 4):
    for call in range(60):
        x = torch.randn(rows(call), 37)
        assert_close(run(model, [x]), run(eager, [x]))
        if is_done(model):
            return
        wait_for_the_compilers()
    raise AssertionError("it is never done")


def test_steps_go_on_while_a_compiler_runs(new, monkeypatch, tmp_path):
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    may_end, compile_library = threading.Event(), toolchain.compile_library
    monkeypatch.setattr(toolchain, "compile_library", lambda *args: (may_end.wait(), compile_library(*args)))
    model, eager = optimize(new()), new()
    try:
        for _ in range(6):
            x = torch.randn(4, 37)
            assert_close(run(model, [x]), run(eager, [x]))
            assert not (is_done(model) or compiled_calls(model))
    finally:
        may_end.set()
    train_until_done(model, eager)
    assert compiled_calls(model) == 1 and kernel_names(model)


def test_what_the_cache_has_never_starts_eagerly_and_repeats_its_bits(new):
    train_until_done(first := optimize(new()), new())
    later, x = optimize(new()), torch.randn(4, 37)
    assert_close(run(later, [x]), run(first, [x]), rtol=0, atol=0)
    assert calls_while_building(first) and not calls_while_building(later) and is_done(later)


@pytest.mark.parametrize("options", [{"strict": True}, {"backend": "cpp"}, {"memory_budget": 0.5}, {}])
def test_some_settings_compile_before_the_first_step(options, new, monkeypatch):
    if not options:
        monkeypatch.setenv("AGSPEED_BACKGROUND", "0")
    run(model := optimize(new(), **options), [torch.randn(4, 37)])
    assert compiled_calls(model) == 1 and not calls_while_building(model)


def test_so_does_deterministic_mode(new):
    torch.use_deterministic_algorithms(True)
    try:
        run(model := optimize(new()), [torch.randn(4, 37)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert compiled_calls(model) == 1 and not calls_while_building(model)


def test_a_checkpoint_recomputes_on_the_route_of_its_forward(new):
    model, eager, x = optimize(new()), new(), torch.randn(4, 37)
    for side in model, eager:
        outside = side(x) + side(x)
        (outside + checkpoint(side, x, use_reentrant=False)).sum().backward()
    assert_close(*([p.grad for p in side.parameters()] for side in (model, eager)))
    assert calls_while_building(model) == 2 and compiled_calls(model) == 2


def test_a_static_ddp_graph_takes_one_route_from_the_start(tmp_path):
    """Its reducer counts each parameter's hooks, and eager fires none for the threshold."""
    gated = Net(
        lambda net, x: net.block(x) * (x > net.limit), block=block(19), limit=nn.Parameter(torch.zeros(()))
    )
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(optimize(gated), static_graph=True)
        for _ in range(4):
            wrapped(torch.randn(4, 37)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert compiled_calls(gated) == 4


def test_sizes_that_vary_from_the_start_get_one_graph(new):
    train_until_done(model := optimize(new()), new(), rows=lambda call: 4 + call)
    assert len(record_of(model).graphs) == 1


def test_a_graph_for_sizes_that_never_return_is_not_waited_for(new):
    train_until_done(model := optimize(new()), new(), rows=lambda call: max(call + 3, 4))
    assert [bool(each.programs) for each in record_of(model).graphs] == [False, True]


@pytest.mark.parametrize("checks_first_launch", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_autotuning_is_spread_over_calls(checks_first_launch, monkeypatch):
    monkeypatch.setattr(TARGETS["cpu"], "checks_first_launch", checks_first_launch)
    monkeypatch.setattr(background, "has_time", lambda _: True)
    monkeypatch.setattr(background, "SECONDS_A_CALL", 0)
    monkeypatch.setattr(autotuner, "MEASURING_SHARE", 0)
    width = 203 + 200 * checks_first_launch
    eager = nn.Sequential(nn.Linear(37, width), nn.Tanh(), nn.Linear(width, 61))
    model, choices = optimize(copy.deepcopy(eager)), [0]
    while not is_done(model):
        assert_close(run(model, [x := torch.randn(8, 37)]), run(eager, [x]))
        wait_for_the_compilers()
        choices.append(len(record_of(model).choices))
    assert choices[-1] > 4 and max(b - a for a, b in itertools.pairwise(choices[:-1])) == 1
    assert kernel_names(model) and not record_of(model).fallbacks


@pytest.fixture
def one_stage_a_call(monkeypatch):
    monkeypatch.setattr(background, "has_time", lambda session: not session.seconds_worked_in_this_call())
    monkeypatch.setattr(background, "SECONDS_A_CALL", 600)  # autotuning is one stage on a busy machine too


def with_switches(net, x):
    with torch.autocast("cpu", enabled=False):
        hidden = net.norm(net.block(x))
    with torch.no_grad():
        scale = hidden.abs().mean()
    return nn.functional.dropout(hidden / scale, 0.5)


def test_backward_is_derived_in_a_later_call_than_dynamos_and_is_the_same(one_stage_a_call, monkeypatch):
    def new():
        torch.manual_seed(0)
        return type("TracedLater", (Net,), {})(
            with_switches, block=block(18), norm=nn.BatchNorm1d(37)
        ).double()

    def note(module, inputs, programs, *rest):
        traced = tracing.trace(module, inputs, programs, *rest)
        graphs.append((programs.forward_module.code, programs.backward_module.code))
        return traced

    monkeypatch.setattr(tracing, "_key", lambda *_: None)
    monkeypatch.setattr(graph, "trace", note)
    model, eager, graphs, counts, state = optimize(new()), new(), [], [], random.getstate()
    while not is_done(model):
        x = torch.randn(2, 4, 37).double()[len(counts) % 2]  # no guard covers where a view begins
        assert_close(*(torch.manual_seed(1) and (run(side, [x]), torch.rand(1)) for side in (model, eager)))
        counts.append((len(record_of(model).graphs), len(graphs)))
        wait_for_the_compilers()
    assert counts[:3] == [(0, 0), (1, 0), (1, 1)] and kernel_names(model)
    assert random.getstate() == state and torch.is_grad_enabled()
    run(optimize(new(), strict=True), [x])
    assert graphs[0] == graphs[1]


def test_a_later_trace_serves_the_next_run(one_stage_a_call, monkeypatch):
    def new():
        torch.manual_seed(0)
        parts = {"block": block(16), "norm": nn.BatchNorm1d(37)}
        return type("StoredLater", (Net,), {})(lambda net, x: net.norm(net.block(x)), **parts)

    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0)
    first, x = optimize(new()), torch.randn(4, 37)
    while not is_done(first):
        run(first, [x]), wait_for_the_compilers()
    monkeypatch.setattr(tracing, "trace_with_autograd", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(pipeline, "lower", mock.Mock(side_effect=AssertionError))
    run(later := optimize(new()), [x])
    assert calls_while_building(first) > 2 and compiled_calls(later) == 1


def test_a_later_trace_is_guarded_against_inputs_that_overlap(one_stage_a_call):
    def forward(net, written, read):
        written.mul_(2)
        return net.block(read)

    def inputs(start):
        whole = torch.linspace(-1, 1, 8 * 37).view(8, 37)
        return whole[:4], whole[start : start + 4]

    eager = type("OverlapsLater", (Net,), {})(forward, block=block(17))
    model = optimize(copy.deepcopy(eager))
    for start in 4, 4, 2, 4, 2, 1, 2, 4:
        assert_close(model(*inputs(start)), eager(*inputs(start)))
        wait_for_the_compilers()
    assert compiled_calls(model)


def test_a_checkpoint_ends_the_wait_for_a_later_trace(new, one_stage_a_call):
    test_a_checkpoint_recomputes_on_the_route_of_its_forward(new)


def test_a_later_trace_that_fails_leaves_the_graph_to_eager(new, one_stage_a_call, monkeypatch):
    def fail(*_, **__):
        torch.set_grad_enabled(False)
        raise RuntimeError("no derivative")

    monkeypatch.setattr("torch._functorch.aot_autograd.aot_module_simplified", fail)
    with pytest.warns(FallbackWarning, match="no derivative"):
        train_until_done(model := optimize(new()), new())
    assert calls_while_building(model) == 2 and not compiled_calls(model)


def raising_in_aot_autograd(error):
    @torch.compiler.allow_in_graph
    def double(x):
        if get_proxy_mode():
            raise error
        return 2 * x

    return double


@pytest.mark.parametrize("is_later", [False, True])
def test_a_trace_that_fails_inside_a_transform_leaves_the_graph_to_eager(is_later, monkeypatch):
    def forward(net, x):
        return torch.vmap(torch.func.grad(lambda row: double(row).sin().sum()))(net.block(x))

    double = raising_in_aot_autograd(RuntimeError("no derivative"))
    monkeypatch.setattr(background, "puts_off_tracing", lambda _: is_later)
    eager, x = Net(forward, block=block(16)), torch.randn(4, 37)
    model = optimize(copy.deepcopy(eager), backend="cpp")
    with pytest.warns(FallbackWarning, match="no derivative") as warnings:
        assert_close(run(model, [x]), run(eager, [x]))
    assert len(warnings) == 1
    checkpoint(eager.block, x, use_reentrant=False)  # it needs hooks on saved tensors


def test_a_later_trace_knows_as_well_that_it_is_compiling(monkeypatch):
    @torch.compiler.allow_in_graph
    def noting(x):
        if get_proxy_mode():
            answers.append(torch.compiler.is_compiling())
        return x.sin()

    answers, is_later = [], iter([False, True])
    monkeypatch.setattr(background, "puts_off_tracing", lambda _: next(is_later))
    for _ in range(2):
        optimize(Net(lambda _, x: noting(x)), backend="cpp", strict=True)(torch.randn(4, requires_grad=True))
    assert len(answers) == 2 and answers[0] == answers[1] and not torch.compiler.is_compiling()


def test_a_job_that_has_ended_keeps_nobody_waiting(monkeypatch):
    """Its thread may be held up before it has said so."""
    monkeypatch.setattr(workers, "_unfinished", {job := Future()})
    assert workers.are_busy()
    job.set_result(None)
    assert not workers.are_busy(patience=60)


def test_a_whole_step_goes_on_too(new, monkeypatch):
    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step

    models, is_busy = (new(), new()), itertools.chain([True] * 4, itertools.repeat(False))
    monkeypatch.setattr(background, "compilers_are_busy", lambda *_: next(is_busy))
    monkeypatch.setattr(background, "has_time", lambda _: True)
    ours, eager = optimize(training(models[0])), training(models[1])
    for _ in range(8):
        assert not is_done(ours) or compiled_calls(ours)
        ours(x := torch.randn(4, 37)), eager(x)
        assert_close(*(model.state_dict() for model in models))
    assert calls_while_building(ours) == 1 + 4 and compiled_calls(ours) == 2 and is_done(ours)


def test_the_extension_is_built_beside_the_training(new, monkeypatch, tmp_path):
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path / "cache"))
    may_end = threading.Event()
    with (
        mock.patch.multiple(_extension, _is_loaded=False, _INSTALL_DIRECTORY=tmp_path),
        mock.patch.object(_extension, "build_library", lambda output: (may_end.wait(), output.touch())),
    ):
        model = optimize(new())
        for _ in range(3):
            run(model, [torch.randn(4, 37)])
        may_end.set()
        wait_for_the_compilers()
        assert _extension.build_in_background(Cache.open(tmp_path / "cache"))
    assert record_of(model).decisions == {(Route.EAGER, Reason.BUILDING): 3}
    train_until_done(model, new())


@pytest.mark.parametrize(("verdicts", "compiled"), [("wlll", 17), ("wllw", 24)])
def test_a_graph_that_keeps_losing_goes_back_to_eager(verdicts, compiled, new, monkeypatch):
    monkeypatch.setenv("AGSPEED_BACKGROUND", "0")
    monkeypatch.setattr(
        autotuner,
        "winner",
        lambda times: min(times, key=times.get) if "eager" in times else next(iter(times)),
    )
    monkeypatch.setattr(graph, "SECOND_BENCHMARK", 16)
    times = [{"compiled": 1.0, "eager": 2.0 if verdict == "w" else 0.5} for verdict in "w" + verdicts]
    model, eager = optimize(new()), new()
    with mock.patch.object(graph, "benchmark_against_eager", side_effect=times):
        for rows in range(4, 29):
            assert_close(run(model, [x := torch.randn(rows, 37)]), run(eager, [x]))
    dynamic = record_of(model).graphs[1]
    assert dynamic.count(Route.COMPILED) == compiled
    assert dynamic.decisions.get((Route.FX_GRAPH, Reason.KEEPS_LOSING), 0) == 24 - compiled
