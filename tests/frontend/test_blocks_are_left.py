"""A graph or a trace that stops inside a `with` block leaves it, as Python would."""

import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness import Net, compiled_calls
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from agspeed_oss import optimize, report
from agspeed_oss._frontend import background, graph
from agspeed_oss._torch.dynamo import switches


def state():
    return {
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "engine": (torch.autograd.is_multithreading_enabled(), torch._C._is_view_replay_enabled()),
        "forward AD": (forward_ad._current_level, torch._C._is_fwd_grad_enabled()),
        "transforms": torch._C._functorch.get_dynamic_layer_stack_depth(),
        "requires_grad_": torch._C._functorch.get_inplace_requires_grad_allowed(),
        "hooks": torch._C._autograd._saved_tensors_hooks_is_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "attention": (torch.backends.cuda.flash_sdp_enabled(), torch._C._get_sdp_priority_order()),
    }


def within(context, *arguments, **options):
    def call(function, x):
        with context(*arguments, **options):
            return function(x)

    return call


def teacher(function, x):
    with torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), torch.inference_mode():
        y = function(x)
    return y.clone()


BLOCKS = {
    "sdpa_kernel": within(sdpa_kernel, [SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION], set_priority=True),
    "inference_mode": teacher,
    "dual_level": within(forward_ad.dual_level),
    "no hooks": within(torch.autograd.graph.disable_saved_tensors_hooks, "no hooks here"),
    "vmap": lambda function, x: torch.vmap(function)(x),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,))[1],
}


def picking(block):
    def forward(net, x, columns):
        return net.linear(x) + block(lambda x: x.sin()[..., columns], x).sum()

    return Net(forward, linear=nn.Linear(8, 8))


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_an_error_in_a_graph(block, is_compiled, monkeypatch, capsys):
    if not is_compiled:
        monkeypatch.setattr(graph.Graph, "compile_forward", lambda _: False)
    model, before = optimize(picking(block), backend="cpp", strict=True), state()
    model(x := torch.randn(4, 8), torch.tensor([7]))
    assert compiled_calls(model) == is_compiled and not report(model).to_dict()["graph_breaks"]
    with pytest.raises((IndexError, RuntimeError), match="out of") as raised:
        model(x, torch.tensor([8]))
    assert state() == before
    del raised
    assert state() == before and "<--- HERE" not in capsys.readouterr().err


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_an_interrupted_trace(block, is_later, monkeypatch):
    @torch.compiler.allow_in_graph
    def double(x):
        if get_proxy_mode():
            raise KeyboardInterrupt
        return 2 * x

    monkeypatch.setattr(background, "puts_off_tracing", lambda _: is_later)
    model = optimize(
        Net(lambda net, x: net.linear(x) + block(double, x), linear=nn.Linear(8, 8)), backend="cpp"
    )
    before = state()
    with pytest.raises(KeyboardInterrupt) as raised:
        model(torch.randn(4, 8))
    assert state() == before
    del raised
    assert state() == before


def test_a_benchmark_that_runs_out_of_memory(monkeypatch):
    """Its error is ours, so the call goes on."""

    def benchmark(_compiled, eager, inputs, *_):
        benchmarks.append(inputs)
        eager(*(each if each.is_floating_point() else each + 1 for each in inputs))

    benchmarks, before = [], state()
    monkeypatch.setattr(graph, "benchmark_against_eager", benchmark)
    model = optimize(picking(within(torch.autocast, "cpu")))
    model(torch.randn(4096, 8), torch.tensor([7]))
    assert benchmarks and state() == before


def test_a_block_of_sdpa_kernel_ends_with_the_callers_back_ends(monkeypatch):
    """Dynamo's graph would end it with those of the call that was traced."""
    monkeypatch.setattr(graph.Graph, "compile_forward", lambda _: False)
    eager, inputs = picking(within(sdpa_kernel, SDPBackend.MATH)), (torch.randn(4, 8), torch.tensor([7]))
    expected, model = eager(*inputs), optimize(eager, backend="cpp", strict=True)
    for context in partial(sdpa_kernel, SDPBackend.MATH), contextlib.nullcontext:
        with context():
            before = state()
            assert_close(model(*inputs), expected)
            assert state() == before


def test_an_error_leaves_the_block_of_another_device(monkeypatch):
    def _exchange_device(index):
        current[:] = [index]

    current, fx = [0], torch.fx.Graph()
    fx.call_function(_exchange_device, (1,))
    fx.output(fx.call_function(divmod, (1, 0)))
    module = torch.fx.GraphModule({}, fx)
    devices = SimpleNamespace(current_device=lambda: current[0], set_device=_exchange_device)
    monkeypatch.setattr(switches, "started_accelerator", lambda: devices)
    with pytest.raises(ZeroDivisionError):
        switches.leaving_blocks(switches.switches_in(module), module.forward)()
    assert current == [0]
