"""When two results agree, and the samples on which they are compared."""

import pytest
import torch

from agspeed_oss._runtime.agreement import SAMPLES, agree, in_their_own_precision, sample

X = torch.linspace(1, 2, 10_000)


def with_first(value, tensor=X):
    return torch.cat([tensor.new_tensor([value]), tensor[1:]])


def test_without_a_blurred_result_the_tolerance_is_fixed():
    assert agree(X * (1 + 9e-5), X) and not agree(X * (1 + 2e-4), X)
    assert not agree(with_first(0, labels := torch.arange(1, 20_000)), labels)


def test_a_blurred_result_sets_the_tolerance():
    assert not agree(X * (1 + 1e-6), X, X)
    assert agree(X * 1.003, X, X * 1.001) and not agree(X * 1.005, X, X * 1.001)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_16_bit_values_in_fp32_may_round_the_other_way(narrow):
    expected, reordered, wrong = (x.to(narrow).float() for x in (X, X * (1 + 1e-5), X * 1.03))
    assert not agree(reordered, expected, expected)
    assert agree(*in_their_own_precision(reordered, expected, expected))
    assert not agree(*in_their_own_precision(wrong, expected, expected))
    assert not agree(*in_their_own_precision(X * (1 + 1e-5), X, X))


def test_one_wrong_element_counts_in_full_if_each_is_bounded():
    assert agree(with_first(1.1), X, X * 1.001) and not agree(with_first(1.1), X, X * 1.001, each=1e-5)


@pytest.mark.parametrize("options", [{}, {"blurred": X}, {"blurred": X, "each": 1e-5}])
def test_a_nan_of_ones_own_never_agrees(options):
    assert agree(X, X, **options) and not agree(with_first(torch.nan), X, **options)


def test_an_expected_overflow_is_left_out_of_a_norm():
    overflowed = with_first(torch.inf)
    assert (
        agree(X, overflowed) and agree(X, overflowed, X) and not agree(X, overflowed, overflowed, each=1e-5)
    )


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (300, 128)])
def test_a_sample_spans_its_tensor_and_can_be_erased(shape):
    result = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)
    count, found = min(result.numel(), SAMPLES), sample(result, erase=True)
    assert len(found.unique()) == count == (result == 0).sum()
    assert not count or (found[0], found[-1]) == (1, result.numel())
