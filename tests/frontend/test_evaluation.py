"""Evaluation is compiled once that has paid, and nothing else about it changes."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import Net, block, run
from torch import nn
from torch.testing import assert_close

from agspeed_oss import optimize, report
from agspeed_oss._frontend import evaluation, graph
from agspeed_oss._frontend.programs import Programs

CALLS = 10  # that pay for a graph


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """An eager call takes a second, and a compiled one half of that."""
    monkeypatch.setattr(evaluation, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(evaluation, "_cost", lambda _: CALLS)
    monkeypatch.setattr(evaluation, "_saving", lambda _: 1)
    monkeypatch.setattr(graph, "benchmark_against_eager", lambda *_: {"compiled": 0.5, "eager": 1.0})


def compiled_graphs(model):
    return sum(each["compiled"] for each in report(model).to_dict()["graphs"])


def evaluate(ours, eager, calls, *args, mode=torch.no_grad, **kwargs):
    for number in range(calls):
        results = []
        for model in ours, eager:
            torch.manual_seed(number)
            with mode():
                results.append(model.eval()(*args, **kwargs))
        assert_close(*results)
    return compiled_graphs(ours)


def pair(model):
    return optimize(copy.deepcopy(model), strict=True), model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_is_compiled_once_that_has_paid_and_follows_the_training(mode):
    models, x = pair(nn.Sequential(nn.BatchNorm1d(37), block())), torch.randn(8, 37)
    assert evaluate(*models, CALLS, x, mode=mode) == 0
    assert evaluate(*models, 1, x, mode=mode) == 1
    for model in models:
        run(model.train(), [x])
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert evaluate(*models, 8, x, mode=mode) == 2  # the other is training's
    assert report(models[0]).to_dict()["tuning"]["done"]


def test_each_further_graph_must_pay_too():
    models = pair(block())
    assert evaluate(*models, 3 * CALLS, torch.randn(8, 37)) == 1
    assert evaluate(*models, CALLS, torch.randn(3, 37)) == 1
    assert evaluate(*models, 1, torch.randn(8, 37)) == 1
    assert evaluate(*models, 1, torch.randn(3, 37)) == 2


def test_sizes_that_have_varied_get_one_graph():
    models = pair(block())
    for rows in range(2, 4 * CALLS):
        evaluate(*models, 1, torch.randn(rows, 37))
    assert compiled_graphs(models[0]) == 1


class Decoder(nn.Module):
    def forward(self, x, *_, **__):
        return x.sin() * 2


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((), {"past_key_values": None, "use_cache": False}, 1),
        ((), {"past_key_values": []}, 0),
        ((), {"cache_params": object()}, 0),
        ((), {"use_cache": True}, 0),
        ((type("KVCache", (), {})(),), {}, 0),
        (([(torch.ones(1), torch.ones(1))],), {}, 0),
    ],
)
def test_decoding_with_a_cache_stays_eager(args, kwargs, expected):
    assert evaluate(*pair(Decoder()), CALLS + 1, torch.randn(8, 37), *args, **kwargs) == expected


def test_random_numbers_stay_eagers():
    assert evaluate(*pair(Net(lambda _, x: F.dropout(x, training=True))), CALLS + 2, torch.randn(8, 37)) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_still_gives_zeros_for_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert evaluate(*pair(encoder), CALLS + 2, torch.randn(2, 5, 8), src_key_padding_mask=padding) == 0


def test_a_deterministic_run_never_switches():
    torch.use_deterministic_algorithms(True)
    try:
        assert evaluate(*pair(block()), CALLS + 2, torch.randn(8, 37)) == 0
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("error")
def test_a_failure_is_tried_once_and_disturbs_nobody(monkeypatch):
    monkeypatch.setattr(Programs, "compile_forward", lambda _: 1 / 0)
    ours, eager = pair(block())
    for rows in 8, 9, 10:
        assert evaluate(ours, eager, CALLS + 1, torch.randn(rows, 37)) == 0
    [fallback] = report(ours).to_dict()["fallbacks"]
    assert "ZeroDivisionError" in fallback["reason"]
