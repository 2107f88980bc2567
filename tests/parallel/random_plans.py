"""Seeded random models and losses. Under each plan, one must match one process or be refused by name."""

import copy
import random
import re

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Net
from plan_hazards import assert_same_gradients, whole
from torch import nn
from torch.testing import assert_close

SIZE = 8  # of the batch, the sequence, the features and the classes, so that no length tells them apart


def attention(net, h, heads):
    q = h.unflatten(-1, (heads, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q.sin(), q.cos(), is_causal=True).transpose(1, 2).flatten(2)


def keep(net, h):
    net.side = h.mean((0, 1)).square().sum()
    return h


def track(net, h):
    net.running.lerp_(h.detach().mean(), 0.5)
    return h


# Each works on `h`, of [batch, tokens, 2 * SIZE], between a block's two linear layers.
HARMLESS = [
    "F.gelu(h)",
    "h * net.gain",
    "h * net.gate(x).sigmoid()",
    "attention(net, h, net.heads)",
    "h.flatten(0, 1).tanh().view_as(h)",
    "h.masked_fill(h > 1, 0).add_(1)",
    "h + torch.ones(h.shape)",
]
MIXING = [
    "h.softmax({axis})",
    "h.cumsum({axis}) / 4",
    "h.flip({axis})",
    "h.roll(1, {axis})",
    "h - h.mean({axis}, keepdim=True) / 2",
    "h / h.shape[{axis}] ** 0.5",
    "h * torch.arange(h.shape[{axis}]).cos().view([-1 if n == {axis} else 1 for n in range(3)])",
    "h.transpose(0, 1)",
    "h + h.select({axis}, 0).unsqueeze({axis})",
    "h * (h.shape[{axis}] > 4)",
    "F.layer_norm(h, h.shape[-1:])",
    "F.batch_norm(h.flatten(0, 1), None, None, training=True).view_as(h)",
    "h * x.amax(-1, keepdim=True)",
    "keep(net, h)",
    "track(net, h)",
]
# Of the logits `z`, the padded labels `y`, the mask `m` of those that count, and the classes' weights `w`.
LOSSES = [
    "F.cross_entropy(z.flatten(0, 1), y.flatten())",
    "F.cross_entropy(z.transpose(1, 2), y, w, label_smoothing=0.1)",
    "F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten(), reduction='sum') / 40",
    "F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten(), reduction='none').mean()",
    "(z.square().mean(-1) * m).sum() / (m.sum() + 1e-6)",
    "F.binary_cross_entropy_with_logits(z, z.detach().gt(0).float(), pos_weight=w)",
    "z.abs().sum() / z.numel()",
    "z.square().mean().sqrt()",
    "F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z)))",
    "F.cross_entropy(z[m], y[m])",
]
EXTRAS = ["net.head.weight.square().mean()", "z.logsumexp(-1).square().mean()", "first.square().mean()"]


def block_from(random):
    pools = [HARMLESS if random.random() < 0.75 else MIXING for _ in range(2)]
    steps = [random.choice(pool).format(axis=random.randrange(3)) for pool in pools]

    def forward(net, x):
        h = net.up(x)
        for step in steps:
            h = eval(step, globals() | {"net": net, "x": x, "h": h})
        return x + net.down(h)

    layers = {
        "up": nn.Linear(SIZE, 2 * SIZE),
        "gate": nn.Linear(SIZE, 2 * SIZE),
        "down": nn.Linear(2 * SIZE, SIZE),
    }
    if not any("net.gate" in step for step in steps):
        del layers["gate"]
    gain = {"gain": nn.Parameter(torch.rand(1) + 1)} if "h * net.gain" in steps else {}
    return Net(forward, **layers, **gain, heads=4, running=nn.Buffer(torch.zeros(()))), steps


def model_from(random):
    blocks, steps = zip(*(block_from(random) for _ in range(2)), strict=True)
    loss = " + 0.3 * ".join([random.choice(LOSSES), *(each for each in EXTRAS if random.random() < 0.12)])

    def forward(net, ids, y, w):
        x = first = net.embedding(ids)
        for block in net.blocks:
            x = block(x)
        names = {"net": net, "z": net.head(x), "y": y, "m": y >= 0, "w": w, "first": first}
        return eval(loss, globals(), names) + sum(getattr(block, "side", 0) for block in net.blocks)

    model = Net(
        forward, embedding=nn.Embedding(SIZE, SIZE), blocks=nn.ModuleList(blocks), head=nn.Linear(SIZE, SIZE)
    )
    if random.random() < 0.3:
        model.head.weight = model.embedding.weight
    return model, f"{steps} with {loss}"


def outcome(seed, plan, distribute, said):
    """Under data and shard, the reference is the mean of the ranks' losses."""
    torch.manual_seed(seed)
    eager, description = model_from(random.Random(seed))
    ids, labels = torch.randint(SIZE, (2, SIZE, SIZE))
    lengths = torch.randint(SIZE + 1, (SIZE, 1)).index_fill(0, torch.tensor([0]), SIZE)
    labels, weights = labels.masked_fill(torch.arange(SIZE) >= lengths, -100), torch.rand(SIZE) + 0.5
    is_by_rank = plan in ("data", "shard")
    batches = [((ids + rank) % SIZE, labels, weights) for rank in range(2 if is_by_rank else 1)]
    own = dist.get_rank() if is_by_rank else 0
    try:
        ours = distribute(copy.deepcopy(eager), **{plan: 2})
        (loss := ours(*batches[own])).backward()
    except (ValueError, RuntimeError) as error:
        assert f"{plan}=2" in str(error), f"seed {seed}: {description}: {error!r}"
        return "refused: " + re.sub(r"blocks\.\d|\S+:\d+", "_", str(error))[:70]
    expected = [eager(*batch) for batch in batches]
    (sum(expected) / len(expected)).backward()
    try:
        assert_close(loss, expected[own])
        assert_same_gradients(ours, eager)
        for name, buffer in () if is_by_rank else ours.named_buffers():
            assert_close(whole(buffer), eager.get_buffer(name))
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {description}: {error}") from None
    return (
        "matches, partly uncut"
        if re.search("one microbatch|others gather|whole sequence", said())
        else "matches"
    )
