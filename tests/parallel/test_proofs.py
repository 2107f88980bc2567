"""What the proof says of an op must be what real tensors show. It runs in one process."""

import pytest
import torch
import torch.nn.functional as F  # noqa: F401  # the cases use it
from torch import nn

from agspeed_oss._parallel.analysis import rules
from agspeed_oss._parallel.analysis.graph import Graph
from agspeed_oss._parallel.analysis.meta_copy import fake_like
from agspeed_oss._parallel.analysis.proof import Cut, Partial, Proof, Unproven, Whole
from agspeed_oss._torch.compat.distributed import lenient_fake_mode

W = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


class Centred(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: gradient - gradient.mean())


def written(x, index, value):
    (y := x.clone())[index] = value
    return y


def added_to_a_view(x):
    (total := torch.zeros(2))[0] += x.sum()
    return total


# Code on `x` of [4, 4, 4], and the dimensions along which it can be cut.
CASES = {
    "x.sin() * W[0]": "01",
    "x.softmax(1)": "02",
    "x.sum(1)": "012",
    "x.mean((0, 2)) * 3 + W[0]": "02",
    "x.mean().square()": "",
    "x / len(x)": "12",
    "x * torch.tensor(x.shape[1])": "02",
    "x + torch.arange(x.shape[2])": "01",
    "x.permute(2, 0, 1).flatten(1)": "012",
    "x.reshape(2, -1)": "12",
    "x.flatten().view(-1, 4).t()": "01",
    "x @ x": "0",
    "x @ W": "01",
    "W @ x": "02",
    "torch.einsum('abc,cd->bad', x, W)": "01",
    "F.linear(x, W, W[0])": "01",
    "x + x.transpose(0, 1)": "2",
    "torch.cat([x, x], 1)": "02",
    "torch.stack([x, x.cos()], 1)": "012",
    "x.chunk(2, 2)[1]": "01",
    "x[:, 1:]": "02",
    "x[:2]": "12",
    "x[:, 0, None].expand(-1, 3, -1)": "02",
    "x.repeat(1, 2, 1)": "02",
    "x[torch.arange(len(x)), x[:, 0, 0].gt(0).long()]": "0",
    "x[torch.arange(len(x)).flip(0)]": "12",
    "x.gather(2, x.argmax(2, keepdim=True))": "01",
    "x.max(1).values": "02",
    "x.tril()": "0",
    "F.pad(x, (0, 0, 1, 0))": "02",
    "F.layer_norm(x, x.shape[1:])": "0",
    "F.batch_norm(x, None, None, training=True)": "",
    "F.conv1d(x, W[..., None])": "0",
    "F.max_pool1d(x, 2)": "01",
    "F.scaled_dot_product_attention(x, x, x)": "0",
    "F.mse_loss(x, x.sin(), reduction='sum')": "012",
    "F.cross_entropy(x, x.softmax(1))": "02",
    "F.embedding(x.gt(0).long(), W)": "012",
    "written(x, (slice(None), 0), 1.0)": "02",
    "added_to_a_view(x)": "",
    "x.sum().long()": "",
    "Centred.apply(x)": "",
}


def recorded(function, x):
    mode = lenient_fake_mode()
    graph, fake = Graph(mode, rules.is_known), fake_like(x, mode, x.device)
    output = graph.trace(nn.Module(), fake, lambda: function(fake))
    return graph, graph.value_of(fake), output


@pytest.mark.parametrize("code", CASES)
def test_a_cut_is_proven_where_it_holds(code):
    function, x, proven = eval(f"lambda x: {code}"), torch.randn(4, 4, 4), ""
    whole, start, output = recorded(function, x)
    for dim in range(3):
        parts = x.chunk(2, dim)
        try:
            proof = Proof(whole, recorded(function, parts[0].contiguous())[0], {start: Cut(dim)}, 2)
            found = proof.require(whole.value_of(output), "it", Whole, Cut, Partial)
        except Unproven:
            continue
        results = [function(part) for part in parts]
        if isinstance(found, Cut):
            runs = [result.unflatten(found.dim, (found.runs, -1)) for result in results]
            joined = torch.cat(runs, found.dim + 1).flatten(found.dim, found.dim + 1)
        else:
            weights = found.weights.of(type("Batch", (), {"count": 2}))
            joined = sum(weight * result for weight, result in zip(weights, results, strict=True))
        torch.testing.assert_close(joined, function(x))
        proven += str(dim)
    assert proven == CASES[code]
