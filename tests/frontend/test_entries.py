"""The ways in, the way out, and training that finds no way in."""

import copy
import logging
import warnings
from functools import partial

import pytest
import torch
from harness import Net, block, check, kernel_names, run
from torch import nn
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report, restore
from agspeed_oss._frontend import graph

compiled = partial(optimize, backend="cpp", strict=True)
logger = logging.getLogger(__name__)


def is_compiled(tensor):
    return "Compiled" in tensor.grad_fn.name()


def graphs(model):
    return report(model).to_dict()["graphs"]


def test_a_function():
    def loss(model, x):
        """Squares."""
        return model(x).square().mean()

    fast, model, x = compiled(loss), block(), torch.randn(8, 37)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(model, x), [*model.parameters()]) for f in (fast, loss))
    )
    assert is_compiled(fast(model, x)) and kernel_names(fast) and fast.__doc__ == "Squares."
    assert compiled(fast) is fast and restore(fast) is loss


def test_a_decorated_method():
    class Model(nn.Sequential):
        @compiled
        def loss(self, x):
            return self(x).square().mean()

    assert is_compiled(Model(block()).loss(torch.randn(8, 37)))


def test_torch_compile_finds_the_back_end_by_name():
    model, x = block(), torch.randn(8, 37)
    ours = torch.compile(
        Net(lambda net, x: net.layers(x), layers=model),
        backend="agspeed",
        options={"backend": "cpp", "strict": True},
    )
    torch.testing.assert_close(*([*run(m, [x]).values()] for m in (ours, copy.deepcopy(model))))
    assert kernel_names(ours)
    with pytest.raises(Exception, match="its options are backend, strict, memory_budget"):
        torch.compile(lambda x: x + 1, backend="agspeed", mode="max-autotune")(x)


def test_restore():
    model, x = compiled(block()), torch.randn(8, 37)
    held_by_a_framework = model.forward
    assert is_compiled(model.forward(x))
    assert restore(restore(model)) is model and "forward" not in vars(model)
    assert not is_compiled(model(x)) and not is_compiled(held_by_a_framework(x))
    assert is_compiled(compiled(model)(x))


class WithMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = block()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        return self.layers(batch).square().mean()

    def other_loss(self, batch):
        return self.layers(batch).square().mean()


def test_training_step_is_captured_once_whatever_its_index():
    model = compiled(WithMethods())
    assert all(is_compiled(model.training_step(torch.randn(8, 37), index)) for index in range(3))
    assert len(graphs(model)) == 1 and "training_step" in vars(model)


def test_training_past_every_layer_warns_once_and_validation_does_not_count():
    model, x = optimize(WithMethods(), backend="cpp"), torch.randn(8, 37)
    with torch.no_grad():
        model.eval()(x)
    with pytest.warns(UserWarning, match="calls neither forward nor training_step") as caught:
        for _ in range(6):
            sum(parameter.square().sum() for parameter in model.parameters()).backward()
    assert len(caught) == 1 and not nn.modules.module._global_forward_hooks


def test_a_model_inside_an_optimized_one_is_taken_along_without_a_warning():
    inner = optimize(block())
    outer = compiled(Net(lambda net, x: net.inner(x).relu(), inner=inner))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            outer(torch.randn(8, 37)).sum().backward()
    assert len(graphs(outer)) == 1 and not report(outer).to_dict()["graph_breaks"]


def test_a_logger_call_is_kept_and_breaks_no_graph(caplog):
    def noisy(x):
        logger.warning("%d of them", 3)
        return x.sin()

    model = compiled(Net(lambda net, x: noisy(net.layers(x)).cos(), layers=block()))
    for _ in range(2):
        model(torch.randn(8, 37))
    assert [r.getMessage() for r in caplog.records if r.name == __name__] == ["3 of them"] * 2
    assert len(graphs(model)) == 1


def marking(escapes):
    def forward(net, x):
        features = x.detach().tanh().requires_grad_()
        loss = net.layers(features).square().mean()
        return (loss, features) if escapes else loss

    return Net(forward, layers=block())


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older versions of Dynamo always break there")
def test_requires_grad_on_a_hidden_intermediate_breaks_no_graph():
    assert len(check(marking(escapes=False), torch.randn(8, 37))["graphs"]) == 1


def test_an_intermediate_that_escapes_still_gets_its_gradient():
    eager, x = marking(escapes=True), torch.randn(8, 37)
    ours = compiled(copy.deepcopy(eager))
    torch.testing.assert_close(*(torch.autograd.grad(*model(x)) for model in (ours, eager)))
    assert kernel_names(ours)


@pytest.fixture
def always_faster(monkeypatch):
    monkeypatch.setattr(graph.Graph, "is_slower", lambda *_: False)


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize(
    ("sizes", "count"), [(([8] * 9 + [3]) * 4, 1), ([8, 5, 7, 6, 4, 5], 2)], ids=["rare", "usual"]
)
def test_a_short_batch_is_compiled_only_if_it_is_usual(sizes, count):
    model = optimize(block(), strict=True)
    outputs = [model(torch.randn(size, 37)) for size in sizes]
    assert len(graphs(model)) == count and is_compiled(outputs[-1]) == (count == 2)


def clipped(net, x):
    net.a.weight.data.clamp_(-0.1, 0.1)
    return net.a(x).tanh()


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize("hides_a_write", ["batch norm", "data"])
def test_a_compiled_call_between_a_short_batch_and_its_backward(hides_a_write):
    eager = nn.BatchNorm1d(37) if hides_a_write == "batch norm" else Net(clipped, a=nn.Linear(37, 37))
    ours, results = optimize(copy.deepcopy(eager), strict=True), []
    batches = [torch.randn(size, 37, requires_grad=True) for size in (8, 3, 8)]
    for model in ours, eager:
        outputs = [model(x) for x in batches]
        assert [*map(is_compiled, outputs)] == [model is ours, False, model is ours]
        loss = torch.cat(outputs).sin().sum()
        results.append((torch.autograd.grad(loss, [*batches, *model.parameters()]), model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_write_is_counted_exactly_where_eager_counts_it():
    x, scale = torch.randn(8, 37, requires_grad=True), torch.randn(37)
    reader = optimize(lambda x, scale: x * scale, backend="cpp", strict=True)
    outputs = reader(x, scale), x * scale
    optimize(lambda scale: scale.data.add_(1), backend="cpp", strict=True)(scale)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x, retain_graph=True) for out in outputs))
    optimize(lambda scale: scale.add_(1), backend="cpp", strict=True)(scale)
    for out in outputs:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@pytest.mark.usefixtures("always_faster")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_takes_a_short_batch_the_same_way_twice(reentrant):
    model = optimize(nn.Dropout(0.5), strict=True)
    for size in (8, 5, 5, 5):
        x = torch.ones(size, 37, requires_grad=True)
        (out := checkpoint(model, x, use_reentrant=reentrant)).sum().backward()
        assert torch.equal(x.grad, out)
