"""Builds a step graph: Dynamo captures backward, clipping and the optimizer as nodes, and does not break.

Dynamo then sees to the user's Python: its guards, and its side effects. It never learns what these nodes do
to gradients and optimizers, and it makes Python's side effects only after the graph, too late for the nodes.
So a step may do just this to the objects that the nodes use:

- read and assign a leaf's `.grad`, which become nodes too;
- read a group's options, and assign those that hold numbers;
- step a scheduler and append to a list, which wait until the graph has run, if nothing can tell.

Where it does more, or where a later backward pass could use its graph, the frame is traced in the stock way.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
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

from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._torch.compat.graphs import example_size_of
from agspeed_oss._torch.compat.state import is_plain_example, is_plain_tensor
from agspeed_oss._torch.dynamo import translator
from agspeed_oss._torch.dynamo.eager_frames import HANDED_BACK, EagerFrames, changes_something
from agspeed_oss._torch.dynamo.node_watch import break_graph

from . import optimizers
from .training_calls import (
    ObjectCall,
    are_spent,
    confirm_gradient,
    freed_by_backward,
    gradient_of,
    history_of,
    is_a_step,
    set_gradient,
    set_option,
)

# Beyond this, overhead is no part of a step, and memory is: forward and backward are better partitioned.
LARGEST_BYTES = 64 << 20  # of all that forward computes, or of an optimizer's parameters
LARGEST_SHARE = 1 / 32  # of a GPU's memory, which it passes over in about the time of a step's Python

_METHODS = {Optimizer: ("zero_grad", "step"), GradScaler: ("scale", "unscale_", "step", "update")}
_BEFORE_BACKWARD = ("zero_grad", "scale")


class CaptureLevel(IntEnum):
    """How much of a training step is captured as nodes."""

    NOTHING, UPDATES, EVERYTHING = range(3)


class NotWhole(Exception):
    pass


@dataclass
class _Notes:
    """What one attempt to trace a frame has seen so far."""

    output: Any
    is_open: bool = False
    is_reviewed: bool = False
    # Where a node has decided a leaf's gradient, by `_identity`: its variable, or None while it is unread.
    gradients: dict[int, Any] = field(default_factory=dict)
    spent: set[Any] = field(default_factory=set)  # nodes of autograd's graph that backward has freed
    reads_a_gradient: bool = False  # for `_gradient`, at this moment
    assigned: set[tuple[int, str]] = field(default_factory=set)  # options, by their group's id and their name
    containers: list[Any] = field(default_factory=list)  # that the nodes read
    stepped: list[Optimizer] = field(default_factory=list)
    postponed: list[Any] = field(default_factory=list)  # schedulers and lists, called once the graph has run
    looked_into: list[Any] = field(default_factory=list)  # schedulers
    last_counted: Node | None = None
    size: float = 0  # of what forward has computed, as a share of the limit


class StepGraphBuilder:
    def __init__(self) -> None:
        self.level = CaptureLevel.NOTHING
        self.has_met_a_step = False
        self.is_a_step = is_a_step
        self.eager_frames = EagerFrames(self.is_a_step)
        self._notes: _Notes | None = None
        self._postpones = self._declined = False

    def convert(self, convert_frame: Callable[[], Any]) -> Any:
        with HANDED_BACK.applied(self.eager_frames):
            return self._convert(convert_frame)

    def _convert(self, convert_frame: Callable[[], Any]) -> Any:
        """Converts the frame, and captures as much of a step as turns out sound."""
        for postpones in (True, False):
            if self.level is CaptureLevel.NOTHING or translator.STEPS.obstacle:
                break
            self._postpones, self._declined = postpones, False
            try:
                with translator.listened_to_by(self):
                    converted = convert_frame()
                    has_unreviewed_calls = (
                        self._notes and self._notes.postponed and not self._notes.is_reviewed
                    )
                    if not (self._declined or has_unreviewed_calls):  # a frame without a graph gets no review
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
        """Declines a finished graph that is not sound as a step. Call it on each one."""
        if not (notes := self._notes):
            return
        notes.is_reviewed = True
        if not all(_can_wait(owner, notes) for owner in notes.postponed):
            self._decline()
        if not notes.is_open:
            return
        effects = notes.output.side_effects
        results = map(_example, module.graph.output_node().all_input_nodes)
        if any(
            part in effects for optimizer in notes.stepped for part in optimizers.state_of(optimizer)
        ) or not are_spent([t for t in results if getattr(t, "requires_grad", False)], notes.spent):
            self._decline()
        module.meta["schedule_ends"] = optimizers.end_check(notes.postponed)
        self.has_met_a_step = True

    @property
    def is_capturing(self) -> bool:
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
        if name == "append" and self._postpones and _is_unread_list(variable):
            return self._postponed(tx, variable, variable.peek_value(), name)
        variable = variable.realize()
        if name in ("grad", "_grad") and type(variable) is variables.TensorVariable:
            return self._gradient(tx, variable, stock)
        owner = _object_of(variable)
        if isinstance(owner, LRScheduler):
            is_stock = "step" not in vars(owner) and owner.step.__module__ == LRScheduler.__module__
            if name == "step" and is_stock and notes.is_open and self._postpones and not _has_handler(tx):
                return self._postponed(tx, variable, owner, name)
        is_captured = any(isinstance(owner, kind) and name in names for kind, names in _METHODS.items())
        if is_captured and optimizers.is_stock(owner):
            return _method(variable, name, "ID_MATCH", partial(self._call_method, tx, owner, name))
        return self._note_look_into(tx, owner)

    def function(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._count_bytes(tx)
        if args and any(function is look for look in (getattr, hasattr, vars)):
            self._note_look_into(tx, _object_of(args[0]))
        for known, emit in (
            (torch.autograd.backward, self._differentiate),
            (torch.autograd.grad, self._differentiate),
            (clip_grad_norm_, self._clip),
            (clip_grad_value_, self._clip),
        ):
            if function is known:
                return emit(tx, known, inspect.signature(known).bind(*args, **kwargs).arguments)
        return None

    def backward(self, tx: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(Tensor.backward).bind(loss, *args, **kwargs).arguments
        renamed = {"self": "tensors", "gradient": "grad_tensors"}
        arguments = {renamed.get(name, name): value for name, value in given.items()}
        return self._differentiate(tx, torch.autograd.backward, arguments)

    def note_other_read(self, tx: Any, tensor: Any) -> None:
        """Declines a step that reads a gradient indirectly, as by `getattr(p, "grad")`."""
        if (notes := self._notes_for(tx)).is_open and not notes.reads_a_gradient:
            self._decline()

    def _note_look_into(self, tx: Any, owner: Any) -> None:
        notes = self._notes_for(tx)
        if isinstance(owner, LRScheduler):
            notes.looked_into.append(owner)
        elif isinstance(owner, GradScaler) and notes.is_open:
            self._decline()

    # Emitting nodes

    def _count_bytes(self, tx: Any) -> None:
        notes = self._notes_for(tx)
        if not notes.is_open:
            return
        for node in reversed(tx.output.graph.nodes):
            if node is notes.last_counted:
                break
            if node.op != "placeholder" and isinstance(result := _example(node), Tensor):
                notes.size += 0 if result._is_view() else _share_of_the_limit(result)
        notes.last_counted = next(iter(reversed(tx.output.graph.nodes)), None)
        if notes.size > 1:
            self._too_large()

    def _too_large(self) -> NoReturn:
        self.level = CaptureLevel.NOTHING
        self._decline()

    def _emit(self, tx: Any, target: Any, args: Any = (), kwargs: Any = None, example: Any = None) -> Any:
        """Adds a node. Its result is None, or like `example`, or with `...` what the fake tensors give."""
        from torch._dynamo.utils import proxy_args_kwargs
        from torch._dynamo.variables.builder import wrap_fx_proxy

        self._notes_for(tx).is_open = True
        self._emit_assigned_gradients(tx)
        proxy = tx.output.create_proxy("call_function", target, *proxy_args_kwargs(args, kwargs or {}))
        if example is None:
            return _constant(None)
        return wrap_fx_proxy(tx, proxy, example_value=None if example is ... else example)

    def _emit_assigned_gradients(self, tx: Any) -> None:
        """Makes nodes of assignments to `.grad`, which Dynamo would do only after the graph has run."""
        assigned = tx.output.side_effects.store_attr_mutations
        for tensor in [each for each in assigned if each.is_tensor() and "grad" in assigned[each]]:
            gradient = assigned[tensor].pop("grad")
            if not assigned[tensor]:
                del assigned[tensor]
            self._notes_for(tx).gradients[_identity(tensor.as_proxy().node)] = gradient
            proxies = tensor.as_proxy(), gradient.as_proxy()
            tx.output.create_proxy("call_function", set_gradient, proxies, {})
            self._notes_for(tx).is_open = True

    def _gradient(self, tx: Any, tensor: Any, stock: Callable[[], Any]) -> Any:
        example = _example(tensor.as_proxy().node)
        if not (example.is_leaf and is_plain_example(example)):
            return None
        self._emit_assigned_gradients(tx)
        notes, leaf = self._notes_for(tx), _identity(tensor.as_proxy().node)
        if leaf not in notes.gradients:
            notes.reads_a_gradient = True
            try:
                found = stock()  # which guards it
            finally:
                notes.reads_a_gradient = False
            is_plain = found.is_tensor() and is_plain_example(_example(found.as_proxy().node))
            if not (notes.is_open or is_plain):
                return found
            notes.gradients[leaf] = None if found.is_tensor() else found
        if notes.gradients[leaf] is not None:
            self._emit(tx, confirm_gradient, [tensor, notes.gradients[leaf]])
        else:
            with tx.fake_mode:
                like = torch.empty_like(example.detach())
                notes.gradients[leaf] = self._emit(tx, gradient_of, [tensor], example=like)
        return notes.gradients[leaf]

    def _differentiate(self, tx: Any, function: Any, given: dict[str, Any]) -> Any:
        if self.level < CaptureLevel.EVERYTHING:
            return None
        if tx.output.side_effects.tensor_hooks:  # Dynamo would register them after backward has run
            self._decline()
        self._emit_assigned_gradients(tx)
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
        # Dynamo cannot differentiate its example of a custom function, so only a real pass may meet one.
        needs_no_example = function is torch.autograd.backward and not is_again
        if operators - ({"autograd_function_apply"} if needs_no_example else set()):
            break_graph(f"Backward leads through {min(operators)}")
        if not (roots and all(root.requires_grad for root in roots) and all(map(is_plain_example, tensors))):
            return None
        if function is torch.autograd.grad:
            result = self._emit(tx, function, kwargs=given, example=...)
        elif is_again or not all(tensor.is_leaf for tensor in wanted):
            return None
        else:
            result = self._emit(tx, function, kwargs=given)
            self._note_gradients(tx, reached, wanted)
        if not _flag(given, "retain_graph", default=is_again):
            self._notes_for(tx).spent |= freed_by_backward(reached, wanted)
        self._count_bytes(tx)
        return result

    def _note_gradients(self, tx: Any, reached: set[Any], wanted: list[Tensor]) -> None:
        leaves = {id(node.variable) for node in reached if hasattr(node, "variable")}
        leaves &= {*map(id, wanted)} or leaves
        nodes = (node for node in tx.output.graph.nodes if id(_example(node)) in leaves)
        gradients = self._notes_for(tx).gradients
        for leaf in map(_identity, nodes):
            if not (leaf in gradients and gradients[leaf] is not None and gradients[leaf].is_tensor()):
                gradients[leaf] = None  # otherwise backward adds to it in place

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
        return self._emit(tx, function, kwargs=given, example=norm)

    def _call_method(self, tx: Any, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        notes, objects = self._notes_for(tx), [owner]
        if name in _BEFORE_BACKWARD and self.level < CaptureLevel.EVERYTHING and not notes.is_open:
            break_graph(f"{name}() runs eagerly, since forward and backward are separate graphs")
        if isinstance(owner, GradScaler) and name in ("unscale_", "step") and args:
            _guard(args[0].realize(), "ID_MATCH")
            objects, args = [owner, args[0].value], args[1:]
        is_plain = args[0].is_tensor() if name == "scale" and args else name == "zero_grad" or not args
        if not (is_plain and optimizers.is_stock(objects[-1]) and (name == "zero_grad" or not kwargs)):
            break_graph(f"{name}() has arguments that cannot be traced, such as a closure")
        containers = [container for each in objects for container in optimizers.containers_of(each)]
        notes.containers += containers
        if _are_modified(containers, tx.output.side_effects):
            self._decline()
        if isinstance(optimizer := objects[-1], Optimizer):
            self._note_optimizer_call(tx, optimizer, name, [*args, *kwargs.values()])
        example = None
        if name == "scale":
            with tx.fake_mode:
                loss = _example(args[0].as_proxy().node)
                example = loss * loss.new_empty((), dtype=torch.float32 if owner.is_enabled() else loss.dtype)
        return self._emit(tx, ObjectCall(name, *objects), args, kwargs, example)

    def _note_optimizer_call(self, tx: Any, optimizer: Optimizer, method: str, arguments: list[Any]) -> None:
        notes = self._notes_for(tx)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if sum(map(_share_of_the_limit, parameters)) > 1:
            self._too_large()
        if method == "zero_grad" and all(argument.as_python_constant() for argument in arguments):
            self._emit_assigned_gradients(tx)
            notes.gradients |= dict.fromkeys(map(id, parameters), _constant(None))
        if method == "step":
            if any(getattr(owner, "optimizer", None) is optimizer for owner in notes.postponed):
                self._decline()
            notes.stepped.append(optimizer)
        self._emit_assigned_options(tx, optimizer, optimizer.defaults if method == "step" else ())

    def _emit_assigned_options(self, tx: Any, optimizer: Optimizer, names: Iterable[str]) -> None:
        """Makes nodes of assignments such as `group["lr"] = rate`."""
        assigned = self._notes_for(tx).assigned
        for n, group in enumerate(optimizer.param_groups):
            if not _are_modified([group], tx.output.side_effects):
                continue
            found = tx.output.side_effects[group]
            # If the step holds the group itself, no guard says that it is still the optimizer's.
            if not found.source.name.endswith(f".param_groups[{n}]"):
                self._decline()
            for name in filter(group.__contains__, ("params", *names)):
                value = found.call_method(tx, "__getitem__", [_constant(name)], {})
                if not (value.source and value.source.name == f"{found.source.name}[{name!r}]"):
                    assigned.add((id(group), name))
                if (id(group), name) in assigned:  # even if it has got its first value back
                    if name in optimizers.STRUCTURE:
                        self._decline()
                    self._emit(tx, ObjectCall(set_option, optimizer), [_constant(n), _constant(name), value])

    def _postponed(self, tx: Any, variable: Any, owner: Any, name: str) -> Any:
        from torch._dynamo.variables.misc import DebuggingVariable

        def postpone(*args: Any, **kwargs: Any) -> Any:
            self._notes_for(tx).postponed.append(owner)
            if kwargs or not all(arg.is_tensor() or arg.is_python_constant() for arg in _flat(args)):
                self._decline()
            if not isinstance(owner, list):  # which keeps a reference, where a scheduler reads the value
                args = tuple(arg.call_method(tx, "clone", [], {}) if arg.is_tensor() else arg for arg in args)
            call = DebuggingVariable(getattr(owner, name), source=method.source)
            tx.output.root_tx.debug_locals.append((call, list(args)))
            return _constant(None)

        method = _method(variable, name, "TYPE_MATCH" if isinstance(owner, list) else "ID_MATCH", postpone)
        return method


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _identity(node: Node) -> int:
    """Returns the id of the user's tensor for an input, since an optimizer knows its parameters by that."""
    return id(node.meta["grapharg"].example if "grapharg" in node.meta else _example(node))


def _is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _can_wait(owner: Any, notes: _Notes) -> bool:
    """Whether nothing can tell that the list or the scheduler is called only after the graph."""
    output, effects = notes.output, notes.output.side_effects
    if isinstance(owner, list):
        return owner not in effects and not any(owner is each for each in notes.containers)
    inputs = (argument.example for argument in output.graphargs)
    memory = {tensor.untyped_storage() for tensor in inputs if is_plain_tensor(tensor)}
    return not (
        any(part in effects for part in (owner.optimizer.param_groups, *owner.optimizer.param_groups))
        or any(tensor.untyped_storage() in memory for tensor in optimizers.tensors_of(owner))
        or any(other.optimizer is owner.optimizer for other in notes.looked_into)
        or _are_modified([owner], effects)
        or (changes_something(effects) and not optimizers.leaves_user_code_alone(owner))
    )


def _has_handler(tx: Any) -> bool:
    """Whether the instruction is inside a `try` or a `with`, in its own frame or in one that calls it."""
    is_inside = tx.block_stack or getattr(tx.current_instruction, "exn_tab_entry", None)
    return bool(is_inside) or (tx.parent is not None and _has_handler(tx.parent))


def _are_modified(values: Iterable[Any], effects: Any) -> bool:
    return any(value in effects and effects.is_modified(effects[value]) for value in values)


# Dynamo's variables


def _constant(value: Any) -> Any:
    return torch._dynamo.variables.ConstantVariable.create(value)


def _object_of(variable: Any) -> Any:
    """Returns the user's object, if the variable stands for one that was there before the call."""
    variable = variable.realize()
    return vars(variable).get("value") if variable.source else None


def _flag(given: dict[str, Any], name: str, default: bool = False) -> bool:
    value = given[name].as_python_constant() if name in given else None
    return default if value is None else bool(value)


def _flat(variables: Any) -> list[Any]:
    sequences = torch._dynamo.variables.BaseListVariable
    return [x for v in variables for x in (_flat(v.items) if isinstance(v.realize(), sequences) else [v])]


def _nodes_of(variable: Any) -> list[Node]:
    return [each.as_proxy().node for each in _flat([variable] if variable else []) if each.is_tensor()]


def _is_unread_list(variable: Any) -> bool:
    """Whether it is a list that Dynamo has not guarded. A guard on its length fails after `append`."""
    return not variable.is_realized() and type(variable.peek_value()) is list


def _guard(variable: Any, kind: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    install_guard(variable.source.make_guard(getattr(GuardBuilder, kind)))


def _method(owner: Any, name: str, guard: str, call: Callable[..., Any]) -> Any:
    _guard(owner, guard)
    source = torch._dynamo.source.AttrSource(owner.source, name)
    return torch._dynamo.variables.misc.LambdaVariable(call, source=source)


def _share_of_the_limit(tensor: Tensor) -> float:
    target = TARGETS.get(tensor.device.type)
    limit = max(LARGEST_BYTES, LARGEST_SHARE * target.own_memory(tensor.device) if target else 0)
    return example_size_of(tensor.numel()) * tensor.itemsize / limit
