"""Declares our changes to torch's private parts, and skips each one where torch is not as it expects.

To add one, declare a `Patch` beside the code that uses it, and enter `applied()`. `doctor` and the tests find
it by themselves. A target is written `module:attribute`, or `module:function(first, second)` if we rely on
its first parameters. Targets are probed once. If torch has renamed one, the user pays the patch's `loss`, and
code whose result could be wrong without the patch runs eagerly.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any
from unittest import mock

import torch

from agspeed_oss._support.errors import CompileError

PATCHES: list[Patch | Settings] = []


@dataclass(eq=False)
class Patch:
    """Replacements for parts of torch that are applied together or not at all."""

    name: str
    loss: str  # what the user will see without it
    wraps: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # each makes ours from torch's
    settings: Mapping[str, Any] = field(default_factory=dict)  # in torch's config modules
    needs: tuple[str, ...] = ()  # targets that it only uses
    builds_on: tuple[Patch, ...] = ()
    since: tuple[int, int] = (0, 0)  # other versions of torch do well without it
    before: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        PATCHES.append(self)

    @property
    def targets(self) -> list[str]:
        return [*self.wraps, *self.settings, *self.needs]

    @property
    def is_needed(self) -> bool:
        return self.since <= torch_version() and (self.before is None or torch_version() < self.before)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Says why the patch is skipped, although this torch needs it."""
        if not self.is_needed:
            return None
        inherited = [patch.obstacle for patch in self.builds_on]
        return next(filter(None, [*inherited, *map(_change_in, self.targets)]), None)

    @contextlib.contextmanager
    def applied(self, *context: Any, required: bool = False) -> Iterator[None]:
        """Applies the patch within the block. Each wrapper gets torch's object and then `context`."""
        if required:
            refuse(self.obstacle)
        with contextlib.ExitStack() as stack:
            if self.is_needed and not self.obstacle:
                for target, wrap in self.wraps.items():
                    owner, name = locate(target)
                    ours = wrap(stock := getattr(owner, name), *context)
                    if inspect.isfunction(ours):  # so that another patch of this target finds its signature
                        vars(ours)["__wrapped__"] = stock
                    stack.enter_context(mock.patch.object(owner, name, ours))
                for target, value in self.settings.items():
                    config, name = locate(target)
                    stack.enter_context(config.patch({name: value}))
            yield


class Settings:
    """Options in torch's config modules, and the loss without each. One that is gone is skipped alone."""

    is_needed = True

    def __init__(self, name: str, losses: Mapping[str, str]) -> None:
        self.name, self.losses = name, losses
        self._targets = {target.partition(":")[2]: target for target in losses}
        PATCHES.append(self)

    @functools.cached_property
    def gone(self) -> dict[str, str]:
        return {option: why for option, target in self._targets.items() if (why := _change_in(target))}

    @property
    def obstacle(self) -> str | None:
        return " and ".join(self.gone.values()) or None

    @property
    def loss(self) -> str:
        return ", and ".join(self.losses[self._targets[option]] for option in self.gone)

    @contextlib.contextmanager
    def set(self, *, required: bool = False, **options: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for option, value in options.items():
                if option not in self.gone:
                    stack.enter_context(locate(self._targets[option])[0].patch({option: value}))
                elif required:
                    refuse(self.gone[option])
            yield


def refuse(obstacle: str | None) -> None:
    """Raises if there is an obstacle. The error makes the code that is being compiled run eagerly."""
    if obstacle:
        raise CompileError(f"in torch {torch.__version__}, {obstacle}")


def torch_version() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", torch.__version__)[:2]
    return int(major), int(minor)


def locate(target: str) -> tuple[Any, str]:
    """Returns the module or class that holds the target, and its name there."""
    importlib.import_module("torch._dynamo")  # its import cycles resolve only when they are entered here
    module, _, path = target.partition("(")[0].partition(":")
    holder, _, name = path.rpartition(".")
    return resolve_name(f"{module}:{holder}"), name


def _change_in(target: str) -> str | None:
    path, _, parameters = target.replace(":", ".").partition("(")
    try:
        found = getattr(*locate(target))
    except (ImportError, AttributeError):
        return f"{path} is gone"
    if expected := re.findall(r"\w+", parameters):
        with contextlib.suppress(TypeError, ValueError):  # it has no signature any more
            if list(inspect.signature(found).parameters)[: len(expected)] == expected:
                return None
        return f"{path} no longer takes ({parameters}"
    return None
