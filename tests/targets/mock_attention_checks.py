"""Run by test_mock_gpu.py. Each back end of attention takes a scripted time, and gives scripted values."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Net, library_calls
from mock_gpu_checks import libraries  # noqa: F401 (a fixture)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import agspeed_oss
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._runtime.autotune import attention
from agspeed_oss._torch.aot.tracing import attention_backends
from agspeed_oss._trace import tracing

KINDS = ("flash", "efficient", "cudnn")


class Backends(TorchDispatchMode):
    """Notes the back end of each call of attention, forward or backward."""

    def __init__(self):
        super().__init__()
        self.used = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.used += [kind for kind in KINDS if f"_scaled_dot_product_{kind}" in str(op)]
        return op(*args, **kwargs or {})


def backends_of(function):
    with Backends() as backends:
        function()
    return backends.used


def query(length=64):
    """Its heads lie side by side, as a projection leaves them."""
    return torch.empty(2, length, 2, 64, dtype=torch.bfloat16, device="cuda").transpose(1, 2).requires_grad_()


def torchs_choice(**settings):
    x = query()
    return backends_of(lambda: F.scaled_dot_product_attention(x, x, x, **settings))[0]


class Script:
    """The clock of a GPU on which one back end is the fastest."""

    def __init__(self):
        self.fastest, self.agree, self.timed = None, True, []

    def clock(self, function, _device):
        self.timed.append(used := backends_of(function))
        return sum(1.0 if kind == self.fastest else 2.0 for kind in used)

    def another(self, **settings):
        self.fastest = next(kind for kind in KINDS if kind != torchs_choice(**settings))
        return self.fastest


@pytest.fixture(autouse=True)
def script(monkeypatch, tmp_path):
    made = Script()
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(TARGETS["cuda"], "device_time", made.clock)
    monkeypatch.setattr(attention, "WORTH_AUTOTUNING_FROM", 0)
    monkeypatch.setattr(attention, "_is_close", lambda found, expected: made.agree or found is expected)
    return made


def attend(_net, x, **settings):
    return F.scaled_dot_product_attention(x, x, x, **settings)


def trained(forward=attend, **parts):
    """Returns the back ends of an optimized model. Each must be there in both directions."""
    model = agspeed_oss.optimize(Net(forward, **parts), backend="triton", strict=True)
    y = model(query())
    y.backward(torch.empty_like(y))
    calls = library_calls(agspeed_oss.report(model).to_dict())
    forward, backward = (
        {kind for kind in KINDS if f"_scaled_dot_product_{kind}_attention{way}" in calls}
        for way in ("", "_backward")
    )
    assert forward == backward
    return forward


@pytest.mark.parametrize("fastest", KINDS)
def test_the_fastest_pair_is_traced_and_torchs_order_stays(script, fastest):
    default, script.fastest = torchs_choice(), fastest
    order = attention_backends(with_priority=True)
    assert trained() == {fastest}
    assert {tuple(used) for used in script.timed} == {(kind, kind) for kind in KINDS}
    assert (torchs_choice(), attention_backends(with_priority=True)) == (default, order)


def test_the_choice_is_remembered_and_a_stored_trace_is_not_taken_for_another(script, monkeypatch):
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0)
    fastest = script.another()
    assert trained() == {fastest}
    script.timed.clear()
    assert (trained(), script.timed) == ({fastest}, [])
    monkeypatch.setattr(attention, "WORTH_AUTOTUNING_FROM", 1 << 40)
    assert trained() == {torchs_choice()}


def test_a_back_end_that_disagrees_is_dropped(script):
    script.another()
    script.agree = False
    assert trained() == {torchs_choice()}


def test_a_mask_leaves_the_back_ends_that_take_one(script):
    mask = torch.ones(2, 1, 1, 64, dtype=torch.bool, device="cuda").expand(2, 1, 64, 64)
    script.fastest = next(kind for kind in KINDS[1:] if kind != torchs_choice(attn_mask=mask))
    assert trained(lambda net, x: attend(net, x, attn_mask=mask)) == {script.fastest}
    assert not any("flash" in used for used in script.timed)


def test_dropout_anywhere_in_the_graph_keeps_torchs_choice(script):
    script.another(dropout_p=0.1)
    found = trained(lambda net, x: attend(net, attend(net, x), dropout_p=0.1))
    assert found == {torchs_choice(), torchs_choice(dropout_p=0.1)}
    assert not script.timed


def test_attention_that_we_cannot_see_keeps_torchs_choice(script):
    def forward(net, x):
        y = attend(net, x)[0]
        return net.layer(y, y, y, need_weights=False)[0]

    script.another()
    trained(forward, layer=nn.MultiheadAttention(64, 1, dropout=0.1).cuda().bfloat16())
    assert not any(script.timed)


@pytest.mark.parametrize("inside", [False, True], ids=["around the call", "inside the model"])
def test_the_users_choice_is_respected(script, inside):
    script.fastest = "flash"
    chosen = partial(sdpa_kernel, [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], True)

    def forward(net, x):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return attend(net, x)

    with contextlib.nullcontext() if inside else chosen():
        assert trained(forward if inside else attend) == {"efficient"}
    assert not script.timed


def test_cudnn_is_not_offered_for_sizes_that_vary():
    model = agspeed_oss.optimize(Net(attend), backend="triton", strict=True)
    for length in (64, 128):
        model(query(length))
    static, dynamic = (choice.seconds for choice in record_of(model).choices if choice.name == "attention")
    assert static.keys() - dynamic.keys() == {"cuDNN"}


def test_a_whole_step(script):
    fastest, weight = script.another(), nn.Parameter(query().detach())
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(x):
        attend(None, x * weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = agspeed_oss.optimize(step, backend="triton", strict=True)
    for _ in range(3):
        step(query().detach())
    assert [graph.is_a_step for graph in record_of(step).graphs] == [True]
    assert f"_scaled_dot_product_{fastest}_attention" in library_calls(agspeed_oss.report(step).to_dict())


def test_a_checkpoint_around_the_model_does_not_see_the_timing(script):
    fastest = script.another()
    model = agspeed_oss.optimize(Net(attend), backend="triton", strict=True)
    y = checkpoint(model, query(), use_reentrant=False)
    y.backward(torch.empty_like(y))
    assert f"_scaled_dot_product_{fastest}_attention_backward" in library_calls(
        agspeed_oss.report(model).to_dict()
    )
