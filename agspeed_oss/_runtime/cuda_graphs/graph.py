"""One captured CUDA graph, and how tensors get into it and out.

inputs that stay put   (parameters, buffers) are used where they lie, and their addresses are checked
other inputs           are copied in, and copied back if the program writes to them
large results          are allocated for each call, and their addresses are checked too
other results          are copied out
tensors for backward   are lent: they lie in the graph's pool, and we count who holds them

A graph owns none of its pool's blocks, so a later capture can use them all. Our tensors only point there.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from agspeed_oss import _torch
from agspeed_oss._compiler.target import DeviceGraph, Layout
from agspeed_oss._torch.compat.cuda_graphs import unowned_storage, users_of

from .capturable import Capturable, NotReplayable

# Gives an output, from a replay's inputs and the copies that it has made.
Maker = Callable[[Sequence[Any], Sequence[Tensor]], Any]


class _Place(NamedTuple):
    """Where a tensor lies in its storage."""

    layout: Layout
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> _Place:
        return _Place(Layout(tensor.shape, tensor.stride(), tensor.dtype), int(tensor.storage_offset()))

    @property
    def span(self) -> int:
        sizes, strides, _ = self.layout
        extents = zip(sizes, strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in extents) if all(sizes) else 0

    def within(self, storage: UntypedStorage) -> Tensor:
        sizes, strides, dtype = self.layout
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, self.offset, sizes, strides)


class CudaGraph:
    """Its inputs are the program's, and then its large results. It keeps none of them alive."""

    def __init__(
        self,
        part: Capturable,
        capture: Callable[[Callable[[], Any]], tuple[DeviceGraph, Any]],
        inputs: list[Any],
        in_place: Collection[int],
        copied_out: Collection[int] = (),
        private: Collection[int] = (),
    ) -> None:
        """Captures the part. It empties `inputs`, so that each one's memory is free after its last use.

        The saved outputs in `copied_out` are not lent. The `private` inputs may come with any strides, and
        an output never shares their memory.
        """
        self._part, self._private = part, private
        tensors = [n for n in part.read if not isinstance(inputs[n], int | float | None)]
        if not all(has_memory(inputs[n]) and inputs[n].device == part.device for n in tensors):
            raise NotReplayable("an input is neither a number nor a plain tensor on its device")
        self.in_place = [n for n in tensors if n in in_place]
        self._addresses = [inputs[n].data_ptr() for n in self.in_place]
        self._results = [result.data_ptr() for result in inputs[len(part.program.inputs) :]]
        self._layouts = {n: _Place.of(inputs[n]).layout for n in tensors if n not in in_place}

        arrived = dict(enumerate(part.run_prologue(inputs), len(inputs)))
        inputs += arrived.values()
        layouts = self._layouts | {
            n: _Place.of(value).layout for n, value in arrived.items() if value.device == part.device
        }
        for n in layouts:
            inputs[n] = None
        self._given = WeakKeyDictionary[UntypedStorage, dict[int, _Place]]()
        self._unowned = WeakKeyDictionary[UntypedStorage, UntypedStorage]()
        self._copies: dict[int, Tensor] = {}
        self.device_graph, outputs = capture(partial(self._run_body, inputs, layouts))

        self.lent: dict[int, Tensor] = {}
        self.aliases: dict[int, int] = {}  # from an output to the input whose memory it has
        self._copied: list[Tensor] = []
        self._same_as: dict[int, int] = {}  # outputs that are one object
        self._makers: list[Maker] = [partial(_constant, None)] * len(outputs)
        self._arrange(outputs, copied_out)
        self.owners = {n: outputs[n] for n in self.lent}  # whoever captures next decides when they are freed

        # Counted, not measured: a stray reference must cost a replay, and never hide a loan.
        kept = (*self.lent.values(), *self._copied, *self._copies.values())
        ours = Counter(tensor.untyped_storage() for tensor in kept)
        self._loans = {n: (t.untyped_storage(), ours[t.untyped_storage()]) for n, t in self.lent.items()}
        for storage, _ in self._loans.values():
            vars(storage)["graph"] = self.device_graph  # a loan may outlive us, and it needs the pool

    def fits(self, inputs: Sequence[Any]) -> bool:
        """Whether the program's inputs can be used, or copied in."""
        return self._addresses == [inputs[n].data_ptr() for n in self.in_place] and all(
            has_memory(value := inputs[n])
            and (value.shape, value.dtype) == (sizes, dtype)
            and (value.stride() == strides or (n in self._private and 0 not in strides))
            for n, (sizes, strides, dtype) in self._layouts.items()
        )

    def fills(self, results: Sequence[Tensor]) -> bool:
        return self._results == [result.data_ptr() for result in results]

    def is_on_loan(self, but_for: Collection[int] = ()) -> bool:
        loans = self._loans.items()
        return any(users_of(storage) > ours for n, (storage, ours) in loans if n not in but_for)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            inputs = [*inputs, *self._part.run_prologue(inputs)]
            _copy(_unexpanded(copy, inputs[n]) for n, copy in self._copies.items())
            self.device_graph.replay()
            _copy((inputs[n], copy) for n, copy in self._copies.items() if n in self._part.written)
            copies = [*map(torch.empty_like, self._copied)]
            _copy(zip(copies, self._copied, strict=True))
            return self._outputs(inputs, copies)

    def blank_outputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns outputs that lie where a replay's would, and hold nothing."""
        inputs = [*inputs, *self._part.run_prologue(inputs)]
        return self._outputs(inputs, [*map(torch.empty_like, self._copied)])

    def _outputs(self, inputs: Sequence[Any], copies: Sequence[Tensor]) -> list[Any]:
        outputs = [make(inputs, copies) for make in self._makers]
        for n, earlier in self._same_as.items():
            outputs[n] = outputs[earlier]
        return outputs

    def _run_body(self, inputs: list[Any], copied: dict[int, Layout]) -> list[Any]:
        """The inputs' copies are allocated here, in the pool, so that their memory is reused too."""
        for n, layout in copied.items():
            inputs[n] = layout.empty(self._part.device)
            self._copies[n] = self._pointer_to(inputs[n])
        for n in range(len(inputs)):
            if has_memory(inputs[n]) and n not in self._private:
                self._given.setdefault(inputs[n].untyped_storage(), {})[n] = _Place.of(inputs[n])
        return self._part.body.run(inputs)

    def _pointer_to(self, tensor: Tensor, place: _Place | None = None) -> Tensor:
        if (storage := tensor.untyped_storage()) not in self._unowned:
            self._unowned[storage] = unowned_storage(storage)
        return (place or _Place.of(tensor)).within(self._unowned[storage])

    def _arrange(self, outputs: Sequence[Any], copied_out: Collection[int]) -> None:
        """Decides how each output is made after a replay."""
        part, first, whole = self._part, dict[int, int](), set[int]()
        constants = {c.untyped_storage() for c in part.program.constants.values() if has_memory(c)}
        returned = defaultdict[UntypedStorage, dict[int, Tensor]](dict)
        for n, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                self._makers[n] = partial(_constant, output)
            elif not _torch.is_plain_tensor(output) or output.is_conj() or output.is_neg():
                raise NotReplayable("it returns a tensor that is more than its memory")
            elif n < part.visible and first.setdefault(id(output), n) != n:
                self._same_as[n] = first[id(output)]
            elif (storage := output.untyped_storage()) in self._given:
                self.aliases[n], self._makers[n] = _alias_among(
                    self._given[storage], _Place.of(output), whole
                )
            elif output.device != part.device and storage not in constants:
                raise NotReplayable("a library computes one of its results on the host")
            elif n < part.visible or n in copied_out:
                returned[storage][n] = output
            elif storage in constants:
                self._makers[n] = partial(_lend, output.detach())
            else:
                self.lent[n] = self._pointer_to(output)
                self._makers[n] = partial(_lend, self.lent[n])
        for storage, sharing in returned.items():
            self._copy_out(storage, sharing)

    def _copy_out(self, storage: UntypedStorage, sharing: dict[int, Tensor]) -> None:
        """Arranges to copy one storage out after a replay. Outputs that share it go on sharing the copy."""
        number, ((position, tensor), *others) = len(self._copied), sharing.items()
        if not others and tensor.nbytes == storage.nbytes() == _Place.of(tensor).span * tensor.itemsize:
            self._copied.append(self._pointer_to(tensor))
            self._makers[position] = lambda _inputs, copies: copies[number]
            return
        flat = Layout([storage.nbytes() // tensor.itemsize], [1], tensor.dtype)
        self._copied.append(self._pointer_to(tensor, _Place(flat, 0)))
        for n, each in sharing.items():
            self._makers[n] = partial(_part_of_copy, number, _Place.of(each))


def has_memory(value: Any) -> bool:
    return _torch.is_plain_tensor(value) and not _torch.is_zero_tensor(value)


def _constant(value: Any, *_: Any) -> Any:
    return value


def _lend(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.detach()


def _part_of_copy(number: int, place: _Place, _: Any, copies: Sequence[Tensor]) -> Tensor:
    sizes, strides, dtype = place.layout
    return copies[number].view(dtype).as_strided(sizes, strides, place.offset).detach()


def _alias_among(candidates: dict[int, _Place], output: _Place, whole: set[int]) -> tuple[int, Maker]:
    """The output is made from the caller's own input, so autograd still notices a write to that.

    As in a plain run, only the first output that is a whole input is the same object. `whole` notes those.
    """
    for n, source in candidates.items():
        if output == source and n not in whole:
            whole.add(n)
            return n, partial(_whole_input, n)
    for n, source in candidates.items():
        skipped = output.offset - source.offset
        if output.layout.dtype == source.layout.dtype and 0 <= skipped <= source.span - output.span:
            return n, partial(_part_of_input, n, output.layout, skipped)
    raise NotReplayable("it returns memory that lies beside an input")


def _whole_input(n: int, inputs: Sequence[Any], _: Any) -> Tensor:
    return inputs[n]


def _part_of_input(n: int, layout: Layout, skipped: int, inputs: Sequence[Any], _: Any) -> Tensor:
    return inputs[n].as_strided(layout.sizes, layout.strides, inputs[n].storage_offset() + skipped).detach()


def _unexpanded(destination: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    if 0 not in destination.stride():
        return destination, source
    once = tuple(slice(None if stride else 1) for stride in destination.stride())
    return destination[once], source[once]


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    by_type = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
    for pair in pairs:
        by_type[pair[0].dtype].append(pair)
    for alike in by_type.values():
        _torch.copy_together(*zip(*alike, strict=True))
