"""Derives a graph's backward with AOTAutograd, and reads what that found out about inputs and outputs."""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from agspeed_oss._torch.dynamo.dynamic_floats import may_specialize_a_float
from agspeed_oss._torch.dynamo.switches import settings_restored

from . import settings

log = logging.getLogger(__name__)

Boxed = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class TracedInputs:
    """Answers questions about AOTAutograd's metadata for one graph."""

    metadata: Any

    @cached_property
    def are_plain(self) -> bool:
        """Whether no tensor subclass goes in or out, and nothing reshapes an input in place."""
        meta = self.metadata
        described = [*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta]
        return all(type(m).__name__ == "PlainTensorMeta" for m in described) and not self.reshapes_an_input

    @property
    def reshapes_an_input(self) -> bool:
        return any(
            info.mutates_metadata or info.mutates_storage_metadata for info in self.metadata.input_info
        )

    @property
    def has_effects(self) -> bool:
        """Whether both graphs take and return tokens, which keep side effects in order."""
        return bool(self.metadata.tokens)

    @property
    def require_grad(self) -> list[bool]:
        return [info.requires_grad for info in self.metadata.input_info]

    @property
    def mutated(self) -> list[bool]:
        return [info.mutates_data for info in self.metadata.input_info]

    @property
    def returns_only_new_tensors(self) -> bool:
        """Whether the graph's node returns just the caller's outputs, and none is an alias or a subclass."""
        meta = self.metadata
        return (
            self.are_plain
            and not (meta.mutated_inp_runtime_indices or meta.num_intermediate_bases or meta.tokens)
            and not (meta.is_rng_op_functionalized or meta.num_graphsafe_rng_states)
            and all(info.output_type.name in ("non_alias", "unsafe_view_alias") for info in meta.output_info)
            and not torch._dynamo.config.compiled_autograd
        )

    @property
    def differentiable_outputs(self) -> list[bool] | None:
        """This is None if the runtime wrappers have more to do than to call the two graphs."""
        meta = self.metadata
        is_simple = (
            self.returns_only_new_tensors and not any(self.mutated) and meta.grad_enabled_mutation is None
        )
        return [info.requires_grad for info in meta.output_info] if is_simple else None

    def autograd_function(self) -> Any:
        """Returns the class of the graph's nodes in autograd, or None if it has no backward."""
        functions = torch.autograd.Function.__subclasses__()
        return next((each for each in functions if any(m is self.metadata for m in _metadata_of(each))), None)

    def with_whole_subclasses(self) -> TracedInputs:
        """While it compiles, AOTAutograd describes the plain tensors inside each subclass."""
        function = self.autograd_function()
        return TracedInputs(function.metadata) if function else self

    def outputs_of_node(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Picks from an eager run what the graph's node returns: new values of inputs, outputs, and bases.

        An output that is an alias is made outside the node, from one of those. It is None here.
        """
        meta, own, bases = self.metadata, list[Any](), dict[int, Any]()
        for output, info in zip(outputs, meta.output_info, strict=True):
            own.append(None if _is_an_alias(info) else output)
            if info.output_type.name == "alias_of_intermediate_save_as_output":
                bases[info.base_idx] = output._base
        written = (inputs[n] for n in meta.mutated_inp_runtime_indices)
        return [*written, *own, *(bases[n] for n in range(meta.num_intermediate_bases))]

    def positions_of_outputs(self, inputs: int) -> list[list[int]]:
        """Lists what is made from each output of the node. Positions count inputs, and then outputs."""
        meta = self.metadata
        own = [[position] for position in range(inputs, inputs + len(meta.output_info))]
        bases = [list[int]() for _ in range(meta.num_intermediate_bases)]
        for position, info in enumerate(meta.output_info, inputs):
            if info.output_type.name in ("alias_of_intermediate", "alias_of_intermediate_save_as_output"):
                bases[info.base_idx].append(position)
        return [*([position] for position in meta.mutated_inp_runtime_indices), *own, *bases]

    def places_of_gradients(self, inputs: int) -> list[tuple[int, bool]]:
        """Gives each gradient that backward takes a position, and says if it is for that view's base."""
        meta = self.metadata
        written = (n for n in meta.mutated_inp_runtime_indices if meta.input_info[n].requires_grad)
        outputs = (
            position
            for position, info in enumerate(meta.output_info, inputs)
            if info.requires_grad and not _is_an_alias(info)
        )
        bases = (views[0] for views in self.views_of_hidden_bases(inputs))
        return [*((position, False) for position in (*written, *outputs)), *((view, True) for view in bases)]

    def views_of_hidden_bases(self, inputs: int) -> list[list[int]]:
        """Lists the positions of the views of each tensor that the node returns only as their base."""
        positions = self.positions_of_outputs(inputs)
        return positions[len(positions) - self.metadata.num_intermediate_bases :]

    def views_of_outputs(self, inputs: int) -> dict[int, int]:
        """Maps each output that is made as a view to its base's position. A hidden base has the view's."""
        return {
            position: inputs + info.base_idx if info.output_type.name.endswith("user_output") else position
            for position, info in enumerate(self.metadata.output_info, inputs)
            if info.output_type.name.startswith("alias_of_intermediate")
        }


def _metadata_of(function: type) -> tuple[Any, Any]:
    inside_subclasses = getattr(vars(function).get("maybe_subclass_metadata"), "fw_metadata", None)
    return vars(function).get("metadata"), inside_subclasses


def _is_an_alias(output: Any) -> bool:
    return output.output_type.name.startswith(("is_input", "alias_of"))


def trace_with_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    decompositions: dict[Any, Callable[..., Any]],
    before_partition: Callable[[Graph, int | None, list[Node]], float],
    after_partition: Callable[[Graph, Graph, Graph], None],
    forward: Callable[[GraphModule, int | None, TracedInputs], Boxed],
    backward: Callable[[GraphModule], Boxed],
) -> Callable[..., Any]:
    """Runs AOTAutograd on a Dynamo graph, and hands its two halves to `forward` and `backward`.

    `forward` also gets how many of the outputs the caller sees (None for all); the rest are saved.
    `before_partition` gets the joint graph, that number, and the inputs that forward writes to. It returns
    the share of the activations to save. `after_partition` gets the joint graph and its two halves.
    """
    # Dynamo's `aot_autograd` would import most of Inductor, only to set up its logs.
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    visible_outputs = None

    def partition(joint: GraphModule, joint_inputs: Any, **options: Any) -> Any:
        nonlocal visible_outputs
        visible_outputs = options["num_fwd_outputs"]
        share = before_partition(joint.graph, visible_outputs, _written_inputs(joint.graph))
        with settings.SETTINGS.set(activation_memory_budget=share):
            halves = min_cut_rematerialization_partition(joint, joint_inputs, **options)
        after_partition(joint.graph, *(half.graph for half in halves))
        for half in halves:
            _describe_rng_wrappers(half.graph)
        return halves

    def compile_forward(graph: GraphModule, _inputs: Any) -> Boxed:
        if visible_outputs is None:
            before_partition(graph.graph, None, [])
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        metadata.bw_donated_idxs = []  # left as None, it would count as "some" when backward runs
        return _boxed(forward(graph, visible_outputs, TracedInputs(metadata)))

    def compile_backward(graph: GraphModule, _inputs: Any) -> Boxed:
        return torch._dynamo.disable(_boxed(backward(graph)))

    how: dict[str, Any] = {
        "fw_compiler": compile_forward,
        "bw_compiler": compile_backward,
        "inference_compiler": compile_forward,
        "partition_fn": partition,
        "decompositions": decompositions,
        "keep_inference_input_mutations": True,  # in training too: forward ends in a `copy_` for each
    }

    def trace(flat_module: Any, flat_inputs: Sequence[Any]) -> Callable[..., Any]:
        return torch._dynamo.disable(aot_module_simplified(flat_module, flat_inputs, **how))

    with settings_restored(), settings.applied_for(module):
        if any(isinstance(value, list | tuple | dict) for value in inputs):  # as compiled autograd's are
            return torch._dynamo.utils.flatten_graph_inputs(module, inputs, trace)
        return trace(module, inputs)


def _describe_rng_wrappers(graph: Graph) -> None:
    """The partitioner wraps each random op inside a checkpoint, and gives the wrappers no example values."""
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

    for node in graph.find_nodes(op="call_function", target=run_and_save_rng_state):
        picked = {user.args[1]: user.meta["val"] for user in node.users}
        node.meta["val"] = (picked.get(0), picked.get(1))
    for node in graph.find_nodes(op="call_function", target=run_with_rng_state):
        (_, op, *args), kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        with torch._guards.detect_fake_mode(args), torch._C._DisableAutocast():  # type: ignore[union-attr]
            node.meta["val"] = op(*args, **kwargs)


def expose_miopens_writes() -> None:
    """MIOpen's BatchNorm hides its writes. Only Inductor tells the tracer to use ATen's in its place."""
    importlib.import_module("torch._inductor.decomposition")


def _written_inputs(joint: Graph) -> list[Node]:
    written = [getattr(output, "mutated_input", None) for output in joint.output_node().meta["desc"]]
    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inside, inputs = [copy.args[0] for copy in copies], joint.find_nodes(op="placeholder")
    return [node for node in inputs if node in inside or node.meta["desc"] in written]


def was_written(traced: torch.Tensor) -> bool:
    """Whether the code that is being traced has written to the tensor, even where no version shows it."""
    from torch._functorch._aot_autograd.functional_utils import has_data_mutation

    return has_data_mutation(traced)


def _boxed(function: Boxed) -> Boxed:
    def call(arguments: list[Any]) -> Sequence[Any]:
        return function(arguments)

    vars(call).update(_boxed_call=True, _fx_graph_cache_key="")  # the second lets `keeping_wrappers` work
    return call


def stock_decompositions(names: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    found = {name: get_decompositions([getattr(torch.ops.aten, name)]) for name in names}
    if missing := [name for name, rules in found.items() if not rules]:
        log.warning("torch %s has no rule for %s, which will not fuse", torch.__version__, ", ".join(missing))
    return {op: rule for rules in found.values() for op, rule in rules.items()}


# Around the two graphs, AOTAutograd puts wrappers that handle autograd, aliasing and mutation. It can save
# and restore those, and we borrow that. Its own cache holds only Inductor's output, and lives elsewhere.


def traces_repeatably(module: GraphModule) -> bool:
    """Whether the code of a Dynamo graph says all that tracing it depends on."""
    if settings.WRAPPERS.obstacle or may_specialize_a_float(module):
        return False
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe

    try:
        for node in module.graph.nodes:
            check_node_safe(node)
    except BypassAOTAutogradCache:
        return False
    return "_checkpoint_context_fn" not in module.meta


def attention_backends(with_priority: bool = False) -> list[Any]:
    """Returns the attention back ends that `sdpa_kernel` allows at the moment."""
    from torch.nn.attention import _cur_sdpa_kernel_backends

    return _cur_sdpa_kernel_backends(with_priority)


def tracing_settings() -> list[Any]:
    """Returns the global state that tracing depends on."""
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return [*modes, torch._functorch.config.save_config_portable(), *settings_of_ops()]


def settings_of_ops() -> list[Any]:
    """Returns the global state that decides what an op computes, or how."""
    backends, kernels = torch.backends, ("flash", "mem_efficient", "math", "cudnn")
    fills_memory = torch._C._get_deterministic_fill_uninitialized_memory()
    return [
        (torch.__version__, torch.version.git_version, torch.get_default_dtype()),
        (torch.are_deterministic_algorithms_enabled(), fills_memory),
        (backends.mkldnn.enabled, backends.cudnn.enabled),
        (backends.cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        [getattr(backends.cuda, f"{kind}_sdp_enabled")() for kind in kernels],
    ]


def fp32_precisions() -> list[str]:
    """Returns the types in which the libraries may compute for fp32, such as TF32."""
    backends: Any = torch.backends
    families = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    return [family.fp32_precision for family in families]


def keeping_wrappers(kept: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Tracing within this block appends a picklable description of its wrappers."""
    return settings.WRAPPERS.applied(kept)


def inputs_seen_by(wrappers: Any) -> TracedInputs:
    return TracedInputs(wrappers.runtime_metadata)


def rewrap(wrappers: Any, forward: Boxed, backward: Boxed | None) -> Callable[..., Any]:
    """Rebuilds, from stored wrappers, what `trace_with_autograd` would have returned."""
    from torch._functorch._aot_autograd.runtime_wrappers import EffectTokensWrapper

    config, metadata = wrappers.sanitized_aot_config, wrappers.runtime_metadata
    # Torch leaves this one out, since Inductor's graphs take no tokens.
    forward = EffectTokensWrapper().post_compile(forward, config, runtime_metadata=metadata)
    for compiled, function in (wrappers.compiled_fw, forward), (wrappers.compiled_bw, backward):
        if function is not None:
            loaded = _boxed(torch._dynamo.disable(function))
            vars(compiled).update(load=lambda _, loaded=loaded: loaded, post_compile=lambda result, _: result)
    wrapped = wrappers.wrap_post_compile([], config, {})
    return lambda *inputs: wrapped(list(inputs))
