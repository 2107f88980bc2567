"""Lets training go on eagerly while we build, and spreads our own work over its steps.

Compilers run beside the training. Tracing and lowering cannot, since they patch torch and hold the GIL, and
autotuning needs the cores. So each call does about a second of those, or one stage that takes longer.
"""

from __future__ import annotations

import torch

from agspeed_oss import _extension, _torch
from agspeed_oss._compiler.target import target_of
from agspeed_oss._support import ranks, workers
from agspeed_oss._support.cache import code_version, digest

from .call import Call
from .dynamic_shapes import shapes_in
from .session import Session

SECONDS_A_CALL = 1.0


def is_allowed(session: Session) -> bool:
    """The clock then says in which call the rounding changes."""
    return (
        session.options.builds_in_background
        and not (session.is_for_evaluation or session.observer or _torch.route_must_stay())
        and not torch.are_deterministic_algorithms_enabled()
    )


def holds_back(session: Session, device: torch.device | None = None) -> bool:
    """Whether a new graph runs eagerly in this call, rather than begin the next stage of its build.

    A stage that needs the compilers' results names its device.
    """
    if not is_allowed(session):
        return False
    return not has_time(session) or (device is not None and compilers_are_busy(session, device))


def puts_off_tracing(session: Session) -> bool:
    """Whether a graph that has taken long to capture gets its backward in a later call."""
    return holds_back(session) and _begins_eagerly(session)


def has_time(session: Session) -> bool:
    return session.seconds_worked_in_this_call() < SECONDS_A_CALL


def compilers_are_busy(session: Session, device: torch.device) -> bool:
    """Beside a compiler, a step that needs every core takes several times as long, so such a call waits."""
    needs_every_core = target_of(device).is_host and torch.get_num_threads() >= ranks.own_cores()
    with session.stage("building kernels"), session.starting_up():
        return workers.are_busy(SECONDS_A_CALL * needs_every_core)


class FirstCalls:
    """A model that the cache has never seen begins eagerly, which also shows whether its sizes vary."""

    def __init__(self, session: Session) -> None:
        self._session, self._calls = session, 0
        self.are_over = False

    def hold_back(self, call: Call) -> bool:
        session = self._session
        if is_allowed(session) and not ranks.is_distributed():  # all ranks must run a collective alike
            self._calls += 1
            is_loadable = _extension.build_in_background(session.cache)
            if not is_loadable or (self._calls == 1 and _begins_eagerly(session)):
                session.shapes.see(shapes_in(call.args, call.kwargs))
                return True
        self.are_over = True
        return False


def _begins_eagerly(session: Session) -> bool:
    """Until a graph is traced, we know neither its key in the cache nor whether it calls a collective."""
    return not ranks.is_distributed() and session.cache.read(_key(session)) is None


def note_built(session: Session) -> None:
    """From now on, each of the model's graphs is traced at once, and asks the cache for itself."""
    session.cache.write(_key(session), b"")


def _key(session: Session) -> str:
    return digest("has been built", session.identity, torch.__version__, code_version())
