"""From one state of the generator, a compiled graph draws eager's numbers and leaves eager's state."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Net, as_module, device_for, kernel_names, launches, library_calls, ours_at_any_size, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import agspeed_oss
from agspeed_oss import _extension
from agspeed_oss._ops.dropout import bernoulli_mask
from agspeed_oss._support.cache import Cache


def assert_draws_as_eager(function, *calls, backend="cpp", tolerance=1e-5, **options):
    eager = as_module(function).to(device_for(backend))
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend=backend, strict=True, **options)
    for number, x in enumerate(calls):
        found = []
        for model in ours, eager:
            torch.manual_seed(number)
            torch.rand(number)  # so that a mask begins at an odd word too
            results = run(model, [x.to(device_for(backend))])
            found.append((results, torch.rand(3), torch.randn(1), torch.rand(3, device=device_for(backend))))
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
    assert kernel_names(ours)
    return agspeed_oss.report(ours).to_dict()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_mask_is_atens_at_any_length_and_place_in_the_stream(dtype):
    _extension.load(Cache.open(None))
    for number, count in enumerate([0, 1, 311, 312, 313, 319, 320, 321, 624, 1000, 3_000_000]):
        for probability in 0.0, 0.1, 0.5, 1.0:
            torch.manual_seed(number), torch.rand(number * 61)
            state = torch.get_rng_state()
            found = bernoulli_mask([count], [0], probability, dtype, device="cpu"), torch.get_rng_state()
            torch.set_rng_state(state)
            expected = torch.empty(count, dtype=dtype).bernoulli_(probability).bool(), torch.get_rng_state()
            assert all(map(torch.equal, found, expected)), (count, probability)


@pytest.mark.parametrize("skipped", [0, 623])
def test_an_element_that_its_first_word_does_not_decide(skipped):
    """The probability is the very number that is drawn, and then the next one above it."""
    _extension.load(Cache.open(None))

    def start():
        torch.manual_seed(3)
        torch.empty(skipped, dtype=torch.int32).random_()

    start()
    drawn = torch.rand((), dtype=torch.float64).item()
    for probability in drawn, drawn + 2**-53:
        start()
        found = bernoulli_mask([1], [0], probability, torch.float32, device="cpu")
        start()
        assert found == torch.empty(1).bernoulli_(probability)


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="other versions may draw from MKL")
def test_we_draw_the_masks_ourselves():
    _extension.load(Cache.open(None))
    assert all(torch.ops.agspeed.generates_masks(torch.float32, is_so) for is_so in (True, False))


def dropouts(x):
    F.dropout(x, 0.1)  # unused, yet drawn
    turned = x.permute(2, 0, 1).exp()
    return (
        F.dropout(x, 0.3),
        F.dropout(turned, 0.5),
        F.dropout(turned[::2], 0.2),
        F.dropout(turned.clone(), 0.4, inplace=True),
        F.dropout(x[:1].expand(3, -1, -1), 0.5),
        F.dropout(x, 1.0) + F.dropout(x, 0.0),
        F.dropout1d(x, 0.5),
        F.dropout(2**turned, 0.5),
        F.dropout(x.view(2, 2, 6, 9).permute(0, 3, 1, 2).roll(1, 2), 0.5),
        F.alpha_dropout(x, 0.2, training=True),
    )


def noise(x):
    turned, gaps = x.detach().mT.clone(), torch.zeros(6, 50, device=x.device)
    gaps[:, :20].normal_()
    gaps[:, 30::2].uniform_(-1, 2)
    gaps[1:, 20:25].bernoulli_(0.3)
    return (
        x * torch.rand_like(x) + torch.randn_like(x) + torch.rand(x.shape, device=x.device),
        x * x.new_empty(len(x), 1, 1).bernoulli_(0.8),
        gaps,
        torch.randn_like(turned),
        turned.clone().bernoulli_(0.5),
        torch.bernoulli(turned, 0.5),
        turned.bernoulli(0.5),
        turned.sigmoid().bernoulli(),
        turned.clone().exponential_(),
        torch.randint(9, (7,), device=x.device),
        torch.randperm(9, device=x.device),
        torch.multinomial(x.detach()[0].softmax(1), 2),
        F.gumbel_softmax(x),
        torch.normal(turned, 2.0),
    )


@pytest.mark.parametrize("function", [dropouts, noise])
@pytest.mark.parametrize("where", ["alone", "in a checkpoint"])
def test_every_kind_of_rng_op(function, where):
    block = function if where == "alone" else partial(checkpoint, function, use_reentrant=False)
    assert_draws_as_eager(block, *torch.randn(2, 4, 6, 9))


def test_dynamic_shapes_and_a_memory_budget():
    layers = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(9, 9), nn.Tanh(), nn.Dropout())))
    assert_draws_as_eager(layers, *(torch.randn(rows, 9) for rows in (4, 5, 70)), memory_budget=0.2)


def test_a_layout_that_we_choose_does_not_move_the_mask(backend):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.5), nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 3, 8, 8)
    calls = x, x.contiguous(memory_format=torch.channels_last)
    tolerance = 1e-4 if device_for(backend) == "cpu" else 1e-2
    assert_draws_as_eager(model, *calls, backend=backend, tolerance=tolerance)


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention(need_weights):
    layer = nn.MultiheadAttention(16, 2, dropout=0.3)
    model = Net(lambda net, x: net.layer(x, x, x, need_weights=need_weights)[0], layer=layer)
    with ours_at_any_size():
        report = assert_draws_as_eager(model, *torch.randn(2, 21, 3, 16), tolerance=1e-4)
    assert ("agspeed_graph.attention" in library_calls(report)) != need_weights


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_dropout_between_recurrent_layers(layer):
    layers = layer(6, 5, 3, batch_first=True, dropout=0.4, bidirectional=True)
    assert_draws_as_eager(layers, torch.randn(3, 7, 6), tolerance=1e-4)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.sin()

    @staticmethod
    def backward(_, gradient):
        return gradient + torch.randn(gradient.shape)


def test_a_backward_that_draws():
    assert_draws_as_eager(lambda x: F.dropout(Noisy.apply(F.dropout(x))), *torch.randn(2, 5, 7))


def test_dropout_fuses_with_its_neighbours():
    report = assert_draws_as_eager(lambda x: x + F.dropout(x.sin(), 0.5), torch.randn(64, 37))
    assert launches(report) == (1, 1) and library_calls(report) == {"agspeed_graph.bernoulli_mask"}
    assert not report["fallbacks"]


def test_a_probability_above_one_raises():
    model = as_module(lambda x: x * torch.empty_like(x).bernoulli_(1.5))
    with pytest.raises(RuntimeError, match="expects p to be in"):
        agspeed_oss.optimize(model, backend="cpp", strict=True)(torch.ones(9, requires_grad=True))
