"""Sends each bucket of an optimizer's gradients as soon as backward has filled it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import _buckets, _environment
from ._buckets import Bucket, ReduceConfig
from ._handles import untraced
from ._overlap import Overlap


class Reducer:
    def __init__(self, config: ReduceConfig, groups: Mapping[Tensor, int], passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self._config, self._groups = config, groups
        threshold = _environment.setting("HOROVOD_FUSION_THRESHOLD")
        self._most_bytes = _buckets.MOST_BYTES if threshold is None else threshold
        self._overlap = Overlap(self._most_bytes)
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Tensor, Bucket] = {}
        self._passes = Counter[Tensor]()  # since the last reduction
        self._filled = Counter[Bucket]()
        # An optimizer that is dropped must let go of the model.
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)

    @property
    def has_unreduced_gradients(self) -> bool:
        return bool(self._passes)

    def watches(self, parameter: Tensor) -> bool:
        return parameter in self._bucket_of

    def watch(self, names: Mapping[Tensor, str]) -> None:
        """Every rank must give the same parameters, in the same order."""
        hook = untraced(partial(_note_if_alive, weakref.ref(self)))
        for members in _buckets.split([*names], self._most_bytes, self._groups):
            self._buckets.append(bucket := Bucket({p: names[p] for p in members}, self._config))
            self._bucket_of |= dict.fromkeys(members, bucket)
            self._hooks += [parameter.register_post_accumulate_grad_hook(hook) for parameter in members]
        self._overlap.find_models(self._bucket_of)

    def note_gradient(self, parameter: Tensor) -> None:
        bucket = self._bucket_of[parameter]
        self._passes[parameter] += 1
        if self._passes[parameter] > self.passes_per_step:
            raise AssertionError(
                f"{bucket.parameters[parameter]} got more gradients than backward_passes_per_step, which is "
                f"{self.passes_per_step}: raise that, or call step() or synchronize() sooner"
            )
        if self._passes[parameter] == self.passes_per_step:
            self._filled[bucket] += 1
            if self._filled[bucket] == len(bucket.parameters):
                bucket.send()

    def forget(self) -> None:
        """Drops the reduction that is under way. After a step's last backward, all ranks take part."""
        has_ended_a_step = self.passes_per_step in self._passes.values()
        self._passes.clear()
        self._filled.clear()
        if has_ended_a_step:
            self._send_the_rest()
            for bucket in self._buckets:
                bucket.discard()

    def _send_the_rest(self) -> None:
        for bucket in reversed(self._buckets):
            if not bucket.is_sent:
                bucket.send()

    def finish(self) -> None:
        """Leaves the reduced gradients in the parameters."""
        self._passes.clear()
        self._filled.clear()
        changed = [name for each in self._buckets if each.is_sent and (name := each.changed_since_sent())]
        self._send_the_rest()
        self._overlap.find_models(self._bucket_of)
        for bucket in reversed(self._buckets):
            bucket.receive()
        if changed:
            raise RuntimeError(
                f"the gradient of {changed[0]} changed while it was being reduced, and the change is lost. "
                "Call optimizer.synchronize() before you clip or unscale, and step under skip_synchronize()."
            )


def _note_if_alive(reference: weakref.ref[Reducer], parameter: Tensor) -> None:
    if (reducer := reference()) is not None:
        reducer.note_gradient(parameter)


def _remove(hooks: Sequence[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
