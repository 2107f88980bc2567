"""Reads and edits autograd's graph and engine. `csrc/history.cpp` has what Python cannot reach."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Edge = tuple[Any, int]  # a node of autograd's graph, and one of its inputs

# One for each of torch's two vmaps. Should one be gone, its batched gradients raise an error.
_BATCH_TESTS = [
    test
    for name in ("is_legacy_batchedtensor", "is_batchedtensor")
    if (test := getattr(torch._C._functorch, name, None))
]
SECOND_TIME = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


@functools.cache
def keep_forkable() -> None:
    """Call this before the first fake tensor is made.

    The engine counts devices in its first run, starts a thread for each, and if there was any refuses to work
    in a forked child. On a machine without a GPU, a fake tensor mode invents eight.
    """
    if not torch.accelerator.is_available():
        with contextlib.suppress(RuntimeError), torch.inference_mode(False):  # it may be too late already
            torch.ones((), device="cpu", requires_grad=True).backward()


def edge_of(value: Any) -> Edge | None:
    """Returns the edge along which a gradient of the value would go."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return None
    if value.grad_fn is not None:
        return value.grad_fn, value.output_nr
    with torch.enable_grad():
        node = value.view_as(value).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    return (node, 0) if node else None  # a view that was made under `no_grad` has none


def nodes_in_order(roots: Iterable[Edge], stops: Container[Edge]) -> list[Any]:
    """Returns the nodes that backward would reach without passing `stops`, each after those it leads to."""
    pending, reached = [node for node, _ in roots], dict[Any, None]()
    while pending:
        if (node := pending.pop()) is not None and node not in reached and not hasattr(node, "variable"):
            reached[node] = None
            pending += (edge[0] for edge in node.next_functions if edge not in stops)
    waits_for = {
        node: [earlier for earlier, _ in node.next_functions if earlier in reached] for node in reached
    }
    return list(TopologicalSorter(waits_for).static_order())


def nodes_since(oldest: int, results: Iterable[Any]) -> set[Any]:
    """Returns the nodes behind the results that this thread has made from that sequence number on."""
    pending, reached = [result.grad_fn for result in results if isinstance(result, Tensor)], set()
    made = range(oldest, next_sequence_number())
    while pending:
        if (node := pending.pop()) is not None and node not in reached and node._sequence_nr() in made:
            reached.add(node)
            pending += (edge[0] for edge in node.next_functions)
    return reached


def is_a_python_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def backward_of(node: Any) -> Callable[..., Any]:
    """Returns the user's `backward(context, *gradients)` behind the node of a Python function."""
    function = node._forward_cls
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


def may_unpack_twice(node: Any) -> bool:
    """Whether a Python function can read its saved tensors, and no hook, such as a checkpoint's, sees it."""
    try:
        return all(saved is None or saved.unpack_hook is None for saved in node._raw_saved_tensors)
    except RuntimeError:  # an earlier pass has freed them
        return False


def unpacks_only_once(node: Any) -> bool:
    return getattr(node._forward_cls, "clear_saved_tensors_on_access", False)


def adopt_history(tensor: Tensor, source: Tensor) -> None:
    """From now on, the tensor's gradient goes where the source's does. It stays the same object."""
    torch.ops.agspeed.adopt_history.default(tensor, source)


def with_history_of(source: Tensor) -> Tensor:
    """Returns an alias that keeps the source's present history, whatever is written to the source later."""
    adopt_history(alias := source.detach(), source)
    return alias


def view_anew(view: Tensor, source: Tensor) -> Tensor:
    """Takes the same view of the source, or of its base, with the history which that tensor has now."""
    return view._view_func(source if source._base is None else source._base)  # type: ignore[attr-defined]


def next_sequence_number() -> int:
    """A thread numbers its nodes as it makes them."""
    return torch.autograd._get_sequence_nr()


def backward_is_running() -> bool:
    return running_pass() != -1


# These are for the node that the engine is running.


def with_history_of_edge(value: Tensor, edge: int) -> Tensor:
    """Returns an alias whose gradient goes along that edge. `autograd.grad` by it fires no user's hook."""
    torch.ops.agspeed.adopt_edge.default(alias := value.detach(), edge)
    with torch.enable_grad():
        return alias.view_as(alias)


def leads_to_a_watched_node(oldest: int) -> bool:
    """Whether a hook or `autograd.grad` wants the gradient of a node below, from that sequence number on."""
    return torch.ops.agspeed.leads_to_a_watched_node.default(oldest)


def redirect_here(roots: Sequence[Tensor], source: Tensor, input: int, oldest: int) -> None:
    """Makes edges to the source lead to this node, in the roots' history from that sequence number on."""
    torch.ops.agspeed.redirect_here.default(roots, source, input, oldest)


def running_pass() -> int:
    return torch._C._current_graph_task_id()


def will_run(node: Any) -> bool:
    return torch._C._will_engine_execute_node(node)


def after_this_pass(callback: Callable[[], Any]) -> None:
    """The engine drops its callbacks on a GPU's thread, some time after `backward` has returned."""
    pending = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(lambda: pending.pop()())


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """A pass may run under `vmap`, although its forward did not."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with temporarily_clear_interpreter_stack():
        yield


def is_transformed() -> bool:
    """Whether forward-mode AD or torch.func must see each op of this pass. A `vmap` need not."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(level.key().name != "Vmap" for level in levels)


def is_batched(gradient: Tensor) -> bool:
    """Whether the gradient is under `vmap`, as in a vectorized Jacobian. It then has no data pointer."""
    return any(test(gradient) for test in _BATCH_TESTS)
