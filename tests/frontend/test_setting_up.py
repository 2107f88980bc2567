"""A first call that fills a module's attribute runs eagerly, so that the model is compiled only once."""

import copy
import threading

import pytest
import torch
from harness import Net, compiled_calls
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report

LOCK = threading.Lock()


def makes_a_layer(net, x):
    if net.part is None:
        net.part = nn.Tanh()
    return net.part(net.layer(x))


def makes_a_table(net, x):
    if not hasattr(net, "table"):
        net.table = torch.rand(4)
    return net.layer(x) * net.table


def fills_a_buffer(net, x):
    if net.buffer is None:
        net.buffer = x.mean(0)
    return net.layer(x) * net.buffer


def fills_a_cache(net, x):
    if 4 not in net.cache:
        net.cache[4] = torch.arange(4)
    return net.layer(x) * net.cache[4]


def sets_a_flag(net, x):
    if not net.is_ready:
        net.layer.bias.data.copy_(x.mean(0))
        net.is_ready = True
    return net.layer(x).tanh()


def calls_itself(net, x, is_inner=False):
    """A detector's `forward` makes its loss, and then calls `forward` for the predictions."""
    if is_inner:
        return net.layer(x).tanh()
    return makes_a_layer(net, x) + net(x, True)


def breaks_while_it_builds(net, x):
    if net.part is None:
        net.part = [len(x.nonzero())]
    return net.layer(x).tanh() * net.part[0]


def install_hooks(net):
    if not getattr(net, "has_hooks", False):
        with LOCK:
            net.layer.register_forward_hook(lambda _, __, output: output * 2)
            setattr(net, "has_hooks", True)  # noqa: B010


def installs_hooks(net, x):
    install_hooks(net)
    return net.layer(x).tanh()


def only_writes(net, x):
    net.part = x.sum()
    return net.layer(x).tanh()


def trained(function, call=lambda model, x: model(x)):
    """Returns the numbers of graphs, and of compiled calls among four."""
    eager = Net(function, layer=nn.Linear(4, 4), part=None, is_ready=False, cache={})
    eager.register_buffer("buffer", None)
    ours, found = optimize(copy.deepcopy(eager), backend="cpp", strict=True), []
    for model in ours, eager:
        torch.manual_seed(0)
        for _ in range(4):
            (y := call(model, torch.randn(3, 4))).backward(torch.randn(3, 4))
        found.append([y, model.layer.weight.grad])
    assert_close(*found)
    assert not report(ours).to_dict()["graph_breaks"]
    return len(report(ours).to_dict()["graphs"]), compiled_calls(ours)


@pytest.mark.parametrize(
    "function",
    [
        makes_a_layer,
        makes_a_table,
        fills_a_buffer,
        fills_a_cache,
        sets_a_flag,
        calls_itself,
        breaks_while_it_builds,
        installs_hooks,
    ],
)
def test_a_model_that_sets_itself_up_is_compiled_once(function):
    assert trained(function) == (1, 3)


def test_an_attribute_that_is_never_read_delays_nothing():
    assert trained(only_writes) == (1, 4)


def test_an_attribute_that_is_emptied_before_each_call_is_compiled():
    assert trained(fills_a_cache, lambda model, x: model.cache.clear() or model(x)) == (1, 3)


def test_a_checkpoint_recomputes_by_the_route_that_it_took():
    def call(model, x):
        return checkpoint(lambda x: model.cache.clear() or model(x), x, use_reentrant=False)

    assert trained(fills_a_cache, call) == (1, 8)
