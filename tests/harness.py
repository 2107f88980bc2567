"""Runs a model three ways (optimized, eager, and eager in fp64) and compares outputs and gradients."""

import contextlib
import copy
import dataclasses
import itertools
import resource
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import agspeed_oss
from agspeed_oss._compiler.routine import CANDIDATES, BoundRoutine
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._ops.loss_head import unbuilt_logits
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._support.routes import Route
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.gpu import batching
from agspeed_oss._torch.compat import cpu_library

SLACK = 4  # our error may be this many times eager's
PERTURBATIONS = 8  # several, since the terms' changes may cancel in any one


class Net(nn.Module):
    """A module made of `function(self, *inputs)` and the layers that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def as_module(function):
    return function if isinstance(function, nn.Module) else Net(lambda _, *inputs: function(*inputs))


def block(width=74):
    return nn.Sequential(nn.LayerNorm(37), nn.Linear(37, width), nn.GELU(), nn.Linear(width, 37))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def device_for(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def run(model, inputs, context=contextlib.nullcontext):
    """Outputs, gradients and buffers by name. Upstream gradients are random, but the same in every run."""
    inputs = tree_map(lambda x: x.detach().requires_grad_() if is_float(x) else x, inputs)
    model.zero_grad()
    with context():
        outputs = [output for output in tree_leaves(model(*inputs)) if torch.is_tensor(output)]
    generator = torch.Generator().manual_seed(1)
    roots = [output for output in outputs if output.requires_grad]
    # Eighths are exact in every float type.
    upstream = [(torch.randn(root.shape, generator=generator) * 8).round().div(8).to(root) for root in roots]
    torch.autograd.backward(roots, [g if g.dim() else g + (g == 0) for g in upstream])
    return {
        **{f"output {n}": output.detach() for n, output in enumerate(outputs)},
        **{f"gradient of input {n}": x.grad for n, x in enumerate(tree_leaves(inputs)) if is_float(x)},
        **{f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()},
        **{name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def assert_laid_out_as_in_eager(ours, eager):
    """A caller may `view` an output, and write to an output or a gradient."""
    dense = [name for name, x in eager.items() if x is not None and x.layout is torch.strided and x.numel()]
    for name in dense:
        if name.startswith("output"):
            assert strides(ours[name]) == strides(eager[name]), f"the strides of {name}"
    ours_shared, eager_shared = (sharing({name: side[name] for name in dense}) for side in (ours, eager))
    assert ours_shared <= eager_shared, f"these share memory: {ours_shared - eager_shared}"
    lost = [pair for pair in eager_shared - ours_shared if all(name.startswith("output") for name in pair)]
    assert not lost, f"these should share memory: {lost}"


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def sharing(tensors):
    """The pairs of names that have an element in common."""

    def elements(x):
        everything = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
        return everything.as_strided(x.shape, x.stride(), x.storage_offset())

    return {
        (first, second)
        for (first, a), (second, b) in itertools.combinations(tensors.items(), 2)
        if a.untyped_storage() is b.untyped_storage() and torch.isin(elements(a), elements(b)).any()
    }


def rounding_of_terms(exact, inputs, expected):
    """How far each fp64 result moves if every input is off by one rounding: eps times the size of its terms.

    The function must be continuous, or a jump would count as rounding.
    """
    generator = torch.Generator().manual_seed(2)

    def perturbed(x):
        signs = torch.randint(2, x.shape, generator=generator).to(x.device).double() * 2 - 1
        return x.double() * (1 + torch.finfo(x.dtype).eps * signs)

    def typical_change(name):
        changes = torch.stack([each[name] - expected[name] for each in runs])
        return changes.nan_to_num(0, 0, 0).norm() / PERTURBATIONS**0.5

    runs = [run(exact, tree_map_only(is_float, perturbed, inputs)) for _ in range(PERTURBATIONS)]
    return {name: typical_change(name) for name in expected if is_float(expected[name])}


def assert_as_close_as_eager(ours, eager, exact, of_terms=None):
    """Our error may be `SLACK` times eager's plus a rounding of the result, or `of_terms` if that is more."""
    assert ours.keys() == eager.keys()
    for name, want in eager.items():
        got = ours[name]
        assert (got is None) == (want is None), f"{name}: only one side is None"
        if want is None:
            continue
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        finite = want.isfinite() & exact[name].isfinite() if is_float(want) else torch.zeros_like(want).bool()
        torch.testing.assert_close(got[~finite], want[~finite], rtol=0, atol=0, equal_nan=True, msg=name)
        if finite.any():
            truth = exact[name][finite].double()
            our_error, eager_error = ((x[finite].double() - truth).norm() for x in (got, want))
            rounding = torch.finfo(want.dtype).eps * truth.norm() * (8 if want.dtype is torch.float64 else 1)
            rounding = max(rounding, (of_terms or {}).get(name, 0))
            assert our_error <= SLACK * (eager_error + rounding), f"{name}: {our_error} against {eager_error}"


def check(function, *inputs, **how):
    """Assert that the optimized function is right, with no fallback but those named. Returns its report.

    `fallbacks=None` leaves them for the caller to judge. If it `cancels`, a sum is judged by its terms' size.
    """
    return check_calls(function, [inputs], **how)


def check_calls(function, calls, backend="cpp", context=contextlib.nullcontext, fallbacks=(), cancels=False):
    """Like `check`, for one optimized model that is called with each tuple of inputs in turn."""
    device = device_for(backend)
    eager = as_module(function).to(device)
    exact, ours = copy.deepcopy(eager).double(), copy.deepcopy(eager)
    agspeed_oss.optimize(ours, backend=backend, strict=True)
    for inputs in tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, calls):
        found, expected = run(ours, inputs, context), run(eager, inputs, context)
        truth = run(exact, tree_map(lambda x: x.double() if is_float(x) else x, inputs))
        of_terms = rounding_of_terms(exact, inputs, truth) if cancels else None
        assert_as_close_as_eager(found, expected, truth, of_terms)
        assert_laid_out_as_in_eager(found, expected)
    found = agspeed_oss.report(ours).to_dict()
    if fallbacks is not None:
        assert {fallback["op"] for fallback in found["fallbacks"]} == set(fallbacks), found["fallbacks"]
    assert {kernel["backend"] for kernel in found["kernels"]} <= {backend}
    return found


def assert_trains_like_eager(eager, batch, steps=3, backend="cpp"):
    """SGD steps on `batch(number)`, each compared from the same weights. Returns the optimized model."""
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend=backend, strict=True)
    for number in range(steps):
        exact, x = copy.deepcopy(eager).double(), batch(number)
        assert_as_close_as_eager(run(ours, [x]), run(eager, [x]), run(exact, [x.double()]))
        torch.optim.SGD(ours.parameters(), lr=0.01).step()
        eager.load_state_dict(ours.state_dict())
    return ours


@contextlib.contextmanager
def running_every_configuration():
    """Each launch runs all the configurations that the autotuner could pick, and asserts that they agree."""

    def comparing(target):
        build = target.build

        def build_and_compare(plans, *rest):
            return [
                dataclasses.replace(
                    built, configurations={"all": partial(_all_at_once, target, built, plan.kernel)}
                )
                for built, plan in zip(build(plans, *rest), plans.values(), strict=True)
            ]

        return mock.patch.object(target, "build", build_and_compare)

    with comparing(TARGETS["cpu"]), comparing(TARGETS["cuda"]):
        yield


def _all_at_once(target, built, kernel, sizes):
    # Triton's tiles change the order of a sum. On a CPU, no configuration changes a bit.
    reorders_sums = target.backend == "triton" and kernel.reduced_sets
    bound = {name: routine(sizes) for name, routine in built.configurations.items()}

    def launch(tensors):
        outputs, expected = tensors[-len(kernel.stores) :], None
        for name, routine in bound.items():
            for output in outputs:  # so that an element that is skipped shows
                output.fill_(torch.nan if is_float(output) else 99)
            routine.run(tensors)
            expected = expected or [output.clone() for output in outputs]
            for got, want in zip(outputs, expected, strict=True):
                share = max(torch.finfo(want.dtype).eps, 1e-4) if reorders_sums and is_float(want) else 0
                atol = share and share * (1 + want.nan_to_num(0, 0, 0).abs().max().item())
                torch.testing.assert_close(
                    got, want, rtol=0, atol=atol, equal_nan=True, msg=f"{built.name} differs with {name}"
                )

    return BoundRoutine(launch)


@contextlib.contextmanager
def lowered_as_for_a_gpu():
    """CPU tensors get the kernels and calls that a GPU's would, so that their values can be checked."""
    facts = ("is_host", "busy_rows", "busy_chunks", "scatters_in_order")
    choices = {name: getattr(TARGETS["cuda"], name) for name in facts}
    with (
        mock.patch.multiple(type(TARGETS["cpu"]), **choices),
        mock.patch.object(TARGETS["cpu"], "batch_launches", partial(batching.batch_launches, kind="cpu")),
        mock.patch.dict(CANDIDATES, {(batching.cast_all, "cpu"): CANDIDATES[batching.cast_all, "cuda"]}),
    ):
        yield


@contextlib.contextmanager
def ours_at_any_size():
    """Our routines and rewrites run, although ATen would be quicker on samples this small."""
    with (
        mock.patch.multiple(routines, WORTH_AUTOTUNING_FROM=1, WORTH_OURS_FROM=1, WORTH_COMPILING_FROM=1),
        mock.patch.object(unbuilt_logits, "WORTH_JOINING_FROM", 0),
        mock.patch.object(cpu_library, "can_use_amx", lambda: False),  # which has tests of its own
        mock.patch.object(autotuner, "winner", lambda times: [*times][-1]),
    ):
        yield


def launches(report):
    """How many kernels run in the forward pass, and in the backward pass."""
    return tuple(
        sum(kernel["launches"] for kernel in report["kernels"] if kernel["direction"] == direction)
        for direction in ("forward", "backward")
    )


def kernel_names(model):
    return [kernel["name"] for kernel in agspeed_oss.report(model).to_dict()["kernels"]]


def library_calls(report):
    return {call["op"].removeprefix("aten.") for call in report["library_calls"]}


def compiled_calls(model):
    return sum(graph.count(Route.COMPILED, Route.NATIVE) for graph in record_of(model).graphs)
