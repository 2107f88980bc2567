"""Traces the ATen ops of a run on fake tensors into a graph, through which `proof` follows an axis.

It traces above the decompositions of composite ops, which differ with strides and with sizes of 1. So a run
on a part of a tensor gives the same nodes as a run on the whole.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from agspeed_oss import _torch
from agspeed_oss._parallel import rng
from agspeed_oss._support.attributes import set_temporarily
from agspeed_oss._torch.compat import distributed as private
from agspeed_oss._torch.compat.distributed import DispatchMode, flatten, map_tensors, tensors_in
from agspeed_oss._torch.dynamo.utils import summary

from .members import Path, leaves_of, member

_LIBRARIES = (os.path.dirname(torch.__file__), __file__.rpartition(os.sep + "_parallel")[0])
_KEEP_THEIR_OPERAND = {"alias", "contiguous", "slice"}  # torch skips these where they would change nothing
_MOST_MADE_UP = 2000
RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}


@dataclass(eq=False)
class Value:
    """Stands for one tensor of the graph."""

    number: int  # the same in a run on the whole and in a run on a part
    shape: tuple[int, ...]
    dtype: torch.dtype
    storage: int
    source: Tensor | None = None  # a real tensor that the code found somewhere, or made from numbers
    is_outside: bool = False  # `source` existed before the run
    is_a_range: bool = False  # it holds 0, 1, 2 and so on


@dataclass(eq=False)
class Node:
    op: Any
    name: str  # without the underscore of an op that works in place
    arguments: dict[str, Any]  # by name, with the defaults, and with values in the place of tensors
    results: list[Value]
    written: list[Value] = field(default_factory=list)
    line: str = ""
    scope: tuple[str, ...] = ()  # the modules that were running, outermost first
    has_own_backward: bool = False  # it lies in a custom autograd function

    @property
    def operands(self) -> list[Value]:
        return values_in(self.arguments)

    @property
    def is_random(self) -> bool:
        return is_random(self.op, self.arguments)

    def __str__(self) -> str:
        return f"{self.name} at {self.line}"


def is_random(op: Any, arguments: dict[str, Any]) -> bool:
    switches = (arguments.get(name) for name in ("train", "training", "p", "dropout", "dropout_p"))
    is_off = any(isinstance(switch, int | float) and not switch for switch in switches)
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and not is_off


def values_in(nested: Any) -> list[Value]:
    return [leaf for leaf in flatten(nested)[0] if isinstance(leaf, Value)]


class Graph(DispatchMode):
    """Collects a run's nodes. It holds no fake tensor, so one that outlives the run was kept by the code."""

    def __init__(self, fake_mode: Any, is_known: Callable[[str], bool]) -> None:
        """A composite op is decomposed unless it `is_known` by name."""
        super().__init__()
        self.nodes: list[Node] = []
        self.data_dependent: list[Node] = []  # ops whose result depends on data, and so was made up
        self.before: dict[Path, Any] = {}  # the values and the plain leaves that the caller can reach
        self.after: dict[Path, Any] = {}
        self.kept: list[Value] = []  # values that the code stored elsewhere, as in a global list
        self.seen: list[tuple[str, tuple[str, ...], Value]] = []  # each hook's subject, scope and value
        self.arguments: Any = None
        self.failure: str | None = None
        self.output_positions: dict[Path, int] = {}  # among the leaves that `flatten` finds
        self.in_tuples: set[Path] = set()
        self.scope: list[str] = []
        self._fake_mode, self._is_known = fake_mode, is_known
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._untraced_copies: weakref.WeakSet[Any] = weakref.WeakSet()
        self._fakes: dict[Tensor, Tensor] = {}
        self._numbers = itertools.count()
        self._is_paused = False

    def trace(self, module: nn.Module, arguments: Any, call: Callable[[], Any]) -> Any:
        """Traces `call` until an error sets `failure`. Paths start at "module", "arguments" or "output"."""
        for name, each in [*module.named_modules()][1:]:
            each.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            each.register_forward_hook(self._leave)
        roots = {"module": module, "arguments": arguments}
        self.before = self._reached_from(roots)
        self.arguments = map_tensors(self.value_of, arguments)
        with quietly(), self._fake_mode, private.below_autograd(), _GradientHooks(self), self:
            generators = rng.python_state()
            try:
                output = call()
            except Exception as error:
                self.failure = f"the code raises {summary(error)}"
                return None
            if rng.python_state() != generators:
                self.failure = "the code draws from Python's or NumPy's generator"
        self.after = self._reached_from(roots := {**roots, "output": output})
        returned = [(n, self.value_of(x)) for n, x in enumerate(flatten(output)[0]) if isinstance(x, Tensor)]
        for path, leaf in self.after.items():
            if isinstance(leaf, Value) and isinstance(member(roots, path[:-1]), tuple):
                self.in_tuples.add(path)
            if path[0] == "output" and (found := next((each for each in returned if each[1] is leaf), None)):
                self.output_positions[path] = found[0]
                returned.remove(found)
        reached = {value.storage for value in values_in([*self.after.values()])}
        for generation in (None, 1, 2):  # a checkpoint leaves its inputs in a cycle
            if generation:
                gc.collect(generation)
            alive = (value for tensor, value in self._values.values() if tensor() is not None)
            self.kept = [value for value in alive if value.storage not in reached and value.source is None]
            if not self.kept:
                break
        return output

    def path_of(self, value: Value) -> Path:
        return next((path for path, leaf in self.before.items() if leaf is value), ())

    def note_seen(self, subject: str, nested: Any) -> None:
        self.seen += [(subject, tuple(self.scope), self.value_of(x)) for x in tensors_in(nested)]

    def declare(self, op: Any, x: Tensor, shape: Sequence[int], is_a_layer: bool = False) -> Tensor:
        """Adds a node of ours with a result of that shape: a collective, or a linear layer."""
        is_cast = is_a_layer and torch.is_autocast_enabled(x.device.type)
        with set_temporarily(self, "_is_paused", True):
            result = x.new_empty(shape, dtype=torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype)
        result.requires_grad_(torch.is_grad_enabled() and (is_a_layer or x.requires_grad))
        self._add(op, str(op), {"self": self.value_of(x)}, [self.value_of(result)], [])
        return result

    def value_of(self, x: Tensor) -> Value:
        x = self._fake(x)
        if (known := self._values.get(id(x))) is None or known[0]() is not x:
            storage = self._storages.setdefault(x.untyped_storage(), number := next(self._numbers))
            known = self._values[id(x)] = weakref.ref(x), Value(number, tuple(x.shape), x.dtype, storage)
        return known[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = private.name_of(func), kwargs or {}
        if self._is_paused or func.namespace == "prim":
            return func(*args, **kwargs)
        if name == "lift_fresh":  # fake tensors remember its numbers, which the code may ask for
            self.value_of(result := func(*args)).source = None if _torch.is_fake(args[0]) else args[0]
            return result
        args, kwargs = map_tensors(self._fake, (args, kwargs))
        if name == "view" and isinstance(args[1], torch.dtype):
            name = "view_as_another_type"
        if not self._is_known(name):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        arguments, written = private.bound_arguments(func, args, kwargs)
        if any(x.untyped_storage() in self._untraced_copies for x in written):
            raise NotImplementedError(f"{name} at {users_line()} writes to the result of contiguous()")
        arguments, written = map_tensors(self.value_of, (arguments, written))
        result, is_made_up = private.run_or_make_up(func, args, kwargs)
        if name in _KEEP_THEIR_OPERAND and result.shape == args[0].shape:
            self._values[id(result)] = weakref.ref(result), arguments["self"]
            if result.untyped_storage() is not args[0].untyped_storage():
                self._untraced_copies.add(result.untyped_storage())
            return result
        if name == "broadcast_tensors":  # it returns an operand that has the right shape already
            result = [x.view(x.shape) for x in result]
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in((args, kwargs))):
            for x in tensors_in(result):  # the code may ask, and custom functions do
                x.requires_grad_(x.is_floating_point() and not name.endswith(("detach", "_like")))
        results = [self.value_of(x) for x in tensors_in(result)]
        node = self._add(func, name, arguments, results, values_in(written))
        if is_made_up:
            self.data_dependent.append(node)
            require_an_end(len(self.data_dependent))
        if name == "arange":
            results[0].is_a_range = (arguments.get("start", 0), arguments.get("step", 1)) == (0, 1)
        elif name in RESHAPES:
            results[0].is_a_range = node.operands[0].is_a_range
        for target in node.written:
            for _, value in self._values.values():
                value.is_a_range &= value.storage != target.storage
        return result

    def _add(self, op: Any, name: str, arguments: Any, results: list[Value], written: list[Value]) -> Node:
        where = users_line(), tuple(self.scope), private.is_in_a_custom_function()
        self.nodes.append(node := Node(op, name, arguments, results, written, *where))
        return node

    def _fake(self, x: Tensor) -> Tensor:
        if _torch.is_fake(x):
            return x
        if x not in self._fakes:
            with set_temporarily(self, "_is_paused", True), self._fake_mode:
                self._fakes[x] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
            value = self.value_of(x)
            value.source, value.is_outside = x, True
        return self._fakes[x]

    def _reached_from(self, roots: dict[str, Any]) -> dict[Path, Any]:
        leaves = leaves_of(roots).items()
        return {path: self.value_of(leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves}

    def _enter(self, name: str, *_: Any) -> None:
        self.scope.append(name)

    def _leave(self, *_: Any) -> None:
        self.scope.pop()


class _GradientHooks(TorchFunctionMode):
    """A hook on a tensor's gradient is shown that tensor, as a hook on a module is shown its results."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            self._graph.note_seen(f"a gradient at {users_line()}", args[0])
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keeps a fake run from warning, filling autocast's cache or advancing Python's generators."""
    state, caches = rng.python_state(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with warnings.catch_warnings(), private.fake_errors_unlogged():
            warnings.simplefilter("ignore")
            yield
    finally:
        rng.set_python_state(state)
        torch.set_autocast_cache_enabled(caches)


def require_an_end(values_made_up: int) -> None:
    if values_made_up > _MOST_MADE_UP:
        raise RuntimeError("a loop depends on the values of a tensor")


def users_line() -> str:
    """Returns the innermost line that is running outside torch and this package."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def nodes_computing(graph: Graph, value: Value, before: Node | None = None) -> tuple[list[Node], list[Value]]:
    """Returns the nodes on which a value depends when a node reads it, and their inputs."""
    nodes, needed = list[Node](), {value.storage: value}
    for node in reversed(graph.nodes[: graph.nodes.index(before) if before else None]):
        if any(each.storage in needed for each in (*node.results, *node.written)):
            nodes.insert(0, node)
            needed |= {each.storage: each for each in node.operands}
    inputs, made = dict[Value, None](), set[Value]()
    for node in nodes:
        inputs |= dict.fromkeys(each for each in node.operands if each not in made)
        made.update(node.results)
    return nodes, [*inputs] if nodes else [value]


def evaluate(nodes: Sequence[Node], inputs: dict[Value, Tensor]) -> dict[Value, Tensor]:
    """Runs nodes on real tensors."""
    known = dict(inputs)
    for node in nodes:
        if node.name in RESHAPES:  # a `view` may have followed a `contiguous`, which is not traced
            known[node.results[0]] = known[node.operands[0]].reshape(node.results[0].shape)
            continue
        leaves, structure = flatten(node.arguments)
        leaves = [known[leaf] if isinstance(leaf, Value) else leaf for leaf in leaves]
        result = private.call_with_bound_arguments(node.op, private.unflatten(leaves, structure))
        known.update(zip(node.results, tensors_in(result), strict=True))
    return known
