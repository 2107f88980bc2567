"""Keeps the fused programs of a stored trace in the cache, so that a later run need not lower or fuse."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.pipeline import Compiled, compile_fused, lower_and_fuse
from agspeed_oss._compiler.target import TARGETS, Target
from agspeed_oss._support.cache import Cache, code_version, digest
from agspeed_oss._torch.aot.tracing import fp32_precisions, settings_of_ops
from agspeed_oss._torch.compat import pickling
from agspeed_oss._torch.compat.symbols import what_is_known_of
from agspeed_oss._torch.dynamo.utils import summary

log = logging.getLogger(__name__)


class StoredPrograms:
    """Compiles the pieces of one trace, which share their symbols."""

    def __init__(
        self, trace: str | None, forward: GraphModule, cache: Cache, fusion_limit: int | None
    ) -> None:
        """`trace` is the checksum of the stored trace. Without one, no program is stored."""
        self._trace, self._forward, self._cache, self._fusion_limit = trace, forward, cache, fusion_limit
        self._symbols = SymbolTable()

    def compile(self, piece: object, module: Callable[[], GraphModule], **how: Any) -> Compiled:
        """The text of `piece` says which graph `module` gives. `how` goes to lowering."""
        key = self._trace and self._key(piece, how)
        # Only the fuser can tell the log why it refuses a fusion.
        if key and not log.isEnabledFor(logging.DEBUG) and (stored := self._cache.read(key)):
            fused, self._symbols = pickle.loads(stored)
            return compile_fused(fused, self._cache)
        fused = lower_and_fuse(module(), self._symbols, self._fusion_limit, **how)
        if key:
            try:
                self._cache.write(key, pickling.dumps((fused, self._symbols)))
            except Exception as error:
                log.debug("a program could not be stored: %s", summary(error))
        return compile_fused(fused, self._cache)

    def _key(self, piece: object, how: dict[str, Any]) -> str:
        """Covers all that lowering and fusion read. A frame may learn more of its sizes after tracing."""
        inputs = [node.meta.get("val") for node in self._forward.graph.find_nodes(op="placeholder")]
        examples = leaves([node.meta.get("val") for node in self._forward.graph.nodes])
        devices = {x.device for x in {id(x): x for x in examples}.values() if isinstance(x, torch.Tensor)}
        return digest(
            self._trace,
            piece,
            {name: sorted(value) if isinstance(value, set) else value for name, value in how.items()},
            self._fusion_limit,
            self._symbols,
            what_is_known_of(inputs),
            sorted(TARGETS[each.type].hardware(each) for each in devices if each.type in TARGETS),
            [*map(_traits, TARGETS.values())],
            torch.get_num_threads(),
            settings_of_ops(),
            fp32_precisions(),  # lowering folds constants, and a GEMM of them too
            code_version(),
        )


def _traits(target: Target) -> tuple[Any, ...]:
    return target.is_host, target.scatters_in_order, target.busy_rows, target.busy_chunks, target.fuses_gemms
