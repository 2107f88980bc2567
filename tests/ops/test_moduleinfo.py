"""PyTorch's own samples for its modules, forward and backward. By default only a few run."""

import random
from functools import cache

import pytest
import torch
from harness import Net, check
from test_opinfo import with_tensors_taken_out
from torch import nn

QUICK_NAMES = ["nn_GroupNorm", "nn_RMSNorm"]
SAMPLES_PER_GRAPH = 8
MOST_SAMPLES = {"nn_LinearCrossEntropyLoss": 32}  # it has hundreds, and they are slow to trace
# By the start of the name, each with its reason.
KNOWN_DIFFERENCES = {
    ("nn_Lazy",): "each copy draws its own weights in its first call",
    ("nn_FractionalMaxPool", "nn_RReLU"): "it draws random numbers",
}
KNOWN_SAMPLES = {
    (f"nn_BatchNorm{rank}d", sample): "with momentum=None it reads a counter, which Dynamo cannot trace"
    for rank, sample in enumerate(("affine_simple_average", "2d_simple_average", "3d_simple_average"), 1)
}


@cache
def module_infos():
    from torch.testing._internal.common_modules import module_db  # takes seconds

    return {info.formatted_name: info for info in module_db}


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("--exhaustive")
    metafunc.parametrize("name", list(module_infos()) if exhaustive else QUICK_NAMES)


def built(info, sample):
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    for part in module.modules():  # the harness does not reseed, so each run would get other masks
        if isinstance(part, nn.Dropout):
            part.p = 0.0
        elif isinstance(part, nn.MultiheadAttention | nn.RNNBase):
            part.dropout = 0.0
    return module


def test_samples(name, exhaustive):
    for names, reason in KNOWN_DIFFERENCES.items():
        if name.startswith(names):
            pytest.skip(reason)
    info = module_infos()[name]
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
    )
    samples = [s for s in samples if s.forward_input is not None and (name, s.desc) not in KNOWN_SAMPLES]
    samples = random.Random(0).sample(samples, min(len(samples), MOST_SAMPLES.get(name, len(samples))))
    for start in range(0, len(samples) if exhaustive else 1, SAMPLES_PER_GRAPH):
        chosen = samples[start : start + SAMPLES_PER_GRAPH]
        inputs = [sample.forward_input for sample in chosen]
        calls, tensors = with_tensors_taken_out([(each.args, each.kwargs) for each in inputs])

        def forward(net, *tensors, calls=calls):
            pairs = zip(net.parts, calls(tensors), strict=True)
            return [part(*args, **kwargs) for part, (args, kwargs) in pairs]

        check(Net(forward, parts=nn.ModuleList(built(info, s) for s in chosen)), *tensors, fallbacks=None)
