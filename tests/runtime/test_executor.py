"""The native executor, the memory plan, and the autograd node that small graphs become."""

import copy
import gc
import sys
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, block, check, check_calls, kernel_names, run
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from agspeed_oss import _extension, optimize
from agspeed_oss._compiler import memory_plan
from agspeed_oss._compiler.ir.program import variables_in
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.pipeline import compile_graph
from agspeed_oss._runtime import Executable
from agspeed_oss._support.cache import Cache

compiled = partial(optimize, backend="cpp", strict=True)


@pytest.fixture
def script_clock():
    """Sets the milliseconds that pass each time that the executor reads its clock."""
    _extension.load(Cache.open(None))
    yield (script := torch.classes.agspeed_executor.Run.script_clock)
    script(None)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def in_python():
    with mock.patch.object(Executable, "_do", autospec=True, side_effect=Executable._do) as spy:
        yield spy


@pytest.mark.usefixtures("deterministic")  # so that no routine in Python wins
def test_kernels_routines_and_library_calls_run_without_python(script_clock, in_python):
    def forward(net, x, rows):
        return net.block(x)[rows].cumsum(0).sort(1, descending=True)[0].to(torch.float64) * x.shape[0]

    model = Net(forward, block=block(width=512))
    ours, used_python = compiled(copy.deepcopy(model)), []
    script_clock(0)
    for call, size in enumerate([8, *[9] * 10]):
        inputs = torch.randn(size, 37), torch.tensor([3, 0, 3])
        in_python.reset_mock()
        assert_close(run(ours, inputs), run(model, inputs), rtol=1e-4, atol=1e-4)
        used_python += [call] * in_python.called
    # Calls 0 and 1 bind the static and the dynamic programs. Calls 2 and 6 are timed for the report.
    assert kernel_names(ours) and used_python == [0, 1, 2, 6]


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("tick", "every"), [(51, 1), (50, 2), (20, 3)])
def test_a_run_yields_to_python_after_50_ms_so_that_ctrl_c_is_heard(script_clock, in_python, tick, every):
    ours, inputs = compiled(chain), (torch.randn(64, 64), torch.randn(64, 64) / 8)
    for _ in range(7):
        ours(*inputs)
    instructions = in_python.call_args.args[0].program.instructions
    in_python.reset_mock()
    script_clock(tick)
    assert_close(ours(*inputs), chain(*inputs), rtol=1e-4, atol=1e-4)
    assert len(instructions) == 12
    assert [call.args[1] for call in in_python.call_args_list] == list(instructions[every - 1 :: every])


def test_other_threads_run_meanwhile():
    """With the interpreter switching only when it must, the other thread runs only if we let go of it."""
    model, x = compiled(lambda x: sum((x * n).sin().sum(0) for n in range(9))), torch.randn(2000, 2000)
    for _ in range(7):
        model(x)
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    (other := threading.Thread(target=lambda: go.wait() and ran.append(True))).start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(model(x) is not None and ran for _ in range(20))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_values_that_are_no_plain_tensors_pass_through_python():
    def function(x):
        return torch.fft.rfft(x.sin()).abs().cos(), torch.view_as_complex(x.view(4, 3, 2)) * 2

    ours, x = compiled(function), torch.randn(4, 6)
    assert_close(ours(x), function(x))
    assert len(kernel_names(ours)) >= 2


def test_sizes_that_are_no_polynomials():
    check_calls(
        lambda x: x[: x.shape[0] // 3].exp() * (x.shape[0] % 4), [[torch.randn(n)] for n in (9, 14, 23)]
    )


def test_one_tensor_as_both_operands_of_a_shared_routine():
    def function(a, b):
        return a @ a, a @ b, b @ a

    check(function, torch.randn(128, 128), torch.randn(128, 128))


# The memory plan


def planned(function, *inputs):
    _extension.load(cache := Cache.open(None))
    return compile_graph(
        make_fx(lambda *x: [function(*x)], tracing_mode="fake")(*inputs), SymbolTable(), cache
    )


def chain(x, weight):
    for _ in range(6):
        x = (x @ weight).tanh()
    return x


def test_temporaries_share_blocks_but_never_while_both_live():
    found = planned(chain, torch.randn(64, 64), torch.randn(64, 64))
    plan, tenants = found.memory, {}
    assert len(plan.places) == 11 and len(plan.blocks) == 2
    assert plan.places.keys().isdisjoint(variables_in(found.program.outputs))
    for instruction in found.program.instructions:
        assert all(tenants[plan.places[v]] is v for v in instruction.reads if v in plan.places)
        tenants |= {plan.places[v]: v for v in instruction.writes if v in plan.places}
        assert all(tenants[plan.places[v]] is v for v in instruction.reads if v in plan.places)


def test_large_temporaries_stay_out_of_the_arena():
    found = planned(lambda x, w: chain(x, w).softmax(0).sum(1), torch.empty(8192, 64), torch.empty(64, 64))
    assert 0 < sum(block.size for block in found.memory.blocks) <= memory_plan.ALWAYS_AFFORDABLE


def test_an_op_that_may_return_a_view_gets_no_planned_operand():
    assert not planned(lambda x: x.sin().view(torch.int32) + 1, torch.empty(64)).memory.places


# The autograd node


def settled(model, *inputs):
    """The optimized model once nothing more is tuned or timed, and an eager copy."""
    eager, ours = copy.deepcopy(model), compiled(model)
    for _ in range(8):
        run(ours, inputs)
    ours.zero_grad()
    return ours, eager


def is_native(output):
    return "agspeed::Compiled" in output.grad_fn.name()


def two_heads():
    def forward(net, x):
        hidden = net.body(x).tanh()
        return net.actor(hidden), net.critic(hidden).squeeze(1), hidden.detach() > 0

    return Net(forward, body=nn.Linear(8, 16), actor=nn.Linear(16, 4), critic=nn.Linear(16, 1))


def test_a_graph_whose_guards_know_a_dead_object_is_no_shortcut():
    class Scale(nn.Module):
        def forward(self, x, kind):
            return (x * kind.factor).tanh()

    ours, x = compiled(Scale()), torch.randn(5, 8, requires_grad=True)
    for factor in range(2, 6):
        kind = type("Kind", (), {"factor": factor})  # the next may get its address
        for _ in range(3):
            (result := ours(x, kind)).sum().backward()
            assert_close(result, (x * factor).tanh())
        with mock.patch.object(vars(ours)["forward"], "_under_dynamo", side_effect=AssertionError):
            ours(x, kind)
        del kind, result
        gc.collect()


def test_a_small_graph_skips_dynamo():
    ours, eager = settled(two_heads(), x := torch.randn(5, 8))
    with mock.patch.object(vars(ours)["forward"], "_under_dynamo", side_effect=AssertionError):
        assert_close(run(ours, [x]), run(eager, [x]))
    for model in ours, eager:
        model.actor.register_forward_hook(lambda _layer, _inputs, output: output * 2)
    assert_close(run(ours, [x]), run(eager, [x]))


def one_head(outputs, _x):
    outputs[0].square().sum().backward()


def twice(outputs, _x):
    for retain in True, False:
        (outputs[0].sum() + outputs[1].sin().sum()).backward(retain_graph=retain)


def batched(outputs, x):
    upstream = [torch.arange(3.0 * y.numel()).view(3, *y.shape) for y in outputs[:2]]
    x.grad = torch.autograd.grad(outputs[:2], x, upstream, is_grads_batched=True)[0].sum(0)


def with_history(outputs, x):
    x.grad = torch.autograd.grad(outputs[0].sum() + outputs[1].sum(), x, create_graph=True)[0].detach()


@pytest.mark.parametrize("backward", [one_head, twice, batched, with_history])
def test_a_settled_graph_takes_any_other_backward_too(backward):
    results = []
    for model in settled(two_heads(), rows := torch.randn(5, 8)):
        x, calls = rows.clone().requires_grad_(), []
        x.register_hook(lambda _, calls=calls: calls.append(1))
        outputs = model(x)
        assert ("Compiled" in outputs[0].grad_fn.name()) == (not results)
        backward(outputs, x)
        results.append(([x.grad, *(p.grad for p in model.parameters())], len(calls)))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def without_a_gradient(outputs, x):
    class Withheld(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    (Withheld.apply(outputs[0]).sum() + x.sum()).backward()


def with_other_data(outputs, x):
    x.data = x.data * 2
    outputs[0].square().sum().backward()


@pytest.mark.parametrize("backward", [twice, batched, with_history, without_a_gradient, with_other_data])
def test_a_graph_with_one_result_is_a_native_node_that_takes_any_backward(backward):
    results, net = [], nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3), nn.Tanh())
    for model in settled(net, rows := torch.randn(5, 8, requires_grad=True)):
        model.zero_grad()
        output = model(x := rows.detach().clone().requires_grad_())
        assert is_native(output) == (not results)
        backward((output, output), x)
        results.append([x.grad, *(p.grad for p in model.parameters())])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_settled_graph_notices_a_write_and_frees_its_inputs():
    ours, _ = settled(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), torch.randn(5, 8))
    x = torch.randn(5, 8, requires_grad=True) * 2
    loss = (output := ours(x)).sum()
    assert is_native(output)
    loss.backward()
    assert x._use_count() == 1
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = ours(x := torch.randn(5, 8, requires_grad=True) * 2).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_label_out_of_range_raises_from_a_settled_graph():
    model = Net(lambda net, x, labels: F.cross_entropy(net.head(x), labels), head=nn.Linear(8, 4))
    ours, _ = settled(model, x := torch.randn(2, 8).requires_grad_(), labels := torch.tensor([0, 3]))
    assert is_native(ours(x, labels))
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        ours(x, torch.tensor([0, 7]))
