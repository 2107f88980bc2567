"""Small real models train on Triton kernels, with every kernel also checked against ATen in its first run."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import device_for
from torch import nn
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

import agspeed_oss
from agspeed_oss._compiler.target import TARGETS

DEVICE = device_for("triton")
SIZES = {"vocab_size": 67, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
SLACK = 4  # our error may be this many times eager's


def language_model(model):
    ids = torch.randint(67, (3, 13), device=DEVICE)
    return model, lambda net: net(input_ids=ids, labels=ids).loss


def llama():
    config = LlamaConfig(**SIZES, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    return language_model(LlamaForCausalLM(config))


def bert():
    config = BertConfig(**SIZES, num_attention_heads=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return language_model(BertForMaskedLM(config))


def convnet():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU()),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    x, y = torch.randn(4, 3, 9, 9, device=DEVICE), torch.randint(5, (4,), device=DEVICE)
    return model, lambda net: F.cross_entropy(net(x.to(net[0].weight.dtype)), y)


def weight_changes(model, loss_of, bf16):
    """Under SGD, since Adam would hide a gradient of the wrong size."""
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: (value - before[name]).double() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(("make", "bf16"), [(llama, True), (bert, False), (convnet, True)])
def test_training_matches_eager(make, bf16, monkeypatch):
    monkeypatch.setattr(TARGETS[DEVICE], "checks_first_launch", True)
    model, loss_of = make()
    model.to(DEVICE).train()
    optimized = agspeed_oss.optimize(copy.deepcopy(model), backend="triton", strict=True)
    exact = weight_changes(copy.deepcopy(model).double(), loss_of, False)
    ours, eager = weight_changes(optimized, loss_of, bf16), weight_changes(model, loss_of, bf16)

    eps = torch.finfo(torch.bfloat16 if bf16 else torch.float32).eps
    for name, truth in exact.items():
        allowed = SLACK * ((eager[name] - truth).norm() + eps * truth.norm()) + 1e-9
        assert (ours[name] - truth).norm() <= allowed, name
    kernels = agspeed_oss.report(optimized).to_dict()["kernels"]
    assert {(k["backend"], k["direction"]) for k in kernels} == {
        ("triton", "forward"),
        ("triton", "backward"),
    }
