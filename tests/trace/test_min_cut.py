"""The partitioner saves the same tensors with our minimum cut as with NetworkX's."""

import math
import random
from unittest import mock

import networkx
import pytest
import torch
from harness import block, run

from agspeed_oss import optimize
from agspeed_oss._torch.aot import min_cut
from agspeed_oss._trace import tracing


def test_random_networks_get_the_same_cut():
    source, finite = random.Random(0), 0
    for _ in range(300):
        graph, nodes = networkx.DiGraph(), ["source", *range(source.randint(1, 12)), "sink"]
        graph.add_nodes_from(nodes)
        for _ in range(3 * len(nodes)):
            graph.add_edge(*source.sample(nodes, 2), capacity=source.choice([0, 1, 1, 2, 3.0, 7, math.inf]))
        if found := min_cut.minimum_cut(graph, "source", "sink"):
            assert found == networkx.minimum_cut(graph, "source", "sink")
            finite += 1
        else:
            with pytest.raises(networkx.NetworkXUnbounded):
                networkx.minimum_cut(graph, "source", "sink")
    assert 100 < finite < 300


def test_so_does_a_joint_graph(monkeypatch):
    monkeypatch.setattr(tracing, "_key", lambda *_: None)
    with mock.patch.object(min_cut, "minimum_cut", wraps=min_cut.minimum_cut) as ours:
        run(optimize(block(), backend="cpp", strict=True), [torch.randn(8, 37)])
    [(arguments, _)] = ours.call_args_list
    assert min_cut.minimum_cut(*arguments) == networkx.minimum_cut(*arguments)
