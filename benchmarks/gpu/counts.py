"""Counts the launches and bytes of a forward and backward pass on a GPU. These are counts, not timings.

It needs no GPU. A launch is one of our kernels, or one ATen op that is not a view or an allocation, though
some of those launch several kernels. Each reads its operands once and writes its results once, as if there
were no cache. The optimizer is the same on both sides, and is left out. The "fused" columns
suppose that every fused GEMM wins its autotuning, and "our" that none does.
"""

import sys
from dataclasses import replace

from agspeed_oss._compiler.ir.kernel import footprint
from agspeed_oss._compiler.ir.program import Buffer, Instruction, Launch, View, leaves
from agspeed_oss._compiler.ir.values import Parameter
from agspeed_oss._targets.gpu.batching import cast_all
from benchmarks.gpu import inductor_counts, mock_gpu
from benchmarks.gpu.counter import Count, Counter, elements, launches
from benchmarks.gpu.fake_step import FakeStep
from benchmarks.harness import selection


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.gpu.counts", __doc__)
    parser.add_argument("--no-inductor", action="store_true", help="skip its columns, which take minutes")
    args = parser.parse_args(argv)
    workloads = selection.chosen(parser, args)
    with_inductor = mock_gpu.IS_AVAILABLE and not args.no_inductor
    arms = ["eager", *["Inductor"] * with_inductor, "our", "fused"]
    print(f"Counts, not timings: one forward and backward pass at scale {args.scale}\n")
    print("| workload | precision |", *(f"{arm} {what} |" for what in ("launches", "MB") for arm in arms))
    print("| --- | --- |", *["---: |"] * 2 * len(arms))
    for name, workload in workloads.items():
        for precision in args.precision:
            counts = [*count(FakeStep.of(workload, args.scale, precision))]
            if with_inductor:
                counts.insert(1, inductor_counts.count(args.workloads, name, args.scale, precision))
            figures = [each.launches for each in counts] + [each.bytes >> 20 for each in counts]
            print(f"| {name} | {precision} | {' | '.join(map(str, figures))} |", flush=True)
    return 0


def count(step: FakeStep) -> tuple[Count, Count, Count]:
    """Returns eager's count, ours with the library's GEMMs, and ours with every fused GEMM."""
    step.run_compiled()  # so that tracing is not counted
    eager, outside = Counter(), Counter()
    step.run_eagerly(eager)
    step.run_compiled(outside)
    ours, fused = replace(outside.count), replace(outside.count)
    for total, programs in ((ours, step.programs), (fused, step.fused)):
        for program in programs:
            for inst in program.instructions:
                _count_instruction(inst, total)
    return eager.count, ours, fused


def _count_instruction(inst: Instruction, count: Count) -> None:
    if isinstance(inst, Launch):
        whole = zip(inst.kernel.parameters, inst.buffers, strict=True)
        count.add(sum(min(_bytes(buffer), _touched(inst, parameter)) for parameter, buffer in whole))
    elif inst.target is cast_all or (hasattr(inst.target, "overloadpacket") and launches(inst.target)):
        operands = leaves((inst.args, inst.kwargs, inst.results))
        count.add(sum(_bytes(leaf) for leaf in operands if isinstance(leaf, View | Buffer)))


def _touched(launch: Launch, parameter: Parameter) -> int:
    """A kernel may read only a slice of a buffer. A partial store writes one copy for each chunk."""
    chunks = {store.parameter: store.partial.chunks for store in launch.kernel.stores if store.partial}
    touched = sum(footprint(access) for access in launch.kernel.accesses if access.parameter is parameter)
    return touched * chunks.get(parameter, 1)


def _bytes(tensor: View | Buffer) -> int:
    return elements(tensor.sizes, tensor.strides) * tensor.dtype.bits // 8


if __name__ == "__main__":
    sys.exit(main())
