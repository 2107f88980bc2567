"""Times the framework examples on their pretrained models, eagerly and then optimized from a cold cache.

Both runs see the same batches. Step time and loss are the means over the second half of the steps.
"""

import argparse
import math
from statistics import mean

from benchmarks.harness.scripts import run_example
from benchmarks.harness.selection import positive
from benchmarks.harness.settings import PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.frameworks", description=__doc__)
    parser.add_argument("names", nargs="*", default=["trainer_qa", "peft_lora", "lightning_timm"])
    parser.add_argument("--steps", type=positive, default=40)
    parser.add_argument("--precision", default="fp32", choices=PRECISIONS)
    args = parser.parse_args()

    half = args.steps // 2
    print("| example | eager ms | our ms | speed-up | start-up s | pays back in | eager loss | our loss |")
    print("| --- |" + " ---: |" * 7)
    for name in args.names:
        flags = {"steps": args.steps, "precision": args.precision}
        eager, ours = (run_example(name, optimized, **flags) for optimized in (False, True))
        before, after = mean(eager.seconds[half:]), mean(ours.seconds[half:])
        start_up = sum(ours.seconds[:half]) - sum(eager.seconds[:half]) + half * (before - after)
        payback = f"{math.ceil(start_up / (before - after))} steps" if before > after else "never"
        print(
            f"| {name} | {before * 1e3:.0f} | {after * 1e3:.0f} | {before / after:.2f}x | {start_up:.0f} "
            f"| {payback} | {mean(eager.losses[half:]):.3f} | {mean(ours.losses[half:]):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
