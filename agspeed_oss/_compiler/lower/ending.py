"""Lowers the end of a program, which writes to inputs and keeps apart what must not share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..ir.program import Buffer, Instruction, Program, Variable, View, aliases_of, variables_in
from ..ir.sizes import hint
from . import library_calls
from .layout import may_overlap, overlaps_itself
from .site import Site


class Ending:
    def __init__(self, program: Program, sites: Sequence[Any], use_kernels: bool) -> None:
        """`sites` has one for each output that is a node. They append to the program's instructions."""
        self._program, self._sites, self._use_kernels = program, sites, use_kernels

    def save_copies_of(self, inputs: Sequence[Any], visible_outputs: int) -> None:
        """Copies the saved tensors among these inputs, since backward must get the values they have now."""
        outputs, changing = self._program.outputs, self._with_aliases(inputs)
        for number in range(visible_outputs, len(outputs)):
            outputs[number] = self._apart_from(changing, self._sites[number], outputs[number])

    def write_to_inputs(self, writes: Sequence[tuple[Site, Any, Any]]) -> None:
        """Each write has an input and its new value. Until now, every input has kept its old one."""
        program, written = self._program, self._with_aliases([old for _, old, _ in writes])
        by_aten, after = list[Instruction](), defaultdict[int, list[Instruction]](list)
        insts = program.instructions
        touched = {v: number for number, inst in enumerate(insts) for v in (*inst.reads, *inst.writes)}
        for site, old, new in writes:
            if self._use_kernels and _kernel_can_overwrite(old, new):
                # As early as it may be, so that it is near the kernel that it can merge with.
                site.instructions = after[max(touched.get(view.buffer, 0) for view in (old, new))]
                nest = site.nest(old)
                result = nest.store(nest.load(new), old.dtype, strides=old.strides)
                program.overwrites[result.buffer] = old.buffer
            else:
                site.instructions = after[len(insts)]
                source = self._apart_from(written, site, new)
                by_aten.append(library_calls.copy_into(old, source, site.origin))
        insts[:] = [inst for n in range(len(insts) + 1) for inst in (*insts[n : n + 1], *after[n])] + by_aten

    def keep_gradients_apart(self) -> None:
        """A gradient may become a `.grad` that is written to, so two must be one tensor or not overlap."""
        program, kept = self._program, dict[Buffer, dict[View, View]]()
        program.returns_gradients = True
        for number, (site, view) in enumerate(zip(self._sites, program.outputs, strict=True)):
            if isinstance(view, View):
                others = kept.setdefault(view.buffer, {})
                if view not in others:
                    overlaps = any(may_overlap(view, other) for other in others)
                    others[view] = self._copied(site, view) if overlaps else view
                program.outputs[number] = others[view]

    def _with_aliases(self, inputs: Sequence[Any]) -> set[Variable]:
        variables = variables_in(inputs)
        return aliases_of(variables, self._program.instructions).union(variables)

    def _apart_from(self, inputs: set[Variable], site: Site, value: Any) -> Any:
        if inputs.isdisjoint(variables_in(value)):
            return value
        return self._copied(site, value)

    def _copied(self, site: Site, view: Any) -> Any:
        if not (self._use_kernels and isinstance(view, View)) or 0 in view.sizes:
            return library_calls.clone(site, view)
        nest = site.nest(view)
        return nest.store(nest.load(view), view.dtype)


def _kernel_can_overwrite(old: Any, new: Any) -> bool:
    return (
        isinstance(old, View)
        and isinstance(new, View)
        and (old.sizes, old.buffer.device) == (new.sizes, new.buffer.device)
        and all(isinstance(size, int) or hint(size) > 1 for size in old.sizes)
        and 0 not in old.sizes
        and not overlaps_itself(old.sizes, old.strides)
    )
