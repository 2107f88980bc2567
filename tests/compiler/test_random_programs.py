"""Random programs of views, writes, broadcasts and reductions, aimed at the fuser.

A few seeded ones run by default. With `--exhaustive`, many fresh ones do. A failure prints the program.
"""

import contextlib
import math
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import as_module, assert_laid_out_as_in_eager, device_for, ours_at_any_size, run
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from interpreter import interpret
from torch.fx.experimental.proxy_tensor import make_fx

import agspeed_oss
from agspeed_oss import _extension
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.pipeline import compile_graph
from agspeed_oss._compiler.routine import BoundRoutine
from agspeed_oss._compiler.target import TARGETS, BuiltKernel
from agspeed_oss._passes.order import decompositions
from agspeed_oss._runtime import Autotuner, Linker
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.record import ProgramRecord

EXHAUSTIVE = 20  # times as many programs
MOST_ELEMENTS = 20_000
# Shared factors let reshapes regroup the axes; the larger sizes get vector tails and column reductions.
SIZES = (1, 2, 2, 3, 4, 4, 6, 6, 8, 12, 17, 36)
DTYPES = (*[torch.float32] * 8, torch.float64, torch.float64, torch.bfloat16, torch.float16)

# {x} and {y} are tensors; {d} and {e} are dimensions of {x}; {m} and {n} are small, {i} may be negative,
# {k} is a likely factor, {p} a permutation and {ds} some dimensions. What eager refuses is drawn again.
VIEWS = (
    "{x}.permute({p})",
    "{x}.transpose({d}, {e})",
    "{x}.flatten({d})",
    "{x}.flatten(0, {d})",
    "{x}.unflatten({d}, (-1, {k}))",
    "{x}.unflatten({d}, ({k}, -1))",
    "{x}.reshape({k}, -1)",
    "{x}.reshape(-1, {k})",
    "{x}.reshape({y}.shape)",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.unsqueeze({d})",
    "{x}.unsqueeze(-1).expand(*{x}.shape, {k})",
    "{x}.expand({k}, *{x}.shape)",
    "{x}.expand_as({y})",
    "{x}.select({d}, {i})",
    "{x}[{skip}{i}:]",
    "{x}[{skip}:{i}]",
    "{x}[{skip}{m}:-{k}]",
    "{x}[{skip}{m}::{k}]",
    "{x}.chunk({k}, {d})[{i}]",
    "{x}.diagonal({i}, {d}, {e})",
    "{x}.unfold({d}, {k}, {n})",
    "{x}.contiguous()",
)
MAPS = (
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {y} * 0.5",
    "{x} * {x}.transpose({d}, {e})",
    "{x}[{skip}1:] - {x}[{skip}:-1]",
    "{x} / (1 + {y} * {y})",
    "{x} + {x}.shape[{d}]",
    "{x}.tanh()",
    "{x}.sin()",
    "{x}.relu()",
    "F.silu({x})",
    "F.gelu({x})",
    "F.logsigmoid({x})",
    "torch.where({y} > 0.1, {x}, -{x})",
    "{x}.masked_fill({y} < 0.1, 2)",
    "{x} * ({y} > 0.1).to(torch.int8)",
    "{x} + torch.arange({x}.shape[-1], device={x}.device) * 0.125",
    "{x}.tril({i})",
    "{x}.double()",
    "{x}.float()",
    "{x} @ {x}.transpose(-1, -2) * 0.125",
)
ASSEMBLIES = (
    "torch.cat([{x}, {y}], {d})",
    "torch.cat([{x}.cos(), {y}, {x}], {d})",
    "torch.cat([-{x}[{skip}{n}:], {x}[{skip}:{n}]], {d})",
    "torch.stack([{x}, {y}], {d})",
    "F.pad({x}, ({i}, {m}))",
    "F.pad({x}, ({m}, {i}, {n}, {m}), value=1.5)",
    "{x}.repeat_interleave({k}, {d})",
    "{x}.slice_scatter({x}[{skip}{i}::{n}] * 3, {d}, {i}, None, {n})",
    "{x}.select_scatter({x}.sum({d}), {d}, {i})",
)
REDUCTIONS = (
    "{x}.sum({ds})",
    "{x}.sum({d}, keepdim=True)",
    "{x}.mean({ds}, keepdim=True)",
    "{x}.mean()",
    "{x}.amax({ds})",
    "{x}.amin({d}, keepdim=True)",
    "{x}.var({ds}, correction=0)",
    "{x} - {x}.mean({ds}, keepdim=True)",
    "{x} * {x}.mean({d})",
    "{x}.mean({d}) + {x}.mean({e})",
    "({x} * {y}).mean({d}, keepdim=True) * {x}",
    "{x}.softmax({d})",
    "{x}.log_softmax({d})",
    "F.layer_norm({x}, {x}.shape[{d}:], eps=0.1)",
    "F.layer_norm({x}, {y}.shape, {y}.to({x}.dtype), {y}.to({x}.dtype), eps=0.1)",
    "{x} * ({y} > 0.1).sum(-1, keepdim=True)",
)
# `picks(x, d, *shape)` has indices along dimension `d`, some of them equal.
INDEXINGS = (
    "{x}.index_select({d}, picks({x}, {d}, {k} * 5))",
    "{x}.gather({d}, picks({x}, {d}, *{x}.shape))",
    "{x}.gather({d}, picks({x}, {d}, *{x}.sum({d}, keepdim=True).shape))",
    "{x}[{skip}picks({x}, {d}, {n}, {k}) - {m}]",
    "{x}[picks({x}, 0, {k}, 1), ..., picks({x}, -1, 7)]",
    "F.embedding(picks({x}, 0, 3, {k}), {x}.flatten(1), padding_idx={i})",
    "{x}.index_add({d}, picks({x}, {d}, {y}.shape[{d}]), {y}.to({x}.dtype), alpha={n})",
    "torch.zeros_like({x}).index_add({d}, picks({x}, {d}, 9), {x}[{skip}picks({x}, {d}, 10)[1:]])",
    "{x}.scatter_add({d}, picks({x}, {d}, *{x}.shape), {x}.sin())",
    "{x}.scatter_reduce({d}, picks({x}, {d}, *{x}.shape), {x}.cos(), 'sum', include_self={m} == 1)",
    "{x}.scatter({d}, picks({x}, {d}, *{x}.shape), 0.5)",
    "{x}.index_put((picks({x}, 0, 6), picks({x}, 1, {n}, 6)), {y}.mean().to({x}.dtype), accumulate=True)",
    "{x}.flip({d})",
    "{x}.roll({m} - 1, {d})",
    "{x}.cumsum({d})",
    "{x}.logcumsumexp({d})",
    "F.pad({x}[None], ({m}, 1), mode='reflect')",
    "F.pad({x}[None], ({m}, {n}, 1, 0), mode='replicate')",
)
# What we rewrite, or give a routine. {v} is {x} with four dimensions.
LAYERS = (
    "F.max_pool2d({v}, {n})",
    "{x}.cos().cumprod({d})",
    "F.interpolate({v}, scale_factor=({n}, 0.7 * {k}), mode='bicubic')",
    "F.embedding_bag(picks({x}, 0, 9), {x}.flatten(1), torch.arange(3, device={x}.device) * {k})",
    "F.max_pool2d({v}, ({n}, 2), ({k}, {n}), (0, {m}))",
    "F.max_pool2d({v}, 3, {n}, 1)",
    "F.max_pool2d({v}[..., :{k}, :3], 2)",
    "F.max_pool3d({v}.unsqueeze({d} % 3 + 2), ({n}, 1, 2))",
    "F.interpolate({v}, scale_factor=({n}, 2))",
    "F.interpolate({v}, scale_factor=(1.3, 0.4 * {k}))",
    "F.interpolate({v}, size=({n}, {k}), mode='bilinear', align_corners={m} == 1)",
    "F.instance_norm({v}, eps=0.1)",
    "F.batch_norm({x}, None, None, training=True, eps=0.1)",
    "F.group_norm({v}, {n}, eps=0.1)",
    "F.rms_norm({x}, {x}.shape[{d}:], eps=0.1)",
    "F.silu({x}) * {y}",
    "{x}.abs().copysign({y}.detach() + 300)",
    "F.conv2d({v}, {v}[:{k}, :, :{n}, :3].cos() / 4, stride={n}, padding={m})",
    "F.conv_transpose2d({v}, {v}.transpose(0, 1)[:, :{k}, :{n}, :2].sin() / 4, stride={n})",
    "F.scaled_dot_product_attention({v}, {v}[:, :, :{k}], {v}[:, :, :{k}].cos(), is_causal={m} == 1)",
    "F.scaled_dot_product_attention({v}, {v}.sin(), {v}, dropout_p=1e-12)",
    "F.cross_entropy(F.linear({x}.flatten(0, -2), {y}.flatten(0, -2) / 4), zeros({x}))",
)
WRITES = (
    "{new} = {x} * 2; {new}[{skip}{i}:] = 3",
    "{new} = {x} * 2; {new}[{skip}:{i}] *= {x}[{skip}:{i}].detach()",
    "{new} = {x}.clone(); {new}.select({d}, {i}).add_({x}.mean({d}))",
    "{new} = {x}.clone(); {new}.transpose({d}, {e}).add_({y})",
    "{new} = {x}.clone(); {new}[{skip}{m}::{k}] = {y}.mean()",
    "{new} = {x}.new_zeros({x}.shape); {new}.view(-1)[{n}:].copy_({x}.flatten()[:-{n}])",
)
# A reduction inside the graph makes the gradient before it a constant, or a broadcast.
ENDINGS = ("", "", "", ".sum()", ".sum(-1)", ".sum(0, keepdim=True)")
PURE = (VIEWS, VIEWS, VIEWS, MAPS, MAPS, ASSEMBLIES, REDUCTIONS, REDUCTIONS, INDEXINGS)


def zeros(x):
    """A label for each of its rows."""
    return torch.zeros_like(x[..., 0], dtype=torch.int64).flatten()


def picks(x, dim, *shape):
    numbers = torch.arange(math.prod(shape), device=x.device)
    return (numbers * numbers // 3 % x.shape[dim]).view(shape)


NAMES = {"torch": torch, "F": F, "zeros": zeros, "picks": picks}


@dataclass(frozen=True)
class Input:
    dims: tuple[int, ...]  # positions in the program's list of sizes
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory
    step: int

    def make(self, sizes, device="cpu"):
        shape = [sizes[self.dims[dim]] for dim in self.order]
        spread = torch.randn(1 + math.prod(shape) * self.step).to(device, self.dtype)[1 :: self.step]
        return spread.view(shape).permute([self.order.index(dim) for dim in range(len(shape))])


@dataclass(frozen=True)
class Program:
    source: str
    inputs: list[Input]
    calls: list[list[int]]  # the sizes of each call

    def function(self):
        exec(self.source, namespace := dict(NAMES))
        return namespace["program"]


def draw_input(random):
    dims = random.choice([(0, 1, 2), (0, 1, 2), (0, 1, 2), (1, 2), (2,), (0, 2), (1, 1), (0, 1, 2, 1), ()])
    order = random.sample(range(len(dims)), len(dims)) if random.random() < 0.3 else range(len(dims))
    return Input(dims, random.choice(DTYPES), tuple(order), random.choice([1, 1, 1, 2]))


def draw_statement(random, template, new, tensors):
    names = list(tensors)
    x = random.choice(names[-2:] if random.random() < 0.7 else names)  # chains are what gets fused
    rank = max(tensors[x].dim(), 1)
    d = random.randrange(rank)
    return (template if "{new}" in template else "{new} = " + template).format(
        new=new,
        x=x,
        v=f"{x}.flatten(0, 1)" if rank == 5 else f"{x}[{'None, ' * (4 - tensors[x].dim())}...]",
        y=random.choice(names),
        d=d,
        e=random.randrange(rank),
        skip=":, " * d,
        ds=random.sample(range(rank), random.randint(1, rank)),
        p=random.sample(range(rank), rank),
        i=random.randint(-3, 3),
        m=random.randint(0, 2),
        n=random.randint(1, 3),
        k=random.choice([2, 2, 3, 4]),
    )


def try_statement(statement, new, tensors):
    """Its result, or None if eager refuses it or it is of no use."""
    scope = NAMES | tensors
    with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
        exec(statement, scope)
        result = scope[new]
        if result.numel() <= MOST_ELEMENTS and result.dim() <= 5 and (result.abs() < 200).all():
            return result
    return None


def draw_program(random, symbolic, kinds):
    inputs = [draw_input(random) for _ in range(random.randint(2, 3))]
    calls = [[random.choice(SIZES) for _ in range(3)]]
    if symbolic:  # the same remainders, so that the second call is likely to pass the first one's guards
        calls.append([size if size == 1 else size + random.choice([0, 12]) for size in calls[0]])
        random.shuffle(calls)
    elif random.random() < 0.05:
        calls[0][random.randrange(3)] = 0
    arguments = [f"x{n}" for n in range(len(inputs))]
    scopes = [{x: spec.make(sizes) for x, spec in zip(arguments, inputs, strict=True)} for sizes in calls]

    lines, unused = [], []
    if random.random() < 0.3:  # two inputs then get the same gradient
        inputs.append(inputs[0])
        arguments.append("twin")
        lines.append(random.choice(["x0 = x0 + twin", "x0 = (x0.flatten() + twin.flatten()).view_as(x0)"]))
        for scope, sizes in zip(scopes, calls, strict=True):
            scope["x0"] = scope["x0"] + inputs[0].make(sizes)
    for number in range(random.randint(6, 10 if symbolic else 18)):
        new, template = f"t{number}", random.choice(random.choice(kinds))
        for _ in range(8):
            statement = draw_statement(random, template, new, scopes[0])
            results = [try_statement(statement, new, scope) for scope in scopes]
            # An empty tensor empties all that follows from it, so keep few.
            if all(r is not None and (r.numel() or 0 in calls[0] or random.random() < 0.02) for r in results):
                for scope, result in zip(scopes, results, strict=True):
                    scope[new] = result
                lines.append(statement)
                unused = [name for name in unused if name not in statement or random.random() < 0.1] + [new]
                break
    lines.append(f"return x0 * 2, {', '.join(name + random.choice(ENDINGS) for name in unused)}")
    return Program("\n    ".join([f"def program({', '.join(arguments)}):", *lines]), inputs, calls)


def assert_close(program, found, expected, exact):
    """Programs cancel at will, so the bound is absolute. A wrong index is far outside it."""
    tolerance = max(1e-4, *(4 * torch.finfo(spec.dtype).eps for spec in program.inputs))
    for name, want in expected.items():
        got = found[name]
        assert (got is None) == (want is None), name
        if want is not None:
            assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        if want is not None and want.numel():
            truth = exact[name].double()
            bound = 4 * (want - truth).abs().max() + tolerance * (1 + truth.abs().max())
            assert (got - truth).abs().max() <= bound, name


def check_optimized(program, backend):
    eager, ours = as_module(program.function()), as_module(program.function())
    agspeed_oss.optimize(ours, backend=backend, strict=True)
    with torch._dynamo.config.patch(assume_static_by_default=len(program.calls) == 1):
        for sizes in program.calls:
            inputs = [spec.make(sizes, device_for(backend)) for spec in program.inputs]
            with ours_at_any_size():
                found, expected = run(ours, inputs), run(eager, inputs)
            assert_close(program, found, expected, run(eager, [x.double() for x in inputs]))
            assert_laid_out_as_in_eager(found, expected)


def interpreted_kernels(plans, *_):
    def routine(kernel):
        return lambda _sizes: BoundRoutine(lambda tensors: interpret(kernel, *tensors))

    return [BuiltKernel(name, "", {"interpreted": routine(plan.kernel)}) for name, plan in plans.items()]


def check_interpreted(program):
    """Forward and backward as one graph, without Dynamo or a compiler, which is many times quicker."""
    function = program.function()

    def step(*inputs):
        outputs = function(*inputs)
        loss = sum((output * output.detach().cos()).sum() for output in outputs)
        return [*outputs, *torch.autograd.grad(loss, inputs, allow_unused=True)]

    inputs = [spec.make(program.calls[0]).requires_grad_() for spec in program.inputs]
    mode = "fake" if len(program.calls) == 1 else "symbolic"
    given = [x.detach() for x in inputs]
    with torch._dispatch.python.enable_python_dispatcher():
        graph = make_fx(step, decompositions(), tracing_mode=mode)(*inputs)
    _extension.load(cache := Cache.open(None))
    with mock.patch.object(TARGETS["cpu"], "build", interpreted_kernels):
        linker = Linker("cpp", cache, Autotuner(cache, []))
        found = linker.link(compile_graph(graph, SymbolTable(), cache), ProgramRecord("both"))(given)
    results = found, step(*inputs), step(*(x.double() for x in inputs))
    assert_close(program, *(dict(enumerate(result)) for result in results))


def for_random_programs(check, count, exhaustive, symbolic, kinds):
    @settings(
        max_examples=count * (EXHAUSTIVE if exhaustive else 1),
        derandomize=not exhaustive,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would compile hundreds of programs
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def holds(random):
        torch.manual_seed(0)
        program = draw_program(random, symbolic, kinds)
        note(f"{program.source}\n{program.inputs}\n{program.calls}")
        check(program)

    holds()


@pytest.mark.parametrize(("symbolic", "count"), [(False, 30), (True, 4)], ids=["static", "symbolic"])
def test_fusion_keeps_the_meaning(symbolic, count, exhaustive):
    for_random_programs(check_interpreted, count, exhaustive, symbolic, PURE)


@pytest.mark.usefixtures("every_configuration")
@pytest.mark.parametrize(("symbolic", "count"), [(False, 2), (True, 1)], ids=["static", "symbolic"])
def test_optimized_programs_match_eager(backend, symbolic, count, exhaustive):
    check, kinds = partial(check_optimized, backend=backend), (*PURE, WRITES, LAYERS, LAYERS)
    for_random_programs(check, count, exhaustive, symbolic, kinds)
