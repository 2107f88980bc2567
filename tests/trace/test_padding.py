"""Rows of forward that reach no result are zeroed ahead of each GEMM, and no result changes."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import Net, assert_as_close_as_eager, check, check_calls, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import agspeed_oss
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._passes.padding import masks
from agspeed_oss._trace import tracing

WIDTH, LENGTHS = 32, (9, 3, 12)
ALL, USED, FIRST = 3 * 12, sum(LENGTHS), 3

pytestmark = pytest.mark.usefixtures("our_routines_win")


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """Lists, for each GEMM of forward on all tokens, how many rows of its left operand are not zero."""
    monkeypatch.setattr(masks, "WORTH_A_MASK_FROM", 0)
    monkeypatch.setattr(gemm, "skips_zeros", lambda _: True)
    monkeypatch.setattr(masks, "skips_zeros", lambda _: True)
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", math.inf)
    counts = []

    def observe(visit):
        is_forward = torch._C._current_graph_task_id() < 0
        if is_forward and visit.name.startswith(("aten.mm", "aten.addmm")):
            left = visit.tensors[visit.name.startswith("aten.addmm")]
            counts.extend([int(left.any(1).sum())] * (len(left) >= ALL))
        return visit.run()

    monkeypatch.setattr("agspeed_oss._frontend.session.Session.observer", property(lambda _: observe))
    return counts


def batch(lengths=LENGTHS, length=12):
    return torch.randn(len(lengths), length, WIDTH), torch.arange(length) < torch.tensor(lengths)[:, None]


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm, activation=F.gelu):
        super().__init__()
        self.qkv, self.out, self.up, self.down = (nn.Linear(WIDTH, n * WIDTH) for n in (3, 1, 1, 1))
        self.norms, self.activation = nn.ModuleList([norm(WIDTH), norm(WIDTH)]), activation

    def forward(self, x, bias):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.norms[1](x))))


def hiding(mask, _):
    return mask[:, None, None]


def first_token(x, _):
    return x[:, 0]


def classifier(pool=first_token, bias=hiding, between=lambda x: x, call=nn.Module.__call__, **how):
    def forward(net, x, mask):
        hidden = bias(mask, x.dtype)
        return pool(call(net.second, between(call(net.first, x, hidden)), hidden), mask)

    return Net(forward, first=Block(**how), second=Block(**how))


def mean(x, mask):
    weights = mask.unsqueeze(-1).expand(x.size()).to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def additive(number):
    return lambda mask, dtype: (~mask[:, None, None]).to(dtype) * number


def rms_norm(width):
    return nn.RMSNorm(width, eps=1e-6)


def checkpointed(block, *inputs):
    return checkpoint(block, *inputs, use_reentrant=False)


ONE_TOKEN = [USED] * 5 + [FIRST] * 3
SKIPPING = {
    "first token": (classifier(), ONE_TOKEN),
    "a slice": (classifier(lambda x, _: x[:, :1]), ONE_TOKEN),
    "last token": (classifier(lambda x, mask: x[torch.arange(3), mask.sum(1) - 1]), ONE_TOKEN),
    "mean": (classifier(mean), [USED] * 8),
    "maximum": (classifier(lambda x, mask: x.masked_fill(~mask[..., None], -math.inf).amax(1)), [USED] * 8),
    "the least number": (classifier(bias=additive(torch.finfo().min)), ONE_TOKEN),
    "an RMS norm": (classifier(norm=rms_norm, activation=F.relu), ONE_TOKEN),
    "checkpoints": (classifier(call=checkpointed), ONE_TOKEN),
    "a padded position": (classifier(lambda x, _: x[:, -1]), [USED + 2] * 5 + [FIRST] * 3),
}


@pytest.mark.parametrize(("model", "expected"), SKIPPING.values(), ids=SKIPPING)
def test_dead_rows_are_zeros(model, expected, rows):
    check(model, *batch())
    assert rows == expected


class Spreading(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return grad.mean(1, keepdim=True).expand_as(grad)


LAST_BLOCK_ONLY = [ALL] * 5 + [FIRST] * 3
LAST_GEMM_ONLY = [ALL] * 7 + [FIRST]
NEAR_MISSES = {
    "every token is returned": (classifier(lambda x, _: x), [ALL] * 8),
    "so it is beside the first": (classifier(lambda x, _: (x[:, 0], x.detach())), [ALL] * 8),
    "a mean over the padding too": (classifier(lambda x, _: x.mean(1)), [ALL] * 8),
    "a learned gate": (classifier(lambda x, mask: (x * (x[..., :1] * mask[..., None]).relu()).sum(1)), None),
    "a token that the model picks": (
        classifier(lambda x, _: x[torch.arange(3), x[:, 0, :12].argmax(1)]),
        [ALL] * 8,
    ),
    "a backward of the user's": (classifier(between=Spreading.apply), [ALL] * 8),
    "no mask": (classifier(bias=lambda *_: None), LAST_BLOCK_ONLY),
    "a bias that scores could outweigh": (classifier(bias=additive(-3.0)), LAST_BLOCK_ONLY),
    "tokens that mix": (classifier(between=lambda x: x + x.roll(1, 1)), [ALL] * 4 + ONE_TOKEN[4:]),
    "a division by the norm": (
        classifier(activation=lambda x: x / x.norm(dim=-1, keepdim=True)),
        LAST_GEMM_ONLY,
    ),
    "a root": (classifier(activation=lambda x: x * x.square().mean(-1, keepdim=True).sqrt()), LAST_GEMM_ONLY),
}


@pytest.mark.parametrize(("model", "expected"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_rows_that_matter_are_kept(model, expected, rows):
    for layer in model.modules():  # as most models begin, which makes a dead row all zeros
        if isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.bias)
    check(model, *batch(), fallbacks=None)
    assert expected is None or rows == expected


def two_layers(tail):
    def forward(net, x, mask):
        return tail(net.second(net.first(x).tanh()), mask)

    return Net(forward, first=nn.Linear(WIDTH, WIDTH), second=nn.Linear(WIDTH, WIDTH))


def under_no_grad(x, mask):
    with torch.no_grad():
        x.mul_(mask[..., None])


def as_out(x, mask):
    with torch.no_grad():
        torch.mul(x, mask[..., None], out=x)


HIDDEN_WRITES = {
    "no_grad": under_no_grad,
    "out": as_out,
    "data": lambda x, mask: x.data.masked_fill_(~mask[..., None], 0),
    "detach": lambda x, mask: x.detach().mul_(mask[..., None]),
}


@pytest.mark.parametrize("write", HIDDEN_WRITES.values(), ids=HIDDEN_WRITES)
def test_a_gradient_passes_a_write_that_autograd_does_not_see(write, rows):
    def pool(x, mask):
        write(x, mask)
        return x.sum(1)

    check(two_layers(pool), *batch())
    assert rows == [ALL] * 2


def test_a_write_that_autograd_sees_may_leave_rows_dead(rows):
    check(two_layers(lambda x, mask: x.mul_(mask[..., None]).sum(1)), *batch())
    assert rows == [USED] * 2


def hooked(x):
    if (x := x.clone()).requires_grad:
        x.register_hook(lambda grad: grad + 1)
    return x


UNSEEN_BACKWARDS = {
    "a hook": hooked,
    "a hook in an allowed function": torch.compiler.allow_in_graph(lambda x: hooked(x)),
    "a custom function in one": torch.compiler.allow_in_graph(lambda x: Spreading.apply(x)),
}


@pytest.mark.parametrize("function", UNSEEN_BACKWARDS.values(), ids=UNSEEN_BACKWARDS)
def test_the_users_own_backward_may_reach_dead_rows(function, rows):
    check(two_layers(lambda x, _: 2 * function(x)[:, 0]), *batch())
    assert rows == [ALL] * 2


def test_as_strided_reads_beside_its_operand(rows):
    model = two_layers(lambda x, _: 2 * x[:, 0].as_strided((3, 2, WIDTH), x.stride()))
    check(model, *batch(), fallbacks=None)
    assert rows == [ALL] * 2


@pytest.mark.parametrize("is_an_input", [False, True])
def test_an_operand_that_starts_within_its_storage(is_an_input):
    def forward(net, x):
        x = x if is_an_input else x.tanh()[1:]
        return net.layer(x)[:, 0] * x[:, 0]

    check(Net(forward, layer=nn.Linear(WIDTH, WIDTH)), torch.randn(4, 12, WIDTH)[1:])


def test_results_go_on_sharing_their_memory():
    def forward(net, x):
        x = x.detach().tanh()
        return net.layer(part := x[:2])[:, 0], part[:, 0], x[:, 0]

    check(Net(forward, layer=nn.Linear(WIDTH, WIDTH)), batch()[0])


def test_a_sequence_that_is_all_padding_attends_to_all_of_it(rows):
    check(classifier(bias=additive(torch.finfo().min)), *batch((9, 0, 12)), cancels=True)
    assert rows[0] == 9 + 12 + 12


def test_a_nan_in_the_padding_spreads_as_in_eager():
    x, mask = batch()
    x[1, 5, 0] = math.nan
    model = classifier()
    found = run(agspeed_oss.optimize(copy.deepcopy(model), backend="cpp", strict=True), [x, mask])
    for name, expected in run(model, [x, mask]).items():
        assert found[name].isnan().any() == expected.isnan().any(), name


def test_an_infinity_in_the_padding_may_saturate():
    x, mask = batch()
    x[1, 5, 0] = -math.inf
    check(two_layers(mean), x, mask)


def test_sizes_may_vary(rows):
    batches = [batch(), batch((4, 13, 2, 7), 13), batch((20, 1), 20), batch((5, 5, 5, 5, 9), 9)]
    assert len(check_calls(classifier(), batches)["graphs"]) <= 2
    assert rows[-8:] == [29] * 5 + [5] * 3


def test_ignored_labels(rows, monkeypatch):
    def forward(net, x, mask, labels):
        logits = net.head(net.block(x, hiding(mask, None)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    monkeypatch.setattr("agspeed_oss._ops.loss_head.unbuilt_logits.WORTH_JOINING_FROM", 0)
    x, mask = batch()
    labels = torch.randint(50, mask.shape).masked_fill(~mask | (torch.arange(12) < 2), -100)
    check(Net(forward, block=Block(), head=nn.Linear(WIDTH, 50)), x, mask, labels)
    assert rows == [USED] + [USED - 6] * 3


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_encoder(batch_first, rows):
    def forward(net, x, mask):
        x = net.encoder(x if batch_first else x.transpose(0, 1), src_key_padding_mask=~mask)
        return x[:, 0] if batch_first else x[0]

    layer = nn.TransformerEncoderLayer(WIDTH, 4, 48, dropout=0, batch_first=batch_first)
    check(Net(forward, encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)), *batch())
    assert rows == ONE_TOKEN


@pytest.mark.parametrize(
    ("kind", "autocast"), [("bert", True), ("gpt2", False), ("qwen3", False), ("modernbert", False)]
)
def test_the_classifiers_of_transformers(kind, autocast, rows):
    """With dropout, so a row that is skipped must still use up its random numbers."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes,
        num_key_value_heads=1,
        num_hidden_layers=2,
        vocab_size=99,
        pad_token_id=0,
        use_cache=False,
    )
    inner = transformers.AutoModelForSequenceClassification.from_config(config).train()
    eager = Net(lambda net, ids, mask: net.inner(input_ids=ids, attention_mask=mask).logits, inner=inner)
    mask = batch()[1].long()
    inputs = [torch.randint(1, 99, mask.shape) * mask, mask]

    def seeded(model, autocast):
        torch.manual_seed(3)
        return run(model, inputs, lambda: torch.autocast("cpu", enabled=autocast))

    ours, exact = (
        agspeed_oss.optimize(copy.deepcopy(eager), backend="cpp", strict=True),
        copy.deepcopy(eager).double(),
    )
    assert_as_close_as_eager(seeded(ours, autocast), seeded(eager, autocast), seeded(exact, False))
    assert max(rows) == USED and min(rows) == FIRST


VIEWS = [
    lambda x: x.transpose(0, 1),
    lambda x: x.flip(1),
    lambda x: x.reshape(x.shape[1], x.shape[0], -1),
    lambda x: x.unflatten(2, (4, -1)).transpose(1, 2).reshape(x.shape),
    lambda x: x.unflatten(2, (4, -1)).transpose(2, 3).flatten(2),
    lambda x: x.reshape(2, -1, WIDTH),
    lambda x: torch.cat([x[..., 8:], -x[..., :8]], -1),
    lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    lambda x: torch.cat(x.chunk(2, 0)[::-1]),
    lambda x: x + x.mean(1, keepdim=True),
    lambda x: x * x.sum(2, keepdim=True).tanh(),
    lambda x: x + x[:, :1],
    lambda x: x - x[1],
    lambda x: F.layer_norm(x, x.shape[1:]),
    lambda x: F.layer_norm(x, x.shape[2:]),
    lambda x: x[None].expand(2, -1, -1, -1).sum(0),
]
PICKS = [
    lambda x: x[:, 1],
    lambda x: x[0],
    lambda x: x[:, ::2],
    lambda x: x[[0, 1], [-1, 0]],
    lambda x: x[:, [1]],
]


@pytest.mark.parametrize("seed", range(6))
def test_random_views_between_layers(seed):
    choose = random.Random(seed)
    views, pick = [choose.sample(VIEWS, 2) for _ in range(3)], choose.choice(PICKS)

    def forward(net, x):
        for layer, (first, second) in zip(net.layers, views, strict=True):
            x = second(first(layer(x.sigmoid())))
        return pick(x)

    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in views)
    check(Net(forward, layers=layers), torch.randn(4, 6, WIDTH), cancels=True)
