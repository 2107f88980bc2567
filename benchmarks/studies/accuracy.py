"""Measures how far eager's and our outputs and gradients lie from an fp64 run, with dropout off.

    python -m benchmarks.studies.accuracy [WORKLOAD ...] [--precision fp32 bf16]

Errors are relative, in the 2-norm. The exit status is 1 if ours is more than a few times eager's.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import agspeed_oss
from benchmarks.harness import selection, workload_file

LARGEST_RATIO = 4
Results = tuple[list[Tensor], list[Tensor]]  # outputs, gradients


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.studies.accuracy", __doc__, scale=1)
    args = parser.parse_args(argv)
    print(
        "| workload | precision | outputs, eager | ours | gradients, eager | ours "
        "| worst tensor, ours / eager | library calls |"
    )
    print("|" + " --- |" * 8)
    worst = 0.0
    for name, workload in selection.chosen(parser, args).items():
        torch.manual_seed(0)
        model, (loss,) = workload_file.build(workload, args.scale, "cpu", batches=1)
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        exact = _step(copy.deepcopy(model).double(), loss, torch.float64)
        for precision in args.precision:
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            optimized = agspeed_oss.optimize(copy.deepcopy(model), backend="cpp", strict=True)
            eager, ours = _step(copy.deepcopy(model), loss, dtype), _step(optimized, loss, dtype)
            errors = [f"{_error(found[part], exact[part]):.1e}" for part in (0, 1) for found in (eager, ours)]
            ratio = max(_worst_ratio(ours[part], eager[part], exact[part]) for part in (0, 1))
            report = agspeed_oss.report(optimized).to_dict()
            calls = ", ".join(sorted(call["op"].removeprefix("aten.") for call in report["library_calls"]))
            print("|", " | ".join([name, precision, *errors, f"{ratio:.2f}", calls]), "|", flush=True)
            worst = max(worst, ratio)
    return int(not worst <= LARGEST_RATIO)


def _step(model: nn.Module, loss: Callable[[Any], Tensor], dtype: torch.dtype) -> Results:
    outputs: list[Tensor] = []

    def keeping_outputs(*args: Any, **kwargs: Any) -> Any:
        if dtype is torch.float64:
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs)
            )
        result = model(*args, **kwargs)
        outputs.extend(leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result

    with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
        value = loss(keeping_outputs)
    value.backward()
    return outputs, [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def _distances(found: list[Tensor], exact: list[Tensor]) -> Tensor:
    return torch.stack([(a.double() - b).norm() for a, b in zip(found, exact, strict=True)])


def _error(found: list[Tensor], exact: list[Tensor]) -> float:
    return float(_distances(found, exact).norm() / torch.stack([tensor.norm() for tensor in exact]).norm())


def _worst_ratio(ours: list[Tensor], eager: list[Tensor], exact: list[Tensor]) -> float:
    """Eager may be exact on one small tensor by luck, so each is allowed eager's typical error too."""
    eager_distances = _distances(eager, exact)
    sizes = torch.stack([tensor.norm() for tensor in exact])
    allowed = torch.maximum(eager_distances, _error(eager, exact) * sizes).clamp(min=1e-300)
    return float((_distances(ours, exact) / allowed).max())


if __name__ == "__main__":
    sys.exit(main())
