"""Sizes that depend on the data: what is compiled around the breaks, and how soon that settles."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import Net, check_calls, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from agspeed_oss import optimize, report
from agspeed_oss._frontend import admission, graph
from agspeed_oss._support.routes import Reason


@pytest.fixture(autouse=True)
def races_are_won(monkeypatch):
    monkeypatch.setattr(graph, "benchmark_against_eager", lambda *_: {"compiled": 1.0, "eager": 2.0})


def trained(eager, calls):
    """Compares with eager. Returns the report, and the number of graphs after each step."""
    ours, counts = optimize(copy.deepcopy(eager), strict=True), []
    for inputs in calls:
        assert_close(run(ours, inputs), run(eager, inputs), rtol=1e-4, atol=1e-4)
        counts.append(len(report(ours).to_dict()["graphs"]))
    return report(ours).to_dict(), counts


def compiled_graphs(facts):
    return [each for each in facts["graphs"] if each["compiled"]]


def reasons(facts):
    return {fallback["reason"] for fallback in facts["fallbacks"] if fallback["op"].startswith("graph")}


def test_nodes_and_edges_settle_after_two_compilations():
    """They are equally many when they first change, which must not tie them together."""

    def forward(net, x, edges):
        sources, targets = edges
        degrees = x.new_zeros(len(x)).index_add(0, targets, x.new_ones(len(targets)))
        sums = torch.zeros_like(x).index_add(0, targets, x[sources])
        return net.linear(sums / degrees.clamp(min=1)[:, None]).relu()

    sizes = [(30, 90), (41, 41), (17, 200), (8, 2), (2, 8), (300, 77)]
    calls = [(torch.randn(nodes, 8), torch.randint(nodes, (2, edges))) for nodes, edges in sizes]
    assert len(check_calls(Net(forward, linear=nn.Linear(8, 8)), calls)["graphs"]) == 2


def distances(boxes, anchors):
    return squared(boxes[:, None] - anchors).sum(-1)


def squared(x):
    return x * x


def detect(net, images, targets):
    total = 0
    for predicted, boxes in zip(net.head(net.body(images)).unbind(), targets, strict=True):
        nearest, matches = distances(boxes.detach(), net.anchors).min(0)
        chosen = torch.where(nearest < nearest.median())[0]
        total = total + F.l1_loss(predicted[chosen], boxes[matches[chosen]])
    return total


def test_a_detector_spends_nothing_on_its_boxes():
    body = Net(lambda net, x: net.linear(x).tanh(), linear=nn.Linear(8, 8))
    model = Net(detect, body=body, head=nn.Linear(8, 4), anchors=torch.randn(20, 4))
    counts = [(3, 3), (5, 2), (1, 4), (2, 1), (1, 1), (7, 6)]
    calls = [(torch.randn(2, 20, 8), [torch.randn(n, 4) for n in each]) for each in counts]
    facts, graphs = trained(model, calls)
    assert len(compiled_graphs(facts)) == 1 and reasons(facts) == {Reason.TOO_SMALL.value}
    assert graphs[1] == graphs[-1]


def test_targets_that_are_only_passed_along_do_not_recompile_the_model():
    def loss(predicted, targets):
        for target in targets:
            predicted = predicted + target["boxes"][target["boxes"] > 0].sum()
        return predicted

    def forward(net, x, targets):
        targets[0]["boxes"] = targets[0]["boxes"] * 2  # what the graph does to them must still show
        return loss(net.body(x).tanh(), targets)

    counts = [(2, 3, 3), (2, 1, 4), (2, 5, 0), (2, 1, 1)]
    calls = [(torch.randn(9, 4), [{"boxes": torch.randint(9, (n, 4))} for n in each]) for each in counts]
    assert trained(Net(forward, body=nn.Linear(4, 4)), calls)[1] == [1] * 4


def test_a_large_loss_is_compiled_twice_whichever_images_have_one_box(monkeypatch):
    def loss(predicted, targets):
        return sum((predicted[:, None] - boxes).square().mean() for boxes in targets)

    def forward(net, x, targets):
        predicted = net.body(x)
        for _ in range(1):
            torch._dynamo.graph_break()
        return loss(predicted, targets)

    monkeypatch.setattr(admission, "REPAID_WITHIN", 10**9)
    counts = [(3, 3, 3, 3), (2, 4, 5, 6), *((1 + n % 2, 1 + n // 2 % 2, 1 + n // 4 % 2, 1) for n in range(8))]
    calls = [(torch.randn(9, 4), [torch.randn(n, 4) for n in each]) for each in counts]
    facts, graphs = trained(Net(forward, body=nn.Linear(4, 4)), calls)
    assert len(compiled_graphs(facts)) == 3 and reasons(facts) == {Reason.KEEPS_CHANGING.value}
    assert graphs[2] == graphs[-1]


@pytest.mark.parametrize(("rows", "is_compiled"), [(4, False), (40_000, True)])
def test_a_fragment_without_weights_is_judged_by_its_size(rows, is_compiled):
    def forward(_, x):
        return x.sigmoid().square() * 3 if x.sum().item() else x

    facts, _ = trained(Net(forward), [(torch.randn(rows, 16),)])
    assert facts["graphs"][-1]["compiled"] == is_compiled == bool(facts["kernels"])


def test_a_checkpoint_recomputes_with_the_masks_that_it_drew():
    """The second call's graph would be worth compiling, and would then serve the first call's backward."""

    def forward(_, x):
        torch._dynamo.graph_break()
        return F.dropout(x).sin()

    block, inputs = (
        optimize(Net(forward), strict=True),
        [torch.ones(n, 16).requires_grad_() for n in (4, 40_000)],
    )
    outputs = [checkpoint(block, x, use_reentrant=True) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        y.sum().backward()
        assert torch.equal(x.grad == 0, y == 0)


def route(net, x, choices):
    y = torch.zeros_like(x)
    for number, expert in enumerate(net.experts):
        chosen = choices == number
        y[chosen] = expert(x[chosen])
    return y


def experts(width):
    layers = (nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8)) for _ in range(3))
    return Net(route, experts=nn.ModuleList(layers))


def test_experts_in_a_loop_share_two_graphs_and_a_starved_one_costs_none():
    counts = [(300, 310, 290), (0, 899, 1), (450, 2, 448)]
    calls = [(torch.randn(900, 8), torch.arange(3).repeat_interleave(torch.tensor(each))) for each in counts]
    facts, _ = trained(experts(1024), calls)
    assert [each["gradient_rules"] for each in compiled_graphs(facts)] == [["gelu"], ["gelu"]]
    assert reasons(facts) == {Reason.TOO_SMALL.value}
