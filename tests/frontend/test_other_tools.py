"""What people do around a model: copy it, drop it, trace it with torch's other tools, interrupt it."""

import copy
import gc
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from harness import Net, block, kernel_names
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from agspeed_oss import optimize, report

compiled = partial(optimize, backend="cpp", strict=True)


class Model(nn.Module):
    def __init__(self, layers=None):
        super().__init__()
        self.layers = layers or block()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, x):
        return self.layers(x).sum()


def trained(model):
    model(torch.randn(8, 37)).sum().backward()
    assert kernel_names(model)
    return model


def copied_by_hand(model):
    twin = Model.__new__(Model)
    vars(twin).update(vars(model))
    return twin


@pytest.mark.parametrize("duplicate", [copy.copy, Model._replicate_for_data_parallel, copied_by_hand])
def test_a_shallow_copy_computes_with_its_own_layers(duplicate):
    model, other, x = trained(compiled(Model())), Model(), torch.randn(8, 37)
    twin = duplicate(model)
    twin._modules = dict(other._modules)
    assert_close([twin(x), twin.forward(x), twin.training_step(x)], [other(x), other(x), other(x).sum()])
    assert_close(trained(compiled(twin))(x), other(x))
    assert_close(model(x), model.layers(x))
    assert len(report(model).to_dict()["graphs"]) == 1


@pytest.mark.parametrize("backend", ["cpp", "auto"])
def test_a_dropped_model_is_freed_without_the_collector(backend):
    compiled(Model())(torch.randn(8, 37))  # an import may hold on to the stack that it ran under
    gc.disable()
    try:
        model = optimize(Model(), backend=backend, strict=True)
        model(torch.randn(8, 37)).sum().backward()
        assert report(model).to_dict()["graphs"]
        weight = weakref.ref(model.layers[1].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_forward_outlives_its_model():
    layers, x = block(), torch.randn(8, 37)
    forward = compiled(Model(layers)).forward
    assert_close(forward(x), layers(x))
    assert "Compiled" in forward(x).grad_fn.name()


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "symbolic_trace": lambda model, _: torch.fx.symbolic_trace(model),
    **({"jit.trace": torch.jit.trace} if hasattr(torch.jit, "trace") else {}),  # torch 2.16 has none
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
}


@pytest.mark.parametrize("inside", [False, True], ids=["whole", "as a part"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_another_tracer_sees_the_plain_model(tracer, inside):
    model, (x, y) = compiled(Model()), torch.randn(2, 8, 37)
    for _ in "before", "after":
        assert_close(TRACERS[tracer](Model(model) if inside else model, x)(y), model.layers(y))
        trained(model)


def test_torchscript_sees_the_plain_model():
    model, x = trained(compiled(Model())), torch.randn(8, 37)
    assert_close(torch.jit.script(model)(x), model(x))
    assert model.forward.__self__ is model


def test_flops_are_counted_as_in_eager():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(8, 37)).sum().backward()
        return counter.get_total_flops()

    model = compiled(Model())
    assert flops(model) == flops(trained(model)) == flops(Model()) > 0


def test_tensors_without_data():
    with FakeTensorMode():
        fake, x = compiled(Model()), torch.randn(8, 37)
        assert fake(x).shape == (8, 37)
    assert fake(x).shape == (8, 37)
    model = compiled(Model().to("meta"))
    model(torch.randn(8, 37, device="meta")).sum().backward()
    assert model.layers[1].weight.grad.is_meta
    trained(model.to_empty(device="cpu"))


def test_a_graph_module_is_compiled_and_may_be_edited():
    model, x = trained(compiled(torch.fx.symbolic_trace(Model()))), torch.randn(8, 37)
    assert_close(model(x), copy.deepcopy(model)(x))
    expected, output = model(x).sin(), model.graph.output_node()
    with model.graph.inserting_before(output):
        output.args = (model.graph.call_function(torch.sin, output.args),)
    model.recompile()
    assert_close(model(x), expected)
    assert any("sin" in name for name in kernel_names(model))


def jacobian_by_vmap(model, x):
    y = model(x := x.clone().requires_grad_())
    basis = torch.eye(y.numel()).view(-1, *y.shape)
    return torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(basis)


@pytest.mark.parametrize(
    "jacobian", [partial(torch.autograd.functional.jacobian, vectorize=True), jacobian_by_vmap]
)
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (block, lambda: torch.randn(2, 37)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.MaxPool2d(2)),
            lambda: torch.randn(2, 2, 6, 6).contiguous(memory_format=torch.channels_last),
        ),
        (lambda: Net(lambda _, x: x.sin().t()), lambda: torch.randn(3, 4)),
        (lambda: Net(lambda _, x: x.sin().permute(2, 0, 1)), lambda: torch.randn(3, 4, 2)),
    ],
    ids=["dense", "channels last", "transposed", "permuted"],
)
def test_batched_gradients(jacobian, build, batch):
    eager, x = build(), batch()
    ours = compiled(copy.deepcopy(eager))
    assert_close(jacobian(ours, x), jacobian(eager, x))
    assert any(kernel["direction"] == "backward" for kernel in report(ours).to_dict()["kernels"])


def test_batched_gradients_for_one_of_two_outputs_and_no_retained_graph():
    eager = Net(lambda net, x: (net.a(x), net.b(x)), a=block(), b=block())
    ours, x, rows = compiled(copy.deepcopy(eager)), torch.randn(2, 37), torch.randn(5, 2, 37)
    grad = partial(torch.autograd.grad, is_grads_batched=True, allow_unused=True)
    assert_close(*(grad(model(x)[0], [*model.parameters()], rows) for model in (ours, eager)))
    assert kernel_names(ours)


def test_double_backward_through_batched_gradients():
    eager, x = block(), torch.randn(2, 37, requires_grad=True)
    jacobian = partial(torch.autograd.functional.jacobian, inputs=x, create_graph=True, vectorize=True)
    slopes = [jacobian(model) for model in (compiled(copy.deepcopy(eager)), eager)]
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in slopes))


def test_the_graphs_of_compiled_autograd_are_compiled_too():
    """They take their tensors in one list."""

    def backward_of(model):
        return lambda x: model(x).sum().backward()

    eager = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    ours, x = copy.deepcopy(eager), torch.randn(4, 8)
    with torch._dynamo.config.patch(compiled_autograd=True):
        function = optimize(backward_of(ours), backend="cpp")
        for _ in range(3):
            function(x), backward_of(eager)(x)
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, eager)))
    found = report(function).to_dict()
    assert len(found["graphs"]) > 1 and found["kernels"] and not found["fallbacks"]


INTERRUPTED = """
import signal, sys, torch, agspeed_oss

class PressCtrlC:
    imports = 0

    def find_spec(self, *_):
        self.imports += 1
        if self.imports % 150 == 0:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
agspeed_oss.optimize(model, backend="cpp", strict=True)
sys.meta_path.insert(0, PressCtrlC())
interrupts = 0
while model[0].weight.grad is None:
    try:
        model(torch.ones(4, 8)).sum().backward()
    except KeyboardInterrupt:
        interrupts += 1
assert interrupts and agspeed_oss.report(model).to_dict()["kernels"]
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


def test_the_step_after_ctrl_c_in_an_import_trains():
    subprocess.run([sys.executable, "-c", INTERRUPTED], check=True, timeout=300)
