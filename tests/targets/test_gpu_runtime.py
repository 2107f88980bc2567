"""What an autotuned step may and may not do on a GPU. Without one, some tests run in the interpreter."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import as_module, check_calls, device_for, kernel_names
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import agspeed_oss
from agspeed_oss._runtime.cuda_graphs.validation import Validation
from agspeed_oss._targets.gpu import kernel, launch

DEVICE = device_for("triton")

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


class Classifier(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, 32), nn.LayerNorm(32), nn.Dropout(dropout), nn.Linear(32, 5)
        )

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


def tuned(dropout):
    """The optimized model after its first step, an eager copy, and a batch."""
    eager = Classifier(dropout).to(DEVICE)
    model = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton", strict=True)
    batch = torch.randn(40, 16, device=DEVICE), torch.randint(5, (40,), device=DEVICE)
    model(*batch).backward()
    model.zero_grad()
    assert kernel_names(model)
    return model, eager, batch


def test_a_tuned_step_reads_nothing_back_and_follows_the_devices_generator():
    model, _, batch = tuned(dropout=0.5)
    ops = []

    class GraphCapturer(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op)
            return op(*args, **kwargs or {})

    generator = torch.cuda.default_generators[0] if DEVICE == "cuda" else torch.default_generator
    state = generator.get_state()
    with GraphCapturer():
        (first := model(*batch)).backward()
    second = model(*batch)
    generator.set_state(state)

    assert first == model(*batch) != second
    assert any(torch.Tag.nondeterministic_seeded in op.tags for op in ops)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert [op for op in ops if waiting.intersection(op.tags)] == []


def test_unaligned_inputs_after_aligned_ones():
    values = torch.randn(64 * 48 + 1, device=DEVICE)
    inputs = [[values[:-1].view(64, 48)], [values[1:].view(64, 48)]]
    check_calls(lambda x: x.softmax(1) * x, inputs, backend="triton")


def test_64_bit_indices_give_the_same_results(monkeypatch):
    for module in kernel, launch:
        monkeypatch.setattr(module, "NARROW_REACH", 0)
    model = nn.Sequential(nn.ConstantPad1d((2, 1), 0.0), nn.LayerNorm(23))
    check_calls(model, [[torch.randn(70, 20)]], backend="triton")


@needs_gpu
def test_a_tuned_step_can_be_captured_in_a_cuda_graph():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model, eager, (x, labels) = tuned(dropout=0.0)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        model(x, labels).backward()
    x.normal_()
    graph.replay()
    eager(x, labels).backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@needs_gpu
def test_each_replay_of_a_cuda_graph_draws_new_dropout_masks():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model, _, batch = tuned(dropout=0.5)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        loss = model(*batch)
    losses = set()
    for _ in range(3):
        graph.replay()
        losses.add(loss.item())
    assert len(losses) == 3


@needs_gpu
def test_our_own_cuda_graphs_give_eagers_values(monkeypatch, tmp_path):
    timed = Validation.times
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Validation, "times", lambda self: timed(self) | {"replay": 0.0})
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 5))
    found = check_calls(model, [[torch.randn(40, 16)] for _ in range(5)], backend="triton")
    assert [choice["winner"] for choice in found["tuning"]["choices"]].count("replay") == 1
    assert found["graphs"][0]["replayed"]


@needs_gpu
def test_offsets_past_int32():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB")
    x = torch.zeros(2**31 + 100, dtype=torch.int8, device=DEVICE)
    x[-3:] = 5
    y = agspeed_oss.optimize(as_module(lambda x: x + 1), backend="triton", strict=True)(x)
    assert y[-5:].tolist() == [1, 1, 6, 6, 6]
    assert y[:-3].min() == y[:-3].max() == 1
