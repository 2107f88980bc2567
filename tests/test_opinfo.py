"""PyTorch's own samples for the ops that we lower or decompose, forward and backward.

By default a few samples of a few ops run. With `--exhaustive`, all of them do.
"""

import random
from functools import cache

import torch
from harness import SLACK, check
from torch.utils._pytree import tree_flatten, tree_unflatten

OPS = """
    abs add addcdiv addcmul all amax amin any arange bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil
    clamp clamp_max clamp_min clone constant_pad_nd cos div.no_rounding_mode eq erf exp expm1 fill floor full
    full_like ge gt isinf isnan isneginf isposinf
    le lerp linalg.vector_norm log log10 log1p log2 log_softmax
    log_softmax.with_dtype logical_and logical_not logical_or logical_xor logit logsumexp lt masked_fill
    max.reduction_no_dim maximum mean min.reduction_no_dim minimum mul nan_to_num ne neg new_full new_ones
    new_zeros ones_like pow reciprocal repeat round rsqrt rsub select_scatter sgn sigmoid sign sin
    slice_scatter softmax softmax.with_dtype sqrt stack std std_mean sub sum tanh tril triu trunc var
    var_mean where xlogy zeros_like
    as_strided chunk diagonal expand narrow permute reshape select slice split split_with_sizes squeeze t
    transpose unbind unfold unsqueeze view
    bfloat16 bool byte half int long
"""
FUNCTIONAL = """
    batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu cross_entropy elu gelu glu
    group_norm hardsigmoid hardswish hardtanh huber_loss instance_norm layer_norm leaky_relu logsigmoid mish
    mse_loss nll_loss normalize prelu relu relu6 rms_norm silu smooth_l1_loss softplus threshold
    interpolate.bicubic interpolate.bilinear interpolate.linear interpolate.nearest interpolate.nearest-exact
    interpolate.trilinear
"""
NAMES = [*OPS.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())]
QUICK_NAMES = ["constant_pad_nd", "pow", "slice_scatter", "var_mean", "nn.functional.nll_loss"]
SAMPLES_PER_GRAPH = 8
SLACKS = {"nn.functional.nll_loss": 32}  # its samples have both signs, so a loss is small beside its terms
DECLINED = {"a tensor is empty", "its step does not divide the dimension"}  # the only excuses for a fallback


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("--exhaustive")
    metafunc.parametrize("name", NAMES if exhaustive else QUICK_NAMES)
    metafunc.parametrize("backend", ["cpp", "triton"] if exhaustive else ["cpp"])


@cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return {op.full_name: op for op in op_db}


def with_tensors_taken_out(nested):
    """A function that puts other tensors in their places, and the tensors."""
    leaves, structure = tree_flatten(nested)
    places = {n: leaf.requires_grad for n, leaf in enumerate(leaves) if torch.is_tensor(leaf)}
    constants = [None if n in places else leaf for n, leaf in enumerate(leaves)]

    def refill(tensors):
        filled = list(constants)
        for (place, differentiable), tensor in zip(places.items(), tensors, strict=True):
            filled[place] = tensor if differentiable else tensor.detach().clone()  # some ops write to these
        return tree_unflatten(filled, structure)

    return refill, [leaves[place] for place in places]


def in_one_graph(op, samples):
    """A function that applies the op to each sample, and the tensors that it takes."""
    refill, tensors = with_tensors_taken_out(
        [(sample.input, sample.args, sample.kwargs) for sample in samples]
    )
    return lambda *given: [op(first, *args, **kwargs) for first, args, kwargs in refill(given)], tensors


def test_samples(name, backend, exhaustive):
    info = op_infos()[name]
    dtype = torch.float32 if info.supports_dtype(torch.float32, "cpu") else torch.int32
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd))
    if name.endswith(("nll_loss", "cross_entropy")):  # ATen keeps a loss that has no batch dimension
        samples = [sample for sample in samples if sample.input.dim() > 1]
    random.Random(0).shuffle(samples)
    for start in range(0, len(samples) if exhaustive else 1, SAMPLES_PER_GRAPH):
        function, tensors = in_one_graph(info.op, samples[start : start + SAMPLES_PER_GRAPH])
        report = check(function, *tensors, backend=backend, fallbacks=None, slack=SLACKS.get(name, SLACK))
        assert {fallback["reason"] for fallback in report["fallbacks"]} <= DECLINED, report["fallbacks"]
