"""Workloads that gather, scatter, scan and use the RNG. Run `make bench ARGS='--workloads <this file>'`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.workload_file import Built, Loss


class GraphAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.values, self.scores = nn.Linear(width, width), nn.Linear(width, 2 * heads)

    def forward(self, x: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        values = self.values(x).unflatten(1, (self.heads, -1))
        sending, receiving = self.scores(x).chunk(2, 1)
        scores = F.leaky_relu(sending[senders] + receiving[receivers], 0.2)
        spread = receivers[:, None].expand_as(scores)
        zeros = x.new_zeros(len(x), self.heads, dtype=scores.dtype)
        largest = zeros.scatter_reduce(0, spread, scores.detach(), "amax", include_self=False)
        weights = (scores - largest[receivers]).exp()
        weights = weights / zeros.scatter_add(0, spread, weights)[receivers]
        messages = values.index_select(0, senders) * weights[..., None]
        return x + F.elu(torch.zeros_like(values).index_add(0, receivers, messages)).flatten(1)


class GraphNetwork(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GraphAttention(width, heads=4) for _ in range(2))
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges[0], edges[1])
        return self.head(x)


def graph_network(scale: int, device: str) -> Built:
    nodes = 8192 * scale

    def batch() -> Loss:
        x, y = torch.randn(nodes, 128, device=device), torch.randint(40, (nodes,), device=device)
        edges = torch.randint(nodes, (2, 12 * nodes), device=device)
        return lambda net: F.cross_entropy(net(x, edges), y)

    return GraphNetwork(128, 40), batch


class Recommender(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width) for _ in range(tables))
        self.head = nn.Sequential(nn.Linear(tables * width, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        bags = [table(ids[number], offsets[number]) for number, table in enumerate(self.tables)]
        return self.head(torch.cat(bags, 1)).squeeze(1)


def recommender(scale: int, device: str) -> Built:
    size, tables, rows = 4096 * scale, 8, 20_000

    def batch() -> Loss:
        ids = torch.randint(rows, (tables, 6 * size), device=device)
        offsets = F.pad(torch.randint(6 * size, (tables, size - 1), device=device).sort().values, (1, 0))
        clicks = torch.randint(2, (size,), device=device).float()
        return lambda net: F.binary_cross_entropy_with_logits(net(ids, offsets), clicks)

    return Recommender(tables, rows, 64), batch


class DepthEstimator(nn.Module):
    """It predicts, for each pixel and each of some depths, the chance that the pixel is nearer."""

    def __init__(self, width: int, depths: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 5, stride=4, padding=2, padding_mode="replicate")
        self.mix = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect")
        self.drop, self.head = nn.Dropout2d(0.1), nn.Conv2d(width, depths, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image).relu()
        x = x + self.drop(self.mix(x.roll((3, 3), (2, 3))).relu())
        return F.interpolate(self.head(x), image.shape[2:], mode="bilinear").softmax(1).cumsum(1)


def depth_estimator(scale: int, device: str) -> Built:
    def batch() -> Loss:
        x, y = (torch.rand(4 * scale, channels, 192, 192, device=device) for channels in (3, 32))
        return lambda net: F.mse_loss(net(x), y)

    return DepthEstimator(64, 32), batch


WORKLOADS = [graph_network, recommender, depth_estimator]
