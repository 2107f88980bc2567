"""Seeded random training scripts, run eagerly and optimized. After each call, all that a user can see agrees.

A failure prints the script and its seed. `AGSPEED_TEST_SEEDS="17 23"` runs the scripts of those seeds.
"""

import linecache
import math
import os
import random

import numpy as np
import pytest
import torch
from random_scripts import HABITS, ROUTES, Script
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path

import agspeed_oss
from agspeed_oss._frontend import background
from agspeed_oss._runtime import Autotuner
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._runtime.autotune.autotuner import winner
from agspeed_oss._support.options import Options
from agspeed_oss._support.routes import Reason

USUAL_SEEDS = range(44)
SEEDS_THAT_FOUND_FAULTS = 37706412, 180596443, 218496812, 931117756, 600894887, 707860692
SEEDS_FOR_THE_BACKGROUND = range(44, 56)
NEW_SEEDS_A_ROUND = 40
TOLERANCES = {"float32": 2e-4, "float64": 1e-9}  # as a share of a tensor's largest element


def pytest_generate_tests(metafunc):
    if "seed" not in metafunc.fixturenames:
        return
    if chosen := os.environ.get("AGSPEED_TEST_SEEDS"):
        metafunc.parametrize("seed", [*map(int, chosen.split())])
    elif metafunc.config.getoption("--exhaustive"):
        metafunc.parametrize("seed", [None] * NEW_SEEDS_A_ROUND)  # all workers must collect the same tests
    elif "build_ends_late" in metafunc.fixturenames:
        metafunc.parametrize("seed", SEEDS_FOR_THE_BACKGROUND)
    else:
        metafunc.parametrize("seed", [*USUAL_SEEDS, *SEEDS_THAT_FOUND_FAULTS])


def visible(value):
    """A copy of what a user can learn from one of the script's variables, as a tree."""
    match value:
        case torch.Tensor():
            grad = value.grad if value.is_leaf or value.retains_grad else None
            facts = {"requires_grad": value.requires_grad, "is_leaf": value.is_leaf, "grad": visible(grad)}
            return {"value": value.detach().clone(), **facts}
        case nn.Module():
            attributes = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            return visible(value.state_dict(keep_vars=True) | attributes)
        case torch.optim.Optimizer() | torch.optim.lr_scheduler.LRScheduler():
            return visible(value.state_dict())
        case torch.Generator():
            return hash(value.get_state().numpy().tobytes())
        case random.Random():
            return hash(value.getstate())
        case np.random.Generator():
            return value.bit_generator.state
        case np.ndarray():
            return torch.tensor(value)
        case dict():
            return {key: visible(each) for key, each in value.items()}
        case list() | tuple():
            return [*map(visible, value)]
    return value if isinstance(value, int | float | str) else None


def history(source, optimize):
    """Runs the script, and returns what it had after each call."""
    states = []

    def observe(names):
        _, words, *place = np.random.get_state()
        generators = {
            "torch's generator": visible(torch.default_generator),
            "Python's generator": hash(random.getstate()),
            "NumPy's generator": hash((words.tobytes(), *place)),
        }
        variables = visible({name: each for name, each in names.items() if not name.startswith("_")})
        leaves = tree_flatten_with_path(variables | generators)[0]
        states.append({keystr(path): leaf for path, leaf in leaves if leaf is not None})

    linecache.cache["<script>"] = len(source), None, source.splitlines(keepends=True), "<script>"
    try:
        exec(compile(source, "<script>", "exec"), {"optimize": optimize, "observe": observe})
    finally:
        nn.modules.module._global_forward_hooks.clear()  # a script that fails leaves its own behind
    return states


def difference(found, expected, tolerance):
    if type(found) is not type(expected):
        return f"is {found!r}, and eager has {expected!r}"
    if isinstance(expected, float):
        found, expected = (torch.tensor(each, dtype=torch.float64) for each in (found, expected))
    if not torch.is_tensor(expected):
        return None if found == expected else f"is {found!r}, and eager has {expected!r}"
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype} {[*found.shape]}, and eager has {expected.dtype} {[*expected.shape]}"
    error = (found.double() - expected.double()).abs().max() / expected.double().abs().max().clamp(min=1e-3)
    return None if error <= tolerance * expected.is_floating_point() else f"is off by {error:.2g}"


def assert_runs_as_in_eager(source, backend, dtype):
    optimized = []

    def optimize(target):
        optimized.append(agspeed_oss.optimize(target, backend=backend))
        return optimized[-1]

    torch.set_default_dtype(getattr(torch, dtype))
    try:
        eager, ours = history(source, lambda target: target), history(source, optimize)
    finally:
        torch.set_default_dtype(torch.float32)
    for call, (found, expected) in enumerate(zip(ours, eager, strict=True)):
        differences = [
            f"{path} {how}"
            for path in expected | found
            if (how := difference(found.get(path), expected.get(path), TOLERANCES[dtype]))
        ]
        assert not differences, "\n".join([f"after call {call}:", *differences[:12]])
    # Under "auto" a graph may lose to eager, but it is compiled for that.
    report = agspeed_oss.report(*optimized).to_dict()
    assert report["kernels" if backend == "cpp" else "graphs"] or is_eager_by_design(report), report
    return report


def is_eager_by_design(report):
    """Every graph hooks a result, or is traced anew or first called too late for its build to end."""
    reasons = {found["reason"] for found in report["routes"] if found["of"].startswith("graph")}
    at_the_limit = any("recompile limit" in found["reason"] for found in report["fallbacks"])
    if Reason.BUILDING in reasons:
        return reasons <= {Reason.BUILDING, Reason.FIRST_OF_ITS_KIND, Reason.HOOKS_A_RESULT}
    return reasons == {Reason.HOOKS_A_RESULT} or (reasons == {Reason.FIRST_OF_ITS_KIND} and at_the_limit)


def script_of(seed, monkeypatch):
    """The seed also gives the verdict against eager, so that a script takes the same routes in every run."""
    seed = random.SystemRandom().randrange(10**9) if seed is None else seed
    verdict = ("compiled", "eager")[seed % 2]
    monkeypatch.setattr(autotuner, "winner", lambda times: verdict if "eager" in times else winner(times))
    script = Script(seed)
    print(f"# AGSPEED_TEST_SEEDS={seed}: backend {script.backend}, {script.dtype}\n{script.source}")
    return script


@pytest.mark.filterwarnings("ignore")
def test_a_random_script_runs_as_in_eager(seed, monkeypatch):
    script = script_of(seed, monkeypatch)
    assert_runs_as_in_eager(script.source, script.backend, script.dtype)


@pytest.fixture
def build_ends_late(monkeypatch, tmp_path):
    """Returns a function of how often the compilers are found busy. Each graph asks in each forward pass."""
    monkeypatch.setattr(Options, "builds_in_background", True)  # with any back end, so that kernels run
    monkeypatch.setattr(background, "has_time", lambda _: True)
    monkeypatch.setattr(background, "puts_off_tracing", lambda _: True)
    monkeypatch.setattr(background, "_key", lambda _: str(tmp_path))
    monkeypatch.setattr(Autotuner, "has_chosen", lambda *_: False)
    monkeypatch.setattr(background, "SECONDS_A_CALL", math.inf)

    def after(times):
        answers = iter([True] * times)
        monkeypatch.setattr(background, "compilers_are_busy", lambda *_: next(answers, False))

    return after


@pytest.mark.filterwarnings("ignore")
def test_a_random_script_runs_as_in_eager_whenever_its_build_ends(seed, build_ends_late, monkeypatch):
    script = script_of(seed, monkeypatch)
    build_ends_late(script.random.randrange(7))
    report = assert_runs_as_in_eager(script.source, script.backend, script.dtype)
    assert Reason.BUILDING in {found["reason"] for found in report["routes"]}
    assert report["kernels"] or script.backend == "auto" or seed not in SEEDS_FOR_THE_BACKGROUND


def test_the_usual_seeds_cover_every_habit_and_route():
    scripts = [*map(Script, USUAL_SEEDS)]
    assert {habit for script in scripts for habit in script.habits} == set().union(*HABITS.values())
    assert len({(script.route, script.backend) for script in scripts}) == 2 * len(ROUTES)
    # A fault of one kind is then found whether or not the others have one.
    assert {"draws", "activations", "steps"} <= {
        script.kinds[0] for script in scripts if not script.kinds[1:]
    }
