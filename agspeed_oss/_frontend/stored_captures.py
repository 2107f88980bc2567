"""Keeps Dynamo's captures of a model in the cache. `_torch/dynamo/stored` makes them and checks them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._support.cache import code_version, digest
from agspeed_oss._trace import tracing

from .session import Session

CAPTURES_PER_KEY = 4  # each that does not fit costs a check


class StoredCaptures:
    def __init__(self, session: Session) -> None:
        self._session = session

    def wants(self, module: GraphModule) -> bool:
        """A whole step is also reviewed while it is traced, and a replay would skip that."""
        is_large = len([*_torch.nodes_in(module)]) >= tracing.WORTH_STORING_FROM
        return is_large and not self._session.steps.is_a_step(module.graph)

    def read(self, key: str) -> Iterator[bytes]:
        """Yields the newest first."""
        return filter(None, map(self._session.cache.read, self._names(self._index(key))))

    def write(self, key: str, capture: bytes) -> None:
        cache, index, name = self._session.cache, self._index(key), hashlib.sha256(capture).hexdigest()
        cache.write(name, capture)
        cache.store(index, {"captures": [*dict.fromkeys([name, *self._names(index)])][:CAPTURES_PER_KEY]})

    def _names(self, index: str) -> list[str]:
        return (self._session.cache.load(index) or {}).get("captures", [])

    def _index(self, key: str) -> str:
        session, options = self._session, self._session.options
        chosen = options.backend, options.strict, options.memory_budget
        steps = session.steps.level, session.steps.has_met_a_step
        return digest("captures", key, session.identity, chosen, steps, code_version())
