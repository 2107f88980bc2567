"""Holds our uses of torch's private modules, which differ between the versions that we support.

compat   shims that only read or call them; those that several modules need are exported here
dynamo   runs a call under TorchDynamo, with our patches to it
aot      runs AOTAutograd, with our patches to it
patches  declares a patch, and skips it where torch has changed
"""

# ruff: noqa: F401

from .compat.cuda_graphs import copy_together
from .compat.engine import backward_is_running
from .compat.functional import host_vector
from .compat.graphs import (
    example_bytes,
    example_size_of,
    graphs_in,
    has_opaque_ops,
    hooked_examples,
    insert,
    is_effects_wrapper,
    is_gradient,
    is_in_backward,
    is_rng_wrapper,
    memory_owner,
    module_of,
    needed_for,
    nodes_in,
    opens_transform,
    overwrites_an_input,
    schema_of,
    source_line,
)
from .compat.state import (
    another_tracer_is_active,
    autocast_disabled,
    base_of,
    fake_mode_is_active,
    is_fake,
    is_plain_example,
    is_plain_tensor,
    is_zero_tensor,
    memory_format_of,
    profiler_is_active,
    route_must_stay,
    saved_tensor_hooks_are_active,
    unpack_hook,
    watcher,
)
from .compat.symbols import is_symbolic
