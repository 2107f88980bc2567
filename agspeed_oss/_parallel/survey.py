"""One forward pass on fake tensors: which part of the model reads what, and which ops it runs.

A *segment* reaches from the start of one block to the start of the next. Segment 0 precedes the first block.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss import _torch
from agspeed_oss._torch.distributed import DispatchMode, lenient_fake_mode, map_tensors, tensors_in

from .skeleton import blank, rebuilt

Step = Callable[[Any], Any]  # calls the model that it is given


def step_on(example: Any) -> Step:
    if callable(example):
        return example
    if isinstance(example, tuple | list | Tensor):
        return lambda model: model(*[example] if isinstance(example, Tensor) else example)
    if hasattr(example, "keys"):
        return lambda model: model(**example)
    raise TypeError(f"example must be a tensor, a tuple, a dict or a function, not {type(example).__name__}")


class NotTraceable(ValueError):
    pass


@contextlib.contextmanager
def faked(skeleton: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    mode = lenient_fake_mode()

    def make(tensor: Tensor) -> Tensor:
        with mode:
            return blank(tensor, device)

    def fake_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(
            lambda x: (x if _torch.is_fake(x) else mode.from_tensor(x)).to(device), (args, kwargs)
        )

    model = rebuilt(skeleton, make)
    model.register_forward_pre_hook(fake_inputs, with_kwargs=True, prepend=True)
    try:
        with mode:
            yield model
    except Exception as error:
        raise NotTraceable(
            f"{type(skeleton).__name__} does not run on fake tensors: {_torch.summary(error)}"
        ) from error


class Survey(DispatchMode):
    def __init__(self, skeleton: nn.Module, blocks: Sequence[str], step: Step, device: torch.device) -> None:
        super().__init__()
        self.order: list[str] = []  # the blocks, as they were called
        self.arguments: dict[str, list[Tensor]] = {}
        self.outputs: dict[str, Any] = {}
        self.calls: defaultdict[int, list[Any]] = defaultdict(list)  # each segment's ops and their arguments
        self._made_in: dict[Tensor, int] = {}
        self._read_in: defaultdict[Tensor, set[int]] = defaultdict(set)
        self._readers: defaultdict[Tensor, set[str | None]] = defaultdict(set)  # blocks
        self._learned: set[Any] = set()  # the storages that depend on a weight or on a random draw
        self._block: str | None = None
        with faked(skeleton, device) as model:
            self._state = dict[str, Tensor](model.named_parameters(remove_duplicate=False))
            self._state |= model.named_buffers(remove_duplicate=False)
            self._weights = {weight.untyped_storage() for weight in model.parameters()}
            for name in blocks:
                block = model.get_submodule(name)
                block.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                block.register_forward_hook(partial(self._leave, name))
            with self:
                self.result = step(model)

    def segments_reading(self, name: str) -> set[int]:
        """Of a parameter or buffer."""
        return self._read_in[self._state[name]]

    def crossing(self, segment: int) -> list[int] | None:
        """Which tensor arguments of the segment's block bring it all that earlier weights have computed.

        None if something reaches it, or a later segment, in another way.
        """
        arguments = self.arguments[self.order[segment - 1]]
        live = {
            x
            for x, readers in self._read_in.items()
            if self._made_in.get(x, segment) < segment <= max(readers, default=0)
            and x.untyped_storage() in self._learned
        }
        positions = {x: position for position, x in enumerate(arguments)}
        return sorted(positions[x] for x in live) if live <= positions.keys() else None

    def hands_over(self, block: str, following: str) -> bool:
        """Whether one block's only result is the other's first argument, and nothing else looks at it."""
        results = tensors_in(self.outputs.get(block))
        return (
            self.order.count(block) == self.order.count(following) == len(results) == 1
            and results[0] is self.arguments[following][0]
            and self._readers[results[0]] <= {block, following}
        )

    def _enter(self, name: str, _block: nn.Module, args: Any, kwargs: Any) -> None:
        self.order.append(name)
        self._block, self.arguments[name] = name, tensors_in((args, kwargs))
        self.note_reads(self.arguments[name])

    def _leave(self, name: str, _block: nn.Module, _args: Any, output: Any) -> None:
        self._block, self.outputs[name] = None, output
        for x in tensors_in(output):  # a stage that skips the block has none of these, however they were made
            self._made_in[x] = len(self.order)
            self._learned.add(x.untyped_storage())

    def note_reads(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self._read_in[x].add(len(self.order))
            self._readers[x].add(self._block)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if results := tensors_in(result):  # asking for a size or a device reads nothing
            self.note_reads(operands := tensors_in((args, kwargs)))
            self.calls[len(self.order)].append((func, args, kwargs or {}))
            storages = [x.untyped_storage() for x in operands]
            is_learned = torch.Tag.nondeterministic_seeded in func.tags or any(
                storage in self._learned or storage in self._weights for storage in storages
            )
            for x in results:
                self._made_in.setdefault(x, len(self.order))
                if is_learned:
                    self._learned.add(x.untyped_storage())
        return result
