"""PyTorch's own samples for the ops that we lower, decompose, rewrite or give a routine.

Each sample runs forward and backward in one of the `SETTINGS`. By default a few samples of a few ops run.
With `--exhaustive`, all of them do.
"""

import contextlib
import itertools
import random
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from harness import (
    as_module,
    assert_as_close_as_eager,
    check,
    is_float,
    ours_at_any_size,
    rounding_of_terms,
    run,
    strides,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from agspeed_oss._passes.order import decompositions

OPS = """
    atan2 hypot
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
    addmm bmm copysign mm
    __getitem__ gather index_add index_copy index_put index_select scatter scatter_add scatter_reduce.amax
    scatter_reduce.amin scatter_reduce.mean scatter_reduce.sum take_along_dim
    cumprod cumsum flip logcumsumexp roll
"""
FUNCTIONAL = """
    batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu cross_entropy elu gelu glu
    group_norm hardsigmoid hardswish hardtanh huber_loss instance_norm layer_norm leaky_relu logsigmoid mish
    mse_loss nll_loss normalize prelu relu relu6 rms_norm silu smooth_l1_loss softplus threshold
    interpolate.bicubic interpolate.bilinear interpolate.linear interpolate.nearest interpolate.nearest-exact
    interpolate.trilinear upsample_bilinear upsample_nearest max_pool2d max_pool3d embedding embedding_bag
    pad.circular pad.reflect pad.replicate pad.replicate_negative
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
"""
NAMES = [*OPS.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())]
QUICK_NAMES = ["constant_pad_nd", "pow", "slice_scatter", "var_mean", "nn.functional.nll_loss"]
SAMPLES_PER_GRAPH = 8
MOST_SAMPLES = {"nn.functional.max_pool2d": 64, "nn.functional.max_pool3d": 64}  # of over a thousand
# Their samples have both signs, so a lone loss, or the gradient of a lone weight, is small beside its terms.
CANCELLING = {f"nn.functional.{name}" for name in ("conv3d", "batch_norm", "prelu", "nll_loss")}
UNSUITED_SETTINGS = {
    "as_strided": {"transposed"},  # it reads its input's memory
    "view": {"transposed"},  # eager raises
    "nn.functional.nll_loss": {"transposed"},  # ATen's backward raises
    "softmax.with_dtype": {"constant gradient", "broadcast gradient"},  # 0 is compared with fp64's rounding
}
DECLINED = {  # the only excuses for a fallback
    "a tensor is empty",
    "a tensor has no dimensions",
    "its step does not divide the dimension",
    "its indices span only part of the tensor",
    "it rolls the flattened tensor",
}
LEFT_TO_ATEN = {
    "cumprod": {"aten.max", "aten.prod"},  # these four in their gradients
    "as_strided": {"aten.as_strided_scatter"},
    "diagonal": {"aten.diagonal_backward"},
    "unfold": {"aten.unfold_backward"},
    "lerp": {"prims.copy_strided"},  # where its operands' layouts differ
    "take_along_dim": {"aten.remainder"},  # for negative indices
    "nn.functional.embedding_bag": {"aten._embedding_bag", "aten._embedding_bag_backward"},  # for maxima
    "copysign": {"aten.copysign"},  # these two are here for their layouts
    "rrelu": {"aten.rrelu_with_noise_functional", "aten.rrelu_with_noise_backward"},
    # With dilation, with a large window, with `ceil_mode`, or without a batch.
    **{
        f"nn.functional.max_pool{n}d": {f"aten.max_pool{n}d_with_indices{way}" for way in ("", "_backward")}
        for n in (2, 3)
    },
}


def shaped(*shapes, **settings):
    return lambda: ([torch.randn(shape, requires_grad=True) for shape in shapes], settings)


def next_token(hidden, weight, bias, **how):
    labels = torch.arange(len(hidden), device=hidden.device) % len(weight)
    return F.cross_entropy(F.linear(hidden, weight, bias), labels, **how)


def swiglu(gate, up):
    return F.silu(gate) * up


def nearest_in_fp64(x, **how):
    return F.interpolate(x.double(), **how)


# What torch's samples lack: above all, sides of length 1. Each of these runs in every setting.
EDGES = {
    "max_pool2d": (
        F.max_pool2d,
        shaped((2, 3, 3, 3), kernel_size=2),
        shaped((2, 1, 1, 5), kernel_size=(1, 2)),
        shaped((1, 3, 2, 7), kernel_size=3, stride=2, padding=1),
    ),
    "max_pool3d": (F.max_pool3d, shaped((2, 3, 3, 1, 5), kernel_size=(2, 1, 2))),
    "pad": (F.pad, shaped((5, 1), pad=(2, 1)), shaped((1, 1), pad=(1, 0, 0, 3), value=2.0)),
    "interpolate": (
        F.interpolate,
        shaped((2, 3, 1, 2), scale_factor=2),
        shaped((2, 3, 4, 1), size=(1, 3), mode="bilinear"),
    ),
    "interpolate in fp64": (nearest_in_fp64, shaped((2, 2, 1, 2), scale_factor=1.3)),
    "batch_norm": (
        partial(F.batch_norm, running_mean=None, running_var=None, training=True),
        shaped((2, 4, 6)),
    ),
    "instance_norm": (F.instance_norm, shaped((1, 3, 1, 7))),
    "logsigmoid": (F.logsigmoid, shaped((5, 6))),
    "rrelu": (F.rrelu, shaped((5, 6), lower=0.25, upper=0.25, training=True)),
    "copysign": (torch.copysign, shaped((5, 6), (5, 6))),
    "swiglu": (swiglu, shaped((3, 1, 5), (3, 1, 5))),
    "matmul": (torch.matmul, shaped((1, 9), (9, 1)), shaped((2, 7, 1), (2, 1, 5))),
    "convolution": (
        F.conv2d,
        shaped((1, 3, 1, 5), (1, 3, 1, 2)),
        shaped((2, 8, 4, 4), (8, 8, 3, 3)),
        shaped((2, 4, 3, 1), (4, 1, 3, 3), padding=1, groups=4),
    ),
    "attention": (
        F.scaled_dot_product_attention,
        shaped((1, 2, 1, 8), (1, 2, 5, 8), (1, 2, 5, 8)),
        shaped((2, 1, 4, 8), (2, 1, 1, 8), (2, 1, 1, 1), dropout_p=1e-12),
    ),
    "loss head": (next_token, shaped((1, 4), (7, 4), (7,)), shaped((6, 1), (2, 1), (2,), reduction="sum")),
}
QUICK_EDGES = ["max_pool2d", "interpolate in fp64", "batch_norm", "logsigmoid", "copysign"]


def reversed_in_memory(x):
    dims = list(range(x.dim()))[::-1]
    return x.permute(dims).contiguous().permute(dims)


def on_outputs(function):
    return lambda op, *args, **kwargs: tree_map(
        lambda y: function(y) if is_float(y) and y.requires_grad else y, op(*args, **kwargs)
    )


# How an op is called. A sum inside the graph folds into a gradient that is constant, or broadcast. The
# magnitudes keep the sum from cancelling, and are given no gradient.
SETTINGS = {
    "plain": lambda op, *args, **kwargs: op(*args, **kwargs),
    "constant gradient": on_outputs(lambda y: (y + 2 * y.detach().abs()).sum()),
    "broadcast gradient": on_outputs(lambda y: (y + 2 * y.detach().abs()).sum(-1)),
    "transposed": lambda op, x, *args, **kwargs: op(
        reversed_in_memory(x) if torch.is_tensor(x) else x, *args, **kwargs
    ),
    "shared gradient": None,  # see `in_one_graph`
}


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("--exhaustive")
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", NAMES if exhaustive else QUICK_NAMES)
    if "edge" in metafunc.fixturenames:
        metafunc.parametrize("edge", EDGES if exhaustive else QUICK_EDGES)
    if "backend" in metafunc.fixturenames:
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


def in_one_graph(op, calls):
    """A function that makes each call, a setting with its arguments, and the tensors that it takes."""
    settings, arguments = [], []
    for setting, (first, *rest), kwargs in calls:
        shares = setting == "shared gradient" and getattr(first, "requires_grad", False)
        settings.append(SETTINGS[setting] or SETTINGS["plain"])
        arguments.append((first, torch.zeros_like(first).requires_grad_() if shares else None, rest, kwargs))
    refill, tensors = with_tensors_taken_out(arguments)

    def function(*given):
        return [
            setting(op, first if twin is None else first + twin, *rest, **kwargs)
            for setting, (first, twin, rest, kwargs) in zip(settings, refill(given), strict=True)
        ]

    return function, tensors


def check_calls_of(op, calls, name, backend):
    function, tensors = in_one_graph(op, calls)
    with ours_at_any_size():
        report = check(function, *tensors, backend=backend, fallbacks=None, cancels=name in CANCELLING)
    unexcused = {found["op"] for found in report["fallbacks"] if found["reason"] not in DECLINED}
    assert unexcused <= LEFT_TO_ATEN.get(name, set()), report["fallbacks"]


def test_samples(name, backend, exhaustive):
    info = op_infos()[name]
    dtype = torch.float32 if info.supports_dtype(torch.float32, "cpu") else torch.int32
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd))
    if name.endswith(("nll_loss", "cross_entropy")):  # ATen keeps a loss that has no batch dimension
        samples = [sample for sample in samples if sample.input.dim() > 1]
    if name == "index_put":  # with a mask, the size of its gradient depends on the data
        samples = [sample for sample in samples if sample.args[0][0].dtype is not torch.bool]
    if name == "narrow":  # a start that is a tensor leaves the graph to eager
        samples = [sample for sample in samples if not any(map(torch.is_tensor, sample.args))]
    op = F.scaled_dot_product_attention if name.endswith("attention") else info.op  # torch's reseeds
    # Each run would draw other masks, and the last two change the weight, or the kind of its gradient.
    unlike_eager = ("dropout_p", "max_norm", "sparse")
    samples = [sample for sample in samples if not any(map(sample.kwargs.get, unlike_eager))]
    random.Random(0).shuffle(samples)
    settings = [each for each in SETTINGS if each not in UNSUITED_SETTINGS.get(name, ())]
    calls = [
        (setting, (sample.input, *sample.args), sample.kwargs)
        for setting, sample in zip(itertools.cycle(settings), samples[: MOST_SAMPLES.get(name)])
    ]
    for start in range(0, len(calls) if exhaustive else 1, SAMPLES_PER_GRAPH):
        check_calls_of(op, calls[start : start + SAMPLES_PER_GRAPH], name, backend)


def test_edges(edge, backend):
    op, *samples = EDGES[edge]
    check_calls_of(op, [(setting, *make()) for make in samples for setting in SETTINGS], edge, backend)


@pytest.mark.parametrize("planted", [0.0, 1e-4, -1e-4])
def test_the_bound_on_a_cancelling_sum_admits_rounding_and_nothing_more(planted):
    """A thousand terms of size 1 add up to nearly 0, and eager is taken to be lucky."""
    terms = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    terms, model = terms - terms.mean(), as_module(torch.sum)
    exact = run(model, [terms.double()])
    eager = {name: x.float() for name, x in exact.items()}
    ours = eager | {"output 0": terms.sum() + planted}
    with pytest.raises(AssertionError, match="output 0"):
        assert_as_close_as_eager(ours, eager, exact)
    with pytest.raises(AssertionError, match="output 0") if planted else contextlib.nullcontext():
        assert_as_close_as_eager(ours, eager, exact, rounding_of_terms(model, [terms], exact))


def test_an_unreduced_loss_is_dense_however_its_labels_lie():
    labels = reversed_in_memory(torch.randint(3, (2, 4, 5)))
    check(partial(F.cross_entropy, reduction="none"), torch.randn(2, 3, 4, 5), labels)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_op_is_traced_with_eagers_layout():
    """An op that is not belongs in `eager_layouts`. `EDGES` has the ops that are replaced before tracing."""

    def is_a_matrix(x):
        return torch.is_tensor(x) and x.layout is torch.strided and x.numel() and len(strides(x)) > 1

    def channels_last(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1)

    def layouts(results):
        return [strides(x) for x in tree_leaves(results) if is_a_matrix(x)]

    skipped = ("fft", "linalg", "sparse", "masked", "_", "native_")
    skipped += ("interpolate", "upsample", "batch_norm", "rrelu")
    wrong, compared = set(), 0
    for name, info in op_infos().items():
        if name.removeprefix("nn.functional.").startswith(skipped):
            continue
        if not info.supports_dtype(torch.float32, "cpu"):
            continue
        samples = sorted(info.sample_inputs("cpu", torch.float32), key=lambda s: -getattr(s.input, "ndim", 0))
        for sample, relaid, which in itertools.product(
            samples[:1], (reversed_in_memory, channels_last), (0, 1)
        ):
            first = sample.input if is_a_matrix(sample.input) else torch.rand(3, 4, 5)
            refill, tensors = with_tensors_taken_out(((first, *sample.args), sample.kwargs))

            def call(*given, op=info.op, refill=refill):
                args, kwargs = refill(given)
                return op(*args, **kwargs)

            # Some ops cannot be traced, and some do not take a matrix.
            with contextlib.suppress(Exception):
                tensors[which] = relaid(tensors[which])
                expected = layouts(call(*tensors))
                with torch._dispatch.python.enable_python_dispatcher():
                    graph = make_fx(call, decompositions(), tracing_mode="fake")(*tensors).graph
                compared += 1
                if layouts([node.meta["val"] for node in graph.output_node().all_input_nodes]) != expected:
                    wrong.add(name)
    assert wrong == set() and compared > 500
