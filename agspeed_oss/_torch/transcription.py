"""Teaches Dynamo to write down backward, clipping and the optimizer as single nodes, where it would break.

Dynamo then sees to the user's Python: its guards, and its side effects. It never learns what these nodes do
to gradients and optimizers, so it must not look at those by itself. Where it does, or where a graph would be
needed by a later backward pass, the frame is traced again in the stock way.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.fx import GraphModule, Node
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import optimizers, translator
from .graphs import example_size_of
from .node_watch import break_graph
from .state import is_plain_example
from .training_calls import ObjectCall, gradient_of, history_of, saves_tensors, set_gradient, set_option

# Beyond this, overhead is no part of a step, and memory is: forward and backward are better partitioned.
LARGEST_BYTES = 64 << 20  # of all that forward computes, or of an optimizer's parameters

_METHODS = {Optimizer: ("zero_grad", "step"), GradScaler: ("scale", "unscale_", "step", "update")}
_BEFORE_BACKWARD = ("zero_grad", "scale")


class Reach(IntEnum):
    """What is written down."""

    NOTHING, UPDATES, EVERYTHING = range(3)


class NotWhole(Exception):
    pass


@dataclass
class _Notes:
    """Of one attempt at a frame."""

    output: Any
    is_open: bool = False
    has_gradient: dict[int, bool] = field(default_factory=dict)  # by `_identity`, where a node has decided it
    spent: set[Any] = field(default_factory=set)  # nodes of autograd's graph that backward has freed
    stepped: list[Optimizer] = field(default_factory=list)
    postponed: list[Any] = field(default_factory=list)  # schedulers and lists, called once the graph has run
    looked_into: list[Any] = field(default_factory=list)  # schedulers
    weighed: Node | None = None
    bytes: int = 0


class Transcriber:
    def __init__(self) -> None:
        self.reach = Reach.NOTHING
        self.has_met_a_step = False
        self._notes: _Notes | None = None
        self._postpones = self._declined = False

    def convert(self, convert_frame: Callable[[], Any]) -> Any:
        """With as much written down as turns out sound."""
        for postpones in (True, False):
            if self.reach is Reach.NOTHING or translator.STEPS.obstacle:
                break
            self._postpones, self._declined = postpones, False
            try:
                with translator.listened_to_by(self):
                    converted = convert_frame()
                    if not self._declined:
                        return converted
            except Exception:
                if not self._declined:
                    raise
            finally:
                notes, self._notes = self._notes, None
            if not (notes and notes.postponed):
                break
        return convert_frame()

    def review(self, module: GraphModule) -> None:
        """Call this on each finished graph."""
        if not (notes := self._notes) or not notes.is_open:
            return
        effects = notes.output.side_effects
        hidden = [
            part for optimizer in notes.stepped for part in (optimizer.state, *optimizer.state.values())
        ]
        for owner in notes.postponed:
            hidden += [owner] if isinstance(owner, list) else owner.optimizer.param_groups
        schedulers = [owner for owner in notes.postponed if not isinstance(owner, list)]
        results = map(_example, module.graph.output_node().all_input_nodes)
        if (
            any(id(part) in effects.id_to_variable for part in hidden)
            or any(scheduler in notes.looked_into for scheduler in schedulers)
            or (_changes_something(effects) and not all(map(optimizers.leaves_user_code_alone, schedulers)))
            or any(
                notes.spent.isdisjoint(history_of([t])) for t in results if getattr(t, "requires_grad", False)
            )
        ):
            self._decline()
        self.has_met_a_step = True

    @property
    def is_writing(self) -> bool:
        return bool(self._notes and self._notes.is_open)

    def _decline(self) -> NoReturn:
        self._declined = True
        raise NotWhole

    def _notes_for(self, tx: Any) -> _Notes:
        if self._notes is None or self._notes.output is not tx.output:
            self._notes = _Notes(tx.output)
        return self._notes

    # What Dynamo asks. None leaves the answer to Dynamo.

    def attribute(self, tx: Any, variable: Any, name: str, stock: Callable[[], Any]) -> Any:
        from torch._dynamo import variables

        notes = self._notes_for(tx)
        if name == "append" and notes.is_open and self._postpones and _is_unread_list(variable):
            return self._postponed(tx, variable, variable.peek_value(), name)
        variable = variable.realize()
        if name == "grad" and type(variable) is variables.TensorVariable:
            return self._gradient(tx, variable, stock)
        owner = vars(variable).get("value") if variable.source else None
        if isinstance(owner, LRScheduler):
            is_stock = "step" not in vars(owner) and owner.step.__module__ == LRScheduler.__module__
            if name == "step" and is_stock and notes.is_open and self._postpones:
                return self._postponed(tx, variable, owner, name)
            notes.looked_into.append(owner)
        elif any(isinstance(owner, kind) and name in names for kind, names in _METHODS.items()):
            if optimizers.is_stock(owner):
                return _method(variable, name, "ID_MATCH", partial(self._call_method, tx, owner, name))
        elif isinstance(owner, GradScaler) and notes.is_open:
            self._decline()
        return None

    def function(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._weigh(tx)
        for known, write in (
            (torch.autograd.backward, self._differentiate),
            (torch.autograd.grad, self._differentiate),
            (clip_grad_norm_, self._clip),
            (clip_grad_value_, self._clip),
        ):
            if function is known:
                return write(tx, known, inspect.signature(known).bind(*args, **kwargs).arguments)
        return None

    def backward(self, tx: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(Tensor.backward).bind(loss, *args, **kwargs).arguments
        renamed = {"self": "tensors", "gradient": "grad_tensors"}
        arguments = {renamed.get(name, name): value for name, value in given.items()}
        return self._differentiate(tx, torch.autograd.backward, arguments)

    def note_other_read(self, tx: Any, tensor: Any) -> None:
        """`getattr(p, "grad")`, say."""
        if _identity(tensor.as_proxy().node) in self._notes_for(tx).has_gradient:
            self._decline()

    # Writing down

    def _weigh(self, tx: Any) -> None:
        notes = self._notes_for(tx)
        if not notes.is_open:
            return
        for node in reversed(tx.output.graph.nodes):
            if node is notes.weighed:
                break
            if node.op != "placeholder" and isinstance(result := _example(node), Tensor):
                notes.bytes += 0 if result._is_view() else example_size_of(result.numel()) * result.itemsize
        notes.weighed = next(iter(reversed(tx.output.graph.nodes)), None)
        if notes.bytes > LARGEST_BYTES:
            self._too_large()

    def _too_large(self) -> NoReturn:
        self.reach = Reach.NOTHING
        self._decline()

    def _write(self, tx: Any, target: Any, args: Any = (), kwargs: Any = None, example: Any = None) -> Any:
        """The result is None, or like `example`, or with `...` whatever the fake tensors give."""
        from torch._dynamo.utils import proxy_args_kwargs
        from torch._dynamo.variables.builder import wrap_fx_proxy

        self._notes_for(tx).is_open = True
        self._write_assigned_gradients(tx)
        proxy = tx.output.create_proxy("call_function", target, *proxy_args_kwargs(args, kwargs or {}))
        if example is None:
            return _constant(None)
        return wrap_fx_proxy(tx, proxy, example_value=None if example is ... else example)

    def _write_assigned_gradients(self, tx: Any) -> None:
        """Dynamo would assign them only after the graph has run."""
        assigned = tx.output.side_effects.store_attr_mutations
        for tensor in [each for each in assigned if each.is_tensor() and "grad" in assigned[each]]:
            gradient = assigned[tensor].pop("grad")
            if not assigned[tensor]:
                del assigned[tensor]
            self._notes_for(tx).has_gradient[_identity(tensor.as_proxy().node)] = gradient.is_tensor()
            tx.output.create_proxy(
                "call_function", set_gradient, (tensor.as_proxy(), gradient.as_proxy()), {}
            )
            self._notes_for(tx).is_open = True

    def _gradient(self, tx: Any, tensor: Any, stock: Callable[[], Any]) -> Any:
        example = _example(tensor.as_proxy().node)
        if not (example.is_leaf and is_plain_example(example)):
            return None
        self._write_assigned_gradients(tx)
        has_one = self._notes_for(tx).has_gradient.get(_identity(tensor.as_proxy().node))
        if has_one is None:
            found = stock()  # which guards it
            if not found.is_tensor() or not is_plain_example(_example(found.as_proxy().node)):
                return found
        elif not has_one:
            return _constant(None)
        with tx.fake_mode:
            return self._write(tx, gradient_of, [tensor], example=torch.empty_like(example.detach()))

    def _differentiate(self, tx: Any, function: Any, given: dict[str, Any]) -> Any:
        if self.reach < Reach.EVERYTHING:
            return None
        self._write_assigned_gradients(tx)
        roots, wanted = (
            [*map(_example, _nodes_of(given.get(name)))]
            for name in ("outputs" if "outputs" in given else "tensors", "inputs")
        )
        inputs = tx.output.graph.find_nodes(op="placeholder")
        tensors = [example for node in tx.output.graph.nodes if isinstance(example := _example(node), Tensor)]
        reached = history_of(roots, stops=[t.grad_fn for t in wanted if function is torch.autograd.grad])
        is_again = _flag(given, "create_graph")
        operators = {node.target.name() for node in tx.output.graph.nodes if _is_higher_order(node)}
        if any(getattr(_example(node), "grad_fn", None) in reached for node in inputs):
            break_graph("Backward leads out of the graph, to what ran before a graph break")
        if operators - (set() if is_again else {"autograd_function_apply"}):
            break_graph(f"Backward leads through {min(operators)}")
        if not (roots and all(root.requires_grad for root in roots) and all(map(is_plain_example, tensors))):
            return None
        if function is torch.autograd.grad:
            result = self._write(tx, function, kwargs=given, example=...)
        elif is_again or not all(tensor.is_leaf for tensor in wanted):
            return None
        else:
            result = self._write(tx, function, kwargs=given)
            self._note_gradients(tx, reached, wanted)
        if not _flag(given, "retain_graph", default=is_again):
            self._notes_for(tx).spent.update(filter(saves_tensors, reached))
        self._weigh(tx)
        return result

    def _note_gradients(self, tx: Any, reached: set[Any], wanted: list[Tensor]) -> None:
        leaves = {id(node.variable) for node in reached if hasattr(node, "variable")}
        leaves &= {*map(id, wanted)} or leaves
        nodes = (node for node in tx.output.graph.nodes if id(_example(node)) in leaves)
        self._notes_for(tx).has_gradient |= dict.fromkeys(map(_identity, nodes), True)

    def _clip(self, tx: Any, function: Any, given: dict[str, Any]) -> Any:
        from torch._dynamo.variables import VariableTracker

        if _flag(given, "error_if_nonfinite"):
            return None
        if not given["parameters"].is_tensor():
            given["parameters"] = VariableTracker.build(tx, list).call_function(tx, [given["parameters"]], {})
        examples = [*map(_example, _nodes_of(given["parameters"]))]
        if len({(example.dtype, example.device) for example in examples}) != 1:
            break_graph("The gradients that are clipped differ in their type or their device")
        with tx.fake_mode:
            norm = examples[0].new_empty(()) if function is clip_grad_norm_ else None
        return self._write(tx, function, kwargs=given, example=norm)

    def _call_method(self, tx: Any, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        notes, objects = self._notes_for(tx), [owner]
        if name in _BEFORE_BACKWARD and self.reach < Reach.EVERYTHING and not notes.is_open:
            break_graph(f"{name}() runs eagerly, since forward and backward are separate graphs")
        if isinstance(owner, GradScaler) and name in ("unscale_", "step") and args:
            _guard(args[0].realize(), "ID_MATCH")
            objects, args = [owner, args[0].value], args[1:]
        is_plain = args[0].is_tensor() if name == "scale" and args else name == "zero_grad" or not args
        if not (is_plain and optimizers.is_stock(objects[-1]) and (name == "zero_grad" or not kwargs)):
            break_graph(f"{name}() has arguments that cannot be traced, such as a closure")
        if isinstance(optimizer := objects[-1], Optimizer):
            self._meet(tx, optimizer, name, [*args, *kwargs.values()])
        example = None
        if name == "scale":
            with tx.fake_mode:
                loss = _example(args[0].as_proxy().node)
                example = loss * loss.new_empty((), dtype=torch.float32 if owner.is_enabled() else loss.dtype)
        return self._write(tx, ObjectCall(name, *objects), args, kwargs, example)

    def _meet(self, tx: Any, optimizer: Optimizer, method: str, arguments: list[Any]) -> None:
        notes = self._notes_for(tx)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if sum(parameter.nbytes for parameter in parameters) > LARGEST_BYTES:
            self._too_large()
        if method == "zero_grad" and all(argument.as_python_constant() for argument in arguments):
            self._write_assigned_gradients(tx)
            notes.has_gradient |= dict.fromkeys(map(id, parameters), False)
        if method == "step":
            if any(getattr(owner, "optimizer", None) is optimizer for owner in notes.postponed):
                self._decline()
            notes.stepped.append(optimizer)
            self._write_assigned_options(tx, optimizer)

    def _write_assigned_options(self, tx: Any, optimizer: Optimizer) -> None:
        """As by `group["lr"] = rate`."""
        effects = tx.output.side_effects
        for number, group in enumerate(optimizer.param_groups):
            if id(group) in effects.id_to_variable and effects.is_modified(found := effects[group]):
                for name in group.keys() & {"params", *optimizer.defaults}:
                    value = found.call_method(tx, "__getitem__", [_constant(name)], {})
                    if not (value.source and value.source.name == f"{found.source.name}[{name!r}]"):
                        if name == "params":
                            self._decline()
                        self._write(
                            tx, ObjectCall(set_option, optimizer), [*map(_constant, (number, name)), value]
                        )

    def _postponed(self, tx: Any, variable: Any, owner: Any, name: str) -> Any:
        from torch._dynamo.variables.misc import DebuggingVariable

        def postpone(*args: Any, **kwargs: Any) -> Any:
            if kwargs or not all(arg.is_tensor() or arg.is_python_constant() for arg in _flat(args)):
                self._notes_for(tx).postponed.append(owner)
                self._decline()
            call = DebuggingVariable(getattr(owner, name), source=method.source)
            tx.output.root_tx.debug_locals.append((call, list(args)))
            self._notes_for(tx).postponed.append(owner)
            return _constant(None)

        method = _method(variable, name, "TYPE_MATCH" if isinstance(owner, list) else "ID_MATCH", postpone)
        return method


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _identity(node: Node) -> int:
    """Of the user's tensor if it is an input, since an optimizer knows its parameters by that."""
    return id(node.meta["grapharg"].example if "grapharg" in node.meta else _example(node))


def _is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _changes_something(effects: Any) -> bool:
    return any(
        variable.source and effects.is_modified(variable) for variable in effects.id_to_variable.values()
    )


# Dynamo's variables


def _constant(value: Any) -> Any:
    return torch._dynamo.variables.ConstantVariable.create(value)


def _flag(given: dict[str, Any], name: str, default: bool = False) -> bool:
    value = given[name].as_python_constant() if name in given else None
    return default if value is None else bool(value)


def _flat(variables: Any) -> list[Any]:
    sequences = torch._dynamo.variables.BaseListVariable
    return [
        leaf for v in variables for leaf in (_flat(v.items) if isinstance(v.realize(), sequences) else [v])
    ]


def _nodes_of(variable: Any) -> list[Node]:
    return [each.as_proxy().node for each in _flat([variable] if variable else []) if each.is_tensor()]


def _is_unread_list(variable: Any) -> bool:
    """Dynamo would guard its length, and so trace again after each `append`."""
    return not variable.is_realized() and type(variable.peek_value()) is list


def _guard(variable: Any, kind: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    install_guard(variable.source.make_guard(getattr(GuardBuilder, kind)))


def _method(owner: Any, name: str, guard: str, call: Callable[..., Any]) -> Any:
    _guard(owner, guard)
    source = torch._dynamo.source.AttrSource(owner.source, name)
    return torch._dynamo.variables.misc.LambdaVariable(call, source=source)
