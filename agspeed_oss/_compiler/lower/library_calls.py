"""Lowers the ops that are left to ATen or to a routine, such as GEMMs, to library calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from agspeed_oss import _torch

from ..ir.program import Buffer, Call, Instruction, Origin, Variable, View, leaves, mapped
from ..ir.sizes import Size
from ..target import target_of
from .layout import Traced, channels_last, dense_strides, has_strides
from .site import NO_KERNEL, Declined, Site

aten = torch.ops.aten

_BY_DESIGN: set[str] = set()
# These compute nothing. They show a library a real tensor's memory as complex, or the reverse.
_REINTERPRETING = ("aten.view_as_real", "aten.view_as_complex", "aten._conj", "aten.resolve_conj")


def leave_to_the_library(*ops: Any) -> None:
    """Declares ops that belong in a library and make new tensors. A call to any other is a fallback."""
    _BY_DESIGN.update(str(getattr(op, "overloadpacket", op)) for op in ops)


def is_left_to_the_library(inst: Instruction) -> bool:
    return isinstance(inst, Call) and str(getattr(inst.target, "overloadpacket", None)) in _BY_DESIGN


def call(site: Site, args: Any, kwargs: Any, *, declined: str | None = None, layout: Any = None) -> Any:
    """Call the node's own op. `layout` describes the results where they differ from what was traced."""
    target: Any = site.node.target
    is_known = site.origin.op.startswith(("aten.", "prims.", "agspeed_graph."))
    has_effects = not is_known or torch.Tag.nondeterministic_seeded in target.tags
    makes_tensors = any(isinstance(leaf, Traced | torch.Tensor) for leaf in leaves(site.traced))
    is_wanted = site.origin.op in _BY_DESIGN or site.origin.op in _REINTERPRETING
    reason = declined if makes_tensors and not is_wanted else None
    results = mapped(variable_for, site.traced if layout is None else layout)
    if _torch.is_rng_wrapper(target) and site.results:
        target = partial(_with_generator_of, site.results[-1].device, target)
    site.instructions.append(Call(target, (*args,), dict(kwargs), results, site.origin, reason, has_effects))
    return mapped(value_of, results)


def call_another(site: Site, op: Any, result: Buffer, *args: Any) -> View:
    site.instructions.append(Call(op, args, {}, result, site.origin))
    return result.whole


def copy_into(old: Any, new: Any, origin: Origin) -> Call:
    """Returns a call that overwrites an input of the program."""
    return Call(aten.copy_.default, (old, new), {}, None, origin, writes_to_inputs=True)


def restride(site: Site, view: View) -> View:
    """Gives eager's layout without a kernel, as the executor conforms a result to its declared strides."""
    return call_another(site, aten.alias.default, variable_for(site.traced), view)


def conform(site: Site, tensor: Variable, strides: list[Size]) -> Variable:
    """Gives these strides to a tensor that is no buffer, and that the executor therefore never looks at."""
    site.instructions.append(Call(_with_strides, (tensor, strides), {}, result := Variable(), site.origin))
    return result


def _with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    fits = [*tensor.stride()] == strides
    return tensor if fits else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


vars(_with_strides).update(is_view=True)  # its result may share its operand's memory


def clone(site: Site, view: View | Variable) -> Any:
    if not isinstance(view, View):
        site.instructions.append(Call(aten.clone.default, (view,), {}, result := Variable(), site.origin))
        return result
    copy = Buffer(view.dtype, view.buffer.device, view.sizes, dense_strides(view.sizes))
    return call_another(site, aten.clone.default, copy, view)


def follow_channels_last(site: Site, *args: Any) -> Any:
    """The rule for an op on images that has no kernel: stay in channels-last if an operand already is."""
    images = [arg for arg in args if isinstance(arg, View)]
    if not any(len(image.sizes) > 3 and _is_channels_last(image) for image in images):
        raise Declined(NO_KERNEL)
    arguments = [site.restride(a, channels_last(a.sizes)) if isinstance(a, View) else a for a in args]
    return call(site, arguments, {}, declined=NO_KERNEL, layout=mapped(in_channels_last, site.traced))


def _is_channels_last(image: View) -> bool:
    """A slice of the channels counts, such as a gradient of `cat`. ATen would transpose it, which is slow."""
    is_slice = image.strides[1] == 1 and image.sizes[1] != 1
    return is_slice or has_strides(image, channels_last(image.sizes))


def in_channels_last(traced: Traced | None) -> Traced | None:
    return traced and replace(traced, strides=channels_last(traced.sizes))


def variable_for(traced: Any) -> Any:
    if isinstance(traced, Traced):
        return Buffer(traced.dtype, traced.device, traced.sizes, traced.strides)
    return None if traced is None else Variable()


def value_of(variable: Variable | None) -> Any:
    return variable.whole if isinstance(variable, Buffer) else variable


def _with_generator_of(device: torch.device, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch's wrappers save and set the generator of the current device, whichever one the op draws on."""
    with target_of(device).made_current(device):
        return op(*args, **kwargs)
