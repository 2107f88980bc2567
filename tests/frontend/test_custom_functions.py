"""Custom autograd functions that Dynamo cannot take along, and the chunked loops that such functions hold."""

import pytest
import torch
from harness import check, check_calls, compiled_calls, kernel_names
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report


class TwoHeads(Function):
    @staticmethod
    def forward(ctx, x, first, second):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, first, second)
        score = (x * x).sum(1)
        ctx.mark_non_differentiable(score)
        return (x * first).sin(), x * second, score, None

    @staticmethod
    def backward(ctx, of_first, of_second, _score, _none):
        x, first, _ = ctx.saved_tensors
        return (
            None,
            None if of_first is None else (of_first * (x * first).cos() * x).sum(0),
            None if of_second is None else (of_second * x).sum(0),
        )


def two_heads(x, first, second):
    return TwoHeads.apply(x.exp(), first, second)


def weights():
    return [torch.linspace(-1, 1, 8).requires_grad_() for _ in range(2)]


def test_an_unused_result_gives_none_and_a_marked_one_has_no_gradient():
    ours = optimize(two_heads, backend="cpp", strict=True)
    for used in [0], [1], [0, 1], [0]:
        x, found = torch.randn(5, 8), []
        for function in ours, two_heads:
            results = function(x, *(both := weights()))
            sum(results[n].square().sum() for n in used).backward()
            found.append((results, results[2].requires_grad, [weight.grad for weight in both]))
        assert_close(*found)
    assert any("cos" in name for name in kernel_names(ours)), "backward was not compiled"


@pytest.mark.parametrize("how", ["create_graph", "batched", "checkpoint", "retained"])
def test_an_unusual_backward_pass_is_eagers(how):
    def loss_of(x, first, second):
        if how == "checkpoint":
            return checkpoint(two_heads, x, first, second, use_reentrant=False)[0].sum(1)
        return two_heads(x, first, second)[0].sum(1)

    def gradients(function):
        losses = function(x, *(both := weights()))
        if how == "batched":
            return torch.autograd.grad(losses, both[0], torch.eye(5), is_grads_batched=True)
        (first,) = torch.autograd.grad(
            losses.sum(), both[0], create_graph=how == "create_graph", retain_graph=how != "checkpoint"
        )
        if how == "checkpoint":
            return first
        return first, torch.autograd.grad(
            (first if how == "create_graph" else losses).square().sum(), both[0]
        )

    x, ours = torch.randn(5, 8), optimize(loss_of, backend="cpp")
    for _ in range(2):
        assert_close(gradients(ours), gradients(loss_of))


def test_a_backward_that_is_replaced_or_has_run_inside_the_call(monkeypatch):
    def step(x, first, second):
        (loss := two_heads(x, first, second)[1].sum()).backward()
        return loss

    x, ours = torch.zeros(5, 8), optimize(two_heads, backend="cpp")
    assert optimize(step, backend="cpp")(x, *(both := weights())).grad_fn and both[1].grad.eq(5).all()
    ours(x, *weights())[1].sum().backward()
    loss = ours(x, *(both := weights()))[1].sum()
    monkeypatch.setattr(TwoHeads, "backward", staticmethod(lambda *_: (None, None, -torch.ones(8))))
    loss.backward()
    assert both[1].grad.eq(-1).all()


@pytest.mark.skipif(not hasattr(Function, "clear_saved_tensors_on_access"), reason="torch is too old")
def test_saved_tensors_that_can_be_read_only_once():
    class Once(TwoHeads):
        clear_saved_tensors_on_access = True

    ours = optimize(lambda x, a, b: Once.apply(x.exp(), a, b)[1].sum(), backend="cpp")
    for _ in range(2):
        ours(torch.zeros(5, 8), *(both := weights())).backward()
        assert both[1].grad.eq(5).all()


def into_a_slice(x, weight):
    buffer = x.new_zeros(6, 12)
    torch.mm(x.detach(), weight.detach(), out=buffer[:, 2:9])
    return buffer.tanh() * x.sum() * weight.sum()


def test_a_strided_out_tensor_breaks_no_graph():
    facts = check(into_a_slice, torch.randn(6, 5, requires_grad=True), torch.randn(5, 7, requires_grad=True))
    assert len(facts["graphs"]) == 1 and not facts["graph_breaks"]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: torch.mul(x.half(), 0.1, out=out[:, ::2]),
        lambda x, out: torch.randn(4, 4, out=out[:, ::2]),
        lambda x, out: torch.add(out[:, 1:5], 1, out=out[:, :4]),
        lambda x, out: torch.neg(x.requires_grad_(), out=out[:, ::2]),
        lambda x, out: torch.index_select(out[:, ::2], 0, torch.arange(4), out=out[:, ::2]),
        lambda x, out: torch.relu(x, out=out[:, ::2]),
    ],
    ids=["cast", "rng", "overlap", "gradient", "itself", "no such argument"],
)
def test_a_strided_out_tensor_is_filled_or_refused_as_in_eager(write):
    def outcome(function):
        torch.manual_seed(0)
        try:
            return function(torch.randn(4, 4), torch.randn(4, 8)).tolist()
        except (RuntimeError, TypeError) as error:
            return str(error)

    assert outcome(optimize(write, backend="cpp")) == outcome(write)


def in_chunks(x):
    return torch.cat([x[start : start + 16].softmax(0) for start in range(0, len(x), 16)])


def test_a_loop_over_chunks_is_compiled_for_each_number_of_chunks():
    rows = 20, 23, 27, 30, 29, 35, 40, 45
    facts = check_calls(in_chunks, [[torch.randn(n, 4, requires_grad=True)] for n in rows])
    assert len(facts["graphs"]) == 3


def test_a_range_that_is_kept_has_its_own_stop():
    def scaled(x):
        return x.sin() * range(0, len(x), 16).stop

    ours = optimize(scaled, backend="cpp", strict=True)
    for x in map(torch.randn, (20, 23, 27)):
        assert_close(ours(x), scaled(x))
    assert compiled_calls(ours) == 3 and not report(ours).to_dict()["graph_breaks"]
