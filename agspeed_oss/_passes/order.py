"""The one ordered list of every FX pass. Read from the top: a graph meets the stages in this order.

A model's graph goes through all stages but `on_a_whole_step`, which a step graph has in place of those after
`decompositions`. Each pass edits its graph in place, and lies in this folder or with its op family in `_ops`.

Stage 0 is `dynamic_floats.pass_floats_as_tensors`, which the backend calls as soon as it gets a graph.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._ops import registry
from agspeed_oss._ops.complex_numbers.rewrite import split_complex_numbers
from agspeed_oss._ops.eager_layouts import with_eager_layouts
from agspeed_oss._ops.gradient_rules import swap_in_gradient_rules
from agspeed_oss._ops.indexing.gathers import recompute_gathered_rows
from agspeed_oss._ops.loss_head.built_logits import chunk_loss_heads, recompute_log_probabilities
from agspeed_oss._ops.loss_head.unbuilt_logits import join_loss_heads
from agspeed_oss._ops.losses import pick_before_normalising
from agspeed_oss._ops.norms.decompositions import expose_hidden_writes
from agspeed_oss._ops.pooling.op import recompute_pooled_activations
from agspeed_oss._ops.recurrent.layers import refuse_other_recurrent_ops
from agspeed_oss._ops.rng import make_bernoulli_contiguous
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.aot.tracing import stock_decompositions

from .cse import eliminate_common_subexpressions
from .padding.masks import zero_dead_rows
from .recomputation import prepare_for_budget
from .rng import order_rng_ops, pin_rng_ops
from .saved_inputs import save_frozen_statistics


def before_autograd(module: GraphModule, keeps_history: bool = False) -> list[str]:
    """Stage 1, on Dynamo's graph, while derivatives can still be chosen. Returns the gradient rules used.

    Most of our rules and ops have no second derivative and no rule for torch.func, so such graphs go without.
    """
    expose_hidden_writes(module)
    make_bernoulli_contiguous(module)
    rules = [] if keeps_history else swap_in_gradient_rules(module)
    if any(_torch.opens_transform(part.graph) for part in _torch.graphs_in(module)):
        if node := next(filter(registry.is_corrected, _torch.nodes_in(module)), None):
            raise CompileError(f"beside a torch.func transform, torch would trace {node.name} inexactly")
    elif keeps_history:
        registry.replace_ops(module, only_corrections=True)
    else:
        registry.replace_ops(module)
        join_loss_heads(module)
    refuse_other_recurrent_ops(module)
    return rules


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Stage 2 is AOTAutograd's trace, which applies these and joins forward and backward in one graph."""
    return with_eager_layouts(stock_decompositions(registry.STOCK_DECOMPOSITIONS) | registry.DECOMPOSITIONS)


def before_partition(joint: Graph, results: int | None, is_true_derivative: Callable[[], bool]) -> None:
    """Stage 3, on the joint graph, steers what the partitioner saves for backward and what it recomputes.

    The first `results` outputs are forward's, or all if that is None.
    """
    pin_rng_ops(joint)
    save_frozen_statistics(joint)
    split_complex_numbers(joint)
    eliminate_common_subexpressions(joint)
    pick_before_normalising(joint)
    zero_dead_rows(joint, [*leaves(joint.output_node().args)][:results], is_true_derivative)
    recompute_log_probabilities(joint)
    recompute_pooled_activations(joint)
    recompute_gathered_rows(joint)


def share_to_save(joint: Graph, forward_outputs: int, written_inputs: list[Node], budget: float) -> float:
    """Stage 4 applies the user's memory budget. Returns the share that the partitioner may spend."""
    return prepare_for_budget(joint, forward_outputs, written_inputs, budget) if budget < 1 else 1.0


def after_partition(joint: Graph, forward: Graph, backward: Graph) -> None:
    """Stage 5, on the two graphs that the partitioner has cut from the joint one."""
    order_rng_ops(joint, forward, backward)


def when_backward_runs(backward: GraphModule) -> GraphModule:
    """Stage 6, on each copy of backward that `_trace/partial_backward.py` has cut to the gradients given."""
    return chunk_loss_heads(backward)


def on_a_whole_step(graph: Graph) -> None:
    """A step graph has this in place of stages 3 to 6. It saves nothing for later, and is not partitioned."""
    graph.eliminate_dead_code()
    split_complex_numbers(graph)
    eliminate_common_subexpressions(graph)
    pick_before_normalising(graph)
