"""The step graph: Dynamo's graph of a training step, split into arithmetic for Python and ops to trace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.types import py_sym_types

from agspeed_oss._passes import order
from agspeed_oss._torch.dynamo.dynamic_floats import float_carriers, is_torchs_own
from agspeed_oss._trace.tracing import copy_of

from . import numbers
from .capture.training_calls import ObjectCall, has_derivatives, keeps_history, set_option


class StepGraph:
    """Counters, schedules and sizes are worked out in Python for each call. The rest is traced.

    Such a number is *passed* to the program if we model each of its uses. Otherwise it is *fixed* in it.
    """

    def __init__(self, module: GraphModule) -> None:
        self.as_captured, self._module = module, copy_of(module)
        graph = self._module.graph
        self.last_options: dict[int, Any] = {}  # what `Arguments` has read of each group, by its id
        self.has_derivatives = has_derivatives(graph)
        self.gradient_rules = order.before_autograd(self._module, any(map(keeps_history, graph.nodes)))

        inputs = graph.find_nodes(op="placeholder")
        self._in_python = _on_numbers_alone(graph)
        self._tensors = [node for node in inputs if node not in self._in_python]
        self.are_leaves = [_example(node).is_leaf for node in self._tensors]

        outputs: Any = graph.output_node().args[0]
        sizes = {s for node in self._tensors for size in _example(node).shape for s in _symbols(size)}
        in_python = self._in_python
        uses = {n: [u for u in n.users if u not in in_python and u.op != "output"] for n in in_python}
        self._passed = [
            number
            for number, users in uses.items()
            if users
            and not _decides_the_trace(_example(number), sizes)
            and all(_takes_a_tensor_for(number, user) for user in users)
        ]
        self._fixed = [number for number, users in uses.items() if users and number not in self._passed]
        for user in (user for number in self._passed for user in uses[number]):
            user.target = numbers.FILLS.get(numbers.bare_name(user.target), user.target)  # for Dynamo's own
        self.counted_outputs = [n for n, node in enumerate(outputs) if node in self._in_python]
        self.spent_outputs = [n for n, node in enumerate(outputs) if _is_differentiable(node)]
        wanted = self._tensors, self._fixed, self._passed, [outputs[n] for n in self.counted_outputs]
        self.count = _function_of(graph, self._in_python, wanted)

        calls = [node.target for node in graph.nodes if isinstance(node.target, ObjectCall)]
        self.stepped = {id(call.objects[-1]) for call in calls if call.action == "step"}
        objects = {id(each): each for call in calls for each in call.objects}
        self.references = [(weakref.ref(each), key in self.stepped) for key, each in objects.items()]

    @property
    def objects(self) -> list[Any]:
        """The optimizers and scalers that the step calls."""
        return [reference() for reference, _ in self.references]

    def interpret(
        self,
        tensors: Sequence[Tensor],
        fixed: Sequence[Any],
        passed: Sequence[Any],
        copy_for: Callable[[Any], Any],
        rewritten: bool,
    ) -> list[Any]:
        """Runs the graph on other tensors, optimizers and scalers. `count` gives `fixed` and `passed`."""
        module = self._module if rewritten else self.as_captured
        given = zip((*self._tensors, *self._fixed, *self._passed), (*tensors, *fixed, *passed), strict=True)
        known = {node.name: value for node, value in (dict.fromkeys(self._in_python) | dict(given)).items()}
        start = {node: known[node.name] for node in module.graph.nodes if node.name in known}
        return list(_StepInterpreter(module, copy_for).run(initial_env=start))


class _StepInterpreter(Interpreter):
    def __init__(self, module: GraphModule, copy_for: Callable[[Any], Any]) -> None:
        super().__init__(module)
        self._copy_for, self.extra_traceback = copy_for, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, ObjectCall):
            return target.on(*map(self._copy_for, target.objects), *args, **kwargs)
        return target(*args, **kwargs)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _is_differentiable(node: Any) -> bool:
    return getattr(_example(node), "requires_grad", False) and node.op != "placeholder"


def _symbols(number: Any) -> set[Any]:
    return number.node.expr.free_symbols if isinstance(number, py_sym_types) else set()


def _decides_the_trace(number: Any, sizes: set[Any]) -> bool:
    return isinstance(number, torch.SymBool) or _symbols(number) <= sizes


def _takes_a_tensor_for(number: Node, call: Node) -> bool:
    if isinstance(call.target, ObjectCall):
        return call.target.action is set_option
    operands = [*call.args, *call.kwargs.values()]
    if not (is_torchs_own(call) and any(operand is number for operand in operands)):
        return False
    name, result = numbers.bare_name(call.target), _example(call)
    is_float = any(isinstance(_example(operand), float | torch.SymFloat) for operand in operands)
    if not (tensors := [each for each in map(_example, operands) if isinstance(each, Tensor)]):
        return call.args == (number,) and numbers.fill_dtype(name, is_float, call.kwargs) is not None
    if not isinstance(result, Tensor) or numbers.operand_dtype(name, tensors, is_float, call.kwargs) is None:
        return False
    return tensors[0].itemsize != 2 or result.dtype == tensors[0].dtype  # autocast may widen it


def _on_numbers_alone(graph: Graph) -> dict[Node, None]:
    """Returns the nodes that compute on Python's numbers, and the tensors in which Dynamo passes floats."""
    found = dict.fromkeys(float_carriers(graph))
    for node in graph.nodes:
        is_number = isinstance(_example(node), (int, float, *py_sym_types))
        if is_number and all(source in found for source in node.all_input_nodes):
            found[node] = None
    return found


def _function_of(graph: Graph, nodes: dict[Node, None], wanted: Any) -> Callable[..., Any]:
    """Returns a function from all of the graph's inputs to the values of the `wanted` groups of nodes."""
    part, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        if node in nodes or node.op == "placeholder":
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(tuple(copies[node] for node in group) for group in wanted))
    return GraphModule({}, part).forward
