"""Profiles one forward pass on fake tensors: which part of the model reads what, and which ops it runs.

A *segment* reaches from the start of one block to the start of the next. Segment 0 precedes the first block.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from agspeed_oss import _torch
from agspeed_oss._parallel import rng
from agspeed_oss._torch.compat import distributed as private
from agspeed_oss._torch.compat.distributed import DispatchMode, lenient_fake_mode, tensors_in
from agspeed_oss._torch.dynamo.utils import summary

from .graph import is_random, quietly, require_an_end, users_line
from .members import leaves_of, with_tensors
from .meta_copy import blank, fake_like, named_tensors, rebuilt

ModelCall = Callable[[Any], Any]  # calls the model that it is given


def model_call_for(example: Any) -> ModelCall:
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
def faked(meta_copy: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    mode = lenient_fake_mode()
    make = partial(fake_like, mode=mode, device=device)

    def fake_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
        """Copies the arguments, since the model may write to one such as a key-value cache."""
        with private.without_modes():
            return with_tensors((args, kwargs), make)

    model = rebuilt(meta_copy, make)
    model.register_forward_pre_hook(fake_inputs, with_kwargs=True, prepend=True)
    try:
        with mode, quietly():
            yield model
    except Exception as error:
        name = type(meta_copy).__name__
        raise NotTraceable(f"{name} does not run on fake tensors: {summary(error)}") from error


class Event(NamedTuple):
    segment: int
    block: str | None
    op: str
    line: str

    def __str__(self) -> str:
        return f"{self.op} at {self.line}"


def hooks_on(model: nn.Module) -> dict[int, str]:
    """Maps the id of each hook to the name of its module."""
    modules = model.named_modules()
    return {key: name for name, each in modules for hooks in private.hooks_of(each) for key in hooks}


class Profile(DispatchMode):
    def __init__(
        self,
        meta_copy: nn.Module,
        blocks: Sequence[str],
        call: ModelCall,
        device: torch.device,
        watched: Sequence[str] = (),
        prepare: Callable[[nn.Module], None] | None = None,
    ) -> None:
        """Runs the model, and keeps the arguments of the `watched` modules. A `failure` ends it early."""
        super().__init__()
        self.order: list[str] = []  # the blocks, as they were called
        self.arguments: dict[str, list[Tensor]] = {}
        self.outputs: dict[str, Any] = {}
        self.calls: defaultdict[int, list[Any]] = defaultdict(list)  # each segment's ops and their arguments
        self.entries: dict[str, Any] = {}  # None for a module that is called with varying arguments
        self.heads: defaultdict[str, set[int]] = defaultdict(set)  # of each block's attention
        self.writes: defaultdict[str, list[Event]] = defaultdict(list)  # to parameters and buffers
        self.made_up: list[Event] = []  # results that depend on the values of a tensor
        self.outside: dict[Tensor, None] = {}  # real tensors that need a gradient
        self.hooked: set[str] = set()  # modules to which the model itself adds hooks
        self.uses_rng = self.has_float16 = False
        self.result: Any = None
        self.failure: str | None = None
        self._made_in: dict[Tensor, int] = {}
        self._read_in: defaultdict[Tensor, set[int]] = defaultdict(set)
        self._readers: defaultdict[Tensor, set[str | None]] = defaultdict(set)  # blocks
        self._learned: set[Any] = set()  # the storages that depend on a weight or on a random draw
        self._last_writes: dict[Any, Event] = {}  # by storage
        self._used_in: defaultdict[Tensor, set[tuple[str, ...]]] = defaultdict(set)  # watched modules
        self._block: str | None = None
        self._running: list[str] = []
        self._state: dict[str, Tensor] = {}
        try:
            with faked(meta_copy, device) as model:
                if prepare:
                    prepare(model)
                self._run(model, blocks, call, watched)
        except NotTraceable as error:
            self.failure = str(error)

    def _run(self, model: nn.Module, blocks: Sequence[str], call: ModelCall, watched: Sequence[str]) -> None:
        self._state = named_tensors(model)
        self._names = defaultdict[Any, list[str]](list)
        for name, tensor in self._state.items():
            self._names[tensor.untyped_storage()].append(name)
        self._weights = {weight.untyped_storage() for weight in model.parameters()}
        for weight in model.parameters():  # a frozen one may be trained later
            weight.requires_grad_(weight.is_floating_point())
        for name in blocks:
            block = model.get_submodule(name)
            block.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
            block.register_forward_hook(partial(self._leave, name))
        for name in watched:
            module = model.get_submodule(name)
            module.register_forward_pre_hook(partial(self._note_entry, name), with_kwargs=True)
            module.register_forward_hook(self._note_exit, prepend=True)
        hooks = hooks_on(model)
        generators = rng.python_state()
        with self, _Heads(self):
            self.result = call(model)
        has_drawn = rng.python_state() != generators  # as under layer drop
        self._may_branch = has_drawn or any(event.block is None for event in self.made_up)
        self._left_behind = {x for x in leaves_of((self.result, model)).values() if isinstance(x, Tensor)}
        self.hooked = {name for key, name in hooks_on(model).items() if key not in hooks}
        for name, tensor in named_tensors(model).items():  # `.data =` may have given one other memory
            storage = tensor.untyped_storage()
            if name not in self._names.get(storage, ()) and storage in self._last_writes:
                self.writes[name].append(self._last_writes[storage])

    def is_used_outside(self, module: str, unit: str) -> bool:
        """Says whether an op reads the module's weights while the watched module `unit` is not running."""
        own = (x for name, x in self._state.items() if name.rpartition(".")[0] == module)
        return any(unit not in running for x in own for running in self._used_in[x])

    def segments_reading(self, name: str) -> set[int]:
        """Returns the segments that read a parameter or buffer."""
        return self._read_in[self._state[name]]

    def crossing(self, segment: int) -> list[int] | None:
        """Finds the arguments of the segment's block that carry all that earlier weights have computed.

        Returns None if some result reaches this or a later segment by another path.
        """
        positions = {x: n for n, x in enumerate(self.arguments[self.order[segment - 1]])}
        live = self._live_at(segment)
        return sorted(positions[x] for x in live) if set(live) <= positions.keys() else None

    def obstacle(self, segment: int) -> Event | None:
        """Finds the op whose result enters the segment without being an argument of its block."""
        arguments = set(self.arguments[self.order[segment - 1]])
        past = (x for x in self._live_at(segment) if x not in arguments)
        return next((self._last_writes.get(x.untyped_storage()) for x in past), None)

    def _live_at(self, segment: int) -> list[Tensor]:
        return [
            x
            for x, readers in self._read_in.items()
            if self._made_in.get(x, segment) < segment <= max(readers, default=0)
            and x.untyped_storage() in self._learned
        ]

    def hands_over(self, block: str, following: str) -> bool:
        """Says whether a block's only result is the next one's first argument, and nothing else reads it."""
        results = tensors_in(self.outputs.get(block))
        return (
            not (self.failure or self._may_branch)
            and self.order.count(block) == self.order.count(following) == len(results) == 1
            and results[0] is self.arguments[following][0]
            and self._readers[results[0]] <= {block, following}
            and results[0] not in self._left_behind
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

    def _note_entry(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(name)
        with private.without_modes():
            entry = with_tensors((args, kwargs), lambda x: blank(x, "meta").requires_grad_(x.requires_grad))
        if _forms(self.entries.setdefault(name, entry)) != _forms(entry):
            self.entries[name] = None

    def _note_exit(self, *_: Any) -> None:
        self._running.pop()

    def note_attention(self, operands: Sequence[Tensor]) -> None:
        if self._block:
            self.heads[self._block].update(x.shape[1] for x in operands[:2] if x.dim() == 4)

    def note_reads(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self._read_in[x].add(len(self.order))
            self._readers[x].add(self._block)
            self._used_in[x].add(tuple(self._running))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # asking for a device reads nothing
            return func(*args, **kwargs or {})
        operands = tensors_in((args, kwargs))
        arguments, written = private.bound_arguments(func, args, kwargs or {})
        self.outside |= {x: None for x in operands if x.requires_grad and not _torch.is_fake(x)}
        if all(map(_torch.is_fake, written)):
            result, is_made_up = private.run_or_make_up(func, args, kwargs or {})
        else:  # fake mode would make some such writes in earnest
            result, is_made_up = written[0], False
        event = Event(len(self.order), self._block, private.name_of(func), users_line())
        if is_made_up:
            self.made_up.append(event)
            require_an_end(len(self.made_up))
        self.note_reads(operands)
        self.calls[event.segment].append((func, args, kwargs or {}))
        self.uses_rng |= (is_learned := is_random(func, arguments))
        storages = [x.untyped_storage() for x in operands]
        is_learned |= any(storage in self._learned or storage in self._weights for storage in storages)
        for x in written:
            for name in self._names.get(x.untyped_storage(), ()):
                self.writes[name].append(event)
                is_learned |= self._block is not None  # a stage that skips the block would miss the write
        for x in (*tensors_in(result), *written):
            self.has_float16 |= x.dtype == torch.float16
            self._made_in.setdefault(x, event.segment)
            self._last_writes[x.untyped_storage()] = event
            if is_learned:
                self._learned.add(x.untyped_storage())
        return result


class _Heads(TorchFunctionMode):
    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self._profile = profile

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self._profile.note_attention(tensors_in((args, kwargs)))
        return func(*args, **kwargs or {})


def _forms(arguments: Any) -> dict[Any, Any]:
    return {path: x.shape if isinstance(x, Tensor) else x for path, x in leaves_of(arguments).items()}
