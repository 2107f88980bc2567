"""A guard that others imply is not checked, and what it guarded against is still noticed."""

import copy
import re

import pytest
import torch
from harness import kernel_names, run
from torch import nn
from torch._dynamo.guards import CheckFunctionManager
from torch.testing import assert_close

import agspeed_oss


class Block(nn.Module):
    scale = 2.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).tanh() * type(self).scale


class OtherBlock(Block):
    scale = 3.0


def blocks():
    return nn.Sequential(Block(), Block(), Block())


def test_a_class_is_guarded_once_and_absent_hooks_by_their_own_tables(monkeypatch):
    trees = []

    def init(manager, *args, stock=CheckFunctionManager.__init__, **kwargs):
        stock(manager, *args, **kwargs)
        trees.append(str(manager.guard_manager))

    monkeypatch.setattr(CheckFunctionManager, "__init__", init)
    agspeed_oss.optimize(blocks(), backend="cpp", strict=True)(torch.randn(4, 8))
    sources = re.findall(r"GuardManager: source=(.*?), accessed_by", trees[-1])
    assert sum(source.endswith("._forward_hooks") for source in sources) >= 6
    assert not any(source.endswith("_hooks_with_kwargs") for source in sources)
    assert sum(source.endswith(".scale") for source in sources) == 1


def with_a_keyword_hook(model, _):
    model[2].register_forward_hook(lambda _module, _args, _kwargs, y: -y, with_kwargs=True)


def with_a_keyword_pre_hook(model, _):
    model[2].register_forward_pre_hook(lambda _module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True)


def with_another_class(model, _):
    model[2].__class__ = OtherBlock


def with_the_class_changed(_, monkeypatch):
    monkeypatch.setattr(Block, "scale", 5.0)


@pytest.mark.parametrize(
    "change", [with_a_keyword_hook, with_a_keyword_pre_hook, with_another_class, with_the_class_changed]
)
def test_a_change_to_the_last_block_is_noticed(change, monkeypatch):
    eager, x = blocks(), torch.randn(4, 8)
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    for _ in range(3):
        assert_close(run(ours, [x]), run(eager, [x]))
    for model in ours, eager:
        change(model, monkeypatch)
    assert_close(run(ours, [x]), run(eager, [x]))
    assert kernel_names(ours)
