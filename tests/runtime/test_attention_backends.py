"""The check of attention's candidates, on real values. A CPU's two back ends stand in for a GPU's."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._runtime import Autotuner
from agspeed_oss._runtime.autotune import attention
from agspeed_oss._support.cache import Cache


@pytest.fixture
def times(monkeypatch, tmp_path):
    monkeypatch.setattr(attention, "WORTH_AUTOTUNING_FROM", 0)
    monkeypatch.setattr(TARGETS["cpu"], "attention_backends", lambda *_: {"math": SDPBackend.MATH})
    # A CPU ignores the order of priority.
    monkeypatch.setattr(attention, "sdpa_kernel", lambda order, set_priority: sdpa_kernel(order[0]))

    def measured(query, mask):
        choices = []

        def backend(module, _inputs):
            attention.fastest_attention(module, Autotuner(Cache.open(tmp_path), choices, lambda *_: 1.0))
            return module

        state = torch.get_rng_state()
        torch.compile(lambda x, m: F.scaled_dot_product_attention(x, x, x, m), backend=backend)(query, mask)
        assert torch.equal(torch.get_rng_state(), state)
        return choices[0].seconds

    return measured


def query():
    return torch.randn(2, 3, 20, 16, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize("mask", [None, torch.ones(2, 1, 20, 20, dtype=torch.bool)])
def test_a_back_end_with_the_same_values_and_strides_is_timed(times, mask):
    assert times(query(), mask) == {attention.DEFAULT: 1.0, "math": 1.0}


def test_one_with_other_strides_is_dropped(times):
    assert times(query().transpose(1, 2), None) == {attention.DEFAULT: 1.0, "math": None}


def test_one_that_differs_on_a_query_that_sees_no_key_is_dropped(times):
    """Beside the least float, flash attention's logsumexp loses the row's length, which backward needs."""
    assert times(query(), torch.zeros(2, 1, 20, 20, dtype=torch.bfloat16))["math"] is None
