"""Runs a training step eagerly and optimized, and compares all that a user can look at after each call.

A *job* is a function that sets up a model and returns its `locals()`, among them `step`.
"""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_flatten_with_path

import agspeed_oss
from agspeed_oss._frontend.optimize import session_of
from agspeed_oss._support.routes import Route


def network(*middle):
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def labelled(_number, rows=6):
    return torch.randn(rows, 5), torch.randint(3, (rows,))


def visible(value):
    if isinstance(value, nn.Module):
        gradients = {name: parameter.grad for name, parameter in value.named_parameters()}
        counters = {name: each for name, each in vars(value).items() if type(each) in (int, float)}
        return dict(value.state_dict()), gradients, counters
    if isinstance(value, nn.Parameter):
        return value.detach(), value.grad
    if hasattr(value, "state_dict") and not isinstance(value, type):
        return value.state_dict()
    return value if isinstance(value, list | dict | int | float | torch.Tensor) else None


class Run:
    def __init__(self, job, **options):
        torch.manual_seed(0)
        self.names = job()
        self.step = agspeed_oss.optimize(self.names["step"], **options) if options else self.names["step"]
        self._record = session_of(self.step).record if options else None
        self._graphs = {}  # the record forgets them when a step is taken apart

    def __call__(self, number):
        torch.manual_seed(number)
        try:
            result = self.step(*self.names.get("batch", labelled)(number))
        except (IndexError, ValueError) as error:
            result = type(error).__name__, str(error)
        self._graphs_so_far()
        self.names.get("between", lambda _: None)(number)
        state = {name: visible(value) for name, value in self.names.items()}
        return dict(tree_flatten_with_path((result, state))[0])

    @property
    def report(self):
        return agspeed_oss.report(self.step).to_dict()

    @property
    def compiled_calls(self):
        return sum(graph.count(Route.COMPILED, Route.NATIVE) for graph in self._graphs_so_far())

    def _graphs_so_far(self):
        self._graphs |= {id(graph): graph for graph in (self._record.graphs if self._record else ())}
        return self._graphs.values()

    @property
    def programs(self):
        return [program.direction for program in session_of(self.step).record.programs_in_use]


def assert_same(ours, eager, tolerance):
    assert ours.keys() == eager.keys()
    for path, expected in eager.items():
        found = ours[path]
        assert type(found) is type(expected), path
        if torch.is_tensor(expected):
            assert (found.requires_grad, found.stride()) == (expected.requires_grad, expected.stride()), path
            scale = (
                expected.detach().double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
            )
            atol = tolerance * max(scale, 1e-3) * expected.is_floating_point()
            torch.testing.assert_close(
                found, expected, rtol=0, atol=atol, equal_nan=True, msg=f"{path}".__add__
            )
        else:
            assert found == expected, path


def train(job, calls=9, tolerance=1e-9, backend="cpp"):
    """Returns the optimized run."""
    ours, eager = Run(job, backend=backend, strict=True), Run(job)
    for number in range(calls):
        assert_same(ours(number), eager(number), tolerance)
    return ours


def train_as_one_program(job, calls=9, eager_calls=2, programs=1, **how):
    """The first calls set up the optimizer, and show that a specialization comes up twice."""
    ours = train(job, calls, **how)
    assert not (findings := ours.report["graph_breaks"] + ours.report["fallbacks"]), findings
    assert ours.programs == ["step"] * programs, ours.programs
    assert ours.compiled_calls >= calls - eager_calls, ours.compiled_calls
    return ours


def frozen(module):
    return copy.deepcopy(module).requires_grad_(False)
