"""Ordinary models and loops on which a plan could silently train something else.

A function runs under the plan that begins its name. `cuts` stands for tensor and context, and `all` for all.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Net
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def from_all(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def assert_same_gradients(ours, eager):
    expected = {name: p.grad for name, p in eager.named_parameters(remove_duplicate=False)}
    largest = max(gradient.norm() for gradient in expected.values() if gradient is not None)
    for name, parameter in ours.named_parameters():
        found, wanted = whole(parameter.grad), expected[name]
        assert (found is None) == (wanted is None), name
        assert found is None or (found - wanted).norm() <= 1e-4 * (wanted.norm() + 1e-2 * largest), name


@dataclass
class Job:
    distribute: Callable
    plan: str
    said: Callable

    def copy_of(self, model, **how):
        return self.distribute(copy.deepcopy(model), **how)

    def assert_same_step(self, ours, eager, *inputs):
        """Under data and shard too, every rank passes the whole batch."""
        losses = []
        for model in ours, eager:
            model.zero_grad()
            losses.append(model(*inputs))
            losses[-1].backward()
        assert_close(*losses)
        assert_same_gradients(ours, eager)

    def refused(self, words):
        return pytest.raises((ValueError, RuntimeError), match=f"{self.plan}=2.*{words}")


def mlp(between=lambda net, x: x.tanh()):
    up, down = nn.Linear(8, 16), nn.Linear(16, 8)
    return Net(lambda net, x: x + net.down(between(net, net.up(x))), up=up, down=down)


def stack(block=mlp, end=lambda net, x: x.square().mean(), **members):
    def forward(net, x, *others):
        for each in net.blocks:
            x = each(x)
        return end(net, x, *others)

    return Net(forward, blocks=nn.ModuleList(block() for _ in range(2)), **members)


def hidden():
    return torch.randn(8, 4, 8)


def padded_labels(*lengths):
    return torch.randint(8, (8, 4)).masked_fill(torch.arange(4) >= torch.tensor(lengths)[:, None], -100)


def all_clip_and_scale_with_torchs_functions(job):
    eager, x = stack(), hidden()
    ours, norms = job.copy_of(eager), []
    for model in ours, eager:
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
        scaler.scale(model(x)).backward()
        scaler.unscale_(optimizer)
        norms.append([whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1, p)) for p in (2, torch.inf)])
        scaler.step(optimizer)
    assert norms[1][0] > 0.1
    assert_close(*norms)
    assert_same_gradients(ours, eager)


def all_skip_an_update_together(job):
    """Only the first layer's gradient overflows, and only in one row."""
    eager, x = stack(lambda: mlp(lambda net, x: x), end=lambda net, x: x.mean()), hidden()
    eager.blocks[0].function = lambda net, x: net.down(net.up(x) * net.gain)
    eager.blocks[0].gain = nn.Buffer(torch.ones(16).index_fill(0, torch.tensor(0), 1e30))
    with torch.no_grad():
        eager.blocks[0].up.weight[0] = eager.blocks[0].up.bias[0] = 0
    ours, scaler = job.copy_of(eager), torch.amp.GradScaler("cpu", init_scale=2.0**50)
    before = [whole(p).clone() for p in ours.parameters()]
    scaler.scale(ours(x)).backward()
    scaler.step(torch.optim.SGD(ours.parameters(), 0.1))
    assert_close([whole(p) for p in ours.parameters()], before)


def all_serve_or_refuse_a_step_that_calls_the_parts(job):
    class Trained(Net):
        def training_step(self, x):
            return self.head(self.blocks[1](self.blocks[0](x))).square().mean()

    eager, x = Trained(None, blocks=stack().blocks, head=nn.Linear(8, 2)), hidden()
    ours = job.copy_of(eager)
    if job.plan in ("pipeline", "shard"):
        with job.refused("call it from the model's forward"):
            ours.training_step(x)
        return
    ours.training_step(x.chunk(2)[dist.get_rank()] if job.plan == "data" else x).backward()
    eager.training_step(x).backward()
    assert_same_gradients(ours, eager)


def all_give_an_input_its_gradient(job):
    eager, x = stack(), hidden().requires_grad_()
    job.copy_of(eager)(x * 2).backward()
    assert_close(x.grad, *torch.autograd.grad(eager(x * 2), x))


def data_reduces_what_ddp_does_not(job):
    """A second backward pass, a layer that is unfrozen later, and a reentrant checkpoint."""
    eager, x = stack(), hidden()
    eager.blocks[0].requires_grad_(False)
    ours = job.copy_of(eager)
    for model, batch in (ours, x.chunk(2)[dist.get_rank()].clone()), (eager, x):
        model.requires_grad_()
        first, second = model(batch), model(batch * 2)
        first.backward(), second.backward()
        with model.no_sync() if model is ours else torch.enable_grad():
            model.blocks[0](batch).mean().backward()
        inner = checkpoint(model.blocks[0], batch.requires_grad_(), use_reentrant=True)
        checkpoint(model.blocks[1], inner, use_reentrant=True).mean().backward()
    assert_same_gradients(ours, eager)


def shard_with_other_heads_on_each_rank(job):
    heads = nn.ModuleList(mlp() for _ in range(3))
    eager = Net(lambda net, x, task: net.heads[task](net.trunk(x)).square().mean(), trunk=mlp(), heads=heads)
    x = hidden()
    ours, rank = job.copy_of(eager, find_unused_parameters=True), dist.get_rank()
    for _ in range(2):
        ours(x, rank).backward()
        ((eager(x, 0) + eager(x, 1)) / 2).backward()
        assert_same_gradients(ours, eager)
    with job.refused("find_unused_parameters"):
        job.copy_of(eager)(x, rank).backward()


def constrained(write):
    def between(net, x):
        with torch.no_grad():
            write(net.down.weight)
        return x

    return stack(partial(mlp, between))


def shard_refuses_to_lose_a_write(job):
    for write in (
        lambda weight: weight.renorm_(2, 0, 0.25),
        lambda weight: weight.data.clamp_(-9, 9),
        lambda weight: setattr(weight, "data", weight.renorm(2, 0, 0.25)),
    ):
        with job.refused("blocks.0.down.weight by .* at .*plan_hazards.py"):
            job.copy_of(constrained(write))(hidden())


tensor_refuses_to_lose_a_write = shard_refuses_to_lose_a_write


def pipeline_weighs_its_microbatches(job):
    def cross_entropy(x, labels, **how):
        return F.cross_entropy(x.flatten(0, 1), labels.flatten(), **how)

    def masked_mean(net, x, labels):
        return (x.square().sum(-1) * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)

    for end in [
        lambda net, x, y: cross_entropy(x, y, weight=net.weight) + net.gain.square().sum(),
        lambda net, x, y: cross_entropy(x, y, reduction="sum") / len(x),
        masked_mean,
    ]:
        eager = stack(end=end, weight=nn.Buffer(torch.rand(8)), gain=nn.Parameter(torch.ones(2)))
        job.assert_same_step(job.copy_of(eager), eager, hidden(), padded_labels(*[4, 1, 0, 3] * 2))
    assert job.said().count("into 8 microbatches") == 3 and "one microbatch" not in job.said()


def pipeline_runs_one_microbatch_without_a_proof(job):
    def count(net, x):
        net.calls += 1
        return x.mean() * net.calls

    def two_means(net, x, labels):
        return F.cross_entropy(x.transpose(1, 2), labels) + x.square().mean()

    for eager, others, reason in [
        (stack(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4))), (), "batch_norm at"),
        (stack(end=lambda net, x: (x[:, 0] @ x[:, 1].T).logsumexp(1).mean()), (), "matmul at"),
        (stack(end=count, calls=0), (), "the model changes module.calls"),
        (stack(end=two_means), [padded_labels(*[4, 1] * 4)], "weigh the microbatches differently"),
    ]:
        job.assert_same_step(job.copy_of(eager), eager, hidden(), *others)
        assert reason in job.said(), job.said()


def pipeline_normalises_over_a_microbatch_when_asked(job):
    eager, x = stack(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4)), lambda net, x: x.sin().sum()), hidden()
    ours = job.copy_of(eager, microbatches=2)
    ours(x).backward()
    sum(map(eager, x.chunk(2))).backward()
    assert_same_gradients(ours, eager)


def pipeline_finds_the_batch_axis(job):
    """The batch is second, and the classes' weights are as long as it is."""

    def end(net, x, y, weights):
        return F.binary_cross_entropy_with_logits(x, y, pos_weight=weights)

    eager = stack(lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0), end)
    job.assert_same_step(job.copy_of(eager), eager, torch.randn(8, 8, 8), torch.rand(8, 8, 8), torch.rand(8))
    assert "one microbatch" not in job.said()


def pipeline_notices_a_new_setting(job):
    eager = stack(end=lambda net, x: x.std(0).mean() if net.epoch > 1 else x.square().mean(), epoch=1)
    ours = job.copy_of(eager)
    for eager.epoch in (1, 2):
        ours.epoch = eager.epoch
        job.assert_same_step(ours, eager, hidden())


SWITCHES = {"mixes": False}


def mixed(x):
    return x - x.mean() if SWITCHES["mixes"] else x.tanh()


def all_notice_a_variable_that_changes(job):
    is_scaled = False
    eager = stack(partial(mlp, lambda _, x: mixed(x / x.std() if is_scaled else x)))
    ours, x = job.copy_of(eager), hidden()
    for SWITCHES["mixes"], is_scaled in (False, False), (True, False), (False, True):  # noqa: B007
        job.assert_same_step(ours, eager, x)


def pipeline_joins_what_evaluation_returns(job):
    eager, x = stack(end=lambda net, x: (x.transpose(0, 1).flatten(0, 1), (x > 0).sum(), x.mean(0))), hidden()
    with torch.no_grad():
        assert_close(job.copy_of(eager)(x), eager(x))
    assert "one microbatch" not in job.said()


def pipeline_trains_a_parameter_of_the_loss(job):
    eager, temperature, x = stack(end=lambda net, x: x), nn.Parameter(torch.ones(())), hidden()
    (expected,) = torch.autograd.grad(F.mse_loss(eager(x) / temperature, x), temperature)
    ours = job.copy_of(eager, loss=lambda output, y: F.mse_loss(output / temperature, y))
    (3 * ours(x, target=x)).backward()
    assert_close(temperature.grad, 3 * expected)


def pipeline_shares_running_buffers(job):
    def end(net, x):
        net.centre.lerp_(x.detach().mean((0, 1)), 0.1)
        net.scale = 0.9 * net.scale + x.detach().std()
        return x.square().mean()

    eager = stack(end=end, centre=nn.Buffer(torch.zeros(8)), scale=nn.Buffer(torch.zeros(())))
    job.assert_same_step(ours := job.copy_of(eager), eager, hidden())
    assert_close(dict(ours.named_buffers()), dict(eager.named_buffers()))


def pipeline_refuses_what_it_cannot_serve(job):
    ours = job.copy_of(stack())
    with torch.autocast("cpu", torch.float16):
        loss = ours(hidden())
    with job.refused("use bfloat16"):
        torch.amp.GradScaler("cpu").scale(loss).backward()
    ours(hidden()).backward()
    with job.refused("not of some"):
        nn.utils.clip_grad_norm_([*ours.parameters()][:1], 1)
    with job.refused("the same batch"):
        ours(hidden() + dist.get_rank())


def pipeline_stages_draw_other_masks(job):
    """With one mask for both, half of the elements would be left."""
    block = lambda: Net(lambda net, x: F.dropout(x * net.gain), gain=nn.Parameter(torch.ones(1)))  # noqa: E731
    ours = job.copy_of(stack(block, lambda net, x: x.mean() / 4), microbatches=2)
    assert 0.2 < ours(torch.ones(2, 2000)) < 0.3


def cuts_with_a_side_loss_on_the_module(job):
    def scalar(net, x):
        net.side = x.mean((0, 1)).square().sum()
        return x.relu()

    def tensor(net, x):
        net.side = x.sigmoid()
        return x.relu()

    for between in scalar, tensor:
        eager = stack(
            partial(mlp, between), lambda net, x: x.mean() + sum(b.side.square().mean() for b in net.blocks)
        )
        job.assert_same_step(job.copy_of(eager), eager, hidden())
    assert "4 of the blocks' 4" in job.said() or "2 blocks use an all-to-all" in job.said()


def cuts_fill_a_list_that_a_block_is_given(job):
    def block(net, x, found):
        found.append(h := net.up(x).tanh())
        return net.down(h)

    def forward(net, x):
        found = []
        return net.blocks[1](net.blocks[0](x, found), found).mean() + (found[0] * found[1]).std()

    eager = Net(forward, blocks=stack().blocks)
    eager.blocks[0].function = eager.blocks[1].function = block
    job.assert_same_step(job.copy_of(eager), eager, hidden())


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient / gradient.norm()


def all_leave_whole_what_backward_mixes(job):
    def hooked(net, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / gradient.norm())
        return x

    for between in hooked, lambda net, x: Normalised.apply(x):
        eager = stack(partial(mlp, between))
        job.assert_same_step(job.copy_of(eager), eager, hidden())


def cuts_show_a_hook_the_whole(job):
    eager, x, seen = stack(), hidden(), []
    ours = job.copy_of(eager)
    ours(x)
    for model in ours, eager:
        model.blocks[0].up.register_forward_hook(lambda _, __, output: seen.append(output))
        model(x)
    assert_close(*seen)


def cuts_draw_rank_0s_numbers_for_whole_tensors(job):
    eager, x = stack(end=lambda net, x: F.mse_loss(F.dropout(x), torch.randn_like(x))), hidden()
    ours = job.copy_of(eager)
    for step in range(2):
        torch.manual_seed(step)
        expected = eager(x)
        torch.manual_seed(step + dist.get_rank())
        assert_close(ours(x), expected)


def cuts_draw_independent_parts_of_a_mask(job):
    """Backward runs each block again, and must find the same masks."""

    def between(net, x):
        net.mask = F.dropout(torch.ones_like(x))
        return x * net.mask

    def forward(net, x):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False) if net.recomputes else block(x)
        return (x * torch.rand_like(x)).mean()

    eager, x = Net(forward, blocks=stack(partial(mlp, between)).blocks, recomputes=False), hidden()
    ours = job.copy_of(eager)
    torch.manual_seed(1)
    (loss := ours(x)).backward()
    assert not torch.equal(*ours.blocks[0].mask.chunk(2, 2 if job.plan == "tensor" else 1))
    assert torch.equal(*from_all(loss.detach()))
    assert "4 of the blocks' 4" in job.said() or "2 blocks use an all-to-all" in job.said()
    gradients, ours.recomputes = [whole(p.grad) for p in ours.parameters()], True
    ours.zero_grad()
    torch.manual_seed(1)
    ours(x).backward()
    assert_close([whole(p.grad) for p in ours.parameters()], gradients)


def tensor_leaves_alone_what_others_use(job):
    """A count of heads that the model reads too, a weight that it regularises, and a gate from the input."""

    def by_heads(net, x):
        return x.unflatten(-1, (net.heads, 4)).softmax(-1).flatten(-2)

    counted = stack(partial(mlp, by_heads), lambda net, x: x.mean() * net.blocks[0].heads)
    regularised = stack(
        partial(mlp, lambda net, x: x * net.gain), lambda net, x: x.mean() + net.blocks[0].gain.square()
    )
    gated = stack()
    for number in range(2):
        counted.blocks[number].heads = 4
        regularised.blocks[number].gain = nn.Parameter(torch.ones(()))
        gated.blocks[number].function = lambda net, x: net.down(net.up(x) * x.sum(-1, keepdim=True))
    for eager in counted, regularised, gated:
        job.assert_same_step(job.copy_of(eager), eager, hidden())
