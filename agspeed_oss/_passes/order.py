"""Every FX pass, in the order in which a graph meets them. Each edits its graph in place."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._ops import registry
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

from .cse import merge_common_values
from .recomputation import prepare_for_budget
from .rng import order_rng_ops, pin_rng_ops
from .saved_inputs import save_frozen_statistics


def before_autograd(module: GraphModule, keeps_history: bool = False) -> list[str]:
    """On Dynamo's graph, while a derivative can still be chosen. Returns the gradient rules that went in.

    Most of our rules and ops have one derivative and no rule for torch.func, so such graphs do without them.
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
    """Applied while AOTAutograd traces."""
    return with_eager_layouts(stock_decompositions(registry.STOCK_DECOMPOSITIONS) | registry.DECOMPOSITIONS)


def before_partition(joint: Graph) -> None:
    pin_rng_ops(joint)
    save_frozen_statistics(joint)
    merge_common_values(joint)
    pick_before_normalising(joint)
    recompute_log_probabilities(joint)
    recompute_pooled_activations(joint)
    recompute_gathered_rows(joint)


def on_a_whole_step(graph: Graph) -> None:
    """It has no partition, since nothing is saved for later."""
    graph.eliminate_dead_code()
    merge_common_values(graph)
    pick_before_normalising(graph)


def share_to_save(joint: Graph, forward_outputs: int, written_inputs: list[Node], budget: float) -> float:
    """The last word before the partitioner, which gets the result as its budget."""
    return prepare_for_budget(joint, forward_outputs, written_inputs, budget) if budget < 1 else 1.0


def after_partition(joint: Graph, forward: Graph, backward: Graph) -> None:
    order_rng_ops(joint, forward, backward)


def when_backward_runs(backward: GraphModule) -> GraphModule:
    """On each copy that `partial_backward` has specialised to the gradients at hand."""
    return chunk_loss_heads(backward)
