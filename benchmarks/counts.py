"""Counts the launches and bytes of a forward and backward pass on a GPU. These are counts, not timings.

It needs no GPU. A launch is one of our kernels, or one ATen op that is not a view or an allocation, though
some of those launch several kernels. Each reads its operands once and writes its results once, as if there
were no cache. The optimizer is the same on both sides, and is left out.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from agspeed_oss._compiler.ir.kernel import footprint
from agspeed_oss._compiler.ir.program import Buffer, Launch, Step, View, leaves
from agspeed_oss._compiler.ir.sizes import Size, hint
from agspeed_oss._compiler.ir.values import Parameter
from benchmarks import selection
from benchmarks.graphs import FakeStep


@dataclass
class Count:
    launches: int = 0
    bytes: int = 0

    def add(self, moved: int) -> None:
        self.launches += 1
        self.bytes += moved


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.counts", __doc__)
    args = parser.parse_args(argv)
    workloads = selection.chosen(parser, args)
    print(f"Counts, not timings: one forward and backward pass at scale {args.scale}\n")
    print("| workload | precision | eager launches | our launches | eager MB | our MB |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for name, workload in workloads.items():
        for precision in args.precision:
            eager, ours = count(FakeStep.of(workload, args.scale, precision))
            figures = eager.launches, ours.launches, eager.bytes >> 20, ours.bytes >> 20
            print(f"| {name} | {precision} | {' | '.join(map(str, figures))} |", flush=True)
    return 0


def count(step: FakeStep) -> tuple[Count, Count]:
    """Eager's, and ours."""
    step.run_compiled()  # so that tracing is not counted
    eager, ours = _Counter(), _Counter()
    step.run_eagerly(eager)
    for program in step.run_compiled(ours):
        for each in program.steps:
            _count_step(each, ours.count)
    return eager.count, ours.count


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = Count()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would run the model eagerly

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        if _launches(op) and any(isinstance(result, Tensor) for result in leaves(results)):
            read = () if op.overloadpacket.__name__.endswith("_like") else (args, kwargs)
            tensors = [leaf for leaf in leaves((read, results)) if isinstance(leaf, Tensor)]
            self.count.add(sum(_elements(t.shape, t.stride()) * t.element_size() for t in tensors))
        return results


def _count_step(step: Step, count: Count) -> None:
    if isinstance(step, Launch):
        whole = zip(step.kernel.parameters, step.buffers, strict=True)
        count.add(sum(min(_bytes(buffer), _touched(step, parameter)) for parameter, buffer in whole))
    elif hasattr(step.target, "overloadpacket") and _launches(step.target):
        operands = leaves((step.args, step.kwargs, step.results))
        count.add(sum(_bytes(leaf) for leaf in operands if isinstance(leaf, View | Buffer)))


def _touched(launch: Launch, parameter: Parameter) -> int:
    """A kernel may read only a slice of a buffer. A partial store writes one copy for each chunk."""
    chunks = {store.parameter: store.partial.chunks for store in launch.kernel.stores if store.partial}
    return sum(footprint(a) for a in launch.kernel.accesses if a.parameter is parameter) * chunks.get(
        parameter, 1
    )


def _launches(op: Any) -> bool:
    name = op.overloadpacket.__name__
    reshapes = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    return not reshapes and "empty" not in name


def _bytes(tensor: View | Buffer) -> int:
    return _elements(tensor.sizes, tensor.strides) * tensor.dtype.bits // 8


def _elements(sizes: Sequence[Size], strides: Sequence[Size]) -> int:
    return math.prod(hint(size) for size, stride in zip(sizes, strides, strict=True) if stride != 0)


if __name__ == "__main__":
    sys.exit(main())
