"""Trains DistilGPT-2 and a ConvNet for real, and checks that our loss curves lie on eager's.

A seed decides the batches, the dropout masks, and the ConvNet's first weights. Our run shares the first seed,
so only rounding parts it from that seed's curve. The exit status is 1 if it is not ten times closer to that
curve than other seeds' are.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy
from matplotlib.figure import Figure

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.scripts import run_example
from benchmarks.harness.selection import positive
from benchmarks.harness.settings import PRECISIONS

TASKS = {"accelerate_gpt2": "DistilGPT-2 on Python's reference", "digits_convnet": "ConvNet on digits"}
WINDOW = 10  # steps
CLOSER_THAN_SEEDS = 10  # times

Curves = dict[str, list[list[float]]]  # by title: ours, then eager's for each seed


def smoothed(losses: list[float]) -> numpy.ndarray:
    return numpy.convolve(losses, numpy.ones(WINDOW) / WINDOW, "valid")


def distance(first: list[float], second: list[float]) -> float:
    return float(numpy.sqrt(numpy.mean((smoothed(first) - smoothed(second)) ** 2)))


def train(name: str, precision: str, steps: int, seeds: int) -> list[list[float]]:
    ours = run_example(name, True, steps=steps, precision=precision)
    if "is tuned" not in ours.log or "left to eager" in ours.log or "runs eagerly" in ours.log:
        raise BenchmarkError(f"{name} did not run on our kernels:\n{ours.log}")
    eager = (run_example(name, False, steps=steps, precision=precision, seed=seed) for seed in range(seeds))
    return [run.losses for run in (ours, *eager)]


def draw(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(3.4 * len(curves), 3), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (title, (ours, *eager)) in zip(panels, curves.items(), strict=True):
        steps = range(WINDOW, len(ours) + 1)
        for seed, losses in enumerate(eager):
            axes.plot(steps, smoothed(losses), color="#bbb" if seed else "#333", label=f"eager, seed {seed}")
        axes.plot(steps, smoothed(ours), "--", color="#0072b2", label="agspeed_oss, seed 0")
        axes.set_title(title, fontsize=9)
        axes.set(xlabel="step", yscale="log" if min(ours) < 0.5 else "linear")
    figure.axes[0].set_ylabel(f"loss, mean of {WINDOW} steps")
    figure.axes[-1].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.convergence", description=__doc__)
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=TASKS)
    parser.add_argument("--precision", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--seeds", type=int, default=2, choices=range(2, 10), metavar="N", help="eager runs")
    parser.add_argument("--json", type=Path, default="build/convergence.json", help="the plot goes beside it")
    parser.add_argument("--resume", action="store_true", help="keep the curves that the JSON already holds")
    args = parser.parse_args()

    curves: Curves = json.loads(args.json.read_text()) if args.resume and args.json.exists() else {}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.tasks:
        for precision in args.precision:
            if (title := f"{TASKS[name]}, {precision}") not in curves:
                curves[title] = train(name, precision, args.steps, args.seeds)
                args.json.write_text(json.dumps(curves))
    draw(curves, args.json.with_suffix(".png"))

    passed = True
    for title, (ours, twin, *others) in curves.items():
        gap, spread = distance(ours, twin), max(distance(other, twin) for other in others)
        passed &= CLOSER_THAN_SEEDS * gap <= spread
        print(f"{title}: {gap:.4f} from eager's curve; seeds are {spread:.4f} apart")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
