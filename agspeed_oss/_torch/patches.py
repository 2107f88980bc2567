"""Our changes to torch's private parts. Each is probed once, and skipped where torch is not as it expects.

To add one, declare a `Patch` beside the code that uses it, and enter `applied()`. `doctor` and the tests find
it by themselves. A target is written `module:attribute`, or `module:function(first, second)` if we rely on
its first parameters.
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

PATCHES: list[Patch] = []


@dataclass(eq=False)
class Patch:
    name: str
    loss: str  # what the user will see without it
    wraps: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # each makes ours from torch's
    settings: Mapping[str, Any] = field(default_factory=dict)  # in torch's config modules
    needs: tuple[str, ...] = ()  # targets that it only uses
    builds_on: Patch | None = None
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
        """Why it is skipped, although it is needed."""
        if not self.is_needed:
            return None
        inherited = self.builds_on.obstacle if self.builds_on else None
        return inherited or next(filter(None, map(_change_in, self.targets)), None)

    def require(self) -> None:
        """For where a result could be wrong without it. The error makes that code run eagerly."""
        if self.obstacle:
            raise CompileError(f"in torch {torch.__version__}, {self.obstacle}")

    @contextlib.contextmanager
    def applied(self, *context: Any, required: bool = False) -> Iterator[None]:
        """Each wrapper gets torch's object and then `context`. A callable setting gets `context` alone."""
        if required:
            self.require()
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
                    stack.enter_context(config.patch({name: value(*context) if callable(value) else value}))
            yield


def torch_version() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", torch.__version__)[:2]
    return int(major), int(minor)


def locate(target: str) -> tuple[Any, str]:
    """The module or class that holds the target, and its name there."""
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
