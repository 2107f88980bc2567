"""Decides, call by call, whether a graph's programs are captured, replayed, or launched plainly.

A plain run is always right, so it is the answer to anything unusual, and the record gets the reason. A graph
may have many captures: one for each shape, for each block that calls it, and for each address that its large
results take turns at. Those that are never under way together share a pool.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.target import GraphCapturer, Layout, ResultPool, target_of
from agspeed_oss._runtime.autotune.autotuner import Autotuner, Times, winner
from agspeed_oss._runtime.executor.executable import Executable, Observer
from agspeed_oss._support.record import GraphRecord
from agspeed_oss._torch.compat.cuda_graphs import LOANS
from agspeed_oss._torch.dynamo.utils import summary

from .capturable import Capturable, NotReplayable, device_of
from .capture import Assumptions, Capture, Pair, Pool, Results
from .validation import PLAIN, REPLAY, ReplayDiffers, Validation
from .warm_up import Shape, WarmUp

log = logging.getLogger(__name__)

MOST_SHAPES, MOST_POOLS = 32, 128
MOST_ADDRESSES = 8  # for one call's large results; a loop that needs more is keeping them, and gets copies
MOST_UNANSWERED = 3  # steps in a row that replay forward and not backward, before both are captured anew
IDLE_STEPS = 1024  # after which a capture that has not been replayed is freed

_managers: weakref.WeakSet[CudaGraphManager] = weakref.WeakSet()


def release_all() -> None:
    """Frees every CUDA graph, since some may be dead. Those still in use are soon captured again."""
    for manager in list(_managers):
        manager.release()


class CudaGraphManager:
    _forward: Capturable
    _capturer: GraphCapturer
    _warm_up: WarmUp

    def __init__(self, autotuner: Autotuner, record: GraphRecord) -> None:
        self._autotuner, self._record = autotuner, record
        self.are_possible = False
        self._pairs: dict[Executable, Pair | str] = {}  # by backward; or why that cannot be captured
        self._usual: Pair | str = "no whole backward pass has run yet"  # the one that ran last
        self._keys: dict[Executable, object] = {}
        self._captures: dict[Capture, Shape] = {}  # replaced, and never edited, since finalizers drop some
        self._result_pool: ResultPool | None = None
        self._homes: dict[int, torch.device] = {}
        self._lends, self._step, self._step_is_over = True, 0, False
        self._busy = threading.Lock()
        _managers.add(self)

    def register_forward(
        self,
        executable: Executable,
        key: object,
        written: Collection[int],
        visible: int | None = None,
        obstacle: str | None = None,
    ) -> None:
        """Without `visible`, the program is a whole step, and has no backward."""
        device = device_of(executable.program)
        if not device or ((target := target_of(device)).is_host and not target.capturer(device)):
            return
        try:
            if obstacle := obstacle or LOANS.obstacle:
                raise NotReplayable(obstacle)
            if not (capturer := target.capturer(device)):
                raise NotReplayable("this GPU, or its allocator, cannot capture CUDA graphs")
            self._forward = Capturable(executable, device, visible, written)
        except NotReplayable as refusal:
            self.give_up(str(refusal))
            return
        self.are_possible, self._capturer, self._warm_up = True, capturer, WarmUp(self._forward)
        self._keys[executable], self._is_a_step = key, visible is None
        if self._is_a_step:
            self._usual = Pair(self._forward)

    def register_backward(
        self, executable: Executable, key: object, sources: Sequence[int | None], obstacle: str | None
    ) -> None:
        """`sources` has, for each input, its position among forward's outputs, or None for a gradient."""
        if not self.are_possible:
            return
        try:
            if obstacle:
                raise NotReplayable(obstacle)
            backward = Capturable(executable, self._forward.device)
        except NotReplayable as refusal:
            self._pairs[executable] = f"in backward, {refusal}"
            return
        if not self._lends:
            backward.stop_lending()
        self._pairs[executable], self._keys[executable] = Pair(self._forward, backward, sources), key

    def paused(self) -> threading.Lock:
        return self._busy

    def benchmark(self, against_eager: Callable[..., Times]) -> Times:
        """CUDA graphs take memory, so they are tried only if eager would win without them."""
        with self.paused():
            times = against_eager()
        if not (self.are_possible and winner(times) == "eager"):
            return times
        try:
            return against_eager(warm_ups=self._warm_up.steps)
        finally:
            self.release()  # they were captured on the benchmark's inputs

    def release(self) -> None:
        """Frees the CUDA graphs. The tensors that they have lent live on."""
        if self._drop(self._captures):
            self._warm_up = WarmUp(self._forward)

    def give_up(self, reason: str) -> None:
        log.debug("%s is not replayed, because %s", self._record.name, reason)
        self.release()
        self.are_possible, self._record.plain_because = False, {"forward": reason}

    # Each of these does what `executable(inputs, observer)` does, by a replay if it can.

    def run_forward(
        self, executable: Executable, inputs: list[Any], observer: Observer | None
    ) -> Sequence[Any]:
        if not self.are_possible:
            return executable(inputs, observer)
        if (outputs := self._attempt("forward", partial(self._replay_forward, inputs, observer))) is None:
            return self._warm_up.run_forward(partial(executable, observer=observer), inputs, self._step)
        inputs.clear()
        return outputs

    def run_backward(
        self, executable: Executable, inputs: list[Any], observer: Observer | None
    ) -> Sequence[Any]:
        if not (self.are_possible and (pair := self._pairs.get(executable))):
            return executable(self.as_plain(inputs), observer)
        replay = partial(self._replay_backward, pair, inputs, observer)
        if (outputs := self._attempt("backward", replay)) is None:
            outputs = executable(self.as_plain(inputs), observer)
            self._warm_up.note_backward(self._step)
        inputs.clear()
        return outputs

    def as_plain(self, inputs: list[Any]) -> list[Any]:
        """Moves attention's seed back: a CUDA graph leaves it on the device, and a plain run on the host."""
        if self._homes and self._capturer.capture_state() is not None:
            for n, home in self._homes.items():
                inputs[n] = None if inputs[n] is None or inputs[n].is_meta else inputs[n].to(home)
        return inputs

    def _attempt(self, direction: str, replay: Callable[[], Sequence[Any]]) -> Sequence[Any] | None:
        if not self._busy.acquire(blocking=False):  # paused, or another thread is at it
            return None
        try:
            outputs = replay()
        except NotReplayable as refusal:
            self._record.plain_because[direction] = str(refusal)
            return None
        finally:
            self._busy.release()
        self._record.plain_because[direction] = None
        self._record.replays += 1
        return outputs

    # Replaying

    def _replay_forward(self, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Any]:
        state = self._state()
        if self._step_is_over or self._is_a_step:
            self._begin_step()
        shape = self._warm_up.shape_of((state, self._forward.describe(inputs)), self._captures.values())
        if shape.refusal:
            raise NotReplayable(shape.refusal)
        own = [capture for capture, its_shape in self._captures.items() if its_shape is shape]
        # A forward inside backward is how a checkpoint saves the memory that a CUDA graph would keep.
        unusual = "a checkpoint recomputes it" if _torch.backward_is_running() else _watcher(observer)
        if unusual and own:
            raise NotReplayable(unusual)

        pools = dict.fromkeys(capture.pool for capture in self._captures)
        free = [pool for pool in pools if pool.state == state and pool.reclaim(self._step)]
        if like := next((c for c in own if c.pool in free and c.forward.fits(inputs)), None):
            capture, results = self._with_results(like, own, shape, inputs)
            return capture.replay_forward(inputs, results, self._step)

        is_due = self._warm_up.is_due(shape, inputs, self._step)  # an unusual call counts too
        if unusual or isinstance(self._usual, str):
            raise NotReplayable(unusual or self._usual)
        if is_due:
            shape.was_tried, shape.obstacle = True, self._obstacle(own, pools, free)
        if shape.obstacle or not is_due:
            raise NotReplayable(shape.obstacle or _why_none_fits(own, free))
        pool = free[0] if free else Pool(self._capturer, state, self._warm_up.saved_bytes)
        assumptions = self._warm_up.assumptions(shape, inputs)
        capture, results = self._capture(self._usual, pool, assumptions, shape, inputs)
        return capture.replay_forward(inputs, results, self._step)

    def _with_results(
        self, like: Capture, own: Sequence[Capture], shape: Shape, inputs: Sequence[Any]
    ) -> tuple[Capture, Results]:
        """Allocates the large results, and finds or captures the twin of `like` that writes to just those.

        The allocator gives out no memory that anybody still holds or reads, so no replay overwrites a result.
        """
        try:
            results = Results.of(like.pair, inputs, self._allocate)
        except torch.OutOfMemoryError:
            self.release()  # a plain run may well fit, once the pools are gone
            raise NotReplayable("there was no memory left for its large results") from None
        twins = [capture for capture in own if capture.assumptions is like.assumptions]
        if capture := next((twin for twin in twins if twin.fills(results)), None):
            return capture, results
        if obstacle := self._capturer.obstacle():
            raise NotReplayable(obstacle)
        if len(twins) < MOST_ADDRESSES:
            return self._capture(like.pair, like.pool, like.assumptions, shape, inputs, results)
        self._stop_lending()
        raise NotReplayable("your loop keeps its large results, and it is about to get copies")

    def _replay_backward(
        self, pair: Pair | str, inputs: list[Any], observer: Observer | None
    ) -> Sequence[Any]:
        self._usual, self._step_is_over = pair, True
        state = self._state()
        if unusual := _watcher(observer):
            raise NotReplayable(unusual)
        for capture in self._captures:
            if capture.pair is pair and capture.pool.state == state and capture.has_lent(inputs):
                return capture.replay_backward(inputs)
        raise NotReplayable("backward is not the one that was captured with this call's forward")

    def _state(self) -> Any:
        if (state := self._capturer.capture_state()) is None:
            raise NotReplayable("it runs inside the capture of your own CUDA graph")
        return state

    def _begin_step(self) -> None:
        self._step, self._step_is_over = self._step + 1, False
        oldest = self._step - IDLE_STEPS
        self._drop([c for c in self._captures if c.unanswered >= MOST_UNANSWERED or c.used_in < oldest])

    # Capturing

    def _obstacle(
        self, own: Collection[Capture], pools: Collection[Pool], free: Collection[Pool]
    ) -> str | None:
        if not own and len({*self._captures.values()}) >= MOST_SHAPES:
            return f"{MOST_SHAPES} other shapes have CUDA graphs"
        if not free and len(pools) >= MOST_POOLS:
            return f"{MOST_POOLS} other calls still await their backward"
        return self._capturer.obstacle()

    def _capture(
        self,
        pair: Pair,
        pool: Pool,
        assumptions: Assumptions,
        shape: Shape,
        inputs: Sequence[Any],
        results: Results | None = None,
    ) -> tuple[Capture, Results]:
        def capture(examples: Sequence[Any]) -> tuple[Capture, Results]:
            if not (given := results):
                Results.of(pair, examples, self._allocate)  # while a pool grows, it picks other blocks
                given = Results.of(pair, examples, self._allocate)
            return Capture(pair, pool, assumptions, examples, given), given

        captured, reason = None, "plain launches measured faster"
        try:
            captured = self._validate(pair, shape, Validation(pair, inputs, assumptions.in_place, capture))
        except NotReplayable as refusal:
            self.give_up(reason := str(refusal))
            if isinstance(refusal, ReplayDiffers):
                log.warning("%s will not be replayed, because %s", self._record.name, reason)
        except Exception as error:  # if the input is at fault, the plain run will tell
            self.give_up(reason := f"its capture failed: {summary(error)}")
        if not captured:
            shape.refusal, self._result_pool = reason, self._result_pool if self._captures else None
            target_of(self._forward.device).release_spare_memory()
            raise NotReplayable(reason)
        self._captures = self._captures | {captured[0]: shape}
        # Dynamo keeps a graph after its model is deleted or moved.
        if staying := [inputs[n].untyped_storage() for n in assumptions.in_place]:
            largest = max(staying, key=len)
            weakref.finalize(largest, self._drop_orphan, weakref.ref(captured[0])).atexit = False
        return captured

    def _validate(self, pair: Pair, shape: Shape, validation: Validation) -> tuple[Capture, Results] | None:
        """Returns None if plain launches are faster."""
        if pair in shape.validated:
            return validation.unvalidated()
        keys = [self._keys[part.executable] for part in (pair.forward, pair.backward) if part]
        key = keys, validation.shapes, self._lends
        name, device = f"the CUDA graphs of {self._record.name}", self._forward.device
        if self._autotuner.choose(name, key, device, (REPLAY, PLAIN), validation.times).winner == PLAIN:
            return None
        captured = validation.validated
        shape.validated.append(pair)
        self._homes |= {n: validation.homes[s] for n, s in enumerate(pair.sources) if s in validation.homes}
        return captured

    def _allocate(self, layouts: list[Layout]) -> list[Tensor]:
        self._result_pool = self._result_pool or self._capturer.result_pool()
        return self._result_pool(layouts)

    # Freeing

    def _stop_lending(self) -> None:
        self._lends = False
        self._forward.stop_lending()
        for pair in self._pairs.values():
            if isinstance(pair, Pair) and pair.backward:
                pair.backward.stop_lending()
        self.release()

    def _drop(self, captures: Collection[Capture]) -> bool:
        """Returns whether it freed any, which it cannot during the user's own capture."""
        if not captures or self._capturer.capture_state() is None:
            return False
        target_of(device := self._forward.device).synchronize(device)  # a replay may be under way
        self._captures = {c: shape for c, shape in self._captures.items() if c not in captures}
        if not self._captures:
            self._result_pool = None
        return True

    def _drop_orphan(self, known: weakref.ref[Capture]) -> None:
        self._drop([capture for capture in self._captures if capture is known()])


def _watcher(observer: Observer | None) -> str | None:
    watcher = _torch.watcher()
    return watcher.value if watcher else "its kernels are being checked" if observer else None


def _why_none_fits(own: Sequence[Capture], free: Sequence[Pool]) -> str:
    if not own:
        return "its shapes have not come up often enough"
    if any(capture.pool in free for capture in own):
        return "a parameter or a buffer has moved"
    return "an earlier call still holds its saved tensors"
