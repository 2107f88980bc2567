"""Plots step time against peak memory for several memory budgets, and for a checkpoint around every block.

Memory is the most that forward and backward hold in tensors at once, beyond the weights: activations,
temporaries and gradients. The variants take turns step by step in one process.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import agspeed_oss
from benchmarks.harness import workload_file
from benchmarks.harness.selection import positive
from benchmarks.harness.settings import PRECISIONS
from benchmarks.harness.timing import adamw, step_seconds


def with_checkpoints(model: nn.Module) -> nn.Module:
    """Puts a checkpoint around each member of the model's longest list."""
    lists = (part for part in model.modules() if isinstance(part, nn.Sequential | nn.ModuleList))
    for block in max(lists, key=len):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def peak_bytes(run: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def draw(points: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*(p for name, p in points.items() if "budget" in name), strict=True), color="#0072b2")
    for name, point in points.items():
        axes.plot(*point, "o", color="#0072b2" if "budget" in name else "#555")
        axes.annotate(name.removeprefix("budget "), point, (5, 5), textcoords="offset points", fontsize=9)
    axes.margins(0.15)
    axes.set(xlabel="peak tensor memory, MB", ylabel="step, ms", xlim=0, ylim=0)
    axes.set_title("agspeed_oss by memory_budget, and eager")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.memory", description=__doc__)
    parser.add_argument("name", nargs="?", default="vit")
    parser.add_argument("--budgets", nargs="+", type=float, default=[1, 0.5, 0.25, 0.1])
    parser.add_argument("--precision", default="fp32", choices=PRECISIONS)
    parser.add_argument("--steps", type=positive, default=9)
    parser.add_argument("--chart", type=Path, default=Path("build/memory.png"))
    args = parser.parse_args()

    (workload,) = workload_file.select(workload_file.STANDARD, [args.name]).values()
    model, (loss_of,) = workload_file.build(workload, 1, "cpu", 1)
    models = {"eager": copy.deepcopy(model), "eager, checkpoints": with_checkpoints(copy.deepcopy(model))}
    for budget in args.budgets:
        optimized = agspeed_oss.optimize(copy.deepcopy(model), strict=True, memory_budget=budget)
        models[f"budget {budget:g}"] = optimized
    optimizers = {name: adamw(model) for name, model in models.items()}
    loss_of = torch.autocast("cpu", enabled=args.precision == "bf16")(loss_of)

    def step(name: str) -> float:
        return step_seconds(models[name], optimizers[name], loss_of)

    rounds = [{name: step(name) for name in models} for _ in range(2 + args.steps)][2:]
    points = {
        name: (peak_bytes(partial(step, name)) / 2**20, statistics.median(r[name] for r in rounds) * 1e3)
        for name in models
    }
    print("| | peak MB | step ms |\n| --- | ---: | ---: |")
    for name, (megabytes, milliseconds) in points.items():
        print(f"| {name} | {megabytes:.0f} | {milliseconds:.0f} |")
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    draw(points, args.chart)


if __name__ == "__main__":
    main()
