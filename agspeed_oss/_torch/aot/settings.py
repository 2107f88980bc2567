"""Configures AOTAutograd, and says what becomes of a graph where a setting is gone."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from agspeed_oss._torch.compat.graphs import example_of, module_of
from agspeed_oss._torch.patches import Patch, Settings

from .min_cut import MIN_CUT

_CONFIG = "torch._functorch.config"
_INNER = "torch._functorch._aot_autograd"

SETTINGS = Settings(
    "settings of AOTAutograd",
    {
        f"{_CONFIG}:cse": "every model runs eagerly",
        f"{_CONFIG}:force_non_lazy_backward_lowering": "every model runs eagerly",
        "torch._inductor.config:fallback_random": "every model runs eagerly",
        f"{_CONFIG}:backward_pass_autocast": "a model under autocast runs eagerly",
        f"{_CONFIG}:donated_buffer": "`retain_graph=True` may raise an error",
        f"{_CONFIG}:treat_parameters_as_free_to_save": "under autocast, backward may cast every weight again",
        f"{_CONFIG}:graphsafe_rng_functionalization": "a graph with a checkpoint runs eagerly",
        f"{_CONFIG}:guess_tangent_strides_as_outputs": "a graph whose output overlaps itself runs eagerly",
        f"{_CONFIG}:activation_memory_budget": "`memory_budget` saves no memory",
    },
)


def _without_views(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Inputs that overlap become one base, on which torch would replay the views taken of an input.

    Without a list of views, it goes by the strides and the offset of our result.
    """

    def describe(m: Any, synthetic_base_info: Any, *args: Any, **kwargs: Any) -> Any:
        metadata, rest = stock(m, synthetic_base_info, *args, **kwargs)
        for n, output in enumerate(m.output_info):
            is_an_alias = output.output_type.name == "alias_of_input"
            if is_an_alias and not isinstance(synthetic_base_info[output.base_idx], int):
                metadata.output_info[n] = replace(metadata.output_info[n], view_meta_sequence=None)
        return metadata, rest

    return describe


_SHARED_BASES = Patch(
    "overlapping inputs",
    loss="a graph whose inputs share memory runs eagerly",
    wraps={
        f"{_INNER}.runtime_wrappers:create_synthetic_base_metadata(m, synthetic_base_info)": _without_views
    },
)


def _only_if_logged(nothing: Any) -> Callable[..., Any]:
    """Torch prints each graph in full before it asks whether anybody listens."""
    return lambda stock: stock if {"TORCH_LOGS", "TORCH_TRACE"} & {*os.environ} else lambda *_, **__: nothing


def _making_a_lazy_module(
    stock: Callable[[GraphModule], GraphModule],
) -> Callable[[GraphModule], GraphModule]:
    def reorder(gm: GraphModule) -> GraphModule:
        with mock.patch.object(torch.fx, "GraphModule", module_of):
            return stock(gm)

    return reorder


_WITHOUT_TEXT = Patch(
    "graphs without text",
    loss="deriving a backward pass takes longer",
    wraps={
        f"{_INNER}.graph_compile:_log_joint_graph(fx_g)": _only_if_logged(None),
        f"{_INNER}.graph_compile:_log_fw_bw_graphs(fw_module, bw_module)": _only_if_logged((None, None)),
        "torch._functorch.partitioners:reordering_to_mimic_autograd_engine(gm)": _making_a_lazy_module,
    },
    since=(2, 14),
)


def _asking_only_the_unused(stock: Callable[..., bool]) -> Callable[..., bool]:
    """The partitioner copies the graph four times, and FX would ask every node of each about side effects."""

    def eliminate_dead_code(graph: Graph, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        is_impure = is_impure_node or Node.is_impure  # which keeps random ops, as `fallback_random` does
        return stock(graph, lambda node: bool(node.users) or is_impure(node))

    return eliminate_dead_code


_DEAD_CODE = Patch(
    "dead code",
    loss="a deep model takes longer to partition",
    wraps={"torch.fx.graph:Graph.eliminate_dead_code(self, is_impure_node)": _asking_only_the_unused},
)


@contextmanager
def applied_for(module: GraphModule) -> Iterator[None]:
    results = map(example_of, module.graph.output_node().all_input_nodes)
    overlaps = any(isinstance(t, Tensor) and _may_overlap(t) for t in results)
    has_checkpoint = any("checkpoint" in str(node.target) for node in module.graph.nodes)
    given = map(example_of, module.graph.find_nodes(op="placeholder"))
    storages = [t.untyped_storage() for t in given if isinstance(t, Tensor) and t.layout is torch.strided]
    with (
        _WITHOUT_TEXT.applied(),
        _DEAD_CODE.applied(),
        MIN_CUT.applied(),
        _SHARED_BASES.applied(required=len(set(storages)) < len(storages)),
        SETTINGS.set(
            cse=False,  # our joint pass does that, and knows which of our ops are random
            force_non_lazy_backward_lowering=True,  # we defer the real work ourselves
            fallback_random=True,  # or a random op whose result is unused counts as dead code
            required=True,
        ),
        SETTINGS.set(backward_pass_autocast="off", required=torch._C._is_any_autocast_enabled()),
        SETTINGS.set(donated_buffer=False, treat_parameters_as_free_to_save=False),
        # A checkpoint then restores the RNG state on a GPU as it does on a CPU.
        SETTINGS.set(graphsafe_rng_functionalization=False, required=has_checkpoint),
        # A gradient is copied into its output's strides, where the windows of `unfold` overwrite each other.
        SETTINGS.set(guess_tangent_strides_as_outputs=False, required=True) if overlaps else nullcontext(),
    ):
        yield


def _may_overlap(tensor: Tensor) -> bool:
    is_static = tensor.layout is torch.strided and not tensor._has_symbolic_sizes_strides
    return is_static and torch._debug_has_internal_overlap(tensor) != 0


def _keeping(_save: Any, kept: list[Any]) -> Callable[..., None]:
    def keep(key: str, entry: Any, *_: Any, **__: Any) -> None:
        entry = copy.copy(entry)
        entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
        entry.guards_expr = None  # see `Assumptions`
        kept.append(entry)

    return keep


def _returning(result: Any) -> Callable[..., Any]:
    return lambda _stock, _kept: lambda *_, **__: result


WRAPPERS = Patch(
    "stored traces",
    loss="each run derives the backward pass anew, so it starts later",
    wraps={
        f"{_INNER}.autograd_cache:AOTAutogradCache.save(key, entry)": _keeping,
        f"{_INNER}.autograd_cache:AOTAutogradCache._lookup": _returning(None),
        f"{_INNER}.autograd_cache:autograd_cache_key": _returning(("", [])),
        f"{_INNER}.graph_compile:serialize_graph_module": _returning(None),
    },
    settings={
        f"{_CONFIG}:force_autograd_cache": True,
        f"{_CONFIG}:enable_autograd_cache": True,
        f"{_CONFIG}:enable_remote_autograd_cache": False,
    },
    needs=(
        f"{_INNER}.aot_autograd_result:GenericAOTAutogradResult.wrap_post_compile(self, args, aot_config)",
        f"{_INNER}.autograd_cache:check_node_safe(node)",
        f"{_INNER}.autograd_cache:BypassAOTAutogradCache",
        f"{_INNER}.runtime_wrappers:EffectTokensWrapper.post_compile(self, compiled_fn)",
    ),
)
