"""Manages the RNG of ranks that share a batch: one stream for whole tensors, and one each for parts."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from agspeed_oss._compiler.target import target_of


def torch_state(device: torch.device) -> list[Any]:
    on_device = [] if target_of(device).is_host else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_torch_state(state: list[Any], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    for on_device in state[1:]:
        torch.get_device_module(device).set_rng_state(on_device, device)


def python_state() -> tuple[Any, Any]:
    """Returns the states of `random` and of NumPy, in a form that can be compared."""
    if (numpy := sys.modules.get("numpy")) is None:
        return random.getstate(), None
    kind, words, *rest = numpy.random.get_state()
    return random.getstate(), (kind, words.tolist(), *rest)


def set_python_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    if state[1] and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state[1])


class RngFork:
    """Gives a rank an RNG stream of its own between `begin` and `end`.

    Its seed comes from the common stream, so a checkpoint that restores that one draws the same again.
    """

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._common: list[Any] = []

    @torch.compiler.disable
    def begin(self) -> None:
        seed = int(torch.randint(1 << 62, (), device="cpu")) + self._rank
        self._common = torch_state(self._device)
        devices = [torch.device("cpu"), self._device][: len(self._common)]
        set_torch_state([torch.Generator(d).manual_seed(seed).get_state() for d in devices], self._device)

    @torch.compiler.disable
    def end(self) -> None:
        set_torch_state(self._common, self._device)


class OnRngStream:
    """Wraps a forward so that it uses the rank's own RNG stream, or goes back from that to the common one."""

    def __init__(self, forward: Callable[..., Any], fork: RngFork, is_own: bool) -> None:
        self._forward = forward
        self._enter, self._leave = (fork.begin, fork.end) if is_own else (fork.end, fork.begin)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._enter()
        output = self._forward(*args, **kwargs)
        self._leave()
        return output
