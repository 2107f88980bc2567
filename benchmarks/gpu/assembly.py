"""Compiles every kernel of the workloads, forward and backward, for NVIDIA and AMD GPUs. It needs no GPU.

A default configuration is at fault if it does not compile, spills registers, moves contiguous aligned data
less than 128 bits at a time, or is a large column reduction that leaves a large GPU idle. A fused GEMM's
is at fault if it spills, or uses no tensor cores. Other candidates only have to compile.
The exit status is 1 if there is a fault.
"""

import sys
from collections.abc import Iterable

from agspeed_oss._compiler.ir.kernel import Kernel
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.program import Launch, Program
from agspeed_oss._compiler.schedule import schedule
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._targets.gpu import budget
from agspeed_oss._targets.gpu.assembly import TARGETS, faults
from agspeed_oss._targets.gpu.kernel import TritonKernel
from agspeed_oss._targets.gpu.tiling import BUSY_PROGRAMS, Tiling
from benchmarks.gpu.fake_step import FakeStep
from benchmarks.harness import selection

LARGE_BYTES = 16 << 20  # a smaller kernel is over in a few launch latencies, however it is split


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.gpu.assembly", __doc__)
    add = parser.add_argument
    add("--targets", nargs="*", default=[*TARGETS], choices=TARGETS, help="default: all; none only counts")
    add("--candidates", action="store_true", help="also compile the autotuner's other candidates")
    args = parser.parse_args(argv)

    total = 0
    for name, workload in selection.chosen(parser, args).items():
        for precision in args.precision:
            step = FakeStep.of(workload, args.scale, precision)
            programs = step.run_compiled()
            kernels = kernels_of([*programs, *step.fused])
            binaries = (
                f"{binaries_of(programs)} binaries, or {binaries_of(step.fused)} if every fused GEMM wins"
            )
            print(f"{name} {precision}: its programs have {binaries}", flush=True)
            for target in args.targets:
                found = [fault for kernel in kernels for fault in check(kernel, target, args.candidates)]
                print(f"{name} {precision} {target}: {len(kernels)} kernels, {len(found)} faults", flush=True)
                print(*(f"  {fault}\n" for fault in found), sep="", end="", flush=True)
                total += len(found)
    return 1 if total else 0


def _distinct_kernels(programs: Iterable[Program]) -> list[Kernel]:
    return [*{inst.kernel: None for p in programs for inst in p.instructions if isinstance(inst, Launch)}]


def kernels_of(programs: Iterable[Program]) -> list[TritonKernel]:
    plans, cache = map(schedule, _distinct_kernels(programs)), Cache.open(None)
    return [TritonKernel(_name(plan), plan, cache) for plan in plans]


def binaries_of(programs: Iterable[Program]) -> int:
    found = set()
    for program in programs:
        kernels = _distinct_kernels([program])
        wanted = budget.configurations([Tiling.of(schedule(kernel)) for kernel in kernels], warp_size=32)
        found |= {(kernel, config) for kernel, each in zip(kernels, wanted, strict=True) for config in each}
    return len(found)


def _name(plan: Plan) -> str:
    return f"{plan.family.replace('+', '_')}_{digest(plan.kernel)[:8]}"


def check(kernel: TritonKernel, target_name: str, candidates: bool = False) -> list[str]:
    target, plan = TARGETS[target_name], kernel.tiling.plan
    default, *others = kernel.tiling.candidates(target.warp_size)
    try:
        found = faults(kernel, default, target)
        for config in others if candidates else []:
            kernel.compile(config, kernel.assumptions(kernel.example_sizes), target)
    except Exception as error:
        found = [f"does not compile: {error}"]
    # `BUSY_PROGRAMS` is for programs of four warps.
    programs = kernel.programs(default, kernel.example_sizes)
    is_large = plan.chunks and not plan.columns and plan.kernel.traffic >= LARGE_BYTES
    if is_large and programs * max(default.warps // 4, 1) < BUSY_PROGRAMS:
        found.append(f"only {programs} programs share {plan.kernel.traffic >> 20} MB")
    return [f"{kernel.name} ({default}): {fault}" for fault in found]


if __name__ == "__main__":
    sys.exit(main())
