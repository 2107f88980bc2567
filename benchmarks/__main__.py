"""Times whole training steps (forward, backward, fused AdamW) under eager, torch.compile and agspeed_oss.

An arm is one way to run the model. Each has its own process and empty caches, and they take turns by step.
`inductor` is torch.compile, `inductor_graphs` its reduce-overhead mode, and `inductor_autotune` its
max-autotune mode. The `_malloc` arms tell glibc to keep freed memory, as an expert would. The `no_` arms are
ours with one optimization off.
Two arms show a warm start: `agspeed_warm` takes `agspeed`'s cache, and `inductor_malloc` takes
`inductor`'s, if that arm is listed before it.

  start  what wrapping and the warm-up took beyond as many ordinary steps
  error  the distance of the timed model's gradients from fp32, in units of eager's own noise
  floor  the step's matrix FLOPs at the best matmul rate seen here

An arm with a large error, or with autotuning unfinished after the warm-up, is void. With a named
--backend no graph is benchmarked against eager, and our arm fails unless that back end's kernels ran.
On a GPU it also fails if a graph was not replayed as CUDA graphs, unless those measured slower.
The exit status is 1 if an arm is void or fails, and 2 for bad input.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.harness import machine, results, table, workload_file
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.measure import measure
from benchmarks.harness.results import Results
from benchmarks.harness.selection import command_parser, positive
from benchmarks.harness.settings import ARMS, PRECISIONS, Settings


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        found = results.load(args.show) if args.show else _run(args)
        print(table.render(found))
        _draw(found, args.chart or (args.show or args.json).with_suffix(".png"))
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if found.valid else 1


def _run(args: argparse.Namespace) -> Results:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise BenchmarkError("--device cuda: torch sees no GPU")
    chosen = workload_file.select(args.workloads, args.names)
    arms = tuple(dict.fromkeys(["eager", *args.arms]))
    settings = Settings(
        args.workloads, arms, args.device, args.scale, args.warmup, args.steps, args.backend, args.one_by_one
    )
    found = Results(machine.describe(args.device), asdict(settings) | {"workloads": args.workloads.name}, [])
    for name in chosen:
        for precision in args.precision:
            print(f"{name} {precision}:", file=sys.stderr)
            earlier = found.rows
            for row in measure(name, precision, settings):
                found.rows = [*earlier, row]
                results.save(found, args.json)  # now, so that an interrupted run keeps its work
                print(" ", ", ".join(f"{a} {m.ms:.1f} ms" for a, m in row.arms.items()), file=sys.stderr)
    print(f"Wrote {args.json}", file=sys.stderr)
    return found


def _draw(found: Results, path: Path) -> None:
    try:
        from benchmarks.harness import chart
    except ModuleNotFoundError as error:
        print(f"No chart: {error.name} is not installed", file=sys.stderr)
        return
    chart.draw(found, path)
    print(f"Wrote {path}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("python -m benchmarks", __doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="default: all in the file")
    form = "your own workloads, in the form of benchmarks/workloads/standard.py"
    add("--workloads", type=Path, default=workload_file.STANDARD, metavar="FILE", help=form)
    add("--precision", nargs="+", default=PRECISIONS, choices=PRECISIONS, help="default: both")
    arms = f"of {', '.join(ARMS)}; eager always runs (default: inductor agspeed)"
    add("--arms", nargs="+", default=["inductor", "agspeed"], choices=ARMS, metavar="ARM", help=arms)
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--backend", default="auto", choices=["auto", "cpp", "triton"], help="of our arms (default: auto)")
    add("--one-by-one", action="store_true", help="finish and save each arm before the next begins")
    add("--scale", type=positive, default=1, help="multiplies the batch size; 16 fills an H100")
    add("--warmup", type=positive, default=12, help="untimed steps; autotuning ends within the default 12")
    add("--steps", type=positive, default=11, help="timed steps (default: 11)")
    add("--json", type=Path, default="build/benchmarks.json", metavar="FILE", help="default: %(default)s")
    add("--chart", type=Path, metavar="FILE", help="PNG, SVG or PDF (default: a PNG beside the JSON)")
    add("--show", type=Path, metavar="FILE", help="measure nothing: print and draw the results in this JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main())
