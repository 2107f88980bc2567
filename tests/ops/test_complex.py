"""Complex ops, as pairs of reals: torch's samples, the edges of the range, and the models that use them."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import Net, as_module, device_for, library_calls, strides
from test_opinfo import op_infos, with_tensors_taken_out
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report

OPS = """
    abs add angle cat chunk clone complex conj conj_physical constant_pad_nd cumsum div.no_rounding_mode eq
    exp expand flip full_like imag masked_fill mean mul narrow ne neg new_full new_ones new_zeros ones_like
    permute polar real reciprocal reshape resolve_conj roll rsub select sgn split square squeeze stack sub sum
    t transpose unbind unsqueeze view view_as_complex view_as_real where zeros_like cdouble cfloat
"""
QUICK_OPS = ["div.no_rounding_mode"]
TAKE_REALS = ("complex", "polar", "view_as_complex")
# As on reals: to join many pieces, to scan no dimension, and to roll the flattened tensor.
LEFT_TO_ATEN = {"chunk": {"cat"}, "cumsum": {"cumsum"}, "roll": {"roll"}}
SAMPLES_PER_GRAPH = 10
FFT = {"_fft_r2c", "_fft_c2r", "_fft_c2c"}


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", OPS.split() if metafunc.config.getoption("--exhaustive") else QUICK_OPS)


def is_inexact(x):
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def is_empty(*tensors):
    return not all(x.numel() for x in tree_leaves(tensors) if torch.is_tensor(x))


def run(model, inputs):
    """Like the harness's, with complex gradients."""
    inputs = tree_map_only(is_inexact, lambda x: x.detach().requires_grad_(), inputs)
    model.zero_grad()
    outputs, generator = tree_leaves(model(*inputs)), torch.Generator().manual_seed(1)
    roots = [output for output in outputs if output.requires_grad]
    upstream = [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(y.device) for y in roots]
    torch.autograd.backward(roots, upstream)
    leaves = [*filter(is_inexact, tree_leaves(inputs)), *model.parameters()]
    return [output.detach() for output in outputs], [leaf.grad for leaf in leaves]


def layouts(tensors):
    """Each one's strides, and the first that shares its memory."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [(strides(x), storages.index(storage)) for x, storage in zip(tensors, storages, strict=True)]


def check(function, *calls, backend="cpp", **tolerances):
    """Compares values, gradients, strides and aliases with eager's. Returns the ops left to ATen."""
    eager = as_module(function).to(device_for(backend))
    ours = optimize(copy.deepcopy(eager), backend=backend, strict=True)
    for inputs in tree_map_only(torch.Tensor, lambda x: x.to(device_for(backend)), calls):
        found, expected = run(ours, inputs), run(eager, inputs)
        assert_close(found, expected, equal_nan=True, **tolerances)
        assert layouts(found[0]) == layouts(expected[0])
    return library_calls(report(ours).to_dict()) - {"agspeed_graph.gradient_of_result"}  # one of several


def randn(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def test_samples(name, exhaustive):
    """Each op lies between two products, so that it takes parts and gives parts, even if it is a view."""
    info, dtype = op_infos()[name], torch.float32 if name in TAKE_REALS else torch.complex64
    samples = [((s.input, *s.args), s.kwargs) for s in info.sample_inputs("cpu", dtype, requires_grad=True)]
    samples = [(args, kwargs) for args, kwargs in samples if not is_empty(args, info.op(*args, **kwargs))]
    if name == "narrow":  # a start that is a tensor leaves the graph to eager
        samples = [each for each in samples if not any(map(torch.is_tensor, each[0][1:]))]
    random.Random(0).shuffle(samples)
    refill, tensors = with_tensors_taken_out(samples[: SAMPLES_PER_GRAPH if exhaustive else 4])

    def function(*given):
        doubled = [x * 2 if is_inexact(x) else x for x in given]
        results = [info.op(*args, **kwargs) for args, kwargs in refill(doubled)]
        return [y * 3 if is_inexact(y) else y for y in tree_leaves(results)]

    assert check(function, tensors, rtol=1e-5, atol=1e-4) <= LEFT_TO_ATEN.get(name, set())


class FourierLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Parameter(randn(3, 3, 2, 2)), nn.Parameter(randn(3, 3, 2, 2))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros(spectrum.shape, dtype=torch.cfloat, device=x.device)
        kept[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], self.low)
        kept[:, :, -2:, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -2:, :2], self.high)
        return F.gelu(x + torch.fft.irfft2(kept, s=x.shape[-2:]))


def test_a_fourier_operator_leaves_only_transforms_and_products(backend):
    assert check(FourierLayer(), [torch.randn(2, 3, 8, 6)], backend=backend) == {*FFT, "bmm"}


def test_a_spectral_filter_of_any_length():
    def forward(net, x):
        spectrum = torch.fft.rfft(x) * torch.view_as_complex(net.weight)
        return torch.fft.irfft(torch.polar(spectrum.abs().sigmoid(), spectrum.angle() * 2), x.shape[-1])

    model = Net(forward, weight=nn.Parameter(torch.randn(3, 1, 2)))
    calls = ([torch.randn(rows, 3, length)] for rows, length in [(2, 16), (4, 22), (5, 30)])
    assert check(model, *calls, rtol=1e-4, atol=1e-4) == FFT


def test_rotary_embeddings_need_no_complex_tensor(backend):
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns.detach().view(1, 5, 1, 4)).flatten(3).type_as(x)

    inputs = torch.randn(2, 5, 3, 8), torch.polar(torch.ones(5, 4), torch.randn(5, 4))
    assert check(rotate, inputs, backend=backend) == set()


def test_a_phase_mask_with_an_imaginary_number():
    def propagate(field, phase):
        return torch.fft.ifft2(torch.fft.fft2(field) * torch.exp(1j * phase) / (2 - 1j)).abs()

    assert check(propagate, [randn(4, 6), torch.randn(4, 6)]) == {"_fft_c2c"}


def grid(values, dtype):
    pairs = torch.tensor([*itertools.product(values, values)], dtype=dtype)
    return torch.view_as_complex(pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_magnitudes_and_angles_over_the_whole_range(dtype, backend):
    formats = torch.finfo(dtype)
    sizes = [
        0.0,
        formats.tiny * 4,
        formats.tiny**0.5 / 9,
        0.3,
        0.7,
        1.0,
        formats.max**0.5 * 9,
        formats.max / 2,
    ]
    z = grid([*(sign * size for size in [*sizes, math.inf] for sign in (1, -1)), math.nan], dtype)

    def function(z):
        return z.detach().abs(), z.detach().angle()

    assert check(function, [z], backend=backend, rtol=3 * formats.eps, atol=formats.tiny) == set()


def test_a_quotient_does_not_overflow_before_its_result(backend):
    ours = optimize(as_module(torch.div), backend=backend, strict=True)
    z, w = (torch.cat([x * 1e30, x * 1e-30]).to(device_for(backend)) for x in (randn(9), randn(9)))
    assert_close(ours(z, w), (z.cdouble() / w.cdouble()).cfloat())
    assert not library_calls(report(ours).to_dict())


def test_values_and_gradients_at_zero(backend):
    def function(z, w):
        quotient = torch.view_as_real(w.detach() / z.detach())
        return z.abs(), z.angle(), z.sgn(), quotient, (w * z.real).angle()

    z = grid([0.0, -0.0, 1.0, -2.0], torch.float32)
    assert check(function, [z, z.flip(0)], backend=backend) == set()


def test_the_conjugate_bit_on_inputs_outputs_and_gradients():
    def function(z, w):
        return (z * w.conj()).conj(), z.conj().exp()

    check(function, [randn(3, 4), randn(4)], [randn(3, 4).conj(), randn(4)])
    z, gradient = randn(5).requires_grad_(), randn(5).conj()
    ours = optimize(as_module(torch.square), backend="cpp", strict=True)
    assert_close(*(torch.autograd.grad(f(z), z, gradient) for f in (ours, torch.square)))


def test_results_keep_eagers_strides_and_aliases():
    def function(z, x):
        product = z.t() * x
        return (
            product,
            product[1:],
            product.imag,
            torch.view_as_real(z.t() + 1),
            (z * z).real,
            z.t().abs(),
            z.t().angle(),
        )

    assert check(function, [randn(3, 4), torch.randn(3)]) == set()


def test_other_ops_stay_with_aten():
    assert check(lambda z: (z * 2).tan().abs().detach(), [randn(7)]) == {"tan"}


@pytest.mark.parametrize("is_real", [False, True])
def test_a_state_that_forward_overwrites_is_read_with_its_old_value(is_real):
    def forward(net, x):
        old = torch.view_as_complex(net.state) if is_real else net.state
        result = (old + 1) * x, (old + 0).tan() * x, x @ old.clone()[:, None]
        net.state.mul_(0.5).add_(1)
        return result

    model = Net(forward)
    model.register_buffer("state", torch.randn(6, 2) if is_real else randn(6))
    check(model, [randn(4, 6)], [randn(4, 6)])


@pytest.mark.parametrize("written", ["input", "output"])
def test_the_caller_may_overwrite_what_eager_does_not_save(written):
    def function(z, weight):
        spectrum = torch.fft.fft(weight)
        return spectrum, (z + 1) * (spectrum + 1)

    gradients, inputs = [], (randn(6), randn(6))
    for each in optimize(as_module(function), backend="cpp", strict=True), function:
        z, weight = (x.clone().requires_grad_() for x in inputs)
        spectrum, result = each(z, weight)
        (z.data if written == "input" else spectrum.detach()).zero_()
        gradients.append(torch.autograd.grad(result.abs().sum(), (z, weight)))
    assert_close(*gradients)


def test_the_caller_may_write_to_a_result():
    def function(z):
        return z * 2, (z + 1).view(2, 3)

    z = randn(6).requires_grad_()
    both = optimize(as_module(function), backend="cpp", strict=True), function
    assert_close(*(torch.autograd.grad(sum(y.mul_(3).abs().sum() for y in f(z)), z) for f in both))


def test_a_write_to_what_eager_saves_is_an_error():
    z = randn(6).requires_grad_()
    result = optimize(as_module(lambda z: (z * z).abs()), backend="cpp", strict=True)(z)
    z.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_checkpointed_block_is_recomputed():
    def block(x, gains):
        return torch.fft.irfft((torch.fft.rfft(x) * gains).exp())

    def function(x, gains):
        return checkpoint(block, x, gains, use_reentrant=False)

    inputs, saved = (torch.randn(64, 16) / 8, randn(9)), []
    assert check(function, inputs) == FFT
    ours = optimize(as_module(function), backend="cpp", strict=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(*(x.requires_grad_() for x in inputs))
    # Beside each input there may be a copy of it, in case it is refilled.
    assert {x.data_ptr() for x in saved} >= {x.data_ptr() for x in inputs}
    assert all(any(x.shape == given.shape and x.equal(given) for given in inputs) for x in saved if x.numel())


def test_a_result_that_gets_no_gradient():
    def function(z, x, w):
        return torch.complex(x, z.abs()) * z, (z / w).angle()

    inputs = [x.requires_grad_() for x in (randn(3, 4), torch.randn(4), randn(4))]
    both = optimize(as_module(function), backend="cpp", strict=True), function
    for n in 0, 1:
        assert_close(
            *(torch.autograd.grad(f(*inputs)[n].abs().sum(), inputs, allow_unused=True) for f in both)
        )


@pytest.mark.parametrize("is_real", [False, True])
def test_a_whole_step(is_real):
    x, start, weights = torch.randn(4, 8), torch.randn(5, 2) if is_real else randn(5), []
    for wrap in lambda step: step, lambda step: optimize(step, backend="cpp", strict=True):
        weights.append(weight := nn.Parameter(start.clone()))
        optimizer = torch.optim.SGD([weight], lr=0.1)

        @wrap
        def step(x, weight=weight, optimizer=optimizer):
            optimizer.zero_grad()
            gains = torch.view_as_complex(weight) if is_real else weight
            torch.fft.irfft(torch.fft.rfft(x) * gains.tan()).square().mean().backward()
            optimizer.step()

        for _ in range(4):
            step(x)
    assert_close(*weights)
    assert {kernel["direction"] for kernel in report(step).to_dict()["kernels"]} == {"step"}
