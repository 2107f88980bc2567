"""A script adds the same forward hook to a layer in every step."""

import copy
import logging

import pytest
import torch
from harness import Net, block, run
from torch import nn
from torch.testing import assert_close

from agspeed_oss import optimize, report


def twins(forward=lambda net, x: net.second(net.first(x))):
    eager = Net(forward, first=nn.Linear(37, 37), second=block())
    eager.seen, eager.first.calls = [], 0
    return optimize(copy.deepcopy(eager), backend="cpp", strict=True), eager


def assert_same_step(ours, eager):
    x = torch.randn(8, 37)
    assert_close(run(ours, [x]), run(eager, [x]), rtol=1e-4, atol=1e-4)
    assert (ours.seen, ours.first.calls) == (eager.seen, eager.first.calls)


def ask_for_gradients(layer):
    def hook(_module, _inputs, output):
        output.requires_grad_(True)

    return layer.register_forward_hook(hook)


def double(_module, _inputs, output):
    return output * 2


def test_repeats_that_do_nothing_share_one_graph_and_other_changes_are_noticed():
    models, handles = twins(), []
    for model in models:
        model.first.requires_grad_(False).register_forward_hook(double)
        handles.append(ask_for_gradients(model.first))
    for _ in range(12):
        handles += [ask_for_gradients(model.first) for model in models]
        assert_same_step(*models)
    for handle in handles[:-2]:
        handle.remove()
    assert_same_step(*models)
    facts = report(models[0]).to_dict()
    assert len(facts["graphs"]) == 1 and facts["kernels"] and not facts["graph_breaks"]
    for model in models:
        model.first.register_forward_hook(double)
    assert_same_step(*models)
    assert len(report(models[0]).to_dict()["graphs"]) == 2


def test_a_repeat_is_guarded_on_what_it_reads():
    def hook(module, _inputs, output):
        return output * 2 if module.doubles else output

    models = twins()
    for doubles in False, False, True, True, False:
        for model in models:
            model.first.doubles = doubles
            model.first.register_forward_hook(hook), model.first.register_forward_hook(hook)
        assert_same_step(*models)


def count(module, _inputs, _output):
    module.calls += 1


HOOKS_WITH_EFFECTS = {
    "a result": lambda _: double,
    "a write": lambda _: lambda _module, _inputs, output: (output.mul_(2), None)[1],
    "an attribute": lambda _: count,
    "a list": lambda model: lambda _module, _inputs, _output, seen=model.seen: seen.append(1),
}


@pytest.mark.parametrize("effect", HOOKS_WITH_EFFECTS)
def test_repeats_with_an_effect_all_run(effect):
    models = twins()
    for repeats in 2, 1:
        for model in models * repeats:
            model.first.register_forward_hook(HOOKS_WITH_EFFECTS[effect](model))
        assert_same_step(*models)
    assert report(models[0]).to_dict()["graphs"][0]["gradient_rules"] == ["gelu"]


def test_repeats_that_log_all_run(caplog):
    log, (ours, _) = logging.getLogger("a user's"), twins()

    def hook(*_):
        log.warning("called")

    for repeats in 2, 1:
        for _ in range(repeats):
            ours.first.register_forward_hook(hook)
        ours(torch.randn(8, 37))
    assert caplog.messages.count("called") == 2 + 3


def test_a_model_that_counts_the_hooks_sees_them_all():
    models = twins(lambda net, x: net.first(x) * len(net.first._forward_hooks))
    for repeats in 2, 1:
        for model in models * repeats:
            ask_for_gradients(model.first)
        assert_same_step(*models)
