"""Times small whole steps on one thread: eager against `optimize(step)`, from an empty cache.

Each step has a process of its own, in which the two sides take turns.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.distributions import Normal, kl_divergence

import agspeed_oss

Case = tuple[Callable[..., Tensor], tuple[Tensor, ...]]  # a step, and its batch
FIRST_STEPS, ROUNDS, STEPS_IN_A_ROUND = 20, 15, 30


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def descend(optimizer: optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def tabular() -> Case:
    categories, head = nn.Embedding(200, 8), nn.Sequential(nn.BatchNorm1d(48), perceptron(48, 96, 48, 2))
    weights = [*categories.parameters(), *head.parameters()]
    optimizer = optim.AdamW(weights)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)

    def step(codes: Tensor, amounts: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(head(torch.cat([categories(codes).flatten(1), amounts], 1)), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        return loss.detach()

    return step, (torch.randint(200, (64, 4)), torch.randn(64, 16), torch.randint(2, (64,)))


def q_learning() -> Case:
    values = perceptron(12, 64, 64, 5)
    target, optimizer = copy.deepcopy(values), optim.RMSprop(values.parameters(), 1e-3)

    def step(state: Tensor, action: Tensor, reward: Tensor, following: Tensor) -> Tensor:
        with torch.no_grad():
            goal = reward + 0.99 * target(following).amax(1, keepdim=True)
        loss = descend(optimizer, F.smooth_l1_loss(values(state).gather(1, action), goal))
        with torch.no_grad():
            for kept, new in zip(target.parameters(), values.parameters(), strict=True):
                kept.lerp_(new, 0.01)
        return loss

    return step, (torch.randn(64, 12), torch.randint(5, (64, 1)), torch.randn(64, 1), torch.randn(64, 12))


def autoencoder() -> Case:
    encode, decode = perceptron(64, 96, 16), perceptron(8, 96, 64)
    optimizer = optim.Adam([*encode.parameters(), *decode.parameters()])

    def step(x: Tensor) -> Tensor:
        mean, spread = encode(x).chunk(2, 1)
        code = Normal(mean, F.softplus(spread) + 1e-3)
        prior = Normal(torch.zeros_like(mean), torch.ones_like(mean))
        return descend(optimizer, F.mse_loss(decode(code.rsample()), x) + kl_divergence(code, prior).mean())

    return step, (torch.randn(32, 64),)


def poisson() -> Case:
    field = perceptron(2, 40, 40, 1, activation=nn.Tanh)
    optimizer = optim.Adam(field.parameters())

    def step(points: Tensor, source: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        (slope,) = torch.autograd.grad(field(points).sum(), points, create_graph=True)
        bends = [torch.autograd.grad(slope[:, n].sum(), points, create_graph=True)[0][:, n] for n in (0, 1)]
        return descend(optimizer, F.mse_loss(bends[0] + bends[1], source))

    return step, (torch.rand(512, 2), torch.randn(512))


def forecast() -> Case:
    memory, head = nn.LSTM(4, 48, batch_first=True), nn.Linear(48, 6)
    optimizer = optim.SGD([*memory.parameters(), *head.parameters()], 0.01, momentum=0.9)

    def step(past: Tensor, future: Tensor) -> Tensor:
        return descend(optimizer, F.l1_loss(head(memory(past)[0][:, -1]), future))

    return step, (torch.randn(16, 36, 4), torch.randn(16, 6))


CASES = {case.__name__: case for case in (tabular, q_learning, autoencoder, poisson, forecast)}


def compare(name: str) -> str:
    def seconds(step: Callable[..., Tensor], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step(*batch)
        return (time.perf_counter() - start) / count

    torch.set_num_threads(1)
    (eager, batch), ours = CASES[name](), agspeed_oss.optimize(CASES[name]()[0], strict=True)
    _, start_up = (FIRST_STEPS * seconds(step, FIRST_STEPS) for step in (eager, ours))
    rounds = [[seconds(step, STEPS_IN_A_ROUND) for step in (eager, ours)] for _ in range(ROUNDS)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    if breaks := agspeed_oss.report(ours).to_dict()["graph_breaks"]:
        raise RuntimeError(f"{name} is not one program: {breaks}")
    return f"{before * 1e6:.0f} | {after * 1e6:.0f} | {before / after:.1f}x | {start_up:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.studies.steps", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}")
    print("| | eager µs | our µs | over eager | cold start s |\n| --- |" + " ---: |" * 4)
    for name in parser.parse_args().names or CASES:
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, get_context("spawn")) as process:
            os.environ["AGSPEED_CACHE_DIR"] = cache
            print(f"| {name} | {process.submit(compare, name).result()} |", flush=True)


if __name__ == "__main__":
    main()
