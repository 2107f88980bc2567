"""Compares an optimized model with eager: every kernel by itself, and then the outputs and gradients."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from agspeed_oss import _extension, _torch
from agspeed_oss._compiler.ir.program import Launch, source_lines
from agspeed_oss._compiler.target import TARGETS, forked_rng
from agspeed_oss._frontend.optimize import session_of, trained_part
from agspeed_oss._frontend.session import Session
from agspeed_oss._runtime import Visit
from agspeed_oss._runtime.agreement import agree, largest_error
from agspeed_oss._runtime.autotune.first_run import fault_in
from agspeed_oss._support.errors import CompileError, MismatchError
from agspeed_oss._torch.compat.module_calls import modules_shown_to

ROUNDINGS = 64  # how far the weights are blurred in fp32 and fp64, in units of the last place

Results = dict[str, Tensor]


def verify(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, float]:
    """Run forward and backward on these arguments, optimized and eagerly, and compare.

    Parameters, gradients, buffers, arguments and generators are left as they were.

    Returns:
        For each output and gradient, its largest difference from eager's, as a share of its largest element.

    Raises:
        RuntimeError: If a difference is more than rounding explains. It names the kernel and the source line.
    """
    return _compare_with_eager(trained_part(model), session_of(model), args, kwargs)


def _compare_with_eager(
    model: Callable[..., Any], session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, float]:
    trial, faults = _Trial(model, args, kwargs), dict[str, str]()
    if not session.options.disabled:
        with contextlib.suppress(CompileError):  # the optimized run will report it
            _extension.load(session.cache)  # for `forked_rng`

    def check_kernel(visit: Visit) -> Any:
        if not isinstance(visit.instruction, Launch):
            return visit.run()
        if fault := fault_in(visit):
            lines = ", ".join(source_lines([visit.instruction])) or "an unknown line"
            faults.setdefault(visit.name, f"the kernel {visit.name} {fault}; it came from {lines}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(session.observed_by(check_kernel))
        stack.enter_context(forked_rng([]))  # each run starts from this copy, whatever other threads draw
        with session.all_eager():
            eager = trial.first_run()
        ours = trial.run()
        with session.all_eager():
            blurred = trial.run(blur=True)

    if not any(result.is_floating_point() for result in eager.values()):
        raise ValueError("there is nothing to verify: the model returned no floating-point tensor")
    errors = {name: largest_error(ours.get(name), eager.get(name)) for name in eager | ours}
    wrong = [
        f"{name} is off by {error:.2g}"
        for name, error in errors.items()
        if (name in ours) != (name in eager)
        or not agree(ours[name], eager[name], blurred.get(name), trial.rounding(eager[name]))
    ]
    if faults or wrong:
        causes = [*faults.values()] or [
            "every kernel agrees with ATen, so a rewrite or a routine is at fault"
        ]
        raise MismatchError("\n  ".join([f"{session.record.name} differs from eager:", *causes, *wrong[:8]]))
    return errors


class _Trial:
    """A forward and backward pass that leaves no trace, with the same upstream gradients every time."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._arguments = model, (args, kwargs)
        self.modules: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._names: dict[Tensor, str] = {}

    def first_run(self) -> Results:
        """It also finds the modules and optimizers that a function calls, in time to preserve them."""
        verifier = threading.get_ident()
        with contextlib.ExitStack() as stack:

            def adopt(module: Any) -> None:
                if isinstance(module, nn.Module) and not any(module in m.modules() for m in self.modules):
                    prefix = f"{type(module).__name__} {len(self.modules)}" * bool(self.modules)
                    self._names = {p: name for name, p in module.named_parameters(prefix)} | self._names
                    self.modules.append(module)
                    stack.enter_context(_preserved([module]))

            def adopt_optimizer(optimizer: Optimizer, *_: Any) -> None:
                if threading.get_ident() == verifier and optimizer not in self._optimizers:
                    self._optimizers.append(optimizer)
                    stack.enter_context(_preserved([], optimizers=[optimizer]))

            owner = getattr(getattr(self._model, "__wrapped__", None), "__self__", None)
            for candidate in (self._model, owner, *self._arguments[0], *self._arguments[1].values()):
                adopt(candidate)
            if not isinstance(self._model, nn.Module):
                stack.enter_context(modules_shown_to(adopt))
            stack.enter_context(register_optimizer_step_pre_hook(adopt_optimizer))
            return self.run()

    def run(self, blur: bool = False) -> Results:
        arguments = tree_map_only(Tensor, _fresh_copy, self._arguments)
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        # A function's tensors have not been found yet, but they are probably on the current device.
        current = (target.current_device() for target in TARGETS.values())
        found = (tensor.device for tensor in (*self._names, *inputs) if tensor.device.type in TARGETS)
        devices = list({*found, *filter(None, current)})
        with (
            forked_rng(devices),
            _same_python_rng(),
            _preserved(self.modules, self._names, self._optimizers),
            torch.enable_grad(),
        ):
            if blur:
                self._blur([*self._names, *inputs])
            returned = self._model(*arguments[0], **arguments[1])
            leaves = tree_flatten_with_path(returned)[0]
            outputs = {f"output{keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
            wanted = {
                f"gradient of input {n}": tensor for n, tensor in enumerate(inputs) if tensor.requires_grad
            }
            gradients = self._gradients(list(outputs.values()), wanted)
            return {name: output.detach().clone() for name, output in outputs.items()} | gradients

    def rounding(self, tensor: Tensor | None) -> float:
        if tensor is None or not tensor.is_floating_point():
            return 0.0
        device = tensor.device.type
        narrow = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
        return max(torch.finfo(d).eps * (ROUNDINGS if d.itemsize > 2 else 1) for d in (tensor.dtype, narrow))

    def _blur(self, tensors: list[Tensor]) -> None:
        """Only toward zero, and never a whole number, so that masks and probabilities stay valid."""
        noise = torch.Generator().manual_seed(0)
        for tensor in tensors:
            if tensor.is_floating_point():
                chosen = torch.randint(2, tensor.shape, generator=noise).to(tensor.device) * (
                    tensor.data % 1 != 0
                )
                tensor.data.mul_(1 - 2 * chosen.double() * self.rounding(tensor))

    def _gradients(self, outputs: list[Tensor], inputs: dict[str, Tensor]) -> Results:
        roots = [output for output in outputs if output.requires_grad]
        roots = [root for root in roots if root.dim() == 0] or roots  # a loss, if there is one
        noise = torch.Generator().manual_seed(0)  # all ones would hide errors in a softmax or a permutation
        upstream = [
            (torch.randn(r.shape, generator=noise) if r.dim() else torch.ones(())).to(r) for r in roots
        ]
        leaves = list(dict.fromkeys([*self._names, *_leaves_below(roots)]))
        for tensor in inputs.values():
            tensor.retain_grad()
        with _fresh_gradients(leaves), _torch.autocast_disabled():
            torch.autograd.backward(roots, upstream)
            known = {f"gradient of {self._names[leaf]}": leaf for leaf in leaves if leaf in self._names}
            # A function may use parameters that we cannot name. They are the same objects in every run.
            for leaf in leaves:
                if isinstance(leaf, nn.Parameter) and leaf not in self._names:
                    self._names[leaf] = f"parameter {len(self._names)} {list(leaf.shape)}"
                    known[f"gradient of {self._names[leaf]}"] = leaf
            return {name: t.grad.to_dense() for name, t in (inputs | known).items() if t.grad is not None}


def _fresh_copy(tensor: Tensor) -> Tensor:
    """No leaf, so that the model may write to it."""
    with torch.enable_grad():
        return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _leaves_below(roots: list[Tensor]) -> Iterator[Tensor]:
    pending = [root.grad_fn for root in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


@contextlib.contextmanager
def _same_python_rng() -> Iterator[None]:
    """A model may choose its layers with Python's generator or NumPy's."""
    states = random.getstate(), numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


@contextlib.contextmanager
def _preserved(
    modules: list[nn.Module], others: Iterable[Tensor] = (), optimizers: Iterable[Optimizer] = ()
) -> Iterator[None]:
    """A model may write to its tensors, bind new ones in their place, and keep count in attributes."""
    parts = {part for module in modules for part in module.modules()}
    tensors = {*others, *(t for part in parts for t in (*part.parameters(False), *part.buffers(False)))}
    tables: list[Any] = [table for part in parts for table in (vars(part), part._buffers)]
    for optimizer in optimizers:
        its_tables = [optimizer.state, *optimizer.state.values(), *optimizer.param_groups]
        tensors.update(leaf for leaf in tree_leaves(its_tables) if isinstance(leaf, Tensor))
        tables += its_tables
    gradients = {tensor: tensor.grad for tensor in tensors if tensor.is_leaf}
    tensors.update(gradient for gradient in gradients.values() if gradient is not None)
    values = {tensor: tensor.detach().clone() for tensor in tensors}
    contents = [dict(table) for table in tables]
    try:
        yield
    finally:
        for tensor, value in values.items():
            tensor.data.copy_(value)
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _fresh_gradients(leaves: list[Tensor]) -> Iterator[None]:
    """Hooks that run after accumulation are held back too, since they may step an optimizer."""
    hooks: list[Any] = [leaf._post_accumulate_grad_hooks or {} for leaf in leaves]
    saved = [(leaf.grad, dict(table)) for leaf, table in zip(leaves, hooks, strict=True)]
    for leaf, table in zip(leaves, hooks, strict=True):
        leaf.grad = None
        table.clear()
    try:
        yield
    finally:
        for leaf, table, (gradient, entries) in zip(leaves, hooks, saved, strict=True):
            leaf.grad = gradient
            table.update(entries)
