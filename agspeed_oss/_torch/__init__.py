"""The one place that reaches into torch's private modules, which differ between the versions we support."""

# ruff: noqa: F401

from . import clipping, optimizers, training_calls
from .argument_checks import is_a_failed_argument_check
from .autograd import (
    Boxed,
    TracedInputs,
    attention_backends,
    expose_miopens_writes,
    inputs_seen_by,
    keeping_wrappers,
    rewrap,
    stock_decompositions,
    trace_with_autograd,
    traces_repeatably,
    tracing_settings,
)
from .batching import accept_batched_gradients
from .changing_floats import float_carriers, pass_floats_as_tensors
from .changing_sizes import Pattern
from .cpu_library import cpu_computes_natively, onednn_linear, parallel_for_address
from .dynamo import (
    is_compiled_by_torch,
    is_restart,
    old_objects_frozen,
    recompile_limit,
    run_while_tracing,
    summary,
)
from .eager_graphs import as_in_eager, node_by_node, users_backwards
from .frames import Fragment, capture
from .functional import functional_graph, host_vector
from .graphs import (
    example_bytes,
    example_size,
    example_size_of,
    graphs_in,
    has_opaque_ops,
    hooked_examples,
    is_in_backward,
    is_in_dispatcher,
    memory_owner,
    module_of,
    needed_for,
    nodes_in,
    overwrites_an_input,
    replays_draws,
    schema_of,
    source_line,
    writes_to_an_argument,
)
from .insertion import insert
from .interception import (
    belongs_to_a_module,
    counts_a_write_to,
    hide_from_dynamo,
    intercept_node,
    keep_absent_gradients_absent,
    saved_values_of,
    take_saved_values,
    versions_of,
    writes_uncounted,
)
from .patches import PATCHES, torch_version
from .recording import (
    backward_is_running,
    copy_together,
    drop_blas_workspaces,
    keep_gpu_busy,
    ops_are_intercepted,
    stop_allocating_to,
    users_of,
)
from .recurrent_layers import capture_recurrent_op
from .shortcuts import Shortcuts
from .signals import interruptible
from .stand_ins import stand_in_for
from .state import (
    another_tracer_is_active,
    autocast_disabled,
    autograd_is_watched,
    base_of,
    fake_mode_is_active,
    is_fake,
    is_plain_example,
    is_plain_tensor,
    is_zero_tensor,
    memory_format_of,
    profiler_is_active,
    saved_tensor_hooks_are_active,
    step_is_watched,
    under_ddp,
)
from .symbols import Assumptions, Formula, Symbols, depends_on_data, is_symbolic
from .transcription import Reach, Transcriber
from .transforms import opens_transform
