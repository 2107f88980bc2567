"""A later run takes its traces from the cache, whatever sizes it begins with."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report
from agspeed_oss._compiler import pipeline
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend import graph
from agspeed_oss._ops import registry
from agspeed_oss._ops.loss_head import built_logits
from agspeed_oss._runtime.autotune.site import AutotuneSite
from agspeed_oss._support import toolchain
from agspeed_oss._torch.aot.tracing import trace_with_autograd
from agspeed_oss._trace import stored_programs, tracing


@pytest.fixture(autouse=True)
def small_graphs_count(monkeypatch):
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0)


@pytest.fixture
def make(request):
    """Makes the same model each time, which no other test has."""

    def make(function, **parts):
        torch.manual_seed(0)
        parts = {name: part() for name, part in parts.items()}
        return type(request.node.name, (Net,), {})(function, linear=nn.Linear(8, 8), **parts)

    return make


def compiled(model, backend="cpp"):
    return optimize(model, backend=backend, strict=True)


def graphs(model):
    return len(report(model).to_dict()["graphs"])


@contextlib.contextmanager
def nothing_is_redone():
    with (
        mock.patch.object(tracing, "trace_with_autograd", side_effect=AssertionError),
        mock.patch.object(pipeline, "lower", side_effect=AssertionError),
        mock.patch.object(toolchain, "compile_library", side_effect=AssertionError),
        mock.patch.object(AutotuneSite, "_measure", side_effect=AssertionError),
        mock.patch.object(graph, "benchmark_against_eager", side_effect=AssertionError),
    ):
        yield


def halves(net, x):
    first = net.linear(x)[:, : x.shape[1] // 2].softmax(1)
    return first.flatten(1) * x.shape[1] ** -0.5, x.mean(1)


def recurrent(net, x):
    return net.gru(net.linear(x))[0].tanh()


@pytest.mark.parametrize("function", [halves, recurrent])
def test_a_later_run_has_one_graph_for_all_lengths_and_redoes_nothing(function, make):
    def new():
        return make(function, gru=lambda: nn.GRU(8, 8, batch_first=True))

    first, later, eager = compiled(new()), compiled(new()), new()
    for length in 12, 20:
        run(first, [torch.randn(4, length, 8)])
    with nothing_is_redone():
        for length in 41, 12, 9:
            x = torch.randn(4, length, 8)
            assert_close(run(later, [x]), run(eager, [x]))
    assert (graphs(first), graphs(later)) == (2, 1)


def test_the_verdict_of_the_benchmark_serves_other_lengths(make):
    first, later = (compiled(make(halves), "auto") for _ in range(2))
    for length in 12, 20:
        run(first, [torch.randn(4, length, 8)])
    with nothing_is_redone():
        run(later, [torch.randn(4, 41, 8)])
    assert report(later).to_dict()["graphs"][0]["eager_seconds"]


def test_a_checkpoint_with_dropout_is_stored_too(make):
    def forward(net, x):
        return checkpoint(lambda x: F.dropout(net.linear(x)).sin(), x, use_reentrant=False)

    x = torch.randn(4, 8)
    cold = run(compiled(make(forward)), [x])
    with nothing_is_redone():
        assert_close(run(compiled(make(forward)), [x]), cold, rtol=0, atol=0)


@pytest.mark.parametrize("has_backward", [True, False])
@pytest.mark.parametrize("op", [torch.linalg.inv, torch.linalg.cholesky])
def test_an_op_that_checks_for_errors_is_stored_with_its_check(op, has_backward, make):
    def forward(net, x):
        with torch.set_grad_enabled(has_backward):
            return net.linear(op(x @ x.T))

    x = torch.randn(8, 32)
    cold = run(compiled(make(forward)), [x])
    with nothing_is_redone():
        assert_close(run(later := compiled(make(forward)), [x]), cold, rtol=0, atol=0)
        with pytest.raises(torch.linalg.LinAlgError):
            run(later, [0 * x])
    assert graphs(later) == 1


def test_a_stored_trace_knows_how_its_results_depend_on_each_other(make):
    def slope(model):
        hidden, loss = model(torch.ones(4, 8))
        return torch.autograd.grad(loss, hidden)

    def forward(net, x):
        return (hidden := net.linear(x).tanh()), hidden.sin().sum()

    slope(compiled(make(forward)))
    with nothing_is_redone():
        assert_close(slope(compiled(make(forward))), slope(make(forward)))


@pytest.mark.parametrize("lengths", [(6, 30, 7), (30, 6, 31)])
@pytest.mark.parametrize("is_so", [lambda n: n > 10, lambda n: n == 6], ids=["a bound", "a value"])
def test_what_tracing_assumed_is_checked_and_guarded(lengths, is_so, make, monkeypatch, tmp_path):
    """Dynamo does not see this branch. Only AOTAutograd does, as it does those in derivatives."""

    def branching(x):
        return x * 2 if is_so(x.shape[0]) else x * 3

    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))  # no key covers the replacement
    replacement = registry._Replacement(branching, torch.is_tensor, False)
    monkeypatch.setitem(registry.REPLACEMENTS, torch.sin, replacement)
    first, later = (compiled(make(lambda _, x: torch.sin(x))) for _ in range(2))
    for length in 5, 6:
        run(first, [torch.randn(length, 8)])
    with mock.patch.object(tracing, "trace_with_autograd", wraps=trace_with_autograd) as traced:
        for length in lengths:
            x = torch.randn(length, 8, requires_grad=True)
            assert_close(later(x), branching(x))
    assert traced.call_count == 1


def test_a_trace_does_not_serve_far_larger_sizes(make):
    first, later = (compiled(make(halves)) for _ in range(2))
    for length in 12, 20:
        run(first, [torch.randn(4, length, 8)])
    with mock.patch.object(tracing, "trace_with_autograd", wraps=trace_with_autograd) as traced:
        run(later, [torch.randn(4, 400, 8)])
    assert traced.called


@contextlib.contextmanager
def threads(count):
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


@contextlib.contextmanager
def tf32_for_convolutions():
    family = torch.backends.mkldnn.conv
    earlier, family.fp32_precision = family.fp32_precision, "tf32"
    try:
        yield
    finally:
        family.fp32_precision = earlier


CHANGES = {
    "the threads": lambda: threads(torch.get_num_threads() + 1),
    "the target": lambda: mock.patch.object(TARGETS["cpu"], "scatters_in_order", False),
    "the processor": lambda: mock.patch.object(TARGETS["cpu"], "hardware", str),
    "the precision of folded constants": tf32_for_convolutions,
    "our code": lambda: mock.patch.object(stored_programs, "code_version", str),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_programs_of_a_stored_trace_are_lowered_anew_after_a_change(change, make):
    x = torch.randn(4, 12, 8)
    run(compiled(make(halves)), [x])
    with (
        mock.patch.object(tracing, "trace_with_autograd", side_effect=AssertionError),
        mock.patch.object(pipeline, "lower", wraps=pipeline.lower) as lower,
        change(),
    ):
        assert_close(run(compiled(make(halves)), [x]), run(make(halves), [x]))
    assert lower.call_count == 2


def test_each_piece_of_backward_has_a_stored_program_of_its_own(make):
    def gradients(model, order):
        x = torch.linspace(-1, 1, 4 * 12 * 8).view(4, 12, 8).requires_grad_()
        return {n: torch.autograd.grad(model(x)[n].square().sum(), x) for n in order}

    gradients(compiled(make(halves)), (0, 1))
    with nothing_is_redone():
        assert_close(gradients(compiled(make(halves)), (1, 0)), gradients(make(halves), (1, 0)))


def test_a_program_that_relies_on_what_a_frame_learned_after_tracing_serves_no_other(make):
    """Under DDP, a frame's later graphs share its symbols, and may fix them."""

    def fixing_the_length(module, inputs, *rest):
        traced = tracing.trace(module, inputs, *rest)
        assert [int(x) for x in inputs if isinstance(x, torch.SymInt)] == [20]
        return traced

    first, later, eager = compiled(make(halves)), compiled(make(halves)), make(halves)
    run(first, [torch.randn(4, 12, 8)])
    with mock.patch.object(graph, "trace", fixing_the_length):
        run(first, [torch.randn(4, 20, 8)])
    with mock.patch.object(tracing, "trace_with_autograd", side_effect=AssertionError):
        assert_close(run(later, [x := torch.randn(4, 14, 8)]), run(eager, [x]))


def test_a_pass_can_edit_the_backward_of_a_stored_trace(make, monkeypatch):
    def forward(net, x, labels):
        logits = net.head(x)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits

    def new():
        return make(forward, head=lambda: nn.Linear(8, 1001))

    def gradient(model, rows):
        torch.manual_seed(rows)
        loss, _ = model(torch.randn(3, rows, 8, requires_grad=True), torch.randint(1001, (3, rows)))
        return torch.autograd.grad(loss, model.head.weight)

    monkeypatch.setattr(built_logits, "CHUNK_BYTES", 8 << 10)
    first, later = compiled(new()), compiled(new())
    gradient(first, 9), first(torch.randn(3, 11, 8, requires_grad=True), torch.randint(1001, (3, 11)))
    with (
        mock.patch.object(tracing, "trace_with_autograd", side_effect=AssertionError),
        mock.patch.object(built_logits, "_chunk", wraps=built_logits._chunk) as chunk,
    ):
        assert_close(gradient(later, 12), gradient(new(), 12))
    assert chunk.called


def graphs_for(model, *shapes):
    model = compiled(model)
    for shape in shapes:
        model(torch.randn(shape))
    return graphs(model)


def doubled(_, x):
    return x * 2


def test_shapes_start_dynamic_only_where_the_others_are_the_same(make):
    assert graphs_for(make(doubled), (4, 5), (4, 6)) == 2
    assert graphs_for(make(doubled), (4, 7), (4, 8)) == 1
    assert graphs_for(make(doubled), (3, 7), (3, 8)) == 2


def test_dynamic_shapes_that_no_longer_change_are_forgotten(make, monkeypatch):
    monkeypatch.setattr(graph, "STATIC_AFTER_CALLS", 3)
    graphs_for(make(doubled), (4, 5), (4, 6))
    assert graphs_for(make(doubled), (4, 5), (4, 6), (4, 6)) == 1
    assert graphs_for(make(doubled), (4, 6), (4, 6), (4, 6)) == 1
    assert graphs_for(make(doubled), (4, 6), (4, 5)) == 2


def test_a_deterministic_run_does_not_depend_on_earlier_ones(make):
    graphs_for(make(doubled), (4, 5), (4, 6))
    torch.use_deterministic_algorithms(True)
    try:
        assert graphs_for(make(doubled), (4, 5), (4, 6)) == 2
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("length", "used", "expected"),
    [(70, [70, 50], 1), (70, [60, 50], 2), (70, [70, 70], 2), (72, [72, 50], 2)],
    ids=["to the longest row", "to a limit", "not at all", "to a round limit"],
)
def test_the_padding_tells_whether_the_length_will_vary(length, used, expected, make):
    model = compiled(make(lambda _, x, mask: x * mask[..., None]))
    for n in length, 90:
        x, mask = torch.randn(2, n, 8), torch.arange(n) < torch.tensor(used)[:, None]
        assert_close(model(x, mask), x * mask[..., None])
    assert graphs(model) == expected
